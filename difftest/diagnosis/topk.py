"""Hypotheses about top-k indices: the slots of -1, which slots are read, and the window beside them."""

import itertools
import math
from collections.abc import Iterator
from functools import partial

from torch import Tensor

from .evidence import Evidence, Hypothesis
from .model import Rows


def _unused(rows: Rows) -> Tensor:
    assert rows.problem.indices is not None
    return (rows.problem.indices[rows.batch, rows.positions] < 0).sum(-1, keepdim=True).double()


def _unused_reads(rows: Rows, last: bool, masks_apply: bool, once: bool) -> Rows:
    """Each slot of -1 counts the first or the last key once more, or only makes it visible."""
    extra = _unused(rows) * (rows.keys == (rows.band.seqlen_k - 1 if last else 0))
    if masks_apply:
        extra *= ~rows.as_if(indices=None, window=None).hidden
    times = (extra + ~rows.hidden).clamp(max=1 if once else math.inf)
    return rows.but(hidden=times == 0, reweigh=lambda s: (s + times.log(),) * 2)


def _only_inside_window(rows: Rows) -> Rows:
    return rows.but(hidden=rows.as_if(indices=None).hidden | rows.as_if(window=None).hidden)


def topk(evidence: Evidence) -> Iterator[Hypothesis]:
    if (indices := evidence.problem.indices) is None:
        return
    for last, words in ((False, "key 0"), (True, "the last key")):
        for masks_apply, once in itertools.product((False, True), repeat=2):
            apply = partial(_unused_reads, last=last, masks_apply=masks_apply, once=once)
            yield Hypothesis("topk_unused", f"an index of -1 reads {words}, and should be skipped", apply)
    text = "an index of -1 counts as a key of zeros, and should be skipped"
    yield Hypothesis("topk_unused", text, lambda rows: rows.with_zero_keys(_unused(rows)))

    slots = indices.shape[-1]
    before_first_unused = indices.where(indices.cummin(-1).values >= 0, -1)
    mistakes: list[tuple[str, str, Tensor | None]] = [
        ("topk_unused", "after a row's first -1 are dropped", before_first_unused),
        ("topk_unused", "of key 0 are taken for unused slots", indices.where(indices > 0, -1)),
        ("topk_misread", "are ignored", None),
        ("topk_misread", "of the first row are used for every row", indices[:, :1].expand_as(indices)),
        ("topk_misread", "of the first batch entry are used for every entry", indices[:1].expand_as(indices)),
    ]
    for kept in sorted({(slots - 1) // step * step for step in (1, 16, 32, 64, 128)} - {0}):
        mistakes.append(("topk_misread", f"from slot {kept} on are dropped", indices[..., :kept]))
    for cause, words, other in mistakes:
        yield Hypothesis(cause, f"the indices {words}", Rows.as_if, indices=other)
    if evidence.problem.window:
        text = "the window's keys are dropped, and only the listed ones count"
        yield Hypothesis("topk_window", text, Rows.as_if, window=None)
        text = "a key must be both listed and in the window, though either should do"
        yield Hypothesis("topk_window", text, _only_inside_window)
