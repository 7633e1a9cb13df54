"""The verdict on a change, from two runs alone."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from ...errors import UsageError
from ...results.merge import worst_results
from ...results.records import FAILING, ImplInfo, Result, Stored
from ...results.summary import Summary, replay_command
from ...text import plural
from ...triage.conditions import separate
from ...triage.groups import group_failures
from ...triage.terms import CaseTable
from ..bench import statistics
from . import accuracy
from . import findings as kinds
from .changes import FAILED, MISSING, Change, changes
from .commands import Commands
from .comparable import match_impls, obstacles, remarks
from .findings import Comparison, Finding, Pair, Point, Policy, Series, Skip, Tally, Timing
from .tables import Tables, growth

_FAILURES = {"fail": "a wrong result", "error": "an error", "crash": "a crash", "timeout": "a hang"}


def compare(
    base: Stored, head: Stored, policy: Policy, commands: Commands, only: Sequence[str] = ()
) -> Comparison:
    """Each side is a run and its results, as `read_folder` gives them. `only` narrows it to some cases."""
    refusals = list(dict.fromkeys(obstacles(Summary(*base), Summary(*head))))
    if refusals:
        return Comparison(base[0], head[0], refusals)
    if not only:
        return _Comparer(base, head, policy, commands).run()
    wanted, every = set(only), {result.case for result in (*base[1], *head[1])}
    for case in wanted - every:
        raise UsageError(f"--case {case}: neither run has that case. Copy its id from a report.")
    base, head = ((run, [r for r in results if r.case in wanted]) for run, results in (base, head))
    found = _Comparer(base, head, policy, commands).run()
    found.notes.insert(0, f"--case: only {len(wanted):,} of the runs' {plural(len(every), 'case')} compared.")
    return found


def _outcomes(results: Iterable[Result]) -> Counter[str]:
    statuses = (result.status for result in results)
    return Counter("passed" if x == "pass" else "failed" if x in FAILED else "skipped" for x in statuses)


def _by_impl(results: Sequence[Result]) -> dict[str, dict[str, Result]]:
    found: dict[str, dict[str, Result]] = defaultdict(dict)
    for (case, impl), result in worst_results(results).items():
        found[impl][case] = result
    return found


def _not_compared(impl: str, pairs: Sequence[Pair]) -> Iterator[str]:
    measured = [pair for pair in pairs if pair.base.metrics and pair.head.metrics]
    if count := sum(not all(map(accuracy.is_exact, pair)) for pair in measured):
        yield (
            f"NOT COMPARED for {impl} on {plural(count, 'case')}, which an older difftest ran: the error of "
            "the LSE and the sink gradient, and any loss that a change of `numerics` or `normalized` hides. "
            "Run both sides with this difftest."
        )
    if count := sum(not any("lse" in result.ratios for result in pair) for pair in measured):
        yield f"No LSE was checked for {impl} on {plural(count, 'case')}: neither side returns one."


class _Comparer:
    def __init__(self, base: Stored, head: Stored, policy: Policy, commands: Commands) -> None:
        self._base, self._head, self._policy, self._commands = base[0], head[0], policy, commands
        old, new = _by_impl(base[1]), _by_impl(head[1])
        self._matches = match_impls(self._base, self._head)
        self._results: dict[str, Tables] = {}  # these two are by the head's name, or else the base's
        self._arguments: dict[str, str] = {}
        for before, after in self._matches:
            if info := after or before:
                self._results[info.name] = Tables(old[before.name] if before else {}, new[info.name])
                self._arguments[info.name] = info.argument
        self._table = CaseTable(result.case for result in (*head[1], *base[1]))
        self._found = Comparison(base[0], head[0], notes=list(remarks(base[0], head[0])))
        self._found.caption, self._found.folder = commands.caption, commands.folder
        self._triaged: list[Result] = []  # the head's results, without the failures that the base had
        self._gaps: list[str] = []  # what rules out a pass, but leaves a block standing

    def run(self) -> Comparison:
        found = self._found
        for before, after in self._matches:
            if after:
                self._implementation(before, after)
            elif before:
                self._gone(before)
        found.findings += self._new_failures()
        found.findings.sort(key=lambda finding: kinds.KINDS.index(finding.kind))
        found.skips.sort(key=lambda skip: -len(skip.cases))
        if not (found.blocks or self._gaps or any(tally.compared for tally in found.tallies)):
            checked = sum(result.status == "pass" for result in self._triaged)
            self._gaps.append(
                f"Nothing was compared: the head passes {plural(checked, 'result')}, and the base ran none "
                "of them. Check a new kernel with `difftest run`."
            )
        if self._policy.timed and not found.timings:
            self._gaps.append("Nothing was timed on both sides. Give --bench cases that both pass.")
        (found.notes if found.blocks else found.refusals).extend(self._gaps)
        return found

    def _implementation(self, before: ImplInfo | None, after: ImplInfo) -> None:
        old, new = self._results[after.name]
        self._skips(after.name, old, new)
        if after.unavailable:
            self._unavailable(before, after)
            return
        if not before or before.unavailable:
            why = f"does not load in the base ({before.unavailable})" if before else "is new in the head"
            self._found.notes.append(f"{after.name} {why}, so any failure of it counts as new.")
        self._statuses(after.name, old, new)
        for kind in before.invariances if before else ():
            if kind not in after.invariances:
                cases = [case for case, result in new.items() if result.checked] or list(new)
                self._add(kinds.LOST, after.name, f"{kind}_invariant is no longer declared", cases)
        pairs = [Pair(old[case], result) for case, result in new.items() if case in old]
        compared = [p for p in pairs if p.head.checked and p.base.status in (*FAILED, "pass")]
        if after.named and not any(result.checked for result in new.values()):
            example = next((r.diagnosis or r.reason or r.status for r in new.values()), "it has no cases")
            self._gaps.append(f"Nothing was checked for {after.label} in the head: {example}")
        self._found.notes += _not_compared(after.name, compared)
        ratio = self._accuracy(after.name, pairs)
        outcomes = _outcomes(old.values()), _outcomes(new.values())
        self._found.tallies.append(Tally(after.name, len(compared), ratio, *outcomes))
        self._found.passed += [(after.name, case) for case, r in new.items() if r.status == "pass"]
        if self._policy.same_bits:
            self._bits(after.name, pairs)
        self._speed(after.name, pairs)

    def _ran_in_base(self, impl: str) -> list[str]:
        return [case for case, result in self._results[impl].base.items() if any(changes(result, None))]

    def _gone(self, before: ImplInfo) -> None:
        if cases := self._ran_in_base(before.name):
            self._add(kinds.LOST, before.name, "the implementation is gone", cases)

    def _unavailable(self, before: ImplInfo | None, after: ImplInfo) -> None:
        if before and before.unavailable:
            if after.named:
                self._gaps.append(f"{after.name} can run on neither side: {after.unavailable}")
        elif before or after.named:
            cases = self._ran_in_base(after.name) or list(self._results[after.name].head)
            self._add(kinds.UNLOADABLE, after.name, "the head cannot run it", cases, after.unavailable)

    def _skips(self, impl: str, old: dict[str, Result], new: dict[str, Result]) -> None:
        cases: dict[tuple[str, str], list[str]] = defaultdict(list)
        for case, result in (old | new).items():
            if result.status != "pass" and not any(changes(old.get(case), new.get(case))):
                cases[result.status, result.reason].append(case)
        self._found.skips += [Skip(impl, *why, self._smallest_first(each)) for why, each in cases.items()]

    def _statuses(self, impl: str, old: dict[str, Result], new: dict[str, Result]) -> None:
        cases: dict[tuple[str, str], dict[str, Change]] = defaultdict(dict)
        for case in dict.fromkeys([*new, *old]):
            found = list(changes(old.get(case), new.get(case), self._policy.max_error_growth))
            for change in found:
                cases[change.kind, change.text][case] = change
            failed_before = bool(found) and found[0].kind in (kinds.OLD_FAILURE, kinds.WORSE)
            if case in new and not (new[case].status in FAILING and failed_before):
                self._triaged.append(new[case])
        for (kind, _), found_for in cases.items():
            ordered = self._smallest_first(list(found_for))
            if kind != kinds.NEW_FAILURE:
                self._changed(impl, {case: found_for[case] for case in ordered})
            elif spread := [case for case in ordered if found_for[case].detail]:
                self._found.notes.append(
                    f"{impl} already failed {plural(len(spread), 'case')}, and now fails more checks there: "
                    f"{found_for[spread[0]].detail} on {spread[0]}."
                )

    def _changed(self, impl: str, found: dict[str, Change]) -> None:
        """Adds a finding for cases that changed in one way."""
        cases, results = list(found), self._results[impl]
        kind, text, _, output = found[cases[0]]
        if output:
            grew = {case: growth(Pair(results.base[case], results.head[case]), output) for case in cases}
            cases.sort(key=lambda case: 0 if math.isnan(grew[case]) else -grew[case])
        detail = found[cases[0]].detail
        if detail and any(change.detail != detail for change in found.values()):
            detail = f"on the first case, {detail}"
        table = results.statuses(cases, output)
        self._keep(Finding(kind, impl, text, cases, table, detail))

    def _new_failures(self) -> Iterator[Finding]:
        for group in group_failures(self._triaged, self._head.impls, self._table):
            example, condition = group.example, group.condition
            cases = list(dict.fromkeys(result.case for result in (example, *group.results)))
            yield Finding(
                kinds.NEW_FAILURE,
                group.impl,
                _FAILURES[group.kind.status],
                cases,
                self._results[group.impl].statuses(cases),
                detail=group.headline,
                when=condition.text if condition.narrows else "",
                counts=condition.counts + (f" ({condition.caveat})" if condition.caveat else ""),
                command=self._command(group.impl, example.case) if self._commands.runs else "",
                replay=replay_command(self._head, example),
                group=group,
            )

    def _accuracy(self, impl: str, pairs: Sequence[Pair]) -> float | None:
        least = self._policy.max_error_growth
        samples = {output: accuracy.samples(pairs, output, least) for output in accuracy.OUTPUTS}
        for output, found in samples.items():
            what = "RMS error" if output is accuracy.OUT else f"{output.title}'s RMS error"
            losses = list(self._losses(impl, output, what, found))
            self._found.findings += losses
            if losses or output is accuracy.OUT:
                every = list(accuracy.points(pairs, output, {case for loss in losses for case in loss.cases}))
                if points := list(filter(None, every)):
                    self._found.errors.append(Series(impl, what, points, least, len(every) - len(points)))
        return accuracy.overall(samples[accuracy.OUT])

    def _losses(
        self, impl: str, output: accuracy.Output, what: str, found: Sequence[accuracy.Sample]
    ) -> Iterator[Finding]:
        """A finding's cases are those that grew, and its mean is that of all in its slice."""
        least = self._policy.max_error_growth
        growths = list(accuracy.growths(found, least))
        taken = {sample.case for each in growths for sample in each.members}
        others = [sample for sample in found if sample.case not in taken]
        for each in growths:
            cases = accuracy.beyond(each.members, least)
            counts = f"{len(cases):,} of {len(each.members):,} grew by more than is allowed"
            counts += f", {len(accuracy.beyond(others, least)):,} of {len(others):,} others" * bool(others)
            counts += " (not counting the cases of other findings)" * (len(growths) > 1)
            mean = f" on average over {len(each.members):,} cases" * (len(each.members) > 1)
            yield Finding(
                kinds.LESS_ACCURATE,
                impl,
                f"{what} grew by {each.ratio - 1:,.0%}{mean}: "
                f"inside the bound, but more than the {least * 100:g}% allowed",
                cases,
                self._results[impl].accuracy(cases, output),
                "the head declares `numerics`, and the gate measures from the exact reference"
                * each.declared,
                when=each.when,
                counts=counts,
                command=self._commands.gate(self._arguments[impl], accuracy.enough_to_block(each, least)),
            )

    def _bits(self, impl: str, pairs: Sequence[Pair]) -> None:
        compared = [(b, h) for b, h in pairs if b.digest and h.digest]
        if cases := self._smallest_first([h.case for b, h in compared if b.digest != h.digest]):
            text = "--same-bits, and the output, the LSE or a gradient differs"
            counts = f"{len(cases):,} of {plural(len(compared), 'compared case')}"
            self._keep(
                Finding(kinds.OTHER_BITS, impl, text, cases, self._results[impl].bits(cases), counts=counts)
            )
        if any(b.status == h.status == "pass" and not (b.digest and h.digest) for b, h in pairs):
            self._gaps.append(
                f"--same-bits: some results of {impl} have no digest of their bits. "
                "It is declared nondeterministic, or an older release ran it."
            )

    def _speed(self, impl: str, pairs: Sequence[Pair]) -> None:
        timed = [(head.case, base.timing, head.timing) for base, head in pairs if base.timing and head.timing]
        if any(base["gpu"] != head["gpu"] for _, base, head in timed):
            self._found.refusals.append(
                f"{impl} was timed on two different cards, and cards of one model differ in speed. "
                "Time both sides on one, as `difftest gate --bench` does."
            )
            return
        timings, least = [], self._policy.max_slowdown
        for case, base, head in timed:
            verdict, ratio = statistics.compare(base, head, least)
            timings.append(Timing(impl, case, base["median_ms"], head["median_ms"], ratio, verdict))
        timings.sort(key=lambda timing: -timing.ratio.value)
        self._found.timings += timings
        for kind, ordered in ((kinds.SLOWER, timings), (kinds.FASTER, timings[::-1])):
            if chosen := [timing for timing in ordered if timing.verdict == kind]:
                first = chosen[0]
                text = (
                    f"up to {abs(first.ratio.value - 1):.1%} {'more' if kind == kinds.SLOWER else 'less'} "
                    f"time, from {first.base_ms:.4g} to {first.head_ms:.4g} ms"
                )
                text += f", and {least * 100:g}% is allowed" * (kind == kinds.SLOWER)
                cases, table = [timing.case for timing in chosen], self._results[impl].times(chosen)
                counts = f"{len(chosen):,} of {plural(len(timings), 'timed case')}"
                self._keep(Finding(kind, impl, text, cases, table, counts=counts))
        marks = {kinds.SLOWER: kinds.BLOCKS}
        if points := [Point(t.base_ms, t.head_ms, marks.get(t.verdict, kinds.WITHIN)) for t in timings]:
            self._found.times.append(Series(impl, "time, ms", points, least))
        if noisy := [timing.case for timing in timings if timing.verdict == "noisy"]:
            self._gaps.append(
                f"The timings of {impl} are too noisy to rule out a slowdown on {plural(len(noisy), 'case')},"
                f" such as {noisy[0]}. Time them on an idle machine, or raise --max-slowdown."
            )

    def _smallest_first(self, cases: Sequence[str]) -> list[str]:
        return sorted(cases, key=lambda case: (self._table.work[self._table.rows[case]], case))

    def _add(self, kind: str, impl: str, text: str, cases: Sequence[str], detail: str = "") -> None:
        cases = self._smallest_first(cases)
        self._keep(Finding(kind, impl, text, cases, self._results[impl].statuses(cases), detail))

    def _keep(self, finding: Finding) -> None:
        """Adds the finding, with the condition that its cases meet and its command."""
        impl, cases = finding.impl, finding.cases
        if finding.kind in (kinds.LOST, kinds.OTHER_BITS, kinds.FIXED):
            others = (case for case, result in self._results[impl].head.items() if result.status == "pass")
            condition, _ = separate(self._table, self._table.select(cases), self._table.select(others))
            if condition.exact and not condition.tentative and condition.text != "true":
                finding = replace(finding, when=condition.text, counts="")
        if finding.text == MISSING:  # --case would make the head run it.
            finding = replace(finding, command=self._commands.gate(self._arguments[impl], [], timed=True))
        elif finding.kind in kinds.BLOCKING and cases:
            finding = replace(finding, command=self._command(impl, cases[0], finding.kind == kinds.SLOWER))
        self._found.findings.append(finding)

    def _command(self, impl: str, case: str, timed: bool = False) -> str:
        base, head = (results.get(case) for results in self._results[impl])
        # A kernel may fail only while it is timed.
        timed |= bool(base and base.timing and head and not head.timing)
        return self._commands.gate(self._arguments[impl], [case], timed=timed)
