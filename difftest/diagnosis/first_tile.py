"""NaN from a first tile with no visible key, where no finite row shows it. Another call tests that."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from ..inputs.problem import Problem
from .evidence import Evidence, Finding
from .model import Rows
from .special import STARTS_AT_MINUS_INF

_LEAST_TILE = 16
# The key or slot that is made visible. With 0 still hidden, a kernel that stops there is not cured.
_EARLY = 1


def _with_early_slot(problem: Problem) -> Problem:
    """The same problem, with each row's first used slot moved into the first tile."""
    assert problem.indices is not None
    indices = problem.indices
    first = (indices >= 0).int().argmax(-1, keepdim=True)
    first = first.where(first > _EARLY, _EARLY)
    moved = indices.scatter(-1, first, -1)
    moved[..., _EARLY] = indices.gather(-1, first)[..., 0]
    return replace(problem, indices=moved)


def _with_early_key(problem: Problem) -> Problem:
    if problem.window:
        last = max(queries if problem.top_left else keys for queries, keys in problem.lengths) - 1
        problem = replace(problem, window=(max(problem.window[0], last - _EARLY), problem.window[1]))
    if problem.mask is not None:
        mask = problem.mask.clone()
        mask[..., _EARLY] = True if mask.dtype == torch.bool else 0
        problem = replace(problem, mask=mask)
    return problem


def _hidden_at_first(rows: Rows) -> list[float]:
    """How many keys or slots come before each row's first visible one, or infinity if it has none."""
    first = (~rows.hidden).int().argmax(-1).double()
    return first.masked_fill(rows.hidden.all(-1), math.inf).tolist()


def nan_from_first_tile(evidence: Evidence, in_slots: bool) -> Iterator[Finding]:
    problem, rerun, case = evidence.problem, evidence.context.rerun, evidence.context.case
    if not (rerun and case) or evidence.of != "output" or not evidence.got[evidence.wrong].isnan().all():
        return
    if case.splits or (problem.indices is not None and not in_slots):
        return
    counts = [
        count
        for rows in evidence.sample
        for count, wrong in zip(_hidden_at_first(rows), evidence.at(rows, evidence.wrong_rows), strict=True)
        if wrong
    ]
    if not _LEAST_TILE <= (least := min(counts, default=0)) < math.inf:
        return
    with_keys = evidence.wrong_rows & evidence.right.any(-1)

    def cured(problem: Problem) -> bool:
        out = rerun(problem).get("out")
        return out is not None and bool(out.to(with_keys.device)[with_keys].isfinite().all())

    # A fault that comes and goes would seem to be cured by any change.
    if cured((_with_early_slot if in_slots else _with_early_key)(problem)) and not cured(problem):
        hidden = f"{least:.0f} top-k slots are unused" if in_slots else f"{least:.0f} keys are hidden"
        text = f"a row gives NaN if its first {hidden}, and not if it sees one of them"
        yield Finding("empty_rows", f"{text}: {STARTS_AT_MINUS_INF}")
