"""Searches the options of the decorator that change what the right answer is."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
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
# These widen the bound, so a bug may pass under one too. `round_lse` is told by the LSE's dtype instead.
_WIDENING = [name for name in BOUNDED_NUMERICS if name != "round_lse"]
_CLEARLY_BETTER = math.log(8)
_NOT_FINITE, WRONG_FORM = 1e30, 1e4


def value_of(options: Options, name: str) -> Any:
    """An option's value, with the default filled in. Several values are a list."""
    value = options.get(name, getattr(Declaration(), name))
    return list(value) if isinstance(value, tuple | frozenset) else value


def assumed_choice(trials: Trials, options: Options) -> str | None:
    """The choice in these options that widens the bound and that the kernel does not declare.

    It lets the other questions be put to a less precise kernel, and is never written into the decorator.
    """
    names = set(value_of(options, "numerics")) - set(value_of(trials.declared, "numerics"))
    return next((name for name in _WIDENING if name in names), None)


def without_assumption(trials: Trials, options: Options) -> Options:
    if not (assumed := assumed_choice(trials, options)):
        return options
    return options | {"numerics": [name for name in options["numerics"] if name != assumed]}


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
    if not run(options).ratios:  # An LSE in the input dtype hides all else, as the form is checked first.
        for count in ({}, {"max_logits": not value_of(options, "max_logits")}):
            rounded = _with_numerics(options | count, "round_lse")
            if far(rounded) < WRONG_FORM <= far(options | count) and holds(rounded):
                fitted = rounded
    # `normalized` shows in every case, and these two only in some.
    shows = {"normalized": not passed, "lse_sink": case.sinks, "empty_lse": case.has_empty_rows}
    for name, (check, values) in _GROSS.items():
        if shows.get(name, True) and (check in failing_checks(run(fitted)) or name == "empty_lse"):
            best = min((fitted | {name: x} for x in values if x != value_of(fitted, name)), key=far)
            if (not far(best) or far(best) < far(fitted) - _CLEARLY_BETTER) and holds(best):
                fitted = best
    if not far(fitted):
        return fitted
    for candidate in _small_changes(trials, case, fitted):
        if not far(candidate) and holds(candidate):
            return candidate
    # A smaller error/bound may only be a wider bound, and would spoil the diagnosis.
    failing = failing_checks(run(fitted))
    return fitted | {name: value_of(options, name) for name, (check, _) in _GROSS.items() if check in failing}


def failing_checks(result: Result) -> set[str]:
    """The checks that it fails. An output of the wrong form has no ratios."""
    if not result.ratios:
        return {"form"}
    return {check for check, ratio in result.ratios.items() if ratio is None or ratio > 1}


def _small_changes(trials: Trials, case: Case, options: Options) -> Iterator[Options]:
    """Options that count only if they pass outright, with the fewest claims first."""
    if case.has_empty_rows:
        yield options | {"undefined_empty_rows": True}
    result = trials.run(case, options)
    if not result.ratios or _worst_ratio(result) == _NOT_FINITE:
        return
    yield options | {"deterministic": False}
    # In plain noise, none of these is far beyond the bound. Under a wide one, they cannot be told apart.
    near = case.pattern != "randn" or _worst_ratio(result) < _MOST_ROUNDING
    if near and not assumed_choice(trials, options):
        yield from _exact_numerics(trials, case, options)
    # The diagnosis names these, narrowest first, and only if it finds no fault that fits.
    strict = without_assumption(trials, options)
    diagnosis = trials.run(case, strict, diagnose=True).diagnosis
    for name in sorted((name for name in _WIDENING if name in diagnosis), key=diagnosis.index):
        yield _with_numerics(strict, name)


def _exact_numerics(trials: Trials, case: Case, options: Options) -> Iterator[Options]:
    """The sets of roundings that reproduce its output: the smallest first, and then the closest."""
    kept = [name for name in value_of(options, "numerics") if name not in EXACT_NUMERICS]
    # A wrong set may pass one case by luck, but not a second one with large logits.
    second = replace(case, pattern="sharp", seed=case.seed + 1)
    for count in range(_MOST_NUMERICS + 1):
        sets = (options | {"numerics": sorted([*kept, *x])} for x in combinations(EXACT_NUMERICS, count))
        passing = [
            each
            for each in sets
            if _is_valid(trials, each)
            and is_right(trials.run(case, each))
            and trials.run(second, each).status != "fail"
        ]
        yield from sorted(passing, key=lambda each: _worst_ratio(trials.run(case, each)))


def _with_numerics(options: Options, name: str) -> Options:
    return options | {"numerics": sorted({*value_of(options, "numerics"), name})}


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
