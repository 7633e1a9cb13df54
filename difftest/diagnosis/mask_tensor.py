"""Hypotheses about a mask tensor: which of its elements are read, and how they enter the logits."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ..oracle.logits import LOG2E
from .context import dense_strides, restrided
from .evidence import Evidence, Hypothesis
from .model import Rows


def _misread(evidence: Evidence, mask: Tensor) -> Iterator[tuple[str, Tensor | None]]:
    for axis, noun in enumerate(("batch entry", "head", "row")):
        if mask.shape[axis] > 1:
            yield f"every {noun} reads the first one's", mask.narrow(axis, 0, 1)
    if mask.shape[1] > 1 and (group := mask.shape[1] // evidence.problem.k.shape[1]) > 1:
        yield "it is indexed by the KV head", mask[:, torch.arange(mask.shape[1]) // group]
    if mask.shape[2] == mask.shape[3]:
        yield "it is transposed", mask.mT
    if (given := evidence.context.buffers.get("mask")) is None:
        return
    yield "its strides are ignored", restrided(given, dense_strides(given, (0, 1, 2, 3)))
    yield "its rows are taken to be dense", restrided(given, (*given.stride()[:2], given.shape[3], 1))
    if given.dtype == torch.float32 and (dtype := evidence.problem.q.dtype) != given.dtype:
        halves = torch.empty(0, dtype=dtype, device=given.device).set_(given.untyped_storage())
        start = 2 * int(given.storage_offset())
        yield "its float32 is read as the input dtype", halves.as_strided(given.shape, given.stride(), start)


def _reading(rows: Rows, mask: Tensor) -> Rows:
    """Only this head's part is copied from the device."""
    return rows.as_if(
        mask=mask[rows.batch % len(mask), rows.head % mask.shape[1]][None, None].to(rows.k.device)
    )


def _added_as_numbers(rows: Rows) -> Rows:
    return rows.as_if(mask=None).but(bias=(~rows.hidden).double())


def _times(rows: Rows, factor: float) -> Rows:
    return rows.but(bias=None if rows.bias is None else rows.bias * factor)


def _before_softcap(rows: Rows, cap: float, hides: bool) -> Rows:
    hidden = rows.hidden if hides else rows.as_if(mask=None).hidden
    s = ((rows.but(softcap=None).logits.values / cap).tanh() * cap).masked_fill(hidden, -math.inf)
    return rows.but(reweigh=lambda _: (s, s))


def mask_tensor(evidence: Evidence) -> Iterator[Hypothesis]:
    problem = evidence.problem
    if (mask := problem.mask) is None:
        return
    yield Hypothesis("mask_ignored", "the mask tensor is ignored", lambda rows: rows.as_if(mask=None))
    for words, other in _misread(evidence, mask):
        if other is not None:
            text = f"the mask tensor is misread: {words}"
            yield Hypothesis("mask_misread", text, partial(_reading, mask=other))
    if mask.dtype == torch.bool:
        text = "the boolean mask is inverted: True should mean visible"
        yield Hypothesis("mask_formula", text, partial(_reading, mask=~mask))
        yield Hypothesis(
            "mask_formula", "the boolean mask is added to the logits, as 0 and 1", _added_as_numbers
        )
    for words, factor in (
        ("is added before the scale", abs(problem.scale)),
        ("enters exp2 without log2(e)", 1 / LOG2E),
        ("has log2(e) once too often", LOG2E),
        ("is added twice", 2.0),
        ("only hides keys: its finite values are lost", 0.0),
    ):
        if mask.dtype != torch.bool:
            yield Hypothesis("mask_formula", f"the additive mask {words}", partial(_times, factor=factor))
    for hides in (True, False) if problem.softcap else ():
        text = "the softcap is applied after the mask tensor is added"
        yield Hypothesis("softcap", text, partial(_before_softcap, cap=problem.softcap or 0.0, hides=hides))
