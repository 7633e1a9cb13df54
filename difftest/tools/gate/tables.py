"""A finding's cases as a table, with the base's figures beside the head's."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ...results.records import Result
from ...text import first_line
from .accuracy import OUT, OUTPUTS, Output, metric_prefix
from .findings import Cell, Pair, Row, Table, Timing

MOST_ROWS = 50
_NOTHING = "-"

Results = tuple[Result | None, Result | None]  # of one case: the base's and the head's
Columns = Mapping[str, Callable[[Results], Cell]]


class Tables(NamedTuple):
    """Makes those of one implementation. Each takes its cases in the order in which to show them."""

    base: dict[str, Result]
    head: dict[str, Result]

    def statuses(self, cases: Sequence[str], output: Output | None = None) -> Table:
        """Unless `output` is given, each row has the errors of the output that fails there."""

        def of(results: Results) -> Output:
            return output or _failing(results)

        columns = {
            "Result": _both(lambda result: result.status, "not run"),
            "Errors of": lambda results: (_NOTHING if output or of(results) is OUT else of(results).title,),
            "Error/bound": lambda results: _both(lambda result: _ratio(result, of(results)))(results),
            "RMS error": lambda results: _errors(results, of(results)),
            "NaN or infinite": lambda results: _both(lambda result: _nonfinite(result, of(results)))(results),
            "Time, ms": _both(_time),
        }
        return self._table(cases, columns, output or OUT, notes=True)

    def accuracy(self, cases: Sequence[str], output: Output) -> Table:
        columns = {
            "RMS error": lambda results: _errors(results, output),
            "Head/base": lambda results: _growth(results, output),
            "Error/bound": _both(lambda result: _ratio(result, output)),
        }
        return self._table(cases, columns, output)

    def bits(self, cases: Sequence[str]) -> Table:
        columns = {
            "Digest of the bits": _both(lambda result: re.sub("[^0-9a-f]", "?", result.digest[:8])),
            "RMS error": lambda results: _errors(results, OUT, ".5e"),
            "Head/base": lambda results: _growth(results, OUT, 4),
        }
        return self._table(cases, columns)

    def times(self, timings: Sequence[Timing]) -> Table:
        ratios = {timing.case: timing.ratio for timing in timings}

        def ratio(text: str) -> Callable[[Results], Cell]:
            return lambda results: (text.format(*ratios[results[1].case]),) if results[1] else ()

        columns = {
            "Time, ms": _both(_time),
            "Head/base": ratio("{0:.3f}"),
            "99.9% interval": ratio("{1:.3f} to {2:.3f}"),
            "TFLOP/s": _both(lambda result: result.timing and f"{result.timing['tflops']:.4g}"),
        }
        return self._table(list(ratios), columns)

    def _table(
        self, cases: Sequence[str], columns: Columns, output: Output = OUT, *, notes: bool = False
    ) -> Table:
        """A column with no figure in it is left out."""
        shown = {case: (self.base.get(case), self.head.get(case)) for case in cases[:MOST_ROWS]}
        cells = {title: [cell(results) for results in shown.values()] for title, cell in columns.items()}
        cells = {title: each for title, each in cells.items() if any(set(x) - {_NOTHING} for x in each)}
        rows = [
            Row(
                case,
                [each[number] if set(each[number]) - {_NOTHING} else (_NOTHING,) for each in cells.values()],
                [result.impl if result else None for result in results],
                first_line(results[1].diagnosis or results[1].reason) if notes and results[1] else "",
            )
            for number, (case, results) in enumerate(shown.items())
        ]
        return Table(list(cells), rows, "" if output is OUT else output.title)


def growth(pair: Pair, output: Output) -> float:
    """The head's RMS error over the base's. NaN if either has none."""
    old, new = (result.metrics.get(f"{metric_prefix(pair, output)}rms_error", math.nan) for result in pair)
    old, new = (math.inf if error is None else error for error in (old, new))
    return new / old if old else math.inf if new > 0 else 1.0 if new == 0 else math.nan


def _failing(results: Results) -> Output:
    """The first that fails in the head, or else in the base."""
    failed = (set(result.failed_checks) for result in reversed(results) if result)
    return next((output for checks in failed for output in OUTPUTS if checks & set(output.checks)), OUT)


def _both(figure: Callable[[Result], str | None], absent: str = _NOTHING) -> Callable[[Results], Cell]:
    return lambda results: tuple((figure(result) or _NOTHING) if result else absent for result in results)


def _ratio(result: Result, output: Output) -> str:
    """The worst of the output's checks. Null is infinite."""
    found = [result.ratios[check] for check in output.checks if check in result.ratios]
    return _number(max(math.inf if x is None else x for x in found)) if found else ""


def _time(result: Result) -> str:
    return f"{result.timing['median_ms']:.4g}" if result.timing else ""


def _nonfinite(result: Result, output: Output) -> str:
    count = result.metrics.get(f"{output.prefix}nonfinite")
    return f"{count:,.0f}" if count else ""


def _errors(results: Results, output: Output, form: str = ".2e") -> Cell:
    base, head = results
    measured = [result for result in results if result and result.metrics]
    key = f"{metric_prefix(measured, output)}rms_error"

    def error(result: Result | None) -> str:
        if not result or key not in result.metrics:
            return _NOTHING
        return "inf" if (value := result.metrics[key]) is None else format(value, form) if value else "0"

    return error(base), error(head)


def _growth(results: Results, output: Output, digits: int = 2) -> Cell:
    base, head = results
    ratio = growth(Pair(base, head), output) if base and head else math.nan
    return (_NOTHING if math.isnan(ratio) else f"{ratio:.{digits}f}" if ratio < 100 else _number(ratio),)


def _number(value: float) -> str:
    if 0.01 <= value < 100:
        return f"{value:.2f}"
    return f"{value:,.0f}" if 100 <= value < 1e6 else f"{value:.2g}"
