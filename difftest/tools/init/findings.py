"""What is known of a kernel so far, and how the result of one more case adds to it."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ...errors import UsageError
from ...results.records import Result
from ...spec.case import Case
from .conventions import closest
from .trials import Options, Trials, is_refusal, is_right

# After this many failures, a further one is taken for a bug too, and no other convention is tried on it.
_MOST_SEARCHED = 3


class Limit(NamedTuple):
    """One branch of `supports`. The text that is printed is the text that is evaluated."""

    condition: str  # a Python expression in `case`, true for those that it does not take
    reason: str

    def excludes(self, case: Case) -> bool:
        return bool(eval(self.condition, {"case": case}))


class Bug(NamedTuple):
    topic: str
    case: Case
    options: Options  # under which it failed
    status: str
    device: str | None = None  # if not the one in use


@dataclass
class Findings:
    trials: Trials
    base: Case  # every other case is a change to this one
    options: Options
    limits: list[Limit] = field(default_factory=list)
    refusals: list[Result] = field(default_factory=list)  # those that gave a limit
    bugs: list[Bug] = field(default_factory=list)
    passed: list[Case] = field(default_factory=list)
    seen: dict[str, str] = field(default_factory=dict)  # for each topic, what to tell the user
    top_left: bool = False  # its masks have only that alignment
    needs_dense: bool = False  # it refuses other strides

    def changed(self, **changes: Any) -> Case | None:
        """The base case with these fields, or None if that is no case, or is beyond a known limit."""
        changes.setdefault("top_left", self.top_left)
        try:
            case = replace(self.base, **changes)
        except UsageError:
            return None
        return None if self.excludes(case) else case

    def excludes(self, case: Case) -> bool:
        return any(limit.excludes(case) for limit in self.limits)

    def run(self, case: Case) -> Result:
        """The result, after adopting any convention that makes it right. No failure is recorded."""
        if sum(bug.status == "fail" for bug in self.bugs) < _MOST_SEARCHED:
            fitted = closest(self.trials, case, self.options, self.passed)
            if is_right(self.trials.run(case, fitted)):
                self.options = fitted
        result = self.trials.run(case, self.options)
        if is_right(result) and case not in self.passed:
            self.passed.append(case)
        return result

    def check(self, topic: str, case: Case) -> Result:
        """As `run`, but what is neither right nor a refusal is recorded as a bug."""
        result = self.run(case)
        if not (is_right(result) or is_refusal(result)):
            self.add_bug(topic, case, result)
        return result

    def add_bug(self, topic: str, case: Case, result: Result, options: Options | None = None) -> None:
        if all(bug.case != case for bug in self.bugs):
            self.bugs.append(Bug(topic, case, options or self.options, result.status))

    def add_limit(self, limit: Limit, refusal: Result) -> None:
        self.limits.append(limit)
        self.refusals.append(refusal)


def why(result: Result) -> str:
    """The first line of what a kernel said, or of what happened to it."""
    return result.headline or result.reason


def gist(result: Result) -> str:
    """What a refusal shares with the same one on another case."""
    return result.failures[0].gist if result.failures else result.reason.rstrip("0123456789")
