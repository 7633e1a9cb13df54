"""The online softmax of one row, in base 2."""

import functools
import math

import cutlass
from cutlass import Float32, Int32, Uint32, cute

LOG2E = 1 / math.log(2)
# A weight may reach 2^SLACK. A key that takes over its row still gets exactly 1, which P does not round.
SLACK = 4.0
_LARGEST_SINK = 2.0**126  # It stays finite in base 2.


def _exp2(x: Float32) -> Float32:
    return cute.math.exp2(x, fastmath=True)


def _shift(row_max: Float32) -> Float32:
    """0 stands in for the maximum of a row that has seen no key. It must never be kept as the maximum."""
    return Float32(cutlass.select_(row_max == -Float32.inf, Float32(0), row_max))


def weight(x: Float32, row_max: Float32) -> Float32:
    return _exp2(x - _shift(row_max))


def _below(count: Int32) -> Uint32:
    """That many low bits of a word."""
    count = cutlass.max(count, 0)
    return Uint32(cutlass.select_(count < 32, (Uint32(1) << Uint32(count & 31)) - 1, Uint32(2**32 - 1)))


def keep(logits: cute.Tensor, start: Int32, stop: Int32) -> None:
    """Hide all but the elements from `start` to before `stop`. Scale first, so that any scale may be used."""
    for first in range(0, cute.size(logits), 32):
        shown = _below(stop - first) & ~_below(start - first)  # One instruction makes 7 predicates of these.
        for i in range(first, min(first + 32, cute.size(logits))):
            visible = (shown & Uint32(1 << i - first)) != 0
            logits[i] = Float32(cutlass.select_(visible, logits[i], Float32(-Float32.inf)))


@cute.jit
def hide(logits: cute.Tensor, start: Int32, stop: Int32) -> None:
    """`keep` for a thread that has a whole row, if any row of its warp needs it."""
    if cute.arch.vote_any_sync((start > 0) | (stop < cute.size(logits))):
        keep(logits, start, stop)


def peak(logits: cute.Tensor) -> Float32:
    """In four chains, as each maximum must wait for the one before it."""
    values, size, larger = logits.load(), cute.size(logits), functools.partial(cute.arch.fmax, nan=True)
    chains = ([values[i] for i in range(first, size, 4)] for first in range(min(4, size)))
    return functools.reduce(larger, [functools.reduce(larger, chain) for chain in chains])


def weigh(p: cute.Tensor, logits: cute.TensorSSA, row_max: Float32) -> Float32:
    """Write a tile's weights to `p`, and give their sum."""
    p.store(weights := weight(logits, row_max))
    return weights.reduce(cute.ReductionOp.ADD, Float32(0), 0)


def raised_max(row_max: Float32, peak: Float32, slack: Float32) -> Float32:
    """The lazy rescale: a row keeps its old maximum until a tile's peak is more than `slack` above it."""
    return Float32(cutlass.select_(peak > row_max + slack, peak, row_max))


def rescale_factor(old_max: Float32, new_max: Float32) -> Float32:
    """A row that has seen no key holds zeros, so it gets 1, and needs no rescale."""
    return Float32(cutlass.select_(old_max == -Float32.inf, Float32(1), _exp2(old_max - new_max)))


def step(
    logits: cute.Tensor, new_max: Float32, row_max: Float32, row_sum: Float32
) -> tuple[Float32, Float32, Float32]:
    """Turn logits into P. Gives the new maximum and sum, and the factor for all before them."""
    factor = rescale_factor(row_max, new_max)
    return new_max, row_sum * factor + weigh(logits, logits.load(), new_max), factor


def narrowed(values: cute.TensorSSA, dtype: type[cutlass.Numeric]) -> cute.Tensor:
    row = cute.make_rmem_tensor(values.shape, dtype)
    row.store(values.to(dtype))
    return row


def finish(row_max: Float32, row_sum: Float32, sink: Float32) -> tuple[Float32, Float32]:
    """The factor that normalises O, and the natural LSE. A sink of -inf is none, and +inf takes all."""
    scaled = Float32(cutlass.select_(sink > _LARGEST_SINK, Float32(_LARGEST_SINK), sink)) * LOG2E
    peak = _shift(cute.arch.fmax(row_max, scaled))
    weight = _exp2(row_max - peak)
    # A fused multiply-add would keep the rounding error of `scaled`, which for a large sink overflows.
    of_sink = Float32(cutlass.select_(scaled == peak, Float32(1), _exp2(scaled - peak)))
    total = row_sum * weight + of_sink
    factor = Float32(cutlass.select_(total == 0, Float32(0), weight * cute.arch.rcp_approx(total)))
    lse = (peak + cute.math.log2(total, fastmath=True)) * math.log(2)
    return factor, cute.arch.fmax(lse, sink, nan=True)  # A sink that overflows in base 2 is the LSE itself.
