"""Decides from one case's results over time whether its failure is new, flaky, fixed and so on."""

from collections.abc import Iterator
from enum import Enum
from itertools import pairwise
from typing import NamedTuple

from .runs import CONCLUSIVE, Sample
from .series import Series

RECENT = 10  # Flakiness is judged on this many of a case's last results.
_STEADY = 5  # After this many failures in a row, a case is failing, however flaky it once was.
# Breaking a case and mending it makes two flips. This many with one cause are flaky; it takes one more if
# the kernel was edited at each, and twice as many with various causes.
_LEAST_FLIPS = 3

Flip = tuple[Sample, Sample]  # consecutive results of a case, of which one is a pass


class State(Enum):
    """The values are the headings, in the order in which they are shown."""

    NEW = "New"
    FIRST = "Failing on first check"
    STILL = "Still failing"
    FLAKY = "Flaky"
    UNPROVEN = "Not shown fixed"
    FIXED = "Fixed"
    FIXED_EARLIER = "Fixed earlier"


class Verdict(NamedTuple):
    state: State
    passed: Sample | None  # the last pass before `began`
    began: Sample  # the first of its last unbroken row of failures; if flaky, its first failure
    failed: Sample  # its last failure
    mended: Sample | None = None  # the first pass after `failed`
    reason: str = ""  # why it is not shown fixed
    unprovoked: Flip | None = None  # of a flaky case: a change of outcome when nothing else changed
    relapse: bool = False  # whether it also failed before `passed`


def classify(series: Series) -> Iterator[tuple[str, Verdict]]:
    """Yield a verdict for each case that ever failed, except those that were always known failures."""
    for case in dict.fromkeys(case for sample in series.samples for case in sample.failures):
        checks = [sample for sample in series.samples if sample.statuses.get(case) in CONCLUSIVE]
        if any(sample.statuses[case] != "known" for sample in checks):
            yield case, _verdict(series, case, checks)


def _verdict(series: Series, case: str, checks: list[Sample]) -> Verdict:
    """`checks` are the runs in which it passed or failed. A run that skipped it tells nothing."""
    wrong = [case in sample.failures for sample in checks]
    end = len(wrong) - wrong[::-1].index(True)
    start = end - 1
    while start and wrong[start - 1]:
        start -= 1
    passed, began, failed = checks[start - 1] if start else None, checks[start], checks[end - 1]
    mended = checks[end] if checks[end:] else None
    verdict = Verdict(State.UNPROVEN, passed, began, failed, mended, relapse=any(wrong[:start]))

    if not mended and failed.statuses[case] == "known":
        return verdict._replace(reason="now a known failure")
    if mended or end - start < _STEADY:
        recent = pairwise(checks[-RECENT:])
        flips = [(a, b) for a, b in recent if (case in a.failures) != (case in b.failures)]
        # A rare failure with another cause must not excuse a regression.
        alike = [flip for flip in flips if _causes(case, *flip) <= _causes(case, began, failed)]
        # A failure that went away by itself is not fixed, however long ago that was.
        suspects = [*alike, (failed, mended)] if mended else alike
        unprovoked = next((flip for flip in suspects if series.change(*flip).nothing), None)
        edits_explain = all(series.change(*flip).edited for flip in alike)
        if unprovoked or len(alike) >= _LEAST_FLIPS + edits_explain or len(flips) >= 2 * _LEAST_FLIPS:
            return Verdict(State.FLAKY, None, checks[wrong.index(True)], failed, unprovoked=unprovoked)
    if mended:
        proof = next((each for each in checks[end:] if each.hardware == failed.hardware), None)
        if not proof:
            return verdict._replace(
                reason=f"failed on {failed.hardware}, and has passed only on other hardware"
            )
        state = State.FIXED if proof in series.latest else State.FIXED_EARLIER
        return verdict._replace(state=state, mended=proof)
    if failed not in series.latest:
        return verdict._replace(reason=_why_unchecked(series, case))
    if began not in series.latest:
        return verdict._replace(state=State.STILL)
    return verdict._replace(state=State.NEW if passed else State.FIRST)


def _causes(case: str, *samples: Sample) -> set[tuple[str, str]]:
    results = (sample.failures[case] for sample in samples if case in sample.failures)
    return {(result.status, result.cause) for result in results}


def _why_unchecked(series: Series, case: str) -> str:
    if not series.latest:
        return "the implementation is no longer run"
    status = next((each.statuses[case] for each in reversed(series.latest) if case in each.statuses), "")
    if status == "unavailable" or series.latest[-1].info.unavailable:
        return "the implementation is now unavailable"
    words = {
        "unsupported": "now skipped",
        "inconclusive": "now inconclusive",
        "compiled": "now only compiled",
    }
    return words.get(status, "not run in the latest run")
