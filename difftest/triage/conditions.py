"""The simplest condition that tells failing cases from passing ones.

An exact conjunction of up to three terms is always found if there is one. Otherwise the condition with
the shortest description wins: the bits for its terms, plus the bits to list its exceptions. Failures that
fall at random get no condition, since no term pays for itself.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import combinations
from operator import and_, or_

from .terms import CaseTable, Term

_BITS_FOR_A_TERM = 8.0  # about the logarithm of the number of terms
_SHARE_FOR_A_TERM = 0.07  # in a large run, a term must explain this much, or conditions would be long
_MOST_EXACT, _MOST_JOINED, _MOST_CLAUSES, _MOST_TERMS = 3, 4, 3, 6
_BEAM = 3

Clause = tuple[Term, ...]


@dataclass(frozen=True)
class Condition:
    """A `when` of known failures. `text` is "true" if no case passes, and empty if none was found."""

    text: str
    failing_inside: int
    inside: int
    failing_outside: int
    outside: int
    tentative: bool = False  # so few cases would often fit such a condition by chance

    @property
    def narrows(self) -> bool:
        return self.text not in ("", "true")

    @property
    def exact(self) -> bool:
        return self.failing_inside == self.inside and not self.failing_outside

    @property
    def counts(self) -> str:
        if not self.text:
            return f"{self.failing_outside:,} of {self.outside:,} fail"
        others = f", {self.failing_outside:,} of {self.outside:,} others" if self.outside else ""
        return f"{self.failing_inside:,} of {self.inside:,} fail{others}"

    @property
    def caveat(self) -> str:
        if not self.text:
            return "no simple condition separates them from the passes"
        if self.text == "true":
            return "no case passes"
        if not self.exact:
            return "not exact, but the closest simple condition"
        return "from few cases, so perhaps a coincidence" if self.tentative else ""

    def __str__(self) -> str:
        prefix = f"{self.text}: " if self.narrows else ""
        return prefix + self.counts + (f" ({self.caveat})" if self.caveat else "")


def separate(table: CaseTable, failing: int, passing: int) -> tuple[Condition, int]:
    """The condition, and all the table's cases that it holds for."""
    passing &= ~failing
    failures, passes = failing.bit_count(), passing.bit_count()
    if not passes:
        return Condition("true", failures, failures, 0, 0), (1 << len(table.rows)) - 1
    terms = table.terms(failing, passing)
    exact = _exact(terms, failing, passing)
    clauses = [exact] if exact else _Search(terms, failing, passing).run()
    held = reduce(or_, map(_held, clauses), 0)
    caught, wrongly = (held & failing).bit_count(), (held & passing).bit_count()
    condition = Condition(
        _text(clauses),
        caught,
        caught + wrongly,
        failures - caught,
        failures + passes - caught - wrongly,
        tentative=bool(exact)
        and (failures <= 2 or _BITS_FOR_A_TERM * _price(exact) > _bits_to_list(failures, passes)),
    )
    return condition, held


def _held(clause: Clause) -> int:
    return reduce(and_, (term.cases for term in clause))


def _price(clause: Clause) -> float:
    return sum(term.price for term in clause)


def _text(clauses: Sequence[Clause]) -> str:
    texts = [" and ".join(term.text for term in sorted(clause)) for clause in clauses]
    return " or ".join(f"({text})" if texts[1:] and " and " in text else text for text in texts)


def _bits_to_list(failures: int, passes: int) -> float:
    """Return the bits needed to say how many of these cases fail, and which."""
    nats = math.lgamma(failures + passes + 2) - math.lgamma(failures + 1) - math.lgamma(passes + 1)
    return nats / math.log(2)


def _exact(terms: Sequence[Term], failing: int, passing: int) -> Clause:
    """The cheapest conjunction that holds for every failure and no pass, or an empty one."""
    useful: list[tuple[Term, int]] = []  # with the passes that each lets through
    for term in terms:
        if term.cases & failing == failing:
            through = term.cases & passing
            if not any(earlier & through == earlier for _, earlier in useful):
                useful.append((term, through))
    if reduce(and_, (through for _, through in useful), passing):
        return ()
    best: Clause = ()
    for size in range(1, _MOST_EXACT + 1):
        for chosen in combinations(useful, size):
            clause = tuple(term for term, _ in chosen)
            cheaper = not best or _price(clause) < _price(best)
            if cheaper and not reduce(and_, (through for _, through in chosen)):
                best = clause
    return best


class _Search:
    """Adds one clause at a time, each by beam search, while the description gets shorter."""

    def __init__(self, terms: Sequence[Term], failing: int, passing: int) -> None:
        self._terms = terms
        self._failing, self._passing = failing, passing  # those that no clause covers yet
        self._failures, self._passes = failing.bit_count(), passing.bit_count()
        self._length = _bits_to_list(self._failures, self._passes)
        self._term_bits = max(_BITS_FOR_A_TERM, _SHARE_FOR_A_TERM * self._length)
        self._clauses: list[Clause] = []

    def run(self) -> list[Clause]:
        while self._failing and len(self._clauses) < _MOST_CLAUSES and (clause := self._next_clause()):
            self._clauses.append(clause)
            self._failing &= ~_held(clause)
            self._passing &= ~_held(clause)
        return self._clauses

    def _next_clause(self) -> Clause:
        spent = sum(map(_price, self._clauses))
        covered = self._failures - self._failing.bit_count(), self._passes - self._passing.bit_count()
        best: Clause = ()
        beam: list[Clause] = [()]
        for _ in range(min(_MOST_JOINED, _MOST_TERMS - sum(map(len, self._clauses)))):
            found = sorted(each for clause in beam for each in self._extend(clause, covered, spent))
            if found and found[0][0] < self._length:
                self._length, best = found[0]
            elif not found or beam != [()]:
                break
            beam = list(dict.fromkeys(tuple(sorted(clause)) for _, clause in found[: 2 * _BEAM]))[:_BEAM]
        return best

    def _extend(self, clause: Clause, covered: tuple[int, int], spent: float) -> list[tuple[float, Clause]]:
        held = _held(clause) if clause else -1
        failing, passing = self._failing & held, self._passing & held
        spent += _price(clause)
        found = []
        for term in self._terms:
            if not (caught := failing & term.cases) or (through := passing & term.cases) == passing:
                continue
            failures, passes = covered[0] + caught.bit_count(), covered[1] + through.bit_count()
            if failures * self._passes > passes * self._failures:  # failures are commoner inside
                length = (
                    _bits_to_list(failures, passes)
                    + _bits_to_list(self._failures - failures, self._passes - passes)
                    + self._term_bits * (spent + term.price)
                )
                found.append((length, (*clause, term)))
        return found
