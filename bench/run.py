"""Checks kiln's kernels, then times kiln and PyTorch on the same data.

    python3 run.py [WORKLOAD] [key=value ...]

The workloads need no network, since their weights are random and their data is generated:

    wt103, wt103-8               Transformer-XL base, 60 or 8 lanes; wt103 is the default
    mrpc, sst2                   a BERT-base classifier, 32 examples with that task's lengths
    gpt2, gpt2-256, gpt2-1024    GPT-2 124M: 16 x 1024, 4 x 256 or 2 x 1024 tokens
    wt103-eval                   scoring with that model: 10 lanes of 64 tokens, memory 640
    mrpc-eval, gpt2-eval         scoring with those models
    sst2-tiny                    BERT-tiny, batch 64; steps=349 turns=1 is one SST-2 epoch
    bert-384, distilgpt2, xl-200 sizes that kiln was not tuned to
    tiny, tiny-bert, tiny-gpt2   for tests

The keys:

    devices=auto    one device, as kiln names it
    data=FILE       for Transformer-XL, text with a word list in vocab=FILE
    steps=N         timed steps in each of three repeats
    parts=LIST      any of check,profile,kiln,pytorch; unset: all
    turns=2         how often kiln and PyTorch take turns
    modes=LIST      PyTorch's variants, any of eager,compiled,graphed; unset: all on CUDA,
                    and on the CPU eager and, except for Transformer-XL, compiled
    out=bench.json  where the results go
"""

import ctypes.util
import dataclasses
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import processes
import summary
import timing
from summary import Result
from workloads import WORKLOADS, Commands, TransformerXl

PARTS = ["check", "profile", "kiln", "pytorch"]
HERE = Path(__file__).parent
KILN = os.environ.get("KILN", str(HERE / "kiln"))


def kiln(*arguments: str) -> tuple[Any, processes.Finished]:
    done = processes.run([KILN, "--json", *arguments])
    if done.status != 0:
        sys.exit(done.status)
    return json.loads(done.output), done


def train(command: list[str], steps: int, run: Path, *more: str) -> tuple[Any, processes.Finished]:
    shutil.rmtree(run, ignore_errors=True)
    settings = [f"steps={steps}", "eval_every=0", "save_every=0", f"out={run}"]
    return kiln("train", *command, *settings, *more)


def time_kiln(commands: Commands, device: str, steps: int, run: Path) -> Result:
    result: Result
    if commands.scoring:
        train(commands.kiln, 0, run, "devices=cpu")
        scores, done = kiln("eval", str(run), *commands.scoring, f"devices={device}")
        result = {"rates": [scores["tokens_read"] / scores["seconds"]]}
    else:
        _, done = train(commands.kiln, timing.total_steps(steps), run, f"devices={device}")
        lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
        seconds = [sum(line["seconds"] for line in lines[part]) for part in timing.repeats(steps)]
        result = {
            "rates": timing.rates(seconds, [line["tokens"] for line in lines], steps),
            "loss": lines[-1]["loss"],
            # This file is the last to be written before the first step.
            "start_seconds": (run / "versions.json").stat().st_mtime - done.started,
        }
    peak = done.peak_bytes if device == "cpu" else None
    return {"variant": "kiln", "process_seconds": done.seconds, "peak_bytes": peak} | result


def time_pytorch(command: list[str], device: str, steps: int, mode: str) -> list[Result]:
    """Each mode has a process of its own, so that its memory and start are its own."""
    script, *arguments = command
    # PyTorch has no WGPU, so it meets that on the CPU.
    backend, _, number = device.partition(":")
    on_cuda = backend == "cuda"
    arguments += [f"--steps={steps}", f"--device={'cuda' if on_cuda else 'cpu'}"]
    arguments += ["--modes", mode]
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
    done = processes.run([sys.executable, HERE / script, *arguments], environment)
    results = [json.loads(line) | {"tcmalloc": bool(tcmalloc)} for line in done.output.splitlines()]
    for one in results:
        if "first_step_at" in one:
            one["start_seconds"] = one.pop("first_step_at") - done.started
            one["peak_bytes"] = one["peak_bytes"] or done.peak_bytes
            one["process_seconds"] = done.seconds if len(results) == 1 else None
    return results


def main() -> None:
    name = next((word for word in sys.argv[1:] if "=" not in word), "wt103")
    keys = dict(word.split("=", 1) for word in sys.argv[1:] if "=" in word)
    parts = keys["parts"].split(",") if "parts" in keys else PARTS
    modes = keys["modes"].split(",") if "modes" in keys else []
    if (
        name not in WORKLOADS
        or not set(keys) <= {"devices", "data", "vocab", "steps", "turns", "parts", "modes", "out"}
        or not set(parts) <= set(PARTS)
        or not set(modes) <= set(timing.MODES)
        or ("data" in keys) != ("vocab" in keys)
        or "," in keys.get("devices", "")
        or not all(keys.get(key, "1").lstrip("0").isdigit() for key in ["steps", "turns"])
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
    device = kiln("devices")[0]["auto"][0] if device == "auto" else device
    device = "cuda:0" if device == "cuda" else device
    steps = int(keys.get("steps", 30 if device.startswith("cuda") else 2))
    on_cpu = ["eager"] if isinstance(workload, TransformerXl) else ["eager", "compiled"]
    modes = modes or (timing.MODES if device.startswith("cuda") else on_cpu)

    sizes = dataclasses.asdict(workload)
    report: dict[str, Any] = {"workload": name, "device": device, "sizes": sizes}
    results: list[Result] = []
    if "check" in parts:
        report |= kiln("devices", "--check", device)[0]
    if parts != ["check"]:
        with tempfile.TemporaryDirectory() as scratch:
            commands = workload.prepare(timing.total_steps(steps), Path(scratch))
            run = Path(scratch, "run")
            if "profile" in parts and not commands.scoring:
                result, _ = train(commands.kiln, 4, run, f"devices={device}", "profile=true")
                report["profile"] = result["profile"]
            for _ in range(int(keys.get("turns", 2))):
                if "kiln" in parts:
                    results.append(time_kiln(commands, device, steps, run))
                for mode in modes if "pytorch" in parts else []:
                    results += time_pytorch(commands.peer, device, steps, mode)
    variants = summary.by_variant(results)
    report |= {"results": results, "variants": variants, "ratios": summary.compare(variants)}
    if "profile" in report:
        summary.show_profile(report["profile"])
    summary.show(results, variants, report["ratios"])
    Path(keys.get("out", "bench.json")).write_text(json.dumps(report, indent=2) + "\n")
    if "pytorch" in parts and not any("torch" in one for one in results):
        sys.exit("error: no variant of PyTorch ran. Its messages are above.")


if __name__ == "__main__":
    main()
