"""The reference and its bounds. The logits and the output are float64 products, and the bounds bf16 ones."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...inputs.problem import Problem
from ..blocks import by_kv_head
from ..logits import precision_of
from . import structures
from .launch import DTYPES, MOST_SHARED, Kernels, grid
from .structures import Block

_MODELLED = ("q", "k", "v", "scale", "causal", "window", "top_left", "sinks", "softcap", "sequences")
_OPEN, _ALIGN = 2**40, 16
# A block takes 12 or 14 bytes for each logit. With many keys it grows, since few rows would idle the GPU.
_LOGITS, _ROWS, _SHARE_OF_MEMORY = 45_000_000, 4096, 256
# Up to these, one kernel does it all.
_DIRECT_KEYS, _DIRECT_PRODUCTS = 1024, 2**27
_KEYS_FOR_A_THREAD = 32


@dataclass
class Bounds:
    """As `Reference`, with the output's shape, but for `rows`."""

    out: Tensor
    bound: Tensor
    deviation: Tensor
    truncated: Tensor  # already rounded
    rows: Tensor  # (rows, structures.ROW)
    tally: Tensor  # see `bound` in reference.cu


def covers(problem: Problem, numerics: frozenset[str]) -> bool:
    """Whether the kernels model all of the problem."""
    narrow = problem.q.element_size() == 2 and problem.q.dtype == problem.k.dtype == problem.v.dtype
    return narrow and not numerics and problem.uses_only((*_MODELLED, "kv_format", "k_source", "v_source"))


