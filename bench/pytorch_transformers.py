"""Times a tuned PyTorch training step of transformers' BERT or GPT-2, as a baseline for kiln.

    python3 bench/pytorch_transformers.py classify --model FOLDER --data pairs.csv
    python3 bench/pytorch_transformers.py gpt2 --model FOLDER --data text.txt --seq-len 1024

The table's columns are text, an integer label, and for pairs text_pair.
Prints one JSON line for each variant, and exits with 1 if any of them failed.
"""

import argparse
import csv
import itertools
import sys
from pathlib import Path
from typing import Any

import pytorch_peer as peer
import timing
import torch
import transformers
from pytorch_peer import Batch, positive
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

# Under the name "sdpa", transformers reads masks on the host or, once compiled, builds a causal
# mask that rules out the flash kernel. Under another name it passes on the mask that it is given.
ATTENTION = "fused_as_given"
transformers.AttentionInterface.register(ATTENTION, sdpa_attention_forward)

# The names of a batch's tensors.
INPUTS = {
    "classify": ["input_ids", "token_type_ids", "attention_mask", "labels"],
    "gpt2": ["input_ids", "labels"],
}


def read_examples(args: argparse.Namespace, tokenizer: Any) -> tuple[list[Batch], list[int]]:
    """Batches padded to their longest example, and the real tokens of each."""
    with args.data.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    if not rows or not {"text", "label"} <= rows[0].keys():
        raise ValueError("the table needs rows, with the columns text and label")
    columns = [name for name in ["text", "text_pair"] if name in rows[0]]
    endless = itertools.cycle(rows)
    batches, tokens = [], []
    for _ in range(timing.total_steps(args.steps)):
        chosen = list(itertools.islice(endless, args.batch))
        texts = [[row[name] for row in chosen] for name in columns]
        encoded = tokenizer(
            *texts, padding="longest", truncation=True, max_length=args.seq_len, return_tensors="pt"
        )
        is_real = encoded["attention_mask"].bool()
        labels = torch.tensor([int(row["label"]) for row in chosen])
        ids, types = encoded["input_ids"], encoded["token_type_ids"]
        batches.append([ids, types, is_real[:, None, None, :], labels])
        tokens.append(int(is_real.sum()))
    return batches, tokens


def read_blocks(args: argparse.Namespace, tokenizer: Any) -> tuple[list[Batch], list[int]]:
    """Full batches of consecutive tokens, and the tokens of each."""
    ids = tokenizer(args.data.read_text(encoding="utf-8"), verbose=False)["input_ids"]
    size, steps = args.batch * args.seq_len, timing.total_steps(args.steps)
    if len(ids) < size:
        raise ValueError(f"one batch needs {size} tokens")
    blocks = torch.tensor(ids[: len(ids) // size * size]).view(-1, args.batch, args.seq_len)
    # The model shifts the labels itself.
    return [[blocks[step % len(blocks)]] * 2 for step in range(steps)], [size] * steps


def load_model(args: argparse.Namespace) -> Any:
    options: dict[str, object]
    if args.task == "classify":
        kind = transformers.AutoModelForSequenceClassification
        options = {"problem_type": "single_label_classification"}
    else:
        kind = transformers.AutoModelForCausalLM
        # The same function as GPT-2's gelu_new, in one kernel.
        options = {"activation_function": "gelu_pytorch_tanh"}
    model = kind.from_pretrained(
        args.model, attn_implementation=ATTENTION, dtype=torch.float32, use_cache=False, **options
    )
    if args.task == "gpt2":
        # Unset, transformers logs a warning in the forward pass, which splits the compiled graph.
        model.loss_type = "ForCausalLM"
    return model.to(args.device).train(not args.scores)


def measure(
    args: argparse.Namespace, mode: str, batches: list[Batch], tokens: list[int]
) -> dict[str, object]:
    model = load_model(args)
    optimizer = torch.optim.AdamW(
        model.parameters(), args.lr, fused=True, capturable=mode == "graphed"
    )

    # Returning only the loss lets the compiler drop the logits.
    def loss_of(batch: Batch) -> Tensor:
        return model(**dict(zip(INPUTS[args.task], batch, strict=True))).loss

    # Otherwise earlier variants count against the limit on recompilations.
    torch.compiler.reset()
    forward = loss_of if mode == "eager" else torch.compile(loss_of)

    def step(batch: Batch) -> Tensor:
        optimizer.zero_grad(set_to_none=True)
        with peer.autocast(args):
            loss = forward(batch)
        if not args.scores:
            loss.backward()
            peer.clip_and_update(optimizer, args.clip)
        return loss.detach()

    uploaded = [[tensor.to(args.device) for tensor in batch] for batch in batches]
    return peer.time_steps(args, mode, step, uploaded, tokens) | {
        "parameters": model.num_parameters(),
        "transformers": transformers.__version__,
    }


def parse_arguments() -> argparse.Namespace:
    parser = peer.argument_parser(__doc__, "all on CUDA; eager and compiled on the CPU")
    add = parser.add_argument
    add("task", choices=list(INPUTS))
    add("--model", type=Path, required=True, help="a Hugging Face folder")
    add("--data", type=Path, required=True)
    add("--batch", type=positive, default=32)
    add("--seq-len", type=positive, default=128, help="tokens in a block, or at most in an example")
    add("--lr", type=float, default=2e-5)
    add("--clip", type=float, default=1.0)
    args = parser.parse_args()
    if not args.model.is_dir() or args.clip <= 0:
        parser.error("--model must be a folder and --clip positive")
    return args


def main() -> int:
    args = parse_arguments()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    read = read_examples if args.task == "classify" else read_blocks
    try:
        batches, tokens = read(args, tokenizer)
    except (OSError, ValueError) as error:
        sys.exit(f"{args.data}: {error}")
    variants = [(mode, "sdpa") for mode in peer.choose_modes(args, ["eager", "compiled"])]
    return peer.report(args, variants, lambda variant: measure(args, variant[0], batches, tokens))


if __name__ == "__main__":
    sys.exit(main())
