"""Searches the options of the decorator that change what the right answer is."""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any

from ...adapter.declaration import Declaration, implementation
from ...adapter.overrides import IGNORES_TOP_LEFT
from ...errors import UsageError
from ...oracle.numerics import BOUNDED_NUMERICS, EXACT_NUMERICS
from ...results.records import Result
from ...spec.case import Case
from .trials import Options, Trials, is_right

LAYOUTS = ("bhsd", "bshd")
# The wrong value of one of these gives a gross error, so each can be found while others are still wrong.
# Each has the check that it then fails, and its values.
_GROSS: dict[str, tuple[str, tuple[object, ...]]] = {
    "max_logits": ("form", (False, True)),
    "lse_base": ("lse", (math.e, 2, 10)),
    "normalized": ("element", (True, False)),
    "lse_sink": ("lse", (True, False)),
    "empty_lse": ("lse", (-math.inf, math.inf)),
}
SEARCHED = ("layout", *_GROSS, "deterministic", "undefined_empty_rows", "numerics")
_MOST_NUMERICS = 3  # at once
_MOST_ROUNDING = 100  # error/bound
_CLEARLY_BETTER = math.log(8)
_NOT_FINITE, WRONG_FORM = 1e30, 1e4


def value_of(options: Options, name: str) -> Any:
    """An option's value, with the default filled in. Several values are a list."""
    value = options.get(name, getattr(Declaration(), name))
    return list(value) if isinstance(value, tuple | frozenset) else value


def distance(result: Result) -> float:
    """How wrong a result is: the sum of log(error/bound) over the checks that it fails."""
    if is_right(result):
        return 0.0
    if result.status != "fail":
        return math.inf
    ratios = [_NOT_FINITE if ratio is None else ratio for ratio in result.ratios.values()]
    return 1 + sum(math.log(max(1, ratio)) for ratio in ratios) if ratios else WRONG_FORM


def closest(trials: Trials, case: Case, options: Options, passed: Sequence[Case] = ()) -> Options:
    """Return options under which the case passes. If there are none, only those change that mend a check.

    A convention holds for every call, so the options must also pass the cases in `passed`.
    """

    def run(candidate: Options) -> Result:
        return trials.run(case, candidate)

    def holds(candidate: Options) -> bool:
        return all(is_right(trials.run(each, candidate)) for each in passed)

    def far(candidate: Options) -> float:
        return distance(run(candidate)) if _is_valid(trials, candidate) else math.inf

    if run(options).status != "fail":
        return options
    fitted = options
    # `normalized` shows in every case, and these two only in some.
    shows = {"normalized": not passed, "lse_sink": case.sinks, "empty_lse": case.has_empty_rows}
    for name, (check, values) in _GROSS.items():
        if shows.get(name, True) and (check in _failing(run(fitted)) or name == "empty_lse"):
            best = min((fitted | {name: x} for x in values if x != value_of(fitted, name)), key=far)
            if (not far(best) or far(best) < far(fitted) - _CLEARLY_BETTER) and holds(best):
                fitted = best
    if not far(fitted):
        return fitted
    for change in _small_forms(case, fitted):
        if not far(change) and holds(change):
            return change
    # In plain noise, no rounding is far beyond the bound.
    if run(fitted).ratios and (case.pattern != "randn" or _worst_ratio(run(fitted)) < _MOST_ROUNDING):
        for group in _small_changes(fitted, run(fitted)):
            passing = [candidate for candidate in group if not far(candidate)]
            for candidate in filter(holds, sorted(passing, key=lambda each: _worst_ratio(run(each)))):
                return candidate
    # A smaller error/bound may only be a wider bound, and would spoil the diagnosis.
    failing = _failing(run(fitted))
    return fitted | {name: value_of(options, name) for name, (check, _) in _GROSS.items() if check in failing}


def _failing(result: Result) -> set[str]:
    """The checks that it fails. An output of the wrong form has no ratios."""
    if not result.ratios:
        return {"form"}
    return {check for check, ratio in result.ratios.items() if ratio is None or ratio > 1}


def _small_changes(options: Options, result: Result) -> Iterator[list[Options]]:
    """Groups of options that count only if they pass outright, with the fewest claims first."""
    yield [options | {"deterministic": False}]
    for count in range(_MOST_NUMERICS + 1):
        chosen = (sorted(names) for names in combinations(EXACT_NUMERICS, count))
        yield [options | {"numerics": names} for names in chosen if names != value_of(options, "numerics")]
    # A wide bound would pass a bug too, so the diagnosis must have found errors like rounding's.
    for name in BOUNDED_NUMERICS if result.cause == "precision" else ():
        if f"{name!r}" in result.diagnosis:
            yield [_with_numerics(options, name)]


def _with_numerics(options: Options, name: str) -> Options:
    return options | {"numerics": sorted({*value_of(options, "numerics"), name})}


def _small_forms(case: Case, options: Options) -> Iterator[Options]:
    """Options that mend the form of an output."""
    yield _with_numerics(options, "round_lse")
    if case.has_empty_rows:
        yield options | {"undefined_empty_rows": True}


def _worst_ratio(result: Result) -> float:
    return max((_NOT_FINITE if ratio is None else ratio for ratio in result.ratios.values()), default=0)


def _is_valid(trials: Trials, options: Options) -> bool:
    """Whether the decorator takes these options beside those that the kernel has."""
    left_out = (IGNORES_TOP_LEFT, "kv_formats")  # "own" stands for an object that only the worker has.
    try:
        implementation(**{name: x for name, x in (trials.declared | options).items() if name not in left_out})
    except UsageError:
        return False
    return True
