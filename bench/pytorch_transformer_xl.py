"""Times a tuned PyTorch training step of Transformer-XL, as a baseline for kiln.

    python3 bench/pytorch_transformer_xl.py --tokens train.u32

The tokens are little-endian u32 ids, ordered by frequency. Sizes default to the wt103 recipe.
Prints one JSON line for each variant, and exits with 1 if any of them failed.
"""

import argparse
import functools
import itertools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytorch_peer as peer
import timing
import torch
import torch.nn.functional as F
from pytorch_peer import Batch, positive
from torch import Tensor

ALIGNMENT = 8  # Tensor cores load 16 bytes at a time.
KEY_ALIGNMENT = 16  # Otherwise the memory-efficient kernel may copy its bias.
IGNORED = -100


class Variant(NamedTuple):
    mode: str
    attention: str
    padding: str


class Layer(NamedTuple):
    """Plain tensors, so that all layers share one compiled function."""

    query: Tensor  # [heads, h, d]
    key_value: Tensor  # [2 * heads, h, d]
    position: Tensor  # [heads, h, d]
    output: Tensor  # [d, heads, h]
    attention_gain: Tensor
    attention_bias: Tensor
    expand: Tensor  # [d_inner, d]
    expand_bias: Tensor
    contract: Tensor  # [d, d_inner]
    contract_bias: Tensor
    feed_forward_gain: Tensor
    feed_forward_bias: Tensor


class Words(NamedTuple):
    table: Tensor  # [vocabulary, d]: the embeddings and the softmax's weights
    bias: Tensor
    tail_columns: Tensor  # [tails, d]
    tail_bias: Tensor


class Model:
    def __init__(self, args: argparse.Namespace) -> None:
        def normal(*shape: int, mean: float = 0.0, std: float = 0.02) -> Tensor:
            return torch.nn.Parameter(torch.randn(shape, device=args.device) * std + mean)

        def zeros(size: int) -> Tensor:
            return torch.nn.Parameter(torch.zeros(size, device=args.device))

        d, heads, h, inner = args.d_model, args.n_head, args.d_head, args.d_inner
        words, tails = args.vocabulary, len(args.cutoffs)
        self.words = Words(normal(words, d), zeros(words), normal(tails, d), zeros(tails))
        self.query_biases = normal(2, heads, h)  # The paper's u and v.
        self.layers = [
            Layer(
                query=normal(heads, h, d),
                key_value=normal(2 * heads, h, d),
                position=normal(heads, h, d),
                output=normal(d, heads, h),
                attention_gain=normal(d, mean=1.0),
                attention_bias=zeros(d),
                expand=normal(inner, d),
                expand_bias=zeros(inner),
                contract=normal(d, inner),
                contract_bias=zeros(d),
                feed_forward_gain=normal(d, mean=1.0),
                feed_forward_bias=zeros(d),
            )
            for _ in range(args.n_layer)
        ]
        self.parameters = [*self.words, self.query_biases, *itertools.chain(*self.layers)]


def round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


def pad_to(x: Tensor, *sizes: int, value: float = 0.0) -> Tensor:
    """Extends the last dimensions of `x` to `sizes`."""
    amounts: list[int] = []
    for back in range(1, len(sizes) + 1):
        amounts += [0, sizes[-back] - x.shape[-back]]
    return F.pad(x, amounts, value=value) if max(amounts) > 0 else x


def shift(scores: Tensor, keys: int) -> Tensor:
    """A view of `[..., Q, more than keys]` with row i moved left by Q - 1 - i."""
    queries, columns = scores.shape[-2:]
    flat = scores.flatten(-2)[..., queries - 1 : queries * columns - 1]
    return flat.reshape(*scores.shape[:-1], columns - 1)[..., :keys]