def _blank(problem: Problem, block: Block) -> Bounds:
    q, shape = problem.q, (*problem.q.shape[:3], block.head_dim_v)
    dtypes = (torch.float64, torch.float32, torch.float32, q.dtype)
    out, bound, deviation, truncated = (q.new_empty(shape, dtype=dtype) for dtype in dtypes)
    rows = out.new_empty((block.slots // 2, len(structures.ROW)))
    return Bounds(out, bound, deviation, truncated, rows, q.new_zeros(2 + block.slots, dtype=torch.int32))


def compute_bounds(kernels: Kernels, problem: Problem, normalized: bool, tile_n: int) -> Bounds:
    block, bounds = _whole(problem, normalized, tile_n), None
    heads, rows, keys = problem.k.shape[0] * block.heads_kv, block.group * block.seqlen_q, block.seqlen_k
    head_dim, head_dim_v, padded = block.head_dim, block.head_dim_v, -(-keys // _ALIGN) * _ALIGN
    block.slots = 2 * heads * rows
    sequences = problem.sequences and torch.tensor(problem.sequences, device=problem.q.device)
    small = sequences, None if problem.sinks is None else problem.sinks.double().contiguous()
    if keys <= _DIRECT_KEYS and heads * rows * max(padded, 128) * (head_dim + head_dim_v) <= _DIRECT_PRODUCTS:
        block.rows, block.width, bounds = rows, padded, _blank(problem, block)
        stride = 14 * padded + 32 * head_dim_v
        scratch = problem.q.new_empty(heads * rows * stride, dtype=torch.uint8)
        inputs = (x.contiguous() for x in (problem.q, problem.k, problem.v))
        kernels("direct", heads * rows, 128, block, *small, *inputs, scratch, stride, *vars(bounds).values())
        return bounds

    q, k, v = (by_kv_head(problem, x) for x in (problem.q, problem.k, problem.v))
    budget = max(_LOGITS, min(_ROWS * padded, kernels.memory // _SHARE_OF_MEMORY))
    # A row's copies and products take as much memory as this many logits.
    columns = 5 * (head_dim + head_dim_v) // 4
    row_step = _even_step(rows, budget // (padded + columns))
    head_step = _even_step(heads, budget // (row_step * padded + (rows + padded) * columns))
    for block.first_head in range(0, heads, head_step):
        part = [_part(x, 0, block.first_head, min(head_step, heads - block.first_head)) for x in (q, k, v)]
        operands = _widened(kernels, block, part, padded)
        for block.first_row, block.rows in _row_blocks(rows, problem.q.shape[2], row_step):
            block.first_key, block.width = _keys_seen(block, padded, banded=not problem.sequences)
            count, *products = _products(kernels, block, operands, small)
            bounds = bounds or _blank(problem, block)  # Only now, so that the GPU starts sooner.
            kernels("bound", count, _threads(head_dim_v // 4), block, *products, *vars(bounds).values())
            del products
    assert bounds is not None
    return bounds


def _whole(problem: Problem, normalized: bool, tile_n: int) -> Block:
    (_, heads_q, seqlen_q, head_dim), (_, heads_kv, seqlen_k, head_dim_v) = problem.q.shape, problem.v.shape
    precision, (left, right) = precision_of(problem), problem.window or (_OPEN, _OPEN)
    return Block(
        **{"heads_kv": heads_kv, "group": heads_q // heads_kv, "seqlen_q": seqlen_q, "seqlen_k": seqlen_k},
        **{"head_dim": head_dim, "head_dim_v": head_dim_v, "dtype": DTYPES[problem.q.dtype]},
        **{"left": min(left, _OPEN), "right": 0 if problem.causal else min(right, _OPEN)},
        **{name: getattr(precision, name) for name in ("rounding", "exp", "tanh", "underflow")},
        top_left=bool(problem.top_left),
        normalized=bool(normalized),
        cut=(seqlen_k - 1) // tile_n * tile_n,
        scale=problem.scale,
        softcap=problem.softcap or 0.0,
    )


def _part(x: Tensor, axis: int, start: int, length: int) -> Tensor:
    return x if length == x.shape[axis] else x.narrow(axis, start, length)


def _even_step(size: int, most: int) -> int:
    return -(-size // -(-size // max(1, most)))


def _widened(kernels: Kernels, block: Block, inputs: list[Tensor], padded: int) -> list[Tensor]:
    """Each of q, k and v in float64, and its sizes in bf16."""
    copies, (heads, rows, _) = [], inputs[0].shape
    for x, length, moments in zip(inputs, (rows, padded, padded), (1, 1, 2), strict=True):
        copies.append(x.new_empty((heads, length, x.shape[2]), dtype=torch.float64))
        copies.append(x.new_empty((heads, length, moments * x.shape[2]), dtype=torch.bfloat16))
    size = max(copies[0].numel(), copies[-1].numel())
    kernels("widen", *grid(size), block, heads, padded, *(x.contiguous() for x in inputs), *copies)
    return copies


def _row_blocks(rows: int, seqlen_q: int, step: int) -> Iterator[tuple[int, int]]:
    """Where a block is less than a query head, it stays within one, so that a mask can spare it keys."""
    span = seqlen_q if step < seqlen_q else rows
    for start in range(0, rows, span):
        yield from ((start + row, min(step, span - row)) for row in range(0, span, step))


def _keys_seen(block: Block, padded: int, banded: bool) -> tuple[int, int]:
    """The first key that a row of the block may see, and how many from there on."""
    first, last = 0, block.seqlen_q - 1
    if block.first_row % block.seqlen_q + block.rows <= block.seqlen_q:
        first = block.first_row % block.seqlen_q
        last = first + block.rows - 1
    shift = 0 if block.top_left else block.seqlen_k - block.seqlen_q
    low, high = (first + shift - block.left, last + shift + block.right + 1) if banded else (0, padded)
    low = min(max(low, 0), padded - 1) // _ALIGN * _ALIGN
    return low, -(-(min(max(high, low + 1), padded) - low) // _ALIGN) * _ALIGN


def _products(
    kernels: Kernels, block: Block, operands: list[Tensor], small: tuple[object, ...]
) -> tuple[Any, ...]:
    """The number of rows, and what `bound` takes for them."""
    q, q_sizes = (_part(x, 1, block.first_row, block.rows) for x in operands[:2])
    k, k_sizes, v, moments = (_part(x, 1, block.first_key, block.width) for x in operands[2:])
    logits, sizes = torch.bmm(q, k.mT), torch.bmm(q_sizes, k_sizes.mT)
    weights = torch.empty_like(sizes)
    # In bf16, t is below 2^-119. To leave it out only makes the bound smaller.
    tiny = torch.empty_like(sizes) if block.dtype == DTYPES[torch.float16] else None
    count, width = q.shape[0] * block.rows, block.head_dim_v
    weighed = q.new_empty(count, len(structures.WEIGHED))
    block.cached = 8 * block.width <= MOST_SHARED
    arguments = (block, *small, logits, sizes, weights, tiny, weighed)
    kernels(
        "weigh",
        count,
        _threads(block.width // _KEYS_FOR_A_THREAD),
        *arguments,
        shared=8 * block.width * block.cached,
    )

    cut = min(max(block.cut - block.first_key, 0), block.width)
    halves = (cut, block.width - cut)
    return (
        count,
        weighed,
        *map(torch.bmm, logits.split_with_sizes(halves, 2), v.split_with_sizes(halves, 1)),
        kernels.product(weights, moments),
        kernels.product(sizes, moments.narrow(2, width, width)),
        None if tiny is None else kernels.product(tiny, moments.narrow(2, 0, width)),
    )


def _threads(wanted: int) -> int:
    return min(1024, max(32, 1 << (wanted - 1).bit_length()))
