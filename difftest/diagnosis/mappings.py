"""Hypotheses that fit any mapping: of Q heads to KV heads, and of batch entries to keys or table rows."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import groupby, islice

import torch

from .evidence import Evidence, Hypothesis, worst_rows
from .model import Rows
from .slots import SlotEvidence
from .sources import read_from
from .storage import read_at

# From rows, the operands and a KV head or a batch entry, to the rows that read that one.
Read = Callable[[Rows, str, int], Rows]
_MOST_CHOICES, _SHOWN = 64, 4


def _head(rows: Rows, names: str, head: int) -> Rows:
    return read_from(rows, names, lambda rows: (rows.batch, head))


def _entry(rows: Rows, names: str, entry: int) -> Rows:
    return read_from(rows, names, lambda rows: (entry, rows.kv_head))


def _table_row(rows: Rows, names: str, entry: int, evidence: Evidence) -> Rows:
    return read_at(rows, evidence, names, lambda _, key: evidence.caches.right_address(entry, key))


def _described(axis: int, choices: Iterable[tuple[int, int]]) -> str:
    """Words for the first runs of batch entries or Q heads that make the same choice."""
    one, many = (("entry", "entries"), ("Q head", "Q heads"))[axis]
    runs = groupby(enumerate(choices), lambda x: (x[1][0] - x[0], x[1][1]))
    words = []
    for (_, chosen), run in islice(runs, _SHOWN + 1):
        first, *rest = (index for _, (index, _) in run)
        words.append(f"{many} {first}-{rest[-1]} read {chosen}" if rest else f"{one} {first} reads {chosen}")
    return ", ".join(words[:_SHOWN] + ["and so on"] * (len(words) > _SHOWN))


def _fitted(
    evidence: Evidence, axis: int, read: Read, names: str, cause: str, text: str
) -> Iterator[Hypothesis]:
    """Each wrong batch entry (axis 0) or Q head (axis 1) takes the choice that fits its worst rows best."""
    count, severity, probe = evidence.problem.k.shape[axis], evidence.severity, evidence.probe
    if probe is None or not 1 < count <= _MOST_CHOICES:
        return
    wrong = evidence.wrong_finite_rows.movedim(axis, 0).flatten(1).any(1)

    def index_of(rows: Rows) -> int:
        return (rows.batch, rows.head)[axis]

    @cache
    def choice(index: int) -> int:
        only = torch.zeros_like(severity)
        only.select(axis, index).copy_(severity.select(axis, index))
        rows = evidence.rows(*worst_rows(only, 0.5))
        return min(range(count), key=lambda other: evidence.misfit(read(rows, names, other)))

    def apply(rows: Rows) -> Rows:
        return read(rows, names, choice(index_of(rows))) if wrong[index_of(rows)] else rows

    if evidence.improves(apply(probe)):
        fits = _described(axis, ((index, choice(index)) for index in wrong.nonzero()[:, 0].tolist()))
        yield Hypothesis(cause, f"{text} for {' and '.join(names.upper())} (it fits: {fits})", apply)


def mappings(evidence: Evidence) -> Iterator[Hypothesis]:
    by_table = evidence.context.gets("page_table") and not isinstance(evidence, SlotEvidence)
    for names in ("kv", "k", "v"):
        yield from _fitted(evidence, 1, _head, names, "wrong_kv_head", "the wrong KV head is read")
        if by_table and evidence.caches.readable:
            text = "another entry's row of the page table is read"
            yield from _fitted(evidence, 0, partial(_table_row, evidence=evidence), names, "wrong_page", text)
        else:
            yield from _fitted(evidence, 0, _entry, names, "wrong_batch", "the wrong batch entry is read")
