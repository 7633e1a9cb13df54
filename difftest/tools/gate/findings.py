"""What a comparison asks for, and what it finds."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...results.records import Result, Run
from ...results.summary import BAD_USAGE, FAILED, PASSED
from ...text import plural
from ...triage.groups import Group
from ..bench.statistics import Estimate
from .origins import Origin

NEW_FAILURE, UNLOADABLE, LOST = "new failure", "does not load", "lost coverage"
WORSE, LESS_ACCURATE, OTHER_BITS, SLOWER = "worse failure", "less accurate", "other bits", "slower"
FIXED, GAINED, FASTER, OLD_FAILURE = "fixed", "new coverage", "faster", "failed before"
BLOCKING = (UNLOADABLE, NEW_FAILURE, WORSE, LOST, LESS_ACCURATE, OTHER_BITS, SLOWER)
KINDS = (*BLOCKING, FIXED, GAINED, FASTER, OLD_FAILURE)
WITHIN, BLOCKS, FAILS = "within", "blocks", "fails"  # how a plot marks a case

Cell = tuple[str, ...]  # one figure, or the base's and the head's; never a user's text


@dataclass(frozen=True, kw_only=True)
class Policy:
    same_bits: bool
    max_error_growth: float  # these two are fractions
    max_slowdown: float
    timed: bool  # timings were asked for, so it cannot pass without any


class Pair(NamedTuple):
    """One case of one implementation, on both sides."""

    base: Result
    head: Result


class Row(NamedTuple):
    case: str
    cells: Sequence[Cell]
    impls: Sequence[str | None]  # the implementation's name on each side that has a result
    note: str  # why the head fails or skips it


class Table(NamedTuple):
    columns: Sequence[str]
    rows: Sequence[Row]  # of a finding's first cases
    of: str  # what the errors are of, unless it is the output


@dataclass(frozen=True)
class Finding:
    """`text` and `counts` are in our own words. Every other field may hold a user's or a kernel's."""

    kind: str
    impl: str
    text: str
    cases: Sequence[str]  # the best example first
    table: Table
    detail: str = ""
    when: str = ""
    counts: str = ""  # how well `when` fits
    command: str = ""  # a gate that shows it again
    replay: str = ""  # of a new failure: runs what is checked out
    group: Group | None = None  # of a new failure

    @property
    def size(self) -> str:
        return plural(len(self.cases), "case")


class Skip(NamedTuple):
    """Cases that neither side checked, for one reason."""

    impl: str
    status: str
    reason: str
    cases: Sequence[str]


class Timing(NamedTuple):
    impl: str
    case: str
    base_ms: float
    head_ms: float
    ratio: Estimate
    verdict: str


class Tally(NamedTuple):
    impl: str
    compared: int  # cases that both sides ran, and the head checked
    error_ratio: float | None  # the head's RMS error over the base's, as a geometric mean
    base: Counter[str]  # cases that passed, failed and were skipped
    head: Counter[str]


class Point(NamedTuple):
    base: float
    head: float
    mark: str


class Series(NamedTuple):
    """What one pair of plots shows."""

    impl: str
    title: str
    points: Sequence[Point]  # at least one
    allowed: float  # growth, as a fraction
    left_out: int = 0  # cases with a value of zero or infinity, which no logarithmic axis has

    @property
    def counts(self) -> Counter[str]:
        return Counter(point.mark for point in self.points)


@dataclass
class Comparison:
    base: Run | None = None
    head: Run | None = None
    refusals: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    skips: list[Skip] = field(default_factory=list)  # the largest first
    tallies: list[Tally] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)
    passed: list[tuple[str, str]] = field(default_factory=list)  # (implementation, case)
    notes: list[str] = field(default_factory=list)
    errors: list[Series] = field(default_factory=list)
    times: list[Series] = field(default_factory=list)
    origins: list[Origin] = field(default_factory=list)  # the base's and the head's, if both ran
    caption: str = ""  # what the findings' commands do, in our own words
    folder: str = ""  # where to run them, from the repository's root

    @property
    def blocks(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.kind in BLOCKING]

    @property
    def skipped(self) -> int:
        return sum(len(skip.cases) for skip in self.skips)

    @property
    def code(self) -> int:
        return BAD_USAGE if self.refusals else FAILED if self.blocks else PASSED

    @property
    def sentence(self) -> str:
        """It holds no text of a user's."""
        if self.refusals:
            return "REFUSED: no verdict on this change"
        results = {
            kind: {(f.impl, case) for f in self.findings if f.kind == kind for case in f.cases}
            for kind in (*BLOCKING, FIXED, OLD_FAILURE)
            if any(finding.kind == kind for finding in self.findings)
        }
        if self.blocks:
            reasons = (f"{kind} ({_size(each)})" for kind, each in results.items() if kind in BLOCKING)
            return f"BLOCKED: {', '.join(reasons)}"
        compared = plural(sum(tally.compared for tally in self.tallies), "result")
        others = (f"{len(each):,} {kind}" for kind, each in results.items())
        return ", ".join([f"PASSED: {compared} compared", *others])


def _size(results: set[tuple[str, str]]) -> str:
    """A case counts once, however many implementations have it."""
    impls, cases = ({result[index] for result in results} for index in (0, 1))
    return plural(len(cases), "case") + (f" in {len(impls):,} implementations" if len(impls) > 1 else "")
