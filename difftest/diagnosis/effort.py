"""How much of the search for a cause a sweep spends on each of a kernel's failures.

A broken kernel fails hundreds of cases in one way, and a full search takes ten times as long as a check.
So once the searches outrun their budget, a failure is tested only for the causes that were already found.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, Protocol, TypeVar

_FIRST_SEARCHES = 16.0
_RESULTS_FOR_A_SEARCH = 40  # Each this many results earn one more.
_KEPT_FOR_NEW_CAUSES = 6  # The last searches go only to failures that no earlier cause fits.


class _HasCause(Protocol):
    @property
    def cause(self) -> str: ...


T = TypeVar("T", bound=_HasCause)


class Effort:
    """The causes that one kernel has shown in one process, and the full searches that it has left."""

    def __init__(self) -> None:
        self.causes: set[str] = set()
        self._families: dict[str, set[object]] = defaultdict(set)  # those that have proposed each cause
        self._symptoms: set[Hashable] = set()
        self._searches = _FIRST_SEARCHES
        self.earlier_causes_only = False

    def count_result(self) -> None:
        self._searches += 1 / _RESULTS_FOR_A_SEARCH

    def passes(self, symptom: Hashable) -> Iterator[None]:
        """Yield once for each attempt that this failure may get, with `earlier_causes_only` set for it."""
        is_new = symptom not in self._symptoms
        self._symptoms.add(symptom)
        if self.causes and not is_new and self._searches < _KEPT_FOR_NEW_CAUSES + 1:
            self.earlier_causes_only = True
            yield
        self.earlier_causes_only = False
        if is_new or self._searches >= 1:
            self._searches = max(0.0, self._searches - 1)
            yield

    def found(self, cause: str) -> None:
        """A search that finds a new cause is free."""
        self._searches += cause not in self.causes
        self.causes.add(cause)

    def candidates(self, families: Iterable[Callable[[Any], Iterable[T]]], evidence: Any) -> Iterator[T]:
        """The hypotheses or findings of these families that are to be tried."""
        for family in families:
            if self.earlier_causes_only and not any(family in self._families[x] for x in self.causes):
                continue
            for each in family(evidence):
                self._families[each.cause].add(family)
                if not self.earlier_causes_only or each.cause in self.causes:
                    yield each
