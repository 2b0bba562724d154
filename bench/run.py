"""Checks kiln's kernels, then times kiln and PyTorch on the same batches.

    python3 run.py [WORKLOAD] [key=value ...]

WORKLOAD is wt103 (the default), wt103-8 or tiny. The keys:

    devices=auto    one device, as kiln names it
    data=FILE       text with a word list in vocab=FILE; unset: generated words
    steps=N         timed steps in each of three repeats
    parts=LIST      any of check,kiln,pytorch; unset: all
    out=bench.json  where the results go
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

HERE = Path(__file__).parent
KILN = os.environ.get("KILN", str(HERE / "kiln"))
REPEATS = 3
WARM_UP_STEPS = 5

BASE: dict[str, Any] = {
    "vocabulary": 267_735,
    "cutoffs": [20_000, 40_000, 200_000],
    "n_layer": 16,
    "d_model": 410,
    "n_head": 10,
    "d_head": 41,
    "d_inner": 2100,
    "batch": 60,
    "seq_len": 150,
    "mem_len": 150,
}
TINY = {"vocabulary": 500, "cutoffs": [50, 100, 300], "n_layer": 2, "d_model": 18, "n_head": 2}
WORKLOADS: dict[str, dict[str, Any]] = {
    "wt103": BASE,
    "wt103-8": BASE | {"batch": 8},
    "tiny": BASE | TINY | {"d_head": 9, "d_inner": 30, "batch": 4, "seq_len": 20, "mem_len": 20},
}
# The share of WikiText-103's tokens in each cluster, which decides what the softmax costs.
CLUSTER_SHARES = [0.935, 0.0305, 0.032, 0.0025]


def kiln(*arguments: str) -> Any:
    done = subprocess.run([KILN, "--json", *arguments], stdout=subprocess.PIPE, check=False)
    if done.returncode != 0:
        sys.exit(done.returncode)
    return json.loads(done.stdout)


def generate(sizes: dict[str, Any], count: int, folder: Path) -> tuple[Path, Path]:
    """Words by Zipf's law within each cluster. Returns the text and the word list."""
    weights = 1.0 / np.arange(1, sizes["vocabulary"] + 1)
    for cluster, share in zip(np.split(weights, sizes["cutoffs"]), CLUSTER_SHARES, strict=True):
        cluster *= share / cluster.sum()
    ids = np.random.default_rng(0).choice(len(weights), count, p=weights / weights.sum())
    words = np.array(["<eos>", "<unk>", *(f"w{n}" for n in range(2, len(weights)))])
    text, vocabulary = folder / "text.txt", folder / "vocab.txt"
    text.write_text(" ".join(words[ids]).replace("<eos>", "\n") + "\n")
    vocabulary.write_text("\n".join(words) + "\n")
    return text, vocabulary


def time_kiln(sizes: dict[str, Any], settings: list[str], steps: int, run: Path) -> dict[str, Any]:
    own = {key: sizes[key] for key in ["batch", "seq_len", "mem_len"]}
    arch = {f"arch.{key}": size for key, size in sizes.items() if key not in [*own, "vocabulary"]}
    own |= arch | {"arch.d_embed": sizes["d_model"], "steps": WARM_UP_STEPS + REPEATS * steps}
    settings = [*settings, *(f"{key}={value}" for key, value in own.items())]
    kiln("train", "wt103", *settings, "eval_every=0", "save_every=0", f"out={run}")
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    timed = [line["seconds"] for line in lines[WARM_UP_STEPS:]]
    repeats = [statistics.mean(timed[at : at + steps]) for at in range(0, len(timed), steps)]
    return {
        "variant": "kiln",
        "seconds_per_step": statistics.median(repeats),
        "spread": [min(repeats), max(repeats)],
        "first_step_seconds": lines[0]["seconds"],
        "loss": lines[-1]["loss"],
    }


