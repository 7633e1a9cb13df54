"""What it means for two results to fail the same way."""

import math
from dataclasses import dataclass

from ...adapter.declaration import GRADIENTS
from ...results.failures import OF_EACH_ROW, Code
from ...results.records import UNEXPLAINED, Result

# The symptoms that are finite numbers beyond their bounds.
NUMBERS = ("output", *OF_EACH_ROW, "gradient")
# These causes are observed, and not inferred from the numbers, so each is a symptom of its own.
_OBSERVED = ("nan_lost", "not_refused", "spare_rows")
# A gross error of unknown cause does not shrink to a marginal one, which is likely another fault.
_GROSS, _MARGINAL = 20, 4


@dataclass(frozen=True)
class FailureSignature:
    status: str
    symptom: str
    cause: str
    ratio: float
    gradients: frozenset[str]  # the wrong ones, if nothing else is wrong

    @classmethod
    def of(cls, result: Result) -> "FailureSignature":
        ratios = {check: math.inf if ratio is None else ratio for check, ratio in result.ratios.items()}
        symptom, wrong = _symptom(result), frozenset[str]()
        backward = symptom == "gradient"
        if backward:
            wrong = frozenset(result.failed_checks)
            if not_finite := frozenset(name for name in wrong if ratios.get(name) == math.inf):
                symptom, wrong = "NaN or infinity in a gradient", not_finite
        worst = max((x for check, x in ratios.items() if (check in GRADIENTS) == backward), default=math.inf)
        return cls(result.status, symptom, result.cause or UNEXPLAINED, worst, wrong)

    def resembles(self, other: "FailureSignature") -> bool:
        """The same symptom, whatever the cause."""
        shared = not (self.gradients and self.gradients.isdisjoint(other.gradients))
        alike = self.symptom == other.symptom or not (self.symptom and other.symptom)
        return self.status == other.status and alike and shared

    def covers(self, other: "FailureSignature") -> bool:
        if not self.resembles(other) or self.cause != other.cause:
            return False
        vague = self.cause == UNEXPLAINED and self.symptom in NUMBERS
        return not (vague and self.ratio >= _GROSS and other.ratio < _MARGINAL)


def _symptom(result: Result) -> str:
    """Empty for a result of the first release, which stored no codes."""
    if not result.failures:
        return ""
    first, checks = result.failures[0], result.failed_checks
    if result.status != "fail":
        # A GPU reports its faults late, at any line.
        return first.gist + f" {first.data.get('place')}" * (first.code == Code.EXCEPTION)
    if result.cause in _OBSERVED:
        return result.cause
    if {"contract", "form"} & set(checks):
        return first.gist + f" {first.tensor}" * (first.tensor in GRADIENTS)
    forward = [check for check in checks if check not in GRADIENTS]
    if forward and set(forward) <= set(OF_EACH_ROW):
        return min(forward, key=OF_EACH_ROW.index)
    return "gradient" if checks and not forward else "output"
