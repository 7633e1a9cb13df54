"""Medians and ratios with intervals that assume no distribution. A sample is the median of one round."""

import math
from collections.abc import Sequence
from statistics import NormalDist, median
from typing import Literal, NamedTuple

from ...results.records import Timing

LEAST_SLOWDOWN = 0.03
# CUDA events resolve about this much, in milliseconds.
_RESOLUTION = 0.001
# One comparison among a thousand may stray beyond its interval, since a gate makes many.
_Z_MEDIAN, _Z_RATIO = NormalDist().inv_cdf(0.975), NormalDist().inv_cdf(0.9995)


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def _around_the_median(values: Sequence[float], ranks: float) -> Estimate:
    ordered = sorted(values)
    skipped = max(0, math.floor(len(ordered) / 2 - ranks - 0.5))
    return Estimate(median(ordered), ordered[skipped], ordered[-1 - skipped])


def median_time(rounds: Sequence[float]) -> Estimate:
    """With the sign test's 95% interval."""
    return _around_the_median(rounds, _Z_MEDIAN * math.sqrt(len(rounds)) / 2)


def ratio(base: Sequence[float], head: Sequence[float]) -> Estimate:
    """head over base: the Hodges-Lehmann estimate, with the rank-sum test's 99.9% interval."""
    pairs = len(base) * len(head)
    deviation = math.sqrt(pairs * (len(base) + len(head) + 1) / 12)
    return _around_the_median([after / before for before in base for after in head], _Z_RATIO * deviation)


def compare(
    base: Timing, head: Timing, least: float = LEAST_SLOWDOWN
) -> tuple[Literal["slower", "faster", "same", "noisy"], Estimate]:
    """Of two results' `timing`. "noisy" means that three times the least slowdown could hide in them."""
    found = ratio(base["rounds"], head["rounds"])
    resolved = abs(median(head["rounds"]) - median(base["rounds"])) > _RESOLUTION
    if resolved and found.value >= 1 + least and found.low > 1 + least / 3:
        return "slower", found
    if resolved and found.value <= 1 / (1 + least) and found.high < 1 / (1 + least / 3):
        return "faster", found
    return "noisy" if found.high > 1 + 3 * least and found.high / found.low > 1 + 3 * least else "same", found