def time_pytorch(
    sizes: dict[str, Any], text: Path, vocabulary: Path, device: str, steps: int, ids: Path
) -> list[dict[str, Any]]:
    index = {word: n for n, word in enumerate(vocabulary.read_text(encoding="utf-8").split())}
    with text.open(encoding="utf-8") as lines:
        words = (word for line in lines for word in [*line.split(), "<eos>"])
        np.fromiter((index.get(word, index["<unk>"]) for word in words), "<u4").tofile(ids)
    command = [
        sys.executable,
        str(HERE / "pytorch_transformer_xl.py"),
        f"--tokens={ids}",
        f"--steps={steps}",
    ]
    for key, size in sizes.items():
        command += [f"--{key.replace('_', '-')}", *map(str, np.atleast_1d(size))]
    # PyTorch has no WGPU, so it meets that on the CPU.
    backend, _, number = device.partition(":")
    command += ["--device", "cuda" if backend == "cuda" else "cpu"]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    chosen = visible.split(",")[int(number)] if visible and backend == "cuda" else number
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": chosen}
    done = subprocess.run(command, stdout=subprocess.PIPE, env=environment, check=False)
    return [json.loads(line) for line in done.stdout.splitlines()]


def summarise(results: list[dict[str, Any]], tokens: int) -> dict[str, float]:
    """Prints a table, and returns how many times faster kiln is than each variant."""
    own = next((one["seconds_per_step"] for one in results if one["variant"] == "kiln"), None)
    ratios = {}
    print(f"{'':24}{'ms a step':>10}{'tokens/s':>12}{'kiln is':>9}")
    for one in results:
        if "error" in one:
            print(f"{one['variant']:24}failed: {one['error']}")
            continue
        seconds = one["seconds_per_step"]
        row = f"{one['variant']:24}{1e3 * seconds:10.2f}{tokens / seconds:12,.0f}"
        if own and one["variant"] != "kiln":
            ratios[one["variant"]] = seconds / own
            row += f"{seconds / own:8.2f}x"
        print(row)
    return ratios


def main() -> None:
    workload = next((word for word in sys.argv[1:] if "=" not in word), "wt103")
    keys = dict(word.split("=", 1) for word in sys.argv[1:] if "=" in word)
    parts = keys.get("parts", "check,kiln,pytorch").split(",")
    if (
        workload not in WORKLOADS
        or not set(keys) <= {"devices", "data", "vocab", "steps", "parts", "out"}
        or not set(parts) <= {"check", "kiln", "pytorch"}
        or ("data" in keys) != ("vocab" in keys)
        or "," in keys.get("devices", "")
        or not keys.get("steps", "1").lstrip("0").isdigit()
    ):
        sys.exit(__doc__)
    sizes, device = WORKLOADS[workload], keys.get("devices", "auto")
    device = kiln("devices")["auto"][0] if device == "auto" else device
    device = "cuda:0" if device == "cuda" else device
    steps = int(keys.get("steps", 30 if device.startswith("cuda") else 2))
    tokens = sizes["batch"] * sizes["seq_len"]

    report: dict[str, Any] = {"workload": workload, "device": device, "sizes": sizes}
    results = []
    if "check" in parts:
        report |= kiln("devices", "--check", device)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if "data" in keys:
            text, vocabulary = Path(keys["data"]), Path(keys["vocab"])
        else:
            text, vocabulary = generate(
                sizes, (WARM_UP_STEPS + REPEATS * steps + 1) * tokens, folder
            )
        if "kiln" in parts:
            settings = [f"data={text}", f"vocab={vocabulary}", f"devices={device}"]
            results.append(time_kiln(sizes, settings, steps, folder / "run"))
        if "pytorch" in parts:
            results += time_pytorch(sizes, text, vocabulary, device, steps, folder / "ids")
    report |= {"results": results, "ratios": summarise(results, tokens)}
    Path(keys.get("out", "bench.json")).write_text(json.dumps(report, indent=2) + "\n")
    if "pytorch" in parts and not any("torch" in one for one in results):
        sys.exit("error: no variant of PyTorch ran. Its messages are above.")


if __name__ == "__main__":
    main()
