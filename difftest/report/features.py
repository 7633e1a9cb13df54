"""The grid of features by implementations: what each was checked on, and what it never was."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..results.records import FAILING
from ..spec.dtypes import DTYPES
from ..triage.groups import GroupedSummary
from ..triage.terms import CaseTable, Column

_HEAD_DIMS = (64, 128, 256, 512)


class Cell(NamedTuple):
    checked: int
    failed: int
    known: int
    ran: int  # those that were checked, and failures that gave nothing to check


class Feature(NamedTuple):
    name: str
    flags: Column  # for each case of the run, whether it has the feature
    cells: list[Cell]  # one for each available implementation


class Grid(NamedTuple):
    features: list[Feature]
    absent: list[str]  # the features that no case has


def grid(summary: GroupedSummary) -> Grid:
    table, columns = summary.table, {info.name: n for n, info in enumerate(summary.run.available)}
    outcomes = np.zeros((len(columns), len(Cell._fields), len(table.rows)), bool)
    for result in summary.results:
        if (column := columns.get(result.impl)) is not None:
            row = table.rows[result.case]
            if result.checked:
                outcomes[column, 0, row] = True
            if result.status in FAILING or result.status == "known":
                outcomes[column, 2 if result.status == "known" else 1, row] = True
    outcomes[:, 3] = outcomes[:, 0] | outcomes[:, 1]
    features, absent = [], []
    for name, flags in _flags(table):
        if (flags := flags & table.readable).any():
            counts = np.count_nonzero(outcomes & flags, axis=2).tolist()
            features.append(Feature(name, flags, [Cell(*each) for each in counts]))
        else:
            absent.append(name)
    return Grid(features, absent)


def _flags(table: CaseTable) -> Iterator[tuple[str, Column]]:
    dtypes, dims = table.column("dtype"), table.column("head_dim")
    yield from ((dtype, np.isin(dtypes, [dtype])) for dtype in DTYPES)
    yield from ((f"head dim {dim}", dims == dim) for dim in _HEAD_DIMS)
    yield "other head dims", ~np.isin(dims, _HEAD_DIMS)
    for name, flags in table.features.items():
        yield name, np.array(flags, bool)
