"""What it means that one case had this result before, and has that one now."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from ..adapter.declaration import GRADIENTS
from ..results.records import CHECKED, FAILING, Result
from .findings import FIXED, GAINED, LOST, NEW_FAILURE, OLD_FAILURE

FAILED = (*FAILING, "known")
_RAN = (*FAILED, "pass", "inconclusive")
_UNCHECKED = {
    "unsupported": "now unsupported",
    "unavailable": "now unavailable",
    "inconclusive": "now inconclusive",
    "compiled": "now only compiled",
}
_OUTPUT_CHECKS = frozenset(("form", "element", "bias"))


class Change(NamedTuple):
    kind: str
    text: str
    detail: str = ""


def changes(base: Result | None, head: Result | None) -> Iterator[Change]:
    before = base.status if base else "missing"
    if head is None:
        if before in (*_RAN, "compiled"):
            yield Change(LOST, "missing from the head's run")
    elif head.status in _UNCHECKED:
        if before in (*_RAN, "compiled") and before != head.status and not _advanced(before, head.status):
            yield Change(LOST, _UNCHECKED[head.status], head.reason)
    elif head.status == "pass":
        if base and before in FAILED:
            yield Change(FIXED, "now passing", headline(base))
        elif before != "pass":
            yield Change(GAINED, "passing, and not checked in the base")
    elif base and before in FAILED and not _worse(base, head):
        yield Change(OLD_FAILURE, "in the ledger" if head.status == "known" else "still failing")
    elif head.status != "known":
        old = base.failed_checks if base else []
        yield Change(
            NEW_FAILURE, head.status, ", ".join(x for x in head.failed_checks if old and x not in old)
        )
    elif before in _RAN:
        yield Change(LOST, "moved to the ledger", head.reason)
    else:
        yield Change(GAINED, "in the ledger, and not checked in the base", head.reason)
    if base and head and head.status in CHECKED and "form" not in head.failed_checks:
        if "lse" in base.ratios and "lse" not in head.ratios and head.ratios:
            yield Change(LOST, "the LSE is no longer returned")
        if base.timing and not head.timing and head.status == "pass":
            yield Change(LOST, "no longer timed")


def headline(result: Result) -> str:
    return result.diagnosis.partition("\n")[0]


def _advanced(before: str, now: str) -> bool:
    return (before, now) == ("compiled", "inconclusive")


def _worse(base: Result, head: Result) -> bool:
    """Of two failures. An old one must not be a cover for a new one."""
    if head.status == "fail" or head.failed_checks:
        old, new = set(base.failed_checks), set(head.failed_checks)
        if not old:
            return base.status == "known"  # The ledger excused a crash or an error, not a wrong result.
        # The output's checks count as one, since a wrong output fails one or another by chance.
        return (
            ("contract" in new - old)
            or ("lse" in new - old and "form" not in old)
            or (bool(new - old & set(GRADIENTS)) and not old & {*_OUTPUT_CHECKS, "lse"})
            or (bool(new & _OUTPUT_CHECKS) and not old & _OUTPUT_CHECKS)
        )
    if base.status == "fail" or base.failed_checks:
        return True
    if "known" in (base.status, head.status):  # It hides whether that was an error, a crash or a hang.
        return re.sub(r"\d+", "", headline(base)) != re.sub(r"\d+", "", headline(head))
    return head.status not in (base.status, "error")
