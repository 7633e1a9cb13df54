"""The terms that a condition is made of, each with the set of cases that it holds for.

A set of cases is an integer with one bit for each. Every term's text is valid in a known failure's `when`.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import UsageError
from ..spec.case import KEYS, TERM_ORDER, Case
from ..spec.coverage import FEATURES

Column = NDArray[Any]

_FLAGS = [field.name for field in TERM_ORDER if field.is_switch and field.on_term and field.price]
_WORDS = [name for name, field in KEYS.items() if field.choices and field.price]
# With the price of a term on each. Of two terms that hold for the same cases, the cheaper is shown.
_NUMBERS = {name: f.price for name, f in KEYS.items() if f.is_number and f.price} | {"seqlen_q * group": 1.6}
_GETTERS: dict[str, Callable[[Case], Any]] = {
    **{name: field.getter() for name, field in KEYS.items() if name != "id"},
    "seqlen_q * group": lambda case: case.seqlen_q * case.group,
    "'-scale' in id": lambda case: case.scale is not None,
}
_MOST_THRESHOLDS, _MOST_LISTED = 16, 3
_AT_A_TIME = 128
_STAND_IN = Case(seqlen_q=1, seqlen_k=1, head_dim=1)


class Term(NamedTuple):
    price: float
    text: str
    cases: int


def _parse(case_id: str) -> Case:
    try:
        return Case.parse(case_id)
    except UsageError:
        return _STAND_IN


def _bits(flags: Column) -> int:
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")


class CaseTable:
    """Cases as columns. An id that this release cannot read satisfies no term."""

    def __init__(self, case_ids: Iterable[str]) -> None:
        self.rows = {case_id: row for row, case_id in enumerate(dict.fromkeys(case_ids))}
        self.values: dict[str, list[Any]] = {name: [] for name in _GETTERS}  # None where a key is off
        self.features = {name: bytearray() for name in FEATURES}  # whether each case has it
        self._columns: dict[str, Column] = {}
        ids, readable = list(self.rows), list[bool]()
        # A few cases at a time stay in the CPU's cache, and need not be kept.
        for start in range(0, len(ids), _AT_A_TIME):
            cases = list(map(_parse, ids[start : start + _AT_A_TIME]))
            readable += [case is not _STAND_IN for case in cases]
            for name, getter in _GETTERS.items():
                self.values[name].extend(map(getter, cases))
            for name, test in FEATURES.items():
                self.features[name].extend(map(test, cases))
        self.readable = np.array(readable, bool)

    def column(self, name: str) -> Column:
        """Return each case's value, with 0 or "" where it is off."""
        if name not in self._columns:
            values = self.values[name]
            if constant := values and values.count(values[0]) == len(values):
                values = values[:1]
            column = np.array([KEYS[name].type() if x is None else x for x in values])
            self._columns[name] = column.repeat(len(self.rows)) if constant else column
        return self._columns[name]

    def select(self, case_ids: Iterable[str]) -> int:
        flags = np.zeros(len(self.rows), bool)
        flags[np.fromiter(map(self.rows.__getitem__, case_ids), np.intp)] = True
        return _bits(flags)

    def flags(self, cases: int) -> Column:
        data = np.frombuffer(cases.to_bytes(len(self.rows) // 8 + 1, "little"), np.uint8)
        return np.unpackbits(data, bitorder="little")[: len(self.rows)].astype(bool)

    @cached_property
    def work(self) -> list[float]:
        """The size of each case, by which the smallest example is chosen."""
        sizes = [self.column(name) for name in ("batch", "heads_q", "seqlen_q", "seqlen_k", "head_dim")]
        return list(np.where(self.readable, np.prod(sizes, axis=0, dtype=float), math.inf).tolist())

    def terms(self, failing: int, passing: int) -> list[Term]:
        """Return the terms that tell some of these cases from others, cheapest first and no two alike."""
        both = failing | passing
        distinct: dict[int, Term] = {}
        for term in sorted([*self._common, *self._fitted(self.flags(failing), self.flags(passing))]):
            if term.cases & failing and (held := term.cases & both) != both:
                distinct.setdefault(held, term)
        return list(distinct.values())

    def _term(self, price: float, text: str, flags: Column) -> Term:
        return Term(price, text, _bits(flags & self.readable))

    def _pair(self, price: float, text: str, opposite: str, flags: Column) -> Iterator[Term]:
        yield self._term(price, text, flags)
        yield self._term(price + 0.02, opposite, ~flags)

    @cached_property
    def _common(self) -> list[Term]:
        return list(self._all_common())

    def _all_common(self) -> Iterator[Term]:
        column = self.column
        for rank, name in enumerate(_FLAGS):
            yield from self._pair(0.8 + rank / 100, name, f"not {name}", _is_on(column(name)))
        yield from self._pair(1.1, "'-scale' in id", "'-scale' not in id", column("'-scale' in id"))
        for name in _WORDS:
            for word in filter(None, np.unique(column(name)).tolist()):
                yield from self._pair(1.0, f"{name} == {word!r}", f"{name} != {word!r}", column(name) == word)
        queries, keys = column("seqlen_q"), column("seqlen_k")
        for price, left, test, opposite, right, flags in (
            (1.17, "seqlen_q", "!=", "==", "seqlen_k", queries != keys),
            (1.2, "seqlen_q", ">", "<=", "seqlen_k", queries > keys),
            (1.2, "seqlen_q", "<", ">=", "seqlen_k", queries < keys),
            (1.1, "head_dim_v", "!=", "==", "head_dim", column("head_dim_v") != column("head_dim")),
            (1.1, "scale", "<=", ">", "0", column("scale") <= 0),
        ):
            yield from self._pair(price, f"{left} {test} {right}", f"{left} {opposite} {right}", flags)
        for name, field in KEYS.items():
            for rank, size in enumerate(field.multiples):
                price, rest, left = 1.25 + rank / 20, column(name) % size, f"{name} % {size}"
                yield from self._pair(price, f"{left} != 0", f"{left} == 0", rest != 0)
                yield self._term(price + 0.2, f"{left} == 1", rest == 1)
        for name in _NUMBERS:
            yield from self._comparisons(name, _thresholds(column(name)))

    def _fitted(self, failing: Column, passing: Column) -> Iterator[Term]:
        """Terms made for these failures: their extremes, and short lists of their values."""
        for name in (*_NUMBERS, *_WORDS):
            column, price = self.column(name), _NUMBERS.get(name, 1.0)
            seen = np.unique(column[failing])
            if name in _NUMBERS and len(seen):
                # A little cheaper, so that a bound is stated at a value that did fail.
                yield from self._comparisons(name, [seen[0], seen[-1]], discount=0.005)
            lists = [("in", seen)]
            if name in _WORDS:
                lists.append(("not in", np.setdiff1d(column[passing], seen)))
            for test, values in lists:
                if 1 < len(values) <= _MOST_LISTED and not {"", math.inf} & set(values.tolist()):
                    text = f"{name} {test} [{', '.join(map(_literal, values.tolist()))}]"
                    flags = np.isin(column, values, invert=test == "not in")
                    yield self._term(price * (0.3 + 0.7 * len(values)), text, flags)

    def _comparisons(self, name: str, values: Iterable[Any], discount: float = 0.0) -> Iterator[Term]:
        column, price = self.column(name), _NUMBERS[name] - discount
        on = column != 0 if name in KEYS and KEYS[name].is_switch else np.ones(len(column), bool)
        for value in filter(math.isfinite, map(float, values)):
            text = _literal(value)
            yield self._term(price, f"{name} >= {text}", on & (column >= value))
            yield self._term(price, f"{name} <= {text}", on & (column <= value))
            # A head dim selects code, where a length only runs more of it.
            equal = price + (-0.01 if name.startswith("head_dim") or value == 1 else 0.03)
            yield self._term(equal, f"{name} == {text}", column == value)
            if name.startswith("head_dim"):
                yield self._term(price + 0.2, f"{name} != {text}", column != value)


def _is_on(column: Column) -> Column:
    return column != ("" if column.dtype.kind == "U" else 0)


def _literal(value: float | str) -> str:
    return repr(value).removesuffix(".0")


def _thresholds(column: Column) -> list[float]:
    """Every value if there are few. Otherwise quantiles, and the values beside each tile's edge."""
    values = np.unique(column)
    if len(values) <= _MOST_THRESHOLDS:
        return list(values)
    quantiles = np.sort(column)[np.linspace(0, len(column) - 1, _MOST_THRESHOLDS).astype(int)]
    edges = np.searchsorted(values, [1, 32, 64, 128, 256], side="right")
    beside = values[np.clip([*edges, *(edges - 1)], 0, len(values) - 1)]
    return list(np.unique([*quantiles, *beside]))
