"""The verdict on a change, from two runs alone."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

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
from .changes import FAILED, Change, changes
from .comparable import match_impls, obstacles, remarks
from .findings import Comparison, Finding, Pair, Policy, Skip, Tally, Timing

_FAILURES = {"fail": "a wrong result", "error": "an error", "crash": "a crash", "timeout": "a hang"}


def compare(base: Stored, head: Stored, policy: Policy) -> Comparison:
    """Each side is a run and its results, as `read_folder` gives them."""
    refusals = list(dict.fromkeys(obstacles(Summary(*base), Summary(*head))))
    if refusals:
        return Comparison(base[0], head[0], refusals)
    return _Comparer(base, head, policy).run()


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
    def __init__(self, base: Stored, head: Stored, policy: Policy) -> None:
        self._base, self._head, self._policy = base[0], head[0], policy
        self._old, self._new = _by_impl(base[1]), _by_impl(head[1])
        self._table = CaseTable(result.case for result in (*head[1], *base[1]))
        self._found = Comparison(base[0], head[0], notes=list(remarks(base[0], head[0])))
        self._triaged: list[Result] = []  # the head's results, without the failures that the base had
        self._gaps: list[str] = []  # what rules out a pass, but leaves a block standing

    def run(self) -> Comparison:
        found = self._found
        for before, after in match_impls(self._base, self._head):
            if after:
                self._implementation(before, after)
            elif before:
                self._gone(before)
        found.groups = group_failures(self._triaged, self._head.impls, self._table)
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
        old, new = self._old[before.name] if before else {}, self._new[after.name]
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
                self._add(kinds.LOST, after.name, f"{kind}_invariant is no longer declared", list(new))
        pairs = [Pair(old[case], result) for case, result in new.items() if case in old]
        compared = [p for p in pairs if p.head.checked and p.base.status in (*FAILED, "pass")]
        if after.named and not any(result.checked for result in new.values()):
            example = next((r.diagnosis or r.reason or r.status for r in new.values()), "it has no cases")
            self._gaps.append(f"Nothing was checked for {after.label} in the head: {example}")
        self._found.notes += _not_compared(after.name, compared)
        ratio = self._accuracy(after.name, pairs)
        self._found.tallies.append(Tally(after.name, len(compared), ratio))
        self._found.passed += [(after.name, case) for case, r in new.items() if r.status == "pass"]
        if self._policy.same_bits:
            self._bits(after.name, pairs)
        self._speed(after.name, pairs)

    def _gone(self, before: ImplInfo) -> None:
        if cases := [case for case, result in self._old[before.name].items() if any(changes(result, None))]:
            self._add(kinds.LOST, before.name, "the implementation is gone", cases)

    def _unavailable(self, before: ImplInfo | None, after: ImplInfo) -> None:
        if before and before.unavailable:
            if after.named:
                self._gaps.append(f"{after.name} can run on neither side: {after.unavailable}")
        elif before or after.named:
            cases = list(self._new[after.name])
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
        for (kind, text), found_for in cases.items():
            ordered = self._smallest_first(list(found_for))
            if kind != kinds.NEW_FAILURE:
                self._add(kind, impl, text, ordered, found_for[ordered[0]].detail)
            elif spread := [case for case in ordered if found_for[case].detail]:
                self._found.notes.append(
                    f"{impl} already failed {plural(len(spread), 'case')}, and now fails more checks there: "
                    f"{found_for[spread[0]].detail} on {spread[0]}."
                )

    def _new_failures(self) -> Iterator[Finding]:
        for group in self._found.groups:
            example, condition = group.example, group.condition
            yield Finding(
                kinds.NEW_FAILURE,
                group.impl,
                _FAILURES[group.kind.status],
                list(dict.fromkeys(result.case for result in (example, *group.results))),
                detail=group.headline,
                when=str(condition) if condition.narrows else "",
                command=replay_command(self._head, example),
            )

    def _accuracy(self, impl: str, pairs: Sequence[Pair]) -> float | None:
        least = self._policy.max_error_growth
        allowed = f"{least * 100:g}"
        samples = {output: accuracy.samples(pairs, output, least) for output in accuracy.OUTPUTS}
        for output, found in samples.items():
            for growth in accuracy.growths(found, least):
                what = "RMS error" if output is accuracy.OUT else f"{output.title}'s RMS error"
                text = f"{what} grew by {growth.ratio - 1:,.0%} inside the bound, and {allowed}% is allowed"
                detail = "the head declares `numerics`, and the gate measures from the exact reference"
                command = replay_command(self._head, self._new[impl][growth.cases[0]])
                finding = Finding(kinds.LESS_ACCURATE, impl, text, growth.cases, detail * growth.declared)
                self._found.findings.append(replace(finding, when=growth.when, command=command))
        return accuracy.overall(samples[accuracy.OUT])

    def _bits(self, impl: str, pairs: Sequence[Pair]) -> None:
        if cases := [h.case for b, h in pairs if b.digest and h.digest and b.digest != h.digest]:
            text = "--same-bits, and the output, the LSE or a gradient differs"
            self._add(kinds.OTHER_BITS, impl, text, cases)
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
        timings = []
        for case, base, head in timed:
            verdict, ratio = statistics.compare(base, head, self._policy.max_slowdown)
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
                self._found.findings.append(Finding(kind, impl, text, [timing.case for timing in chosen]))
        if noisy := [timing.case for timing in timings if timing.verdict == "noisy"]:
            self._gaps.append(
                f"The timings of {impl} are too noisy to rule out a slowdown on {plural(len(noisy), 'case')},"
                f" such as {noisy[0]}. Time them on an idle machine, or raise --max-slowdown."
            )

    def _smallest_first(self, cases: Sequence[str]) -> list[str]:
        return sorted(cases, key=lambda case: (self._table.work[self._table.rows[case]], case))

    def _add(self, kind: str, impl: str, text: str, cases: Sequence[str], detail: str = "") -> None:
        finding = Finding(kind, impl, text, self._smallest_first(cases), detail)
        if kind in (kinds.LOST, kinds.OTHER_BITS, kinds.FIXED):
            others = (case for case, result in self._new.get(impl, {}).items() if result.status == "pass")
            condition, _ = separate(self._table, self._table.select(cases), self._table.select(others))
            if condition.exact and not condition.tentative and condition.text != "true":
                finding = replace(finding, when=condition.text)
        if kind in kinds.BLOCKING and cases and (example := self._new.get(impl, {}).get(finding.cases[0])):
            finding = replace(finding, command=replay_command(self._head, example))
        self._found.findings.append(finding)
