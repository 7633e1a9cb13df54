"""The table that sets a run's implementations side by side."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from statistics import median
from typing import NamedTuple

from ..results.records import FAILING, ImplInfo, Result
from ..results.summary import Summary

_SKIPPED = ("unsupported", "inconclusive", "compiled")


class Relative(NamedTuple):
    """A figure over the lowest that any implementation has on the same case."""

    median: float
    cases: int


class Row(NamedTuple):
    info: ImplInfo
    checked: int
    passed: int
    failed: int
    unchecked_failures: int  # errors, crashes and timeouts
    known: int
    skipped: int
    error: Relative | None
    timed: int
    milliseconds: float | None  # the median of those
    time: Relative | None


def rows(summary: Summary) -> list[Row]:
    passes = [result for result in summary.results if result.status == "pass"]
    timed = [result for result in summary.results if result.timing]
    errors, times = _relative(passes, _rms_error), _relative(timed, _milliseconds)

    def row(info: ImplInfo) -> Row:
        counts = summary.counts[info.name]
        own_times = [_milliseconds(result) for result in timed if result.impl == info.name]
        return Row(
            info,
            checked=summary.checked[info.name],
            passed=counts["pass"],
            failed=sum(counts[status] for status in FAILING),
            unchecked_failures=sum(counts[status] for status in FAILING if status != "fail"),
            known=counts["known"],
            skipped=sum(counts[status] for status in _SKIPPED),
            error=errors.get(info.name),
            timed=len(own_times),
            milliseconds=median(own_times) if own_times else None,
            time=times.get(info.name),
        )

    return list(map(row, summary.run.available))


def _rms_error(result: Result) -> float:
    """From a reference that no declared design choice moves. The first release stored only the other."""
    return result.metrics.get("exact_rms_error", result.metrics.get("rms_error")) or 0.0


def _milliseconds(result: Result) -> float:
    return result.timing["median_ms"] if result.timing else 0.0


def _relative(results: Iterable[Result], figure: Callable[[Result], float]) -> dict[str, Relative]:
    """For each implementation, over the cases in which it and another have a figure above 0."""
    by_case: dict[str, dict[str, float]] = defaultdict(dict)
    for result in results:
        if (value := figure(result)) > 0:
            by_case[result.case][result.impl] = value
    ratios: dict[str, list[float]] = defaultdict(list)
    for values in by_case.values():
        if len(values) > 1:
            lowest = min(values.values())
            for name, value in values.items():
                ratios[name].append(value / lowest)
    return {name: Relative(median(each), len(each)) for name, each in ratios.items()}
