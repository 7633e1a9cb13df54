"""How much of the search for a cause a sweep spends on each of a kernel's failures.

A broken kernel fails hundreds of cases in one way, and a full search takes ten times as long as a check.
So a later failure is first tested for the causes that were already found, and full searches are rationed.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, Protocol, TypeVar

_FIRST_FAILURES = 8  # These get a full search at once.
_SPARE_SEARCHES = 4.0  # for later failures that no earlier cause fits
_RESULTS_FOR_A_SEARCH = 100  # Each this many results earn one more.


class _HasCause(Protocol):
    @property
    def cause(self) -> str: ...


T = TypeVar("T", bound=_HasCause)


class Effort:
    """The causes that one kernel has shown in one process, and the full searches that it has left."""

    def __init__(self) -> None:
        self.causes: Counter[str] = Counter()
        self._families: dict[str, set[object]] = defaultdict(set)  # those that have proposed each cause
        self._symptoms: set[Hashable] = set()
        self._failures, self._searches = 0, _SPARE_SEARCHES
        self.only: set[str] = set()  # the causes that the current attempt tries, or none for a full search

    def count_result(self) -> None:
        self._searches += 1 / _RESULTS_FOR_A_SEARCH

    def attempts(self, symptom: Hashable) -> Iterator[None]:
        """Yield once for each attempt that this failure may get, with `only` set for it."""
        self._failures += 1
        is_free = self._failures <= _FIRST_FAILURES or symptom not in self._symptoms
        self._symptoms.add(symptom)
        if self.causes and not is_free:
            commonest, *others = (cause for cause, _ in self.causes.most_common())
            for self.only in filter(None, ({commonest}, set(others))):
                yield
        self.only = set()
        if is_free or self._searches >= 1:
            self._searches -= not is_free
            yield

    def found(self, cause: str) -> None:
        """Each new cause earns a search."""
        self._searches += cause not in self.causes
        self.causes[cause] += 1

    def candidates(self, families: Iterable[Callable[[Any], Iterable[T]]], evidence: Any) -> Iterator[T]:
        """The hypotheses or findings of these families that are to be tried."""
        for family in families:
            if self.only and not any(family in self._families[cause] for cause in self.only):
                continue
            for each in family(evidence):
                self._families[each.cause].add(family)
                if not self.only or each.cause in self.only:
                    yield each
