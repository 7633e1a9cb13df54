"""What it means for two results to fail the same way."""

import math
import re
from dataclasses import dataclass

from ...adapter.declaration import GRADIENTS
from ...results.records import Result

UNEXPLAINED = "unexplained"
# The symptoms that are finite numbers beyond their bounds.
NUMBERS = ("output", "lse", "gradient")
# These causes are observed, and not inferred from the numbers, so each is a symptom of its own.
_OBSERVED = ("nan_lost", "not_refused", "spare_rows")
# The words by which each breach of the contract and each fault of form is told from the others.
_BREACH = re.compile(
    "changed its input|wrote outside|left unwritten|wrote past the end|changed between|of another form"
    "|has other bits"
)
_FORM = re.compile("NaN or infinity|must be exactly 0|has shape|has dtype|has device|not a tensor")
_GRADIENT = re.compile(r"\b(d[QKV]|the sinks' gradient)\b")
_PLACE = re.compile(r" \([^()]+, line \d+\)$")
# What a message says about the sizes and dtypes of one case.
_PARTICULARS = re.compile(r"0x[0-9a-f]+|\d+(\.\d+)?(e[-+]?\d+)?|\b(b?float|bf|fp)\d+(_e\dm\d\w*)?|half", re.I)
# A gross error of unknown cause does not shrink to a marginal one, which is likely another fault.
_GROSS, _MARGINAL = 20, 4


@dataclass(frozen=True)
class Way:
    status: str
    symptom: str
    cause: str
    ratio: float
    gradients: frozenset[str]  # the wrong ones, if nothing else is wrong

    @classmethod
    def of(cls, result: Result) -> "Way":
        ratios = {check: math.inf if ratio is None else ratio for check, ratio in result.ratios.items()}
        symptom, wrong = _symptom(result), frozenset[str]()
        backward = symptom == "gradient"
        if backward:
            wrong = frozenset(result.failed_checks)
            if not_finite := frozenset(name for name in wrong if ratios.get(name) == math.inf):
                symptom, wrong = "NaN or infinity in a gradient", not_finite
        worst = max((x for check, x in ratios.items() if (check in GRADIENTS) == backward), default=math.inf)
        return cls(result.status, symptom, result.cause or UNEXPLAINED, worst, wrong)

    def resembles(self, other: "Way") -> bool:
        """The same symptom, whatever the cause."""
        shared = not (self.gradients and self.gradients.isdisjoint(other.gradients))
        return (self.status, self.symptom) == (other.status, other.symptom) and shared

    def covers(self, other: "Way") -> bool:
        if not self.resembles(other) or self.cause != other.cause:
            return False
        vague = self.cause == UNEXPLAINED and self.symptom in NUMBERS
        return not (vague and self.ratio >= _GROSS and other.ratio < _MARGINAL)


def same_fault(result: Result, found: set[str]) -> bool:
    """Whether the checks and breaches that a script `found` show this wrong result."""
    if "contract" in result.failed_checks:
        return result.cause in found
    return bool(_leading(found) & _leading(set(result.failed_checks)))


def _leading(checks: set[str]) -> set[str]:
    """The failed checks that the others may follow from. An output fails `element` or `bias` by chance."""
    return next((kind for kind in ({"form"}, {"element", "bias"}, {"lse"}) if kind & checks), checks)


def same_message(result: Result, message: str) -> bool:
    """Whether the diagnosis holds this exception's type and message, apart from numbers and dtypes."""
    plain = re.sub(r"\x1b\[[0-9;]*m", "", message).strip()
    return _gist(plain)[:200] in _gist(_PLACE.sub("", result.diagnosis)) + ":"


def _symptom(result: Result) -> str:
    text, checks = result.diagnosis, result.failed_checks
    if result.status == "timeout":
        return text.partition(" after ")[0]
    if result.status != "fail":
        # A GPU reports its faults late, at any line.
        place = _PLACE.search(text) if result.status == "error" else None
        return _gist(_PLACE.sub("", text)) + (place[0] if place else "")
    if result.cause in _OBSERVED:
        return result.cause
    if "contract" in checks:
        return _words(_BREACH, text) or _gist(text)
    if "form" in checks:
        return _words(_FORM, text) or "form"
    forward = [check for check in checks if check not in GRADIENTS]
    return "lse" if forward == ["lse"] else "gradient" if checks and not forward else "output"


def _words(fault: re.Pattern[str], text: str) -> str | None:
    """The fault's words, and the gradient that has it, if one does."""
    for line in text.splitlines():
        if match := fault.search(line):
            return " ".join([match[0], *_GRADIENT.findall(line)[:1]])
    return None


def _gist(message: str) -> str:
    return re.sub(r"#([, ]+#)+", "#", _PARTICULARS.sub("#", message.partition("\n")[0]))
