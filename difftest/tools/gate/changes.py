"""What it means that one case had this result before, and has that one now."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from ...adapter.declaration import GRADIENTS
from ...results.records import FAILING, Result
from .accuracy import OF_EACH_ROW, OUT, OUTPUTS, Output, metric_prefix
from .findings import FIXED, GAINED, LOST, NEW_FAILURE, OLD_FAILURE, WORSE, Pair

FAILED = (*FAILING, "known")
MISSING = "missing from the head's run"
_RAN = (*FAILED, "pass", "inconclusive")
_UNCHECKED = {
    "unsupported": "now unsupported",
    "unavailable": "now unavailable",
    "inconclusive": "now inconclusive",
    "compiled": "now only compiled",
}
_OUTPUT_CHECKS = frozenset(OUT.checks)
_ROW_CHECKS = frozenset(check for output in OF_EACH_ROW for check in output.checks)
# How many times a wrong output's RMS error, and its error/bound, may grow. The worst element
# moves more by chance.
_MOST_RMS, _MOST_RATIO = 2.0, 4.0
# A result's cause is its first breach of the contract, and these are looked for first, in this order.
_BREACHES = ("protocol", "stray_write", "unwritten", "race")


class Change(NamedTuple):
    kind: str
    text: str
    detail: str = ""
    output: Output | None = None  # the one that got worse, or is gone


def changes(base: Result | None, head: Result | None, allowed: float = 0.0) -> Iterator[Change]:
    """`allowed` is --max-error-growth, as a fraction."""
    before = base.status if base else "missing"
    if head is None:
        if before in (*_RAN, "compiled"):
            yield Change(LOST, MISSING)
    elif head.status in _UNCHECKED:
        advanced = (before, head.status) == ("compiled", "inconclusive")
        if before in (*_RAN, "compiled") and before != head.status and not advanced:
            yield Change(LOST, _UNCHECKED[head.status], head.reason)
    elif head.status == "pass":
        if base and before in FAILED:
            yield Change(FIXED, "now passing", base.headline)
        elif before != "pass":
            yield Change(GAINED, "passing, and not checked in the base")
    elif base and before in FAILED and not _worse(base, head):
        old_failure = Change(OLD_FAILURE, "a known failure" if head.status == "known" else "still failing")
        yield next(_further_off(Pair(base, head), 1 + allowed), old_failure)
    elif head.status != "known":
        old = base.failed_checks if base else []
        more_checks = ", ".join(check for check in head.failed_checks if old and check not in old)
        yield Change(NEW_FAILURE, head.status, more_checks)
    elif before == "known":
        yield Change(WORSE, "a known failure now fails in another way", head.headline)
    elif before in _RAN:
        yield Change(LOST, "now listed as a known failure", head.reason)
    else:
        yield Change(GAINED, "a known failure, and not checked in the base", head.reason)
    if base and head and head.checked:
        for output in OF_EACH_ROW:
            if _has(base, output) and not _has(head, output) and (head.metrics or _well_formed(head)):
                yield Change(LOST, f"{output.title} is no longer returned", output=output)
        if base.digest and head.metrics and not head.digest:
            yield Change(LOST, "it now declares deterministic=False, so repeats are no longer compared")
        if base.timing and not head.timing and head.status == "pass":
            yield Change(LOST, "no longer timed")


def _has(result: Result, output: Output) -> bool:
    return output.checks[0] in result.ratios or f"{output.prefix}exact_rms_error" in result.metrics


def _well_formed(result: Result) -> bool:
    return bool(result.ratios) and "form" not in result.failed_checks


def _worse(base: Result, head: Result) -> bool:
    """Of two failures. An old one must not be a cover for a new one."""
    if head.status == "fail" or head.failed_checks:
        old, new = set(base.failed_checks), set(head.failed_checks)
        if not old:
            return base.status == "known"  # What was known is a crash or an error, not a wrong result.
        # The output's checks count as one, since a wrong output fails one or another by chance.
        return (
            ("contract" in new - old)
            or (bool((new - old) & _ROW_CHECKS) and "form" not in old)
            or (bool(new - old & set(GRADIENTS)) and not old & {*_OUTPUT_CHECKS, "lse"})
            or (bool(new & _OUTPUT_CHECKS) and not old & _OUTPUT_CHECKS)
        )
    if base.status == "fail" or base.failed_checks:
        return True
    before, now = (result.known_as or result.status for result in (base, head))
    # The first release did not store whether it was an error, a crash or a hang.
    if "known" in (before, now):
        return re.sub(r"\d+", "", base.headline) != re.sub(r"\d+", "", head.headline)
    return now not in (before, "error")


def _further_off(pair: Pair, allowed: float) -> Iterator[Change]:
    """The ways in which a result that is wrong on both sides is much more so in the head."""
    base, head = pair
    if not (base.failed_checks and head.failed_checks):
        return
    if "contract" in head.failed_checks and head.cause in _BREACHES:
        earlier = _BREACHES[: _BREACHES.index(base.cause)] if base.cause in _BREACHES else _BREACHES
        if base.cause and head.cause in earlier:
            yield Change(WORSE, "it breaks the contract in a new way", head.headline)
    if base.metrics and not head.metrics:
        yield Change(WORSE, "it no longer returns anything that can be measured", head.headline)
    if base.cause == "race":  # Its size differs from run to run.
        return
    for output in (each for each in OUTPUTS if set(each.checks) & set(head.failed_checks)):
        key = f"{metric_prefix(pair, output)}rms_error"
        errors = [_figure(result.metrics, key) for result in pair]
        ratios = [_figure(result.ratios, *output.checks) for result in pair]
        old, new = (result.metrics.get(f"{output.prefix}nonfinite") or 0 for result in pair)
        counted = "exact_" in key
        if new > _MOST_RMS * old if counted else errors[0] < errors[1] == math.inf:
            detail = f"{old:,.0f} elements in the base, and {new:,.0f} in the head" * counted
            yield Change(WORSE, f"{output.title} has {'more ' * bool(old)}NaN or infinity", detail, output)
        # A NaN that became a number brings its error with it.
        if counted and new < old:
            continue
        for what, (before, now), least, most in (
            ("RMS error", errors, 0, _MOST_RMS),
            ("error/bound", ratios, 1, _MOST_RATIO),
        ):
            if now > max(before, least) * max(most, allowed):
                detail = f"its {what} went from {before:.3g} to {now:.3g}"
                yield Change(WORSE, f"{output.title} is much further off", detail, output)


def _figure(figures: dict[str, float | None], *keys: str) -> float:
    """The largest of these. Null is infinite. With none it is NaN, for which no comparison holds."""
    found = (figures[key] for key in keys if key in figures)
    return max((math.inf if x is None else x for x in found), default=math.nan)
