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


@cute.jit
def hide(logits: cute.Tensor, start: Int32, stop: Int32) -> None:
    """Keep the logits from `start` to before `stop`. They are already scaled, so any scale may be used."""
    if cute.arch.vote_any_sync((start > 0) | (stop < cute.size(logits))):
        for i in cutlass.range(cute.size(logits), unroll_full=True):
            logits[i] = logits[i] if (i >= start) & (i < stop) else -Float32.inf


def step(logits: cute.Tensor, row_max: Float32, row_sum: Float32) -> tuple[Float32, Float32, Float32]:
    """Turn a tile's logits into P. Gives the new maximum and sum, and the factor for all that came before."""
    values = logits.load()
    new_max = values.reduce(cute.ReductionOp.MAX, row_max, 0)
    factor, p = _exp2(row_max - _shift(new_max)), _exp2(values - _shift(new_max))
    logits.store(p)
    return new_max, row_sum * factor + p.reduce(cute.ReductionOp.ADD, Float32(0), 0), factor


def finish(row_max: Float32, row_sum: Float32, sink: Float32) -> tuple[Float32, Float32]:
    """The factor that normalises O, and the natural LSE. A sink of -inf is none."""
    peak = _shift(cute.arch.fmax(row_max, sink * LOG2E))
    weight = _exp2(row_max - peak)
    total = row_sum * weight + _exp2(sink * LOG2E - peak)
    factor = Float32(cutlass.select_(total == 0, Float32(0), weight / total))
    return factor, (peak + cute.math.log2(total, fastmath=True)) / LOG2E
