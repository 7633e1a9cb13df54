"""What a comparison asks for, and what it finds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...results.records import Result, Run
from ...results.summary import BAD_USAGE, FAILED, PASSED
from ...text import plural
from ...triage.groups import Group
from ..bench.statistics import Estimate

NEW_FAILURE, UNLOADABLE, LOST = "new failure", "does not load", "lost coverage"
WORSE, LESS_ACCURATE, OTHER_BITS, SLOWER = "worse failure", "less accurate", "other bits", "slower"
FIXED, GAINED, FASTER, OLD_FAILURE = "fixed", "new coverage", "faster", "failed before"
BLOCKING = (UNLOADABLE, NEW_FAILURE, WORSE, LOST, LESS_ACCURATE, OTHER_BITS, SLOWER)
KINDS = (*BLOCKING, FIXED, GAINED, FASTER, OLD_FAILURE)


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


@dataclass(frozen=True)
class Finding:
    """`text` is in our own words. Every other field may hold a user's or a kernel's."""

    kind: str
    impl: str
    text: str
    cases: Sequence[str]  # the best example first
    detail: str = ""
    when: str = ""
    command: str = ""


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


@dataclass
class Comparison:
    base: Run | None = None
    head: Run | None = None
    refusals: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)  # the new failures, as a run's report has them
    skips: list[Skip] = field(default_factory=list)  # the largest first
    tallies: list[Tally] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)
    passed: list[tuple[str, str]] = field(default_factory=list)  # (implementation, case)
    notes: list[str] = field(default_factory=list)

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
        counts = {
            kind: len({(f.impl, case) for f in self.findings if f.kind == kind for case in f.cases})
            for kind in (*BLOCKING, FIXED, OLD_FAILURE)
            if any(finding.kind == kind for finding in self.findings)
        }
        if self.blocks:
            reasons = (f"{kind} ({plural(n, 'case')})" for kind, n in counts.items() if kind in BLOCKING)
            return f"BLOCKED: {', '.join(reasons)}"
        compared = plural(sum(tally.compared for tally in self.tallies), "result")
        return ", ".join([f"PASSED: {compared} compared", *(f"{n:,} {kind}" for kind, n in counts.items())])
