"""What it means for two results to fail the same way."""

import math
import re
from dataclasses import dataclass

from ..results.records import Result

UNEXPLAINED = "unexplained"
# The words by which each breach of the contract and each fault of form is told from the others.
_BREACH = re.compile(
    "changed its input|wrote outside|left unwritten|wrote past the end|changed between|of another form"
    "|has other bits"
)
_FORM = re.compile("NaN or infinity|must be exactly 0|has shape|has dtype|has device|not a tensor")
_PLACE = re.compile(r" \([^()]+, line \d+\)$")
# What a message says about the sizes and dtypes of one case.
_PARTICULARS = re.compile(r"0x[0-9a-f]+|\d+(\.\d+)?(e[-+]?\d+)?|\b(b?float|bf|fp)\d+|half", re.I)
# A gross error of unknown cause does not shrink to a marginal one, which is likely another fault.
_GROSS, _MARGINAL = 20, 4


@dataclass(frozen=True)
class Way:
    status: str
    symptom: str
    cause: str
    ratio: float

    @classmethod
    def of(cls, result: Result) -> "Way":
        ratios = (math.inf if ratio is None else ratio for ratio in result.ratios.values())
        return cls(
            result.status, _symptom(result), result.cause or UNEXPLAINED, max(ratios, default=math.inf)
        )

    def resembles(self, other: "Way") -> bool:
        """The same symptom, whatever the cause."""
        return (self.status, self.symptom) == (other.status, other.symptom)

    def covers(self, other: "Way") -> bool:
        if not self.resembles(other) or self.cause != other.cause:
            return False
        vague = self.cause == UNEXPLAINED and self.symptom in ("output", "lse")
        return not (vague and self.ratio >= _GROSS and other.ratio < _MARGINAL)


def _symptom(result: Result) -> str:
    text, checks = result.diagnosis, result.failed_checks
    if result.status == "timeout":
        return text.partition(" after ")[0]
    if result.status != "fail":
        # A GPU reports its faults late, at any line.
        place = _PLACE.search(text) if result.status == "error" else None
        return _gist(_PLACE.sub("", text)) + (place[0] if place else "")
    if "contract" in checks:
        return match[0] if (match := _BREACH.search(text)) else _gist(text)
    if "form" in checks:
        return match[0] if (match := _FORM.search(text)) else "form"
    return "lse" if checks == ["lse"] else "output"


def _gist(message: str) -> str:
    return re.sub(r"#([, ]+#)+", "#", _PARTICULARS.sub("#", message.partition("\n")[0]))
