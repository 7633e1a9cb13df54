"""The sentences that the terminal and the page share."""

from collections.abc import Iterator
from itertools import pairwise

from ...text import first_few, plural
from .accuracy import NOTABLE, Step, drift
from .classify import RECENT, State
from .findings import Finding
from .overview import History
from .runs import DatedRun, Sample
from .series import Series

OPEN = (State.FIRST, State.STILL, State.FLAKY, State.UNPROVEN)  # neither new nor fixed
MEANINGS = {
    State.NEW: "These passed when they were last checked, and fail now.",
    State.FIRST: "No earlier run checked these cases, so the fault may be older than the commit.",
    State.STILL: "These failed before the latest run too.",
    State.FLAKY: "The outcome changed with the same source and environment, or goes back and forth.",
    State.UNPROVEN: "These are no longer reported as failures, but nothing shows that they were fixed.",
    State.FIXED: "These failed when they were last checked, and pass now.",
    State.FIXED_EARLIER: "These have passed since an earlier run.",
}


def title(history: History) -> str:
    if new := history.findings[State.NEW]:
        return f"{plural(len(new), 'new failure')}, in {plural(history.cases(State.NEW), 'case')}"
    if history.runs[-1].followed_by:
        return "NOTHING CHECKED by the latest run"
    if len(history.runs) == 1:
        return "Only one run, so nothing to compare"
    rest = [
        f"{plural(history.cases(state), 'case')} {state.value.lower()}"
        for state in OPEN
        if history.findings[state]
    ]
    return "No new failures" + (f"; {', '.join(rest)}" if rest else "")


def time(run: DatedRun | Sample) -> str:
    return f"{run.started:%Y-%m-%d %H:%M}"


def commit(sample: Sample) -> str:
    return sample.commit and sample.commit[:8] + "-dirty" * bool(sample.info.dirty)


def place(sample: Sample) -> str:
    return f"run {sample.number} ({', '.join(filter(None, [time(sample), commit(sample)]))})"


def milestones(finding: Finding) -> Iterator[tuple[str, Sample, str]]:
    """Yield a label, a run, and a case of the finding that shows it there."""
    verdict, case = finding.verdict, finding.example.case
    oldest = min(finding.verdicts, key=lambda each: (finding.verdicts[each].began.number, each != case))
    first = finding.verdicts[oldest]
    if first.passed:
        yield "Last passed", first.passed, oldest
    yield "Began" if first.passed else "First seen", first.began, oldest
    if verdict.state in (State.FLAKY, State.UNPROVEN) and verdict.failed is not first.began:
        yield "Last failed", verdict.failed, case
    if verdict.mended and verdict.state is not State.UNPROVEN:
        yield "Fixed", verdict.mended, case


def remarks(finding: Finding) -> Iterator[str]:
    """Yield what a reader should know before blaming or thanking a commit."""
    verdict, series = finding.verdict, finding.series
    if verdict.state is State.FLAKY:
        yield _why_flaky(finding)
    elif verdict.state is State.UNPROVEN:
        known = verdict.failed.statuses[finding.example.case] == "known" and finding.example.reason
        yield verdict.reason[0].upper() + verdict.reason[1:] + (f": {known}" if known else ".")
    elif verdict.mended:
        yield from _what_changed(series, verdict.failed, verdict.mended)
    else:
        if verdict.passed:
            yield from _what_changed(series, verdict.passed, verdict.began)
        if finding.bisect and any(each and each.info.dirty for each in (verdict.passed, verdict.began)):
            yield "There were uncommitted changes, which bisect does not test."
        yield from _earlier_failures(finding)


def _why_flaky(finding: Finding) -> str:
    if not (flip := finding.verdict.unprovoked):
        return f"The example goes back and forth in its last {RECENT} results."
    passed, failed = flip[::-1] if finding.example.case in flip[0].failures else flip
    outcomes = f"The example passed in run {passed.number} and failed in run {failed.number}"
    if all(each.commit and not each.info.dirty for each in flip):
        return f"{outcomes}, with the same commit and environment."
    return (
        f"{outcomes}, with the same loaded files and environment. With no clean commit to compare, "
        "an edit elsewhere, as in a header, would look the same."
    )


