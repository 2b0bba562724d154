"""The workloads: their sizes, and the commands that train each in kiln and in PyTorch."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import corpora
import numpy as np
from corpora import Lengths


class Commands(NamedTuple):
    kiln: list[str]  # What follows `kiln train`.
    peer: list[str]  # A script and its arguments.
    scoring: list[str]  # If any, what follows `kiln eval RUN`, which is timed in place of training.


@dataclass(frozen=True)
class TransformerXl:
    vocabulary: int = 267_735
    cutoffs: list[int] = field(default_factory=lambda: [20_000, 40_000, 200_000])
    n_layer: int = 16
    d_model: int = 410
    n_head: int = 10
    d_head: int = 41
    d_inner: int = 2100
    batch: int = 60
    seq_len: int = 150
    mem_len: int = 150
    scores: bool = False
    text_and_words: tuple[str, str] | None = None  # The user's files; None: generated.

    def prepare(self, steps: int, folder: Path) -> Commands:
        count = (steps + 1) * self.batch * self.seq_len
        text, words = map(
            Path,
            self.text_and_words
            or corpora.write_clustered(self.vocabulary, self.cutoffs, count, folder),
        )
        corpora.write_ids(text, words, folder / "ids")
        kiln = ["wt103", f"data={text}", f"vocab={words}", f"arch.d_embed={self.d_model}"]
        peer = ["pytorch_transformer_xl.py", f"--tokens={folder / 'ids'}"]
        sizes = asdict(self)
        del sizes["text_and_words"], sizes["scores"]
        for key, size in sizes.items():
            peer += [f"--{key.replace('_', '-')}", *map(str, np.atleast_1d(size))]
            if key != "vocabulary":
                section = "" if key in ["batch", "seq_len", "mem_len"] else "arch."
                kiln.append(f"{section}{key}={size}")
        if not self.scores:
            return Commands(kiln, peer, [])
        protocol = [f"{key}={sizes[key]}" for key in ["batch", "seq_len", "mem_len"]]
        return Commands(kiln, [*peer, "--scores", "--dropout=0"], [f"data={text}", *protocol])


@dataclass(frozen=True)
class Bert:
    lengths: Lengths
    is_paired: bool
    batch: int = 32
    seq_len: int = 128
    arch: dict[str, int] = field(default_factory=dict)  # Changes to BERT-base.
    scores: bool = False

    def prepare(self, steps: int, folder: Path) -> Commands:
        import folders  # Here, so that Transformer-XL runs without transformers.

        model, data = folder / "model", folder / "table.csv"
        words, count = folders.write_bert(self.arch, model), with_spare(steps) * self.batch
        corpora.write_table(words, self.lengths, self.is_paired, count, data)
        return commands("classify", self, model, data)


@dataclass(frozen=True)
class Gpt2:
    batch: int
    seq_len: int
    arch: dict[str, int] = field(default_factory=dict)  # Changes to GPT-2 124M.
    scores: bool = False

    def prepare(self, steps: int, folder: Path) -> Commands:
        import folders  # Here, so that Transformer-XL runs without transformers.

        model, data = folder / "model", folder / "text.txt"
        count = with_spare(steps) * self.batch * self.seq_len
        corpora.write_text(folders.write_gpt2(self.arch, model), count, data)
        return commands("gpt2", self, model, data)


def with_spare(steps: int) -> int:
    # kiln may hold out a twentieth, and an epoch's last batch may be short.
    return steps + steps // 10 + 2


def commands(recipe: str, workload: Bert | Gpt2, model: Path, data: Path) -> Commands:
    settings = {"model": model, "data": data, "batch": workload.batch, "seq_len": workload.seq_len}
    kiln = [f"{key}={value}" for key, value in settings.items()]
    peer = [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()]
    peer += ["--scores"] if workload.scores else []
    scoring = kiln[1:] if workload.scores else []
    return Commands([recipe, *kiln], ["pytorch_transformers.py", recipe, *peer], scoring)


Workload = TransformerXl | Bert | Gpt2

MRPC = Bert(Lengths(mean=53, deviation=14, shortest=19, longest=104), is_paired=True)
SST2 = Lengths(mean=14, deviation=9, shortest=3, longest=66, is_long_tailed=True)
TINY_BERT = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "num_attention_heads": 2,
    "intermediate_size": 64,
}
WORKLOADS: dict[str, Workload] = {
    "wt103": TransformerXl(),
    "wt103-8": TransformerXl(batch=8),
    "mrpc": MRPC,
    "sst2": Bert(SST2, is_paired=False),
    "gpt2": Gpt2(batch=16, seq_len=1024),
    "gpt2-256": Gpt2(batch=4, seq_len=256),
    "gpt2-1024": Gpt2(batch=2, seq_len=1024),
    "wt103-eval": TransformerXl(batch=10, seq_len=64, mem_len=640, scores=True),
    "mrpc-eval": replace(MRPC, scores=True),
    "gpt2-eval": Gpt2(batch=1, seq_len=1024, scores=True),
    "sst2-tiny": Bert(
        SST2,
        is_paired=False,
        batch=64,
        arch=TINY_BERT | {"hidden_size": 128, "intermediate_size": 512},
    ),
    "bert-384": Bert(Lengths(384, 0, 384, 384), is_paired=False, batch=2, seq_len=384),
    "distilgpt2": Gpt2(batch=1, seq_len=256, arch={"n_layer": 6}),
    "xl-200": TransformerXl(n_layer=6, d_model=200, n_head=8, d_head=25, d_inner=800, batch=8),
    "tiny": TransformerXl(
        vocabulary=500,
        cutoffs=[50, 100, 300],
        n_layer=2,
        d_model=18,
        n_head=2,
        d_head=9,
        d_inner=30,
        batch=4,
        seq_len=20,
        mem_len=20,
    ),
    "tiny-bert": replace(MRPC, batch=4, arch=TINY_BERT),
    "tiny-gpt2": Gpt2(batch=2, seq_len=16, arch={"n_layer": 2, "n_embd": 32, "n_head": 2}),
}
