"""Failures folded into groups: one implementation, failing in one way."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import or_
from typing import NamedTuple

from ..results.records import FAILING, NOT_SEARCHED, UNEXPLAINED, ImplInfo, Result
from ..results.summary import Summary
from ..spec.case import TILE
from .conditions import Condition, separate
from .terms import CaseTable

_WORST_FIRST = ("crash", "timeout", "fail", "error")
# An earlier one tends to cause the later ones.
_CHECKS = ("contract", "form", "element", "bias", "lse", "max_logits", "dv", "dq", "dk", "dsinks")
_MOST_GROUPS = 12  # for one implementation, so that messages that all differ don't give a group each
_ASSORTED = "assorted"
_NUMBER = re.compile(r"0x[0-9a-f]+|[0-9][0-9.,]*")


class FailureKind(NamedTuple):
    """Two failures are alike if these are equal."""

    status: str
    cause: str
    detail: str


class Peer(NamedTuple):
    """How another implementation did on a group's cases."""

    impl: str
    passes: int
    alike: int
    otherwise: int  # other failures, and known ones


@dataclass(frozen=True)
class Group:
    impl: str
    kind: FailureKind
    results: Sequence[Result]  # smallest case first
    unexplained: Sequence[Result]  # those of `results` that are here only because they meet the condition
    example: Result
    condition: Condition
    left_out: int  # this implementation's other failures, which the condition's counts leave out
    peers: Sequence[Peer]
    suspect: int  # cases that two or more independent implementations ran, and all failed alike

    @property
    def headline(self) -> str:
        if self.kind.detail == _ASSORTED:
            return "assorted failures, each too rare to list apart"
        return self.example.headline or self.kind.status


class GroupedSummary(Summary):
    @cached_property
    def table(self) -> CaseTable:
        return CaseTable([*self.run.cases, *(result.case for result in self.results)])

    @cached_property
    def groups(self) -> list[Group]:
        return group_failures(self.results, self.run.impls, self.table)


def group_failures(
    results: Sequence[Result], impls: Iterable[ImplInfo] = (), table: CaseTable | None = None
) -> list[Group]:
    """The groups, worst first. The order of `results` has no effect.

    `impls` shows which names are aliases of one function. `table` saves parsing the case ids again.
    """
    if not any(result.status in FAILING for result in results):
        return []
    outcomes = _Outcomes(results, impls, table or CaseTable(result.case for result in results))
    groups = [group for impl in outcomes.failures for group in outcomes.groups(impl)]
    return sorted(
        groups,
        key=lambda g: (
            g.suspect == len(g.results),
            _WORST_FIRST.index(g.kind.status),
            -len(g.results),
            g.impl,
            g.kind,
        ),
    )


def _kind(result: Result) -> FailureKind:
    if result.status == "timeout":
        return FailureKind("timeout", "", "")
    if result.status == "fail":
        if result.cause not in ("", UNEXPLAINED):
            return FailureKind("fail", result.cause, "")
        check = next((check for check in _CHECKS if check in result.failed_checks), "")
        if check != "contract":
            return FailureKind("fail", UNEXPLAINED, check)
    if result.failures:
        return FailureKind(result.status, "", result.failures[0].gist)
    # The first release stored no codes, so its messages are compared, without their numbers.
    return FailureKind(result.status, "", _gist(result))


def _gist(result: Result) -> str:
    return _NUMBER.sub("#", result.headline[:300])[:100]


def _family(argument: str) -> str:
    """What is left of `--impl` without an alias or a variant."""
    alias, equals, target = argument.partition("=")
    target = target if equals and "/" not in alias else argument
    return target if ":" in target else target.partition("+")[0]


