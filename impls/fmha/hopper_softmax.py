"""The online softmax on a warpgroup's accumulators, where a thread has a quarter of each of two rows.

Beside running MMAs, every instruction costs time and power. So the rescale is lazy: a tile is first weighed
against the old maxima, with nothing compared and nothing rescaled. Its sums show afterwards whether its
weights stayed small. If not, S is still there for the full step.
"""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, cute

from . import softmax, wgmma
from .rows import Rows
from .wgmma import HALVES

# Below this, a logit that is scaled and shifted in one rounding is within 2^-13 of 0 at the row's maximum.
_MODEST = 2.0**12
_HEAVIEST = 2.0**8  # weight in a lazy step


class Registers(NamedTuple):
    """A thread sums only its own columns, until the end."""

    p: cute.Tensor
    o: cute.Tensor
    maxima: cute.Tensor  # as of the last full step
    sums: cute.Tensor
    factors: cute.Tensor  # by which that step rescales O


class Visible(NamedTuple):
    """The keys that a thread's rows see."""

    each: list[tuple[Int32, Int32]]
    start: Int32  # From here to `stop`, the warp needs no mask, and may scale after it takes the maxima.
    stop: Int32

    @classmethod
    def of(cls, rows: Rows, top: Int32, scale: Float32) -> "Visible":
        each = [rows.visible(rows.locate(top + wgmma.row_of(wgmma.thread(), half))[0]) for half in HALVES]
        starts, stops = zip(*each, strict=True)
        start, stop = cutlass.max(*starts), Int32(cutlass.select_(scale > 0, cutlass.min(*stops), 0))
        return cls(each, cute.arch.warp_redux_sync(start, "max"), cute.arch.warp_redux_sync(stop, "min"))

    def covers(self, s: cute.Tensor, first_key: Int32) -> Boolean:
        return (self.start <= first_key) & (first_key + 2 * cute.size(s) <= self.stop)


@cute.jit
def peaks_of(
    s: cute.Tensor, visible: Visible, first_key: Int32, scale: Float32
) -> tuple[list[Float32], Float32]:
    """Each row's largest logit, and the scale that S has yet to be given: 1 if it was masked here."""
    peaks, plain = cute.make_rmem_tensor(2, Float32), visible.covers(s, first_key)
    for half in cutlass.range_constexpr(2):
        peaks[half] = wgmma.quad_max(softmax.peak(wgmma.row(s, half))) * scale
        plain &= abs(peaks[half]) < _MODEST
    if not cute.arch.vote_all_sync(plain):
        mine = first_key + wgmma.first_column(wgmma.thread())
        for half in cutlass.range_constexpr(2):
            logits = wgmma.row(s, half)
            logits.store(logits.load() * scale)
            softmax.keep(logits, *[wgmma.elements_before(key - mine) for key in visible.each[half]])
            peaks[half] = wgmma.quad_max(softmax.peak(logits))
        scale = Float32(1)
    return [peaks[half] for half in HALVES], scale


def _stays_small(added: Float32, before: Float32) -> Boolean:
    return added <= cute.arch.fmin(cute.arch.fmax(before, 2**softmax.SLACK), _HEAVIEST)


def weigh(s: cute.Tensor, peaks: list[Float32], scale: Float32, registers: Registers) -> Boolean:
    """Raise the maxima, and turn S into weights. Says whether to try a lazy step next."""
    lazy = Boolean(True)
    for half in HALVES:
        logits, old_max = wgmma.row(s, half), registers.maxima[half]
        registers.maxima[half] = new_max = cute.arch.fmax(peaks[half], old_max)
        registers.factors[half] = factor = softmax.weight(old_max, new_max)
        before, added = registers.sums[half] * factor, softmax.weigh(logits, logits.load() * scale, new_max)
        registers.sums[half] = before + added
        lazy &= _stays_small(added, 2 * before) & (abs(new_max) < _MODEST)
    return cute.arch.vote_all_sync(lazy)


def try_lazy_step(s: cute.Tensor, scale: Float32, registers: Registers, p: cute.Tensor) -> Boolean:
    """Write `p`, and say whether the weights stayed small. If not, nothing else has changed."""
    weights = cute.make_fragment_like(s)
    added = [
        softmax.weigh(wgmma.row(weights, half), wgmma.row(s, half).load() * scale, registers.maxima[half])
        for half in HALVES
    ]
    wgmma.narrow(weights, p)
    done = cute.arch.vote_all_sync(
        _stays_small(added[0], registers.sums[0]) & _stays_small(added[1], registers.sums[1])
    )
    for half in HALVES:
        registers.sums[half] += Float32(cutlass.select_(done, added[half], Float32(0)))
    return done