def layer_forward(
    layer: Layer,
    query_biases: Tensor,
    x: Tensor,  # [lanes, Q, d]
    memory: Tensor,  # [lanes, mem_len, d]
    positions: Tensor,  # [mem_len + Q, d], by falling distance
    masked: Tensor,  # [Q, keys]; the keys include padding
    attention: str,
    multiple: int,
    dropout: float,
    dropatt: float,
) -> Tensor:
    lanes, queries, d = x.shape
    heads, d_head, _ = layer.query.shape
    keys, scale, dtype = masked.shape[1], d_head**-0.5, x.dtype
    wide, inner = round_up(d, multiple), round_up(layer.expand.shape[0], multiple)
    h, distances = round_up(d_head, ALIGNMENT), round_up(keys + 1, ALIGNMENT)

    # Padding the weights gives padded heads without a pass over the activations.
    def project(rows: Tensor, weight: Tensor) -> Tensor:
        return F.linear(rows, pad_to(weight.to(dtype), h, wide).flatten(0, 1))

    def add_and_norm(x: Tensor, update: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
        return F.layer_norm(x + F.dropout(update[..., :d], dropout), (d,), gain, bias).to(dtype)

    q = project(pad_to(x, wide), layer.query).view(lanes, queries, heads, h)
    context = pad_to(torch.cat([memory, x], 1), keys, wide)
    k, v = project(context, layer.key_value).view(lanes, keys, 2, heads, h).unbind(2)
    r = project(pad_to(positions, distances, wide), layer.position).view(distances, heads, h)
    content_bias, position_bias = pad_to(query_biases.to(dtype), h).unbind(0)

    # One product for each head, so that r is not repeated for each lane.
    by_distance = torch.bmm(
        (q + position_bias).flatten(0, 1).transpose(0, 1), (r * scale).permute(1, 2, 0)
    )
    position = shift(by_distance.view(heads, lanes, queries, distances), keys).transpose(0, 1)
    # [lanes, heads, rows, h]
    q, k, v = (q + content_bias).transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if attention == "sdpa":
        bias = position.masked_fill(masked, float("-inf"))
        attended = F.scaled_dot_product_attention(q, k, v, bias, dropatt, scale=scale)
    else:
        scores = (q @ k.transpose(2, 3)).float() * scale + position
        weights = scores.masked_fill(masked, float("-inf")).softmax(-1)
        attended = F.dropout(weights, dropatt).to(dtype) @ v
    attended = F.linear(
        attended.transpose(1, 2).flatten(2),
        pad_to(layer.output.to(dtype), wide, heads, h).flatten(1),
    )
    x = add_and_norm(x, attended, layer.attention_gain, layer.attention_bias)

    expanded = F.linear(
        pad_to(x, wide),
        pad_to(layer.expand.to(dtype), inner, wide),
        pad_to(layer.expand_bias.to(dtype), inner),
    )
    contracted = F.linear(
        F.dropout(expanded.relu(), dropout),
        pad_to(layer.contract.to(dtype), wide, inner),
        pad_to(layer.contract_bias.to(dtype), wide),
    )
    return add_and_norm(x, contracted, layer.feed_forward_gain, layer.feed_forward_bias)


def adaptive_loss(
    words: Words, x: Tensor, targets: list[Tensor], sizes: list[int], multiple: int, dropout: float
) -> Tensor:
    """The mean negative log-likelihood. `targets` is a batch without its ids."""
    dtype, wide = x.dtype, round_up(x.shape[-1], multiple)

    def summed_loss(rows: Tensor, weight: Tensor, bias: Tensor, wanted: Tensor) -> Tensor:
        classes = round_up(weight.shape[0], multiple)
        logits = F.linear(
            rows.to(dtype),
            pad_to(weight.to(dtype), classes, wide),
            pad_to(bias.to(dtype), classes, value=-1e30),
        )
        return F.cross_entropy(logits.float(), wanted, ignore_index=IGNORED, reduction="sum")

    # In f32, the gradient of picking rows is one kernel of atomic additions.
    hidden = pad_to(F.dropout(x.flatten(0, 1), dropout), wide).float()
    # Slices would each have a gradient as large as the table; a split has one for all.
    weights, biases = words.table.split(sizes), words.bias.split(sizes)
    head = torch.cat([weights[0], words.tail_columns])
    loss = summed_loss(hidden, head, torch.cat([biases[0], words.tail_bias]), targets[0])
    for tail in range(1, len(sizes)):
        rows = hidden.index_select(0, targets[2 * tail - 1])
        loss = loss + summed_loss(rows, weights[tail], biases[tail], targets[2 * tail])
    return loss / hidden.shape[0]


@functools.cache
def compiled(function: Callable[..., Tensor]) -> Any:
    # Unpadded variants rely on the compiler's own padding of products.
    return torch.compile(function, fullgraph=True, dynamic=False, options={"shape_padding": True})


class Trainer:
    def __init__(self, args: argparse.Namespace, variant: Variant) -> None:
        self.args, self.variant, self.model = args, variant, Model(args)
        is_bf16 = peer.precision(args.precision, args.device) == "bf16"
        self.dtype = torch.bfloat16 if is_bf16 else torch.float32
        self.optimizer = torch.optim.Adam(
            self.model.parameters, args.lr, fused=True, capturable=variant.mode == "graphed"
        )
        self.layer_forward = layer_forward if variant.mode == "eager" else compiled(layer_forward)
        self.loss = adaptive_loss if variant.mode == "eager" else compiled(adaptive_loss)
        bounds = [0, *args.cutoffs, args.vocabulary]
        self.cluster_sizes = [end - start for start, end in itertools.pairwise(bounds)]

        # A memory that starts full keeps every shape constant.
        shape = (args.batch, args.mem_len, args.d_model)
        self.memory = [
            torch.randn(shape, device=args.device).to(self.dtype) for _ in self.model.layers
        ]
        counting = functools.partial(torch.arange, device=args.device)
        keys = args.mem_len + args.seq_len
        frequencies = 10000.0 ** (-counting(0, args.d_model, 2) / args.d_model)
        angles = counting(keys - 1, -1, -1)[:, None] * frequencies
        self.positions = torch.cat([angles.sin(), angles.cos()], 1).to(self.dtype)
        self.masked = (
            counting(round_up(keys, KEY_ALIGNMENT)) > counting(args.mem_len, keys)[:, None]
        )

    def step(self, batch: Batch) -> Tensor:
        args, model = self.args, self.model
        multiple = ALIGNMENT if self.variant.padding == "padded" else 1
        self.optimizer.zero_grad(set_to_none=True)
        # Detached, because autograd would fill and add a second gradient as large as the table.
        embedded = F.embedding(batch[0], model.words.table.detach()).requires_grad_()
        remembered = []
        with peer.autocast(args):
            x = F.dropout((embedded * args.d_model**0.5).to(self.dtype), args.dropout)
            positions = F.dropout(self.positions, args.dropout)
            for layer, memory in zip(model.layers, self.memory, strict=True):
                remembered.append(newest_rows(memory, x.detach()))
                x = self.layer_forward(
                    layer,
                    model.query_biases,
                    x,
                    memory,
                    positions,
                    self.masked,
                    self.variant.attention,
                    multiple,
                    args.dropout,
                    args.dropatt,
                )
            loss = self.loss(model.words, x, batch[1:], self.cluster_sizes, multiple, args.dropout)
        if not args.scores:
            loss.backward()
            model.words.table.grad.index_add_(0, batch[0].flatten(), embedded.grad.flatten(0, 1))
            peer.clip_and_update(self.optimizer, args.clip)
        # In place, because a captured graph reads the same addresses at every replay.
        torch._foreach_copy_(self.memory, remembered)
        return loss.detach()


def newest_rows(memory: Tensor, x: Tensor) -> Tensor:
    kept, length = memory.shape[1], x.shape[1]
    return x[:, length - kept :] if kept <= length else torch.cat([memory[:, length:], x], 1)


def read_segments(args: argparse.Namespace) -> Tensor:
    """`[steps, lanes, Q + 1]`: the ids of every step, and the next one as the last target."""
    tokens = np.memmap(args.tokens, dtype="<u4", mode="r")
    lanes = tokens[: len(tokens) // args.batch * args.batch].reshape(args.batch, -1)
    available = (lanes.shape[1] - 1) // args.seq_len
    if available < 1:
        raise ValueError(f"one batch needs {args.batch * (args.seq_len + 1)} tokens")
    steps = range(timing.total_steps(args.steps))
    starts = [step % available * args.seq_len for step in steps]
    segments = np.stack([lanes[:, start : start + args.seq_len + 1] for start in starts])
    if segments.max() >= args.vocabulary:
        raise ValueError(f"id {segments.max()} is outside a vocabulary of {args.vocabulary}")
    return torch.from_numpy(segments.astype(np.int64))


def upload_batches(segments: Tensor, args: argparse.Namespace, same_shapes: bool) -> list[Batch]:
    """Each is ids [lanes, Q], the head's targets [lanes * Q], then each tail's rows and targets."""
    # Finding a tail's rows on the device would synchronise.
    targets = segments[:, :, 1:].flatten(1)
    columns = targets.clone()
    batches = [[ids, head] for ids, head in zip(segments[:, :, :-1], columns, strict=True)]
    for tail, (start, end) in enumerate(itertools.pairwise([*args.cutoffs, args.vocabulary])):
        members = (targets >= start) & (targets < end)
        columns[members] = args.cutoffs[0] + tail
        most = int(members.sum(1).max())
        for batch, wanted, is_member in zip(batches, targets, members, strict=True):
            rows = is_member.nonzero().flatten()
            count = round_up(max(1, most if same_shapes else len(rows)), ALIGNMENT)
            batch += [pad_to(rows, count), pad_to(wanted[rows] - start, count, value=IGNORED)]
    return [[tensor.contiguous().to(args.device) for tensor in batch] for batch in batches]


def measure(args: argparse.Namespace, variant: Variant, segments: Tensor) -> dict[str, object]:
    trainer = Trainer(args, variant)
    batches = upload_batches(segments, args, same_shapes=variant.mode != "eager")
    tokens = [args.batch * args.seq_len] * len(batches)
    return peer.time_steps(args, variant.mode, trainer.step, batches, tokens) | {
        "parameters": sum(parameter.numel() for parameter in trainer.model.parameters)
    }


def parse_arguments() -> argparse.Namespace:
    parser = peer.argument_parser(
        __doc__, "all on CUDA, with eager for the first attention only; eager on the CPU"
    )
    add = parser.add_argument
    add("--tokens", type=Path, required=True)
    add("--attention", nargs="+", choices=["sdpa", "matmul"], default=["sdpa", "matmul"])
    add(
        "--pad",
        nargs="+",
        choices=["padded", "unpadded"],
        default=["padded"],
        help="whether d_model, d_inner and clusters become multiples of 8; heads always do",
    )
    add("--vocabulary", type=positive, default=267_735)
    add("--cutoffs", type=positive, nargs="*", default=[20_000, 40_000, 200_000])
    add("--n-layer", type=positive, default=16)
    add("--d-model", type=positive, default=410)
    add("--n-head", type=positive, default=10)
    add("--d-head", type=positive, default=41)
    add("--d-inner", type=positive, default=2100)
    add("--batch", type=positive, default=60)
    add("--seq-len", type=positive, default=150)
    add("--mem-len", type=int, default=150)
    add("--dropout", type=float, default=0.1)
    add("--dropatt", type=float, default=0.0)
    add("--lr", type=float, default=2.5e-4)
    add("--clip", type=float, default=0.25)
    args = parser.parse_args()
    if any(start >= end for start, end in itertools.pairwise([*args.cutoffs, args.vocabulary])):
        parser.error("--cutoffs must rise and stay below --vocabulary")
    if args.d_model % 2 or args.mem_len < 0 or args.clip <= 0:
        parser.error("--d-model must be even, --mem-len at least 0 and --clip positive")
    return args


def choose_variants(args: argparse.Namespace) -> list[Variant]:
    modes = peer.choose_modes(args, ["eager"])
    skips_eager = args.modes is None and args.device == "cuda"
    return [
        Variant(mode, attention, padding)
        for mode, attention, padding in itertools.product(modes, args.attention, args.pad)
        if not (skips_eager and mode == "eager" and attention != args.attention[0])
    ]


def main() -> int:
    args = parse_arguments()
    try:
        segments = read_segments(args)
    except (OSError, ValueError) as error:
        sys.exit(f"{args.tokens}: {error}")
    if args.device == "cuda":
        # Only the memory-efficient kernel differentiates a bias: fail rather than fall back.
        torch.backends.cuda.enable_flash_sdp(False)
        torch.backends.cuda.enable_cudnn_sdp(False)
        torch.backends.cuda.enable_math_sdp(False)
    return peer.report(args, choose_variants(args), lambda one: measure(args, one, segments))


if __name__ == "__main__":
    sys.exit(main())