class _Outcomes:
    """For each implementation, its sets of cases by outcome."""

    def __init__(self, results: Sequence[Result], impls: Iterable[ImplInfo], table: CaseTable) -> None:
        self._table = table
        self.failures: dict[str, dict[FailureKind, list[Result]]] = defaultdict(lambda: defaultdict(list))
        cases: dict[tuple[str, str], list[str]] = defaultdict(list)
        for result in results:
            cases[result.impl, result.status].append(result.case)
            if result.status in FAILING:
                self.failures[result.impl][_kind(result)].append(result)

        def having(impl: str, *statuses: str) -> int:
            return table.select(case for status in statuses for case in cases.get((impl, status), ()))

        names = sorted({impl for impl, _ in cases})
        arguments = {info.name: info.argument for info in impls}
        self._family = {name: _family(arguments.get(name, name)) for name in names}
        self._failed = {name: having(name, *FAILING, "known") for name in names}
        self._passed = {name: having(name, "pass") & ~self._failed[name] for name in names}
        self._ran = {name: self._failed[name] | having(name, "pass", "inconclusive") for name in names}
        self._by_kind: dict[tuple[str, FailureKind], int] = {}

    def groups(self, impl: str) -> Iterator[Group]:
        by_kind = _capped(self.failures[impl])
        found = {kind: self._separate(impl, results) for kind, results in by_kind.items()}
        adopted = self._adopt(by_kind, found)
        for kind, own in by_kind.items():
            if not own:
                continue
            condition = found[kind][0]
            if adopted[kind] or len(own) != condition.failing_inside + condition.failing_outside:
                condition, _ = self._separate(impl, own + adopted[kind])
            yield self._group(impl, kind, own, adopted[kind], condition)

    def _select(self, results: Iterable[Result]) -> int:
        return self._table.select(result.case for result in results)

    def _separate(self, impl: str, results: Sequence[Result]) -> tuple[Condition, int]:
        return separate(self._table, self._select(results), self._passed[impl])

    def _adopt(
        self, by_kind: dict[FailureKind, list[Result]], found: dict[FailureKind, tuple[Condition, int]]
    ) -> dict[FailureKind, list[Result]]:
        """Move unexplained failures to a diagnosed group that they resemble, and that outnumbers them.

        They must meet its condition, and fail only checks that it fails.
        """
        adopted: dict[FailureKind, list[Result]] = defaultdict(list)
        vague = [kind for kind in by_kind if kind.cause == UNEXPLAINED]
        for kind, results in by_kind.items():
            if kind.cause in ("", UNEXPLAINED) or not vague:
                continue
            inside = self._table.flags(found[kind][1]).tolist()
            checks = {check for result in results for check in result.failed_checks}
            for other in vague:
                fits = [
                    inside[self._table.rows[r.case]] and checks.issuperset(r.failed_checks)
                    for r in by_kind[other]
                ]
                if len(adopted[kind]) + sum(fits) < len(results):
                    adopted[kind] += [r for r, fit in zip(by_kind[other], fits, strict=True) if fit]
                    by_kind[other] = [r for r, fit in zip(by_kind[other], fits, strict=True) if not fit]
        return adopted

    def _group(
        self, impl: str, kind: FailureKind, own: list[Result], adopted: list[Result], condition: Condition
    ) -> Group:
        def size(result: Result) -> tuple[float, int, str]:
            return self._table.work[self._table.rows[result.case]], len(result.case), result.case

        cases = self._select(own + adopted)
        alike = dict.fromkeys(self._ran, 0)
        for each in {kind, *map(_kind, adopted)}:
            for name in alike:
                alike[name] |= self._failing(name, each) & self._failing(impl, each) & cases
        peers = [
            Peer(
                name,
                (self._passed[name] & cases).bit_count(),
                alike[name].bit_count(),
                (self._failed[name] & cases & ~alike[name]).bit_count(),
            )
            for name in alike
            if name != impl
        ]
        seconded = reduce(or_, (alike[n] for n in alike if self._family[n] != self._family[impl]), 0)
        disputed = reduce(or_, (self._ran[name] & ~alike[name] for name in alike))
        results = sorted(own + adopted, key=size)
        return Group(
            impl,
            kind,
            results=results,
            unexplained=sorted(adopted, key=size),
            example=_typical([r for r in results if not adopted or r.cause == kind.cause]),
            condition=condition,
            left_out=(self._failed[impl] & ~cases).bit_count(),
            peers=[peer for peer in peers if any(peer[1:])],
            suspect=(seconded & ~disputed).bit_count(),
        )

    def _failing(self, impl: str, kind: FailureKind) -> int:
        if (impl, kind) not in self._by_kind:
            self._by_kind[impl, kind] = self._select(self.failures.get(impl, {}).get(kind, ()))
        return self._by_kind[impl, kind]


def _typical(results: Sequence[Result]) -> Result:
    """The first with the commonest headline and failed checks, and rows enough for a map if any has."""
    results = [result for result in results if not result.diagnosis.startswith(NOT_SEARCHED)] or results
    gist = Counter(map(_gist, results)).most_common(1)[0][0]
    results = [result for result in results if _gist(result) == gist]
    checks = Counter(tuple(result.failed_checks) for result in results).most_common(1)[0][0]
    usual = [result for result in results if tuple(result.failed_checks) == checks]
    return next((r for r in usual if r.error_map and r.error_map["shape"][2] > TILE), usual[0])


def _capped(by_kind: dict[FailureKind, list[Result]]) -> dict[FailureKind, list[Result]]:
    """Largest first, with the rarest pooled by status."""
    kept: dict[FailureKind, list[Result]] = {}
    for rank, kind in enumerate(sorted(by_kind, key=lambda kind: (-len(by_kind[kind]), kind))):
        pooled = rank >= _MOST_GROUPS and len(by_kind) > _MOST_GROUPS + 1
        kept.setdefault(FailureKind(kind.status, "", _ASSORTED) if pooled else kind, []).extend(by_kind[kind])
    return kept
