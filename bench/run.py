"""Checks kiln's kernels, then times kiln and PyTorch on the same data.

    python3 run.py [WORKLOAD] [key=value ...]

The workloads need no network, since their weights are random and their data is generated:

    wt103, wt103-8               Transformer-XL base, 60 or 8 lanes; wt103 is the default
    mrpc, sst2                   a BERT-base classifier, 32 examples with that task's lengths
    gpt2, gpt2-256, gpt2-1024    GPT-2 124M: 16 x 1024, 4 x 256 or 2 x 1024 tokens
    tiny, tiny-bert, tiny-gpt2   for tests

The keys:

    devices=auto    one device, as kiln names it
    data=FILE       for Transformer-XL, text with a word list in vocab=FILE
    steps=N         timed steps in each of three repeats
    parts=LIST      any of check,kiln,pytorch; unset: all
    modes=LIST      PyTorch's variants, any of eager,compiled,graphed; unset: all on CUDA,
                    and on the CPU eager and, except for Transformer-XL, compiled
    out=bench.json  where the results go
"""

import ctypes.util
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import timing
from workloads import WORKLOADS, TransformerXl

HERE = Path(__file__).parent
KILN = os.environ.get("KILN", str(HERE / "kiln"))


def kiln(*arguments: str) -> Any:
    done = subprocess.run([KILN, "--json", *arguments], stdout=subprocess.PIPE, check=False)
    if done.returncode != 0:
        sys.exit(done.returncode)
    return json.loads(done.stdout)


def time_kiln(command: list[str], device: str, steps: int, run: Path) -> dict[str, Any]:
    settings = [f"steps={timing.total_steps(steps)}", "eval_every=0", "save_every=0"]
    kiln("train", *command, *settings, f"devices={device}", f"out={run}")
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    seconds = [sum(line["seconds"] for line in lines[part]) for part in timing.repeats(steps)]
    return {
        "variant": "kiln",
        **timing.speed(seconds, [line["tokens"] for line in lines], steps),
        "first_step_seconds": lines[0]["seconds"],
        "loss": lines[-1]["loss"],
    }


def time_pytorch(
    command: list[str], device: str, steps: int, modes: list[str]
) -> list[dict[str, Any]]:
    script, *arguments = command
    # PyTorch has no WGPU, so it meets that on the CPU.
    backend, _, number = device.partition(":")
    on_cuda = backend == "cuda"
    arguments += [f"--steps={steps}", f"--device={'cuda' if on_cuda else 'cpu'}"]
    arguments += ["--modes", *modes] if modes else []
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    chosen = visible.split(",")[int(number)] if visible and on_cuda else number
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": chosen, "HF_HUB_OFFLINE": "1"}
    # glibc's allocator unmaps large temporaries, so PyTorch faults them in again at every step.
    tcmalloc = None if on_cuda else ctypes.util.find_library("tcmalloc_minimal")
    if tcmalloc:
        preload = "DYLD_INSERT_LIBRARIES" if sys.platform == "darwin" else "LD_PRELOAD"
        environment[preload] = ":".join(filter(None, [tcmalloc, environment.get(preload)]))
    elif not on_cuda:
        print(
            "warning: PyTorch is slower without libtcmalloc_minimal. Install it.", file=sys.stderr
        )
    done = subprocess.run(
        [sys.executable, HERE / script, *arguments],
        stdout=subprocess.PIPE,
        env=environment,
        check=False,
    )
    return [json.loads(line) | {"tcmalloc": bool(tcmalloc)} for line in done.stdout.splitlines()]


def summarise(results: list[dict[str, Any]]) -> dict[str, float]:
    """Prints a table, and returns how many times faster kiln is than each variant."""
    # The programs' batches differ in length, so their seconds a step do not compare.
    own = next((one["tokens_per_second"] for one in results if one["variant"] == "kiln"), None)
    ratios = {}
    print(f"{'':24}{'ms a step':>10}{'tokens/s':>12}{'kiln is':>9}")
    for one in results:
        if "error" in one:
            print(f"{one['variant']:24}failed: {one['error']}")
            continue
        rate = one["tokens_per_second"]
        row = f"{one['variant']:24}{1e3 * one['seconds_per_step']:10.2f}{rate:12,.0f}"
        if own and one["variant"] != "kiln":
            ratios[one["variant"]] = own / rate
            row += f"{own / rate:8.2f}x"
        print(row + ("  with tcmalloc" if one.get("tcmalloc") else ""))
    return ratios


def main() -> None:
    name = next((word for word in sys.argv[1:] if "=" not in word), "wt103")
    keys = dict(word.split("=", 1) for word in sys.argv[1:] if "=" in word)
    parts = keys.get("parts", "check,kiln,pytorch").split(",")
    modes = keys["modes"].split(",") if "modes" in keys else []
    if (
        name not in WORKLOADS
        or not set(keys) <= {"devices", "data", "vocab", "steps", "parts", "modes", "out"}
        or not set(parts) <= {"check", "kiln", "pytorch"}
        or not set(modes) <= set(timing.MODES)
        or ("data" in keys) != ("vocab" in keys)
        or "," in keys.get("devices", "")
        or not keys.get("steps", "1").lstrip("0").isdigit()
    ):
        sys.exit(__doc__)
    workload, device = WORKLOADS[name], keys.get("devices", "auto")
    if "data" in keys:
        if not isinstance(workload, TransformerXl):
            sys.exit(f"error: {name} generates its own data. Leave out data and vocab.")
        for path in [keys["data"], keys["vocab"]]:
            if not Path(path).is_file():
                sys.exit(f"error: {path} is not a file.")
        workload = dataclasses.replace(workload, text_and_words=(keys["data"], keys["vocab"]))
    device = kiln("devices")["auto"][0] if device == "auto" else device
    device = "cuda:0" if device == "cuda" else device
    steps = int(keys.get("steps", 30 if device.startswith("cuda") else 2))

    sizes = dataclasses.asdict(workload)
    report: dict[str, Any] = {"workload": name, "device": device, "sizes": sizes}
    results = []
    if "check" in parts:
        report |= kiln("devices", "--check", device)
    if parts != ["check"]:
        with tempfile.TemporaryDirectory() as scratch:
            commands = workload.prepare(timing.total_steps(steps), Path(scratch))
            if "kiln" in parts:
                results.append(time_kiln(commands.kiln, device, steps, Path(scratch, "run")))
            if "pytorch" in parts:
                results += time_pytorch(commands.peer, device, steps, modes)
    report |= {"results": results, "ratios": summarise(results)}
    Path(keys.get("out", "bench.json")).write_text(json.dumps(report, indent=2) + "\n")
    if "pytorch" in parts and not any("torch" in one for one in results):
        sys.exit("error: no variant of PyTorch ran. Its messages are above.")


if __name__ == "__main__":
    main()
