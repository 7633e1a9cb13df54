"""Counts the combinations of classes in some cases. A set of classes is an integer, with a bit for each."""

from collections.abc import Iterable, Iterator

from ..case import Case
from .classes import Axis, Sizes, axes


def members(classes: int) -> Iterator[int]:
    """The numbers of the classes in a set."""
    while classes:
        lowest = classes & -classes
        yield lowest.bit_length() - 1
        classes ^= lowest


class Combinations:
    def __init__(self, table: list[Axis] | None = None) -> None:
        self.axes = table or axes(Sizes())
        self.classes = [each for axis in self.axes for each in axis.classes]
        numbers = iter(range(len(self.classes)))
        self.numbers = [[next(numbers) for _ in axis.classes] for axis in self.axes]
        self._tests = [[(1 << n, self.classes[n].holds) for n in own] for own in self.numbers]
        # For two classes, all that have been in one case with both. For one class twice, with that class.
        self.seen = [[0] * len(self.classes) for _ in self.classes]

    def of(self, case: Case) -> int:
        """The classes of a case."""
        found = 0
        for tests in self._tests:
            for bit, holds in tests:
                if holds(case):
                    found |= bit
                    break
        return found

    def add(self, classes: int) -> None:
        numbers = list(members(classes))
        for first in numbers:
            row = self.seen[first]
            for second in numbers:
                row[second] |= classes

    def count(self) -> int:
        """How many three-way combinations have been seen."""
        return sum(
            (thirds >> second + 1).bit_count()
            for first, row in enumerate(self.seen)
            for second, thirds in enumerate(row)
            if second > first
        )

    def absent(self) -> list[str]:
        """The names of the classes that have not been seen."""
        return [each.name for n, each in enumerate(self.classes) if not self.seen[n][n]]


def combinations_in(cases: Iterable[Case]) -> Combinations:
    found = Combinations()
    for case in cases:
        found.add(found.of(case))
    return found
