"""All that a history shows, from the paths that were given."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...errors import UsageError
from ...text import first_few
from .accuracy import Step, accuracy
from .classify import State
from .findings import Finding, find
from .folders import LeftOut
from .runs import DatedRun, read_runs
from .series import Series, follow


@dataclass
class History:
    runs: list[DatedRun]
    left_out: LeftOut
    series: list[Series]
    findings: dict[State, list[Finding]]  # the most recent first, then the largest
    accuracy: dict[Series, list[Step]]

    def cases(self, state: State) -> int:
        return sum(len(finding.verdicts) for finding in self.findings[state])


def read_history(paths: Sequence[Path]) -> History:
    runs, left_out = read_runs(paths)
    if not runs:
        reasons = first_few([f"{path} ({reason})" for path, reason in left_out.items()], 5)
        raise UsageError(f"no run to show: {reasons}. Name the folders of stored runs, as in reports/*.")
    series = follow(runs)
    findings: dict[State, list[Finding]] = {state: [] for state in State}
    for finding in sorted((finding for each in series for finding in find(each)), key=_rank):
        findings[finding.verdict.state].append(finding)
    return History(runs, left_out, series, findings, {each: accuracy(each) for each in series})


def _rank(finding: Finding) -> tuple[object, ...]:
    last = finding.verdict.mended or finding.verdict.failed
    age = 0 if last in finding.series.latest else 1 / last.number
    return age, -len(finding.verdicts), finding.series.label, finding.example.case