def _what_changed(series: Series, old: Sample, new: Sample) -> Iterator[str]:
    change = series.change(old, new)
    if change.environment:
        also = "also " * (change.edited or change.commit)
        alone = "" if also else " The source did not."
        yield f"The environment {also}changed: {first_few(change.environment, 6)}.{alone}"
    if change.commit and not change.edited:
        yield "The commit changed, but no file that the kernel was seen to load did."


def _earlier_failures(finding: Finding) -> Iterator[str]:
    verdict, example = finding.verdict, finding.example
    if relapses := sum(each.relapse for each in finding.verdicts.values()):
        yield f"{plural(relapses, 'case')} had failed before, and then passed."
    was = verdict.began.failures[example.case]
    if (was.status, was.cause) != (example.status, example.cause):
        yield f"In run {verdict.began.number} the example failed in another way: {was.headline or was.status}"
    if not verdict.passed and example.cause == finding.group.kind.cause not in ("", "unexplained"):
        start = min(each.began.number for each in finding.verdicts.values())
        for sample in finding.series.samples:
            if sample.number < start and any(r.cause == example.cause for r in sample.failures.values()):
                yield f"Other cases failed with this cause as early as {place(sample)}."
                break


def times(ratio: float) -> str:
    return f"{ratio:.2f}×" if 0.1 <= ratio < 100 else f"{ratio:.3g}×"  # noqa: RUF001


def step_text(step: Step) -> str:
    if not step.base:
        return "shares no passing case with an earlier run"
    shared = plural(step.shared, "shared case")
    return f"RMS error {times(step.ratio)} that of run {step.base.number}, over {shared}"


def drift_text(steps: list[Step]) -> str:
    first, last = drift(steps)
    return f"RMS error in run {last.sample.number} is {times(last.level)} that of run {first.sample.number}"


def losses(history: History) -> Iterator[str]:
    """Yield each loss of accuracy in the latest runs, and each that built up in small steps."""
    for series, steps in history.accuracy.items():
        for step in steps:
            if step.ratio >= NOTABLE and step.sample in series.latest:
                yield f"{series.label} lost accuracy in {place(step.sample)}: {step_text(step)}."
        gradual = any(step.base for step in steps) and not any(step.notable for step in steps)
        if gradual and drift(steps)[1].level >= NOTABLE:
            yield f"{series.label} lost accuracy in small steps: its {drift_text(steps)}."


def run_changes(history: History, run: DatedRun) -> list[str]:
    """Return how its environment and suites differ from the previous run of each of its implementations."""
    changes: dict[str, None] = {}
    for series in history.series:
        for old, new in pairwise(each for each in series.samples if each.checked):
            if new.number == run.number:
                found = series.change(old, new).environment
                changes |= {f"{series.label} {x}" if x.startswith("version") else x: None for x in found}
    return list(changes)


def warnings(history: History) -> Iterator[str]:
    """Yield the reasons for which the latest runs may show fewer failures than there are."""
    for path in history.runs[-1].followed_by:
        yield f"{path} is later than every run shown, and is left out: {history.left_out[path]}"
    latest = {sample.number for series in history.series for sample in series.latest}
    for run in history.runs:
        if run.unfinished and run.number in latest:
            yield f"Run {run.number} is unfinished: {run.unfinished}."
    for series in history.series:
        last = series.samples[-1]
        if not series.latest:
            yield f"{series.label} has not run since {place(last)}."
        elif last.info.unavailable:
            yield f"{series.label} is unavailable in run {last.number}: {last.info.unavailable}"
        elif before := [each for each in series.samples[:-1] if each.checked and each.suites == last.suites]:
            skipped = (case for case, status in last.statuses.items() if status == "unsupported")
            if lost := sum(before[-1].statuses.get(case) == "pass" for case in skipped):
                cases = plural(lost, "case")
                yield f"{series.label} now skips {cases} that passed in run {before[-1].number}."


def commits(run: DatedRun) -> list[str]:
    return list(dict.fromkeys(commit(sample) for sample in run.samples if sample.commit))
