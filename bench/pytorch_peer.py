"""What the PyTorch peers share: options, the update, CUDA graphs, the clock and the report."""

import argparse
import functools
import gc
import json
import time
import traceback
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import timing
import torch
from torch import Tensor

STEPS_BEFORE_CAPTURE = 3

Batch = list[Tensor]
Step = Callable[[Batch], Tensor]
Variant = TypeVar("Variant", bound=tuple[str, ...])


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def argument_parser(description: str | None, default_modes: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--modes", nargs="+", choices=timing.MODES, help=f"default: {default_modes}")
    add("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--precision", choices=["bf16", "f32"], help="default: bf16 where the device has it")
    add("--steps", type=positive, default=30, help=f"in each of {timing.REPEATS} timed repeats")
    add("--scores", action="store_true", help="evaluate, and do not train")
    add("--seed", type=int, default=0)
    return parser


def choose_modes(args: argparse.Namespace, on_cpu: list[str]) -> list[str]:
    modes = args.modes or (timing.MODES if args.device == "cuda" else on_cpu)
    # Graphs come last, because a failed capture can leave the generator unusable.
    return [mode for mode in timing.MODES if mode in modes]


@functools.cache
def precision(wanted: str | None, device: str) -> str:
    # Without the instructions, PyTorch multiplies bf16 in scalar code, for minutes a step.
    has_bf16 = device == "cuda" or torch.cpu._is_avx512_bf16_supported()
    return wanted or ("bf16" if has_bf16 else "f32")


def autocast(args: argparse.Namespace) -> Any:
    is_on = precision(args.precision, args.device) == "bf16"
    # Autocast's cache of weights cannot be captured.
    return torch.autocast(args.device, torch.bfloat16, enabled=is_on, cache_enabled=False)


def clip_and_update(optimizer: torch.optim.Optimizer, clip: float) -> None:
    """Steps a fused Adam or AdamW, with the gradients' norm limited to `clip`."""
    gradients = [one.grad for group in optimizer.param_groups for one in group["params"]]
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
    # Fused Adam divides by this as it reads, as it does for GradScaler, which saves a pass.
    optimizer.grad_scale = ((norm + 1e-6) / clip).clamp(min=1.0)
    optimizer.step()


@functools.cache
def capture_stream() -> torch.cuda.Stream:
    # Graphs can share memory only if they were captured on one stream.
    return torch.cuda.Stream()


def capture(step: Step, batch: Batch, pool: object) -> Step:
    """Trains on `batch`, then records the step as one CUDA graph for batches of its shape."""
    inputs = [tensor.clone() for tensor in batch]
    # Compilation, tuning, Adam's state and cuBLAS's workspace for this stream must come first.
    stream = capture_stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(STEPS_BEFORE_CAPTURE):
            step(inputs)
    torch.cuda.current_stream().wait_stream(stream)
    # The default generator advances at each replay, so dropout's masks stay fresh.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool, stream=stream):
        loss = step(inputs)

    def replay(batch: Batch) -> Tensor:
        torch._foreach_copy_(inputs, batch)
        graph.replay()
        return loss

    return replay


def shapes(batch: Batch) -> tuple[torch.Size, ...]:
    return tuple(tensor.shape for tensor in batch)


def graphed(step: Step) -> Step:
    """Captures a graph for each shape of batch, when it first comes."""
    # No graph reads another's temporaries, so one pool is safe in any order of replay.
    pool = torch.cuda.graph_pool_handle()
    graphs: dict[tuple[torch.Size, ...], Step] = {}

    def replay(batch: Batch) -> Tensor:
        key = shapes(batch)
        if key not in graphs:
            graphs[key] = capture(step, batch, pool)
        return graphs[key](batch)

    return replay


def time_steps(
    args: argparse.Namespace, mode: str, step: Step, batches: list[Batch], tokens: list[int]
) -> dict[str, object]:
    """`tokens` counts the real tokens of each batch."""
    on_cuda, first_step_at = args.device == "cuda", time.time()

    def clock() -> float:
        if on_cuda:
            torch.cuda.synchronize()
        return time.perf_counter()

    warm_up = batches[: timing.WARM_UP_STEPS]
    # A new shape can cost a compilation, a capture or a kernel's plan, which a long run amortises.
    unseen = {shapes(batch): batch for batch in batches}
    for batch in warm_up:
        unseen.pop(shapes(batch), None)
    step = graphed(step) if mode == "graphed" else step
    for batch in [*unseen.values(), *warm_up]:
        step(batch)

    seconds = []
    for part in timing.repeats(args.steps):
        start = clock()
        for batch in batches[part]:
            loss = step(batch)
        seconds.append(clock() - start)
    return {
        "rates": timing.rates(seconds, tokens, args.steps),
        "first_step_at": first_step_at,
        "loss": loss.item(),
        "peak_bytes": torch.cuda.max_memory_allocated() if on_cuda else None,
        "precision": precision(args.precision, args.device),
        "torch": torch.__version__,
        "device": torch.cuda.get_device_name() if on_cuda else "cpu",
    }


def report(
    args: argparse.Namespace,
    variants: Iterable[Variant],
    measure: Callable[[Variant], dict[str, object]],
) -> int:
    """Prints a JSON line for each variant, which starts with its mode. Returns the exit status."""
    on_cuda = args.device == "cuda"
    if on_cuda:
        torch.set_float32_matmul_precision("high")
    status = 0
    for variant in variants:
        try:
            if variant[0] == "graphed" and not on_cuda:
                raise ValueError("graphs need CUDA")
            gc.collect()
            if on_cuda:
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()
            torch.manual_seed(args.seed)
            with torch.set_grad_enabled(not args.scores):
                result = measure(variant)
        except Exception as error:  # noqa: BLE001 - the other variants can still be measured
            traceback.print_exc(limit=-8)
            result, status = {"error": f"{type(error).__name__}: {error}"[:1000]}, 1
        print(json.dumps({"variant": "-".join(variant), **result}), flush=True)
    return status
