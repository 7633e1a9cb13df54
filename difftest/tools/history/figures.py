"""The cells of the page's strips, and the coordinates of its accuracy charts."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ...results.records import FAILING
from .accuracy import Step
from .findings import Finding
from .runs import DatedRun
from .series import Series

_WORDS = dict.fromkeys(FAILING, "failed") | {
    "known": "known",
    "pass": "passed",
    "unsupported": "skipped",
    "": "not run",
}
LEFT, WIDTH, TOP, HEIGHT = 38, 292, 8, 96  # of a chart's plot, in its own units


class Cell(NamedTuple):
    run: DatedRun
    kind: str  # its class in history.css
    words: str
    folder: Path | None = None  # whose report it links to
    case: str = ""


def _cell(run: DatedRun, statuses: Counter[str]) -> Cell:
    counts: Counter[str] = Counter()
    for status in dict.fromkeys([*_WORDS, *statuses]):
        counts[_WORDS.get(status, status)] += statuses[status]
    kind = next((word for word in ("failed", "known", "passed") if counts[word]), "unchecked")
    words = ", ".join(f"{count:,} {word}" for word, count in counts.items() if count) or "not run"
    return Cell(run, "mixed" if counts["failed"] and counts["passed"] else kind, words)


def strip(finding: Finding, runs: Sequence[DatedRun]) -> Iterator[Cell]:
    """Yield how its cases did in each run of its implementation, with a case that shows the worst of it."""
    cases = [finding.example.case, *finding.verdicts]
    for run in runs:
        if sample := finding.series.by_number.get(run.number):
            cell = _cell(run, finding.outcomes(sample))
            shown = (case for among in (sample.failures, sample.statuses) for case in cases if case in among)
            case = next(shown, "")
            yield cell._replace(folder=sample.folders.get(case), case=case)


class Point(NamedTuple):
    step: Step
    x: float
    y: float


class Chart(NamedTuple):
    points: list[Point]
    line: str  # an SVG path
    levels: list[tuple[float, float]]  # the labels of the y axis: a value and its place
    numbers: list[tuple[int, float]]  # of the x axis
    changes: list[tuple[float, list[str]]]  # where the environment changed, and how


def chart(series: Series, steps: list[Step], runs: Sequence[DatedRun]) -> Chart | None:
    """The y axis is logarithmic, and spans a factor of 2 or more so that noise looks flat."""
    first, last = runs[0].number, runs[-1].number
    steps = [step for step in steps if step.sample.number >= first]
    if not any(step.base for step in steps):
        return None
    powers = [math.log2(step.level) for step in steps]
    low, high = (math.floor(2 * min(powers) - 0.5) / 2, math.ceil(2 * max(powers) + 0.5) / 2)
    stride = math.ceil((high - low) / 2)  # in half powers of 2

    def x(number: float) -> float:
        return round(LEFT + WIDTH * (number - first + 0.5) / len(runs), 1)

    def y(power: float) -> float:
        return round(TOP + HEIGHT * (high - power) / (high - low), 1)

    points = [Point(step, x(step.sample.number), y(p)) for step, p in zip(steps, powers, strict=True)]
    line = "".join(f"{'L' if i and p.step.base else 'M'}{p.x} {p.y}" for i, p in enumerate(points))
    halves = range(int(2 * low), int(2 * high) + 1)
    levels = [(2 ** (half / 2), y(half / 2)) for half in halves if half % stride == 0]
    numbers = [(number, x(number)) for number in range(last, first - 1, -(1 + len(runs) // 13))]
    changes = [
        (x(step.sample.number - 0.5), environment)
        for step in steps
        if step.base and (environment := series.change(step.base, step.sample).environment)
    ]
    return Chart(points, line, levels, numbers, changes)
