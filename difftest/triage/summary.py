"""A run's summary, with its failures in groups."""

from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING

from ..results.summary import Summary

if TYPE_CHECKING:
    from .groups import Group
    from .terms import CaseTable


class GroupedSummary(Summary):
    @cached_property
    def table(self) -> "CaseTable":
        from .terms import CaseTable  # It needs NumPy, which most commands don't.

        return CaseTable(chain(self.run.cases, (result.case for result in self.results)))

    @cached_property
    def groups(self) -> list["Group"]:
        from .groups import group_failures

        return group_failures(self.results, self.run.impls, self.table)
