"""Collects the cases of each state into distinct failures, by the causes that a run's page uses."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from ...results.records import Result
from ...results.summary import replay_command
from ...triage.conditions import Condition, separate
from ...triage.groups import Group, group_failures
from ...triage.terms import CaseTable
from .classify import State, Verdict, classify
from .runs import Sample
from .series import Series

FAILING_NOW = (State.NEW, State.FIRST, State.STILL)


@dataclass(eq=False)
class Finding:
    """The cases of one implementation that have one cause and one history."""

    series: Series
    group: Group  # all its cases with this cause and state
    verdicts: dict[str, Verdict]  # by case, smallest first
    example: Result
    table: CaseTable
    passes: int  # the table's cases that pass in the latest runs

    @property
    def verdict(self) -> Verdict:
        return self.verdicts[self.example.case]

    @property
    def headline(self) -> str:
        if self.group.kind.detail == "assorted":
            return self.group.headline
        return self.example.headline or self.example.status

    @cached_property
    def condition(self) -> Condition | None:
        """What tells its cases from those that pass now, if they still fail and something does."""
        if self.verdict.state not in FAILING_NOW:
            return None
        condition = self.group.condition
        if len(self.verdicts) < len(self.group.results):
            condition, _ = separate(self.table, self.table.select(self.verdicts), self.passes)
        return condition if condition.narrows else None

    @property
    def replay(self) -> str:
        return replay_command(self.verdict.failed.run, self.example)

    @property
    def bisect(self) -> str:
        """The command that finds the commit, if the case passed at one commit and failed at another."""
        good, bad = self.verdict.passed, self.verdict.began
        if self.verdict.mended or not (good and good.commit and bad.commit) or good.commit == bad.commit:
            return ""
        verb = f"bisect {good.commit[:12]} {bad.commit[:12]}"
        return replay_command(bad.run, bad.failures[self.example.case], verb)

    def outcomes(self, sample: Sample) -> Counter[str]:
        """Its cases in one run, by status. Those that were not run have the status ""."""
        return Counter(sample.statuses.get(case, "") for case in self.verdicts)


def find(series: Series) -> Iterator[Finding]:
    by_state: dict[State, dict[str, Verdict]] = defaultdict(dict)
    for case, verdict in classify(series):
        by_state[verdict.state][case] = verdict
    if not by_state:
        return
    name = series.samples[0].info.name
    statuses = {case: status for sample in series.latest for case, status in sample.statuses.items()}
    passing = [case for case, status in statuses.items() if status == "pass"]
    table = CaseTable([*passing, *(case for verdicts in by_state.values() for case in verdicts)])
    passes, selected = [Result(case, name, "pass") for case in passing], table.select(passing)
    for verdicts in by_state.values():
        failures = [verdict.failed.failures[case] for case, verdict in verdicts.items()]
        for group in group_failures([*failures, *passes], table=table):
            parts: dict[object, list[Result]] = defaultdict(list)
            for result in group.results:
                parts[_history(verdicts[result.case])].append(result)
            for results in parts.values():
                own = {result.case: verdicts[result.case] for result in results}
                yield Finding(series, group, own, _example(group, results, own), table, selected)


def _history(verdict: Verdict) -> object:
    """Cases of one cause are shown together if this is equal."""
    mended = None if verdict.reason else verdict.mended
    return verdict.reason, verdict.passed, verdict.began if verdict.passed else None, mended


def _example(group: Group, results: list[Result], verdicts: dict[str, Verdict]) -> Result:
    """The smallest case that has the cause itself, among those that failed last and have the most proof."""

    def rank(result: Result) -> tuple[bool, bool, int, bool]:
        verdict = verdicts[result.case]
        diagnosed = result.cause == group.example.cause
        return diagnosed, bool(verdict.unprovoked), verdict.failed.number, result is group.example

    return max(results, key=rank)
