"""The online softmax of one row, in base 2."""

import math

import cutlass
from cutlass import Float32, Int32, cute

LOG2E = 1 / math.log(2)


def _exp2(x: Float32) -> Float32:
    return cute.math.exp2(x, fastmath=True)


def _shift(row_max: Float32) -> Float32:
    """0 stands in for the maximum of a row that has seen no key. It must never be kept as the maximum."""
    return Float32(cutlass.select_(row_max == -Float32.inf, Float32(0), row_max))


def weight(x: Float32, row_max: Float32) -> Float32:
    return _exp2(x - _shift(row_max))


@cute.jit
def keep(logits: cute.Tensor, start: Int32, stop: Int32, column_of: cutlass.Constexpr = lambda i: i) -> None:
    """Hide all but the columns from `start` to before `stop`. Scale first, so that any scale may be used."""
    for i in cutlass.range(cute.size(logits), unroll_full=True):
        logits[i] = logits[i] if (column_of(i) >= start) & (column_of(i) < stop) else -Float32.inf


@cute.jit
def hide(logits: cute.Tensor, start: Int32, stop: Int32) -> None:
    """`keep` for a thread that has a whole row, if any row of its warp needs it."""
    if cute.arch.vote_any_sync((start > 0) | (stop < cute.size(logits))):
        keep(logits, start, stop)


def peak(logits: cute.Tensor, least: Float32 = -math.inf) -> Float32:
    return logits.load().reduce(cute.ReductionOp.MAX, Float32(least), 0)


def weigh(
    p: cute.Tensor, logits: cute.TensorSSA, old_max: Float32, new_max: Float32, row_sum: Float32
) -> tuple[Float32, Float32]:
    """Write a tile's weights to `p`. Gives the new sum, and the factor for all that came before."""
    factor, weights = weight(old_max, new_max), weight(logits, new_max)
    p.store(weights)
    return row_sum * factor + weights.reduce(cute.ReductionOp.ADD, Float32(0), 0), factor


def step(logits: cute.Tensor, row_max: Float32, row_sum: Float32) -> tuple[Float32, Float32, Float32]:
    """Turn a whole row of a tile into P. Gives the new maximum, and then what `weigh` does."""
    new_max = peak(logits, row_max)
    return new_max, *weigh(logits, logits.load(), row_max, new_max, row_sum)


def finish(row_max: Float32, row_sum: Float32, sink: Float32) -> tuple[Float32, Float32]:
    """The factor that normalises O, and the natural LSE. A sink of -inf is none."""
    peak = _shift(cute.arch.fmax(row_max, sink * LOG2E))
    weight = _exp2(row_max - peak)
    total = row_sum * weight + _exp2(sink * LOG2E - peak)
    factor = Float32(cutlass.select_(total == 0, Float32(0), weight / total))
    return factor, (peak + cute.math.log2(total, fastmath=True)) / LOG2E
