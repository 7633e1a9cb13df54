"""Why results were skipped, and what would get them checked."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ..results.summary import Summary
from .figures import Reason, reasons

_DECLARE = "If the kernel can, {} in its @difftest.implementation."
# The first pattern that matches the start of a stored reason applies. Most are from adapter/support.py.
_REMEDIES = {
    r"has no `\w+` parameter, though": "Rename that parameter: difftest passes only the keywords it knows.",
    r"has no `\w+` parameter": "If the kernel has the feature, add that keyword to the function.",
    r"does not take (bf|fp)\w+$": _DECLARE.format("list the dtype in `dtypes`"),
    r"does not take kv_format own$": "These cases are for a kernel with a `difftest.KVFormat` of its own.",
    r"streams and CUDA graphs need a GPU": "Run it on a GPU.",
    r"does not take kv_format|takes only a quantised cache$": _DECLARE.format(
        "list the format in `kv_formats`, or None for a plain cache,"
    ),
    r"does not take head dim \d+$": _DECLARE.format("list the size in `head_dims`"),
    r"does not declare \w+=True$": _DECLARE.format("set that option"),
    r"takes only contiguous tensors$": _DECLARE.format("follow strides and drop `contiguous=True`"),
    r"takes only cases with `": "It lists that keyword in `requires`. The suite `auto` has only such cases.",
    r"is not deterministic": "Make it give the same bits each time, and drop `deterministic=False`.",
    r"checking it needs about": "Use fewer workers (-n), or a device with more memory.",
    r"an output of zeros would pass": "Use the pattern `needles` or `beacons`, fewer keys or smaller logits.",
    r"built for ": "Run it without --compile-only, on a GPU.",
}
_OWN_LIMIT = "The adapter states this, in `supports` or by a NotImplementedError. Lift it there."
_LAST_NUMBER = re.compile(r"(.{0,300} )(\d+)((?:[ ,]\D*)?)")


class Skips(NamedTuple):
    """The reasons of one implementation that share a remedy."""

    impl: str
    remedy: str
    reasons: list[Reason]

    @property
    def cases(self) -> int:
        return sum(reason.cases for reason in self.reasons)


def remedy(reason: str) -> str:
    return next((text for pattern, text in _REMEDIES.items() if re.match(pattern, reason)), _OWN_LIMIT)


def _joined(found: list[Reason]) -> Iterator[Reason]:
    """Reasons that differ only in their last number become one: "does not take head dim 24/40/72"."""
    alike: dict[tuple[str, ...], dict[str, Reason]] = defaultdict(dict)
    for reason in found:
        match = _LAST_NUMBER.fullmatch(reason.text)
        before, number, after = match.groups() if match else (reason.text, "", "")
        alike[reason.status, before, after][number] = reason
    for (_, before, after), by_number in alike.items():
        numbers = "/".join(sorted(by_number, key=lambda number: (len(number), number)))
        cases = sum(reason.cases for reason in by_number.values())
        yield next(iter(by_number.values()))._replace(text=before + numbers + after, cases=cases)


def skips(summary: Summary) -> list[Skips]:
    """In the order of the implementations, and then the commonest first."""
    found: dict[tuple[str, str], list[Reason]] = defaultdict(list)
    for reason in reasons(summary, "unsupported", "inconclusive", "compiled"):
        found[reason.impl, remedy(reason.text)].append(reason)
    order = {info.name: number for number, info in enumerate(summary.run.impls)}
    rows = (Skips(*key, sorted(_joined(each), key=lambda x: -x.cases)) for key, each in found.items())
    return sorted(rows, key=lambda row: (order[row.impl], -row.cases))
