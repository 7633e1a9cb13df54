"""Accuracy over time. Each run is compared with an earlier one, on the cases that pass in both."""

import math
from statistics import fmean
from typing import NamedTuple

from .runs import Sample
from .series import Series

NOTABLE = 1.1  # as the gate's default for --max-error-growth
_LOOK_BACK = 10  # runs
_FURTHEST = 1e100  # Keeps a product of many steps finite.


class Step(NamedTuple):
    sample: Sample
    level: float  # its RMS error over that of the run where its line starts
    base: Sample | None = None  # none where a line starts
    ratio: float = 1.0  # the geometric mean of its errors over the base's
    shared: int = 0
    worst_case: str = ""
    worst_ratio: float = 1.0

    @property
    def notable(self) -> bool:
        return not 1 / NOTABLE < self.ratio < NOTABLE


def accuracy(series: Series) -> list[Step]:
    """Return a step for each run that has errors. Replays of chosen cases are left out among sweeps."""
    samples = [sample for sample in series.samples if sample.errors]
    steps: list[Step] = []
    for sample in [sample for sample in samples if sample.suites] or samples:
        steps.append(_step(sample, steps[-_LOOK_BACK:]))
    return steps


def drift(steps: list[Step]) -> tuple[Step, Step]:
    """Return the last step that has a base, after the one where its line starts. There must be one."""
    by_sample = {step.sample: step for step in steps}
    first = last = next(step for step in reversed(steps) if step.base)
    while first.base:
        first = by_sample[first.base]
    return first, last


def _step(sample: Sample, earlier: list[Step]) -> Step:
    """The base is the last of the runs that share most cases, so a broken or short run distorts no other."""
    shares = [(sample.errors.keys() & step.sample.errors.keys(), step) for step in reversed(earlier)]
    most = max((len(cases) for cases, _ in shares), default=0)
    if not most:
        return Step(sample, 1.0)
    cases, step = next(share for share in shares if len(share[0]) >= 0.9 * most)
    base = step.sample
    # The first release stored only the distance from the reference that a kernel declares.
    exact = cases <= sample.exact_errors.keys() and cases <= base.exact_errors.keys()
    old, new = (each.exact_errors if exact else each.errors for each in (base, sample))
    ratios = {case: new[case] / old[case] for case in sorted(cases)}
    ratio = math.exp(fmean(map(math.log, ratios.values())))
    worst = max(ratios, key=ratios.__getitem__)
    level = min(max(step.level * ratio, 1 / _FURTHEST), _FURTHEST)
    return Step(sample, level, base, ratio, len(cases), worst, ratios[worst])
