"""Hypotheses about a mask tensor and other biases: what is read, and how it enters the logits."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..inputs.problem import TENSOR_FIELDS
from ..oracle.logits import LOG2E, capped
from .context import dense_strides, restrided
from .evidence import Evidence, Hypothesis
from .model import Model, Rows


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
    """With another mask. Only this head's part is copied from the device."""
    part = mask[rows.batch % len(mask), rows.head % mask.shape[1]]
    return rows.as_if(mask=part[None, None].to(rows.k.device))


def _added_as_numbers(rows: Rows) -> Rows:
    return rows.as_if(mask=None).but(biases=rows.biases | {"mask": (~rows.hidden).double()})


def _times(rows: Rows, name: str, factor: float) -> Rows:
    return rows.but(biases=rows.biases | {name: rows.biases[name] * factor})


def _before_softcap(rows: Rows, hides: bool) -> Rows:
    others = rows.as_if(mask=None)
    early = rows.but(softcap=None, biases={name: x for name, x in rows.biases.items() if name == "mask"})
    s = others.modifiers.apply(capped(early.logits.values, rows.softcap))
    s = s.masked_fill(rows.hidden, -math.inf) if hides else s
    return rows.but(reweigh=lambda _: (s, s))


def _signed_alibi(rows: Rows, sign: int) -> Rows:
    ahead = rows.keys - (rows.positions + rows.band.seqlen_k - rows.band.seqlen_q)[:, None]
    return rows.but(biases=rows.biases | {"alibi_slopes": -sign * ahead.sign() * rows.biases["alibi_slopes"]})


def biases_ignored(probe: Model, text: str) -> Iterator[Hypothesis]:
    """One for each bias of oracle/logits.py but the mask tensor, which has causes of its own."""
    for name in (name for name in probe.modifiers.biases if name != "mask"):
        yield Hypothesis("bias_ignored", text.format(name), Model.as_if, **{name: None})


def biases(evidence: Evidence) -> Iterator[Hypothesis]:
    if (probe := evidence.probe) is None:
        return
    yield from biases_ignored(probe, "{} is ignored")
    for sign, order in ((1, "key - query"), (-1, "query - key")) if "alibi_slopes" in probe.biases else ():
        text = f"ALiBi lacks its abs(): it adds slope * ({order}), and should add -slope * abs({order})"
        yield Hypothesis("bias_formula", text, _signed_alibi, sign=sign)
    for name in probe.biases:
        cause, noun = ("mask_formula", "the additive mask") if name == "mask" else ("bias_formula", name)
        for words, factor in (
            ("is added before the scale", abs(evidence.problem.scale)),
            ("enters exp2 without log2(e)", 1 / LOG2E),
            ("has log2(e) once too often", LOG2E),
            ("is added twice", 2.0),
            ("only hides keys: its finite values are lost", 0.0),
        ):
            if factor or name == "mask":
                yield Hypothesis(cause, f"{noun} {words}", _times, name=name, factor=factor)
        if name != "mask":
            given = getattr(evidence.problem, name)
            for axis, owner in enumerate(TENSOR_FIELDS[name].axes(given)):
                first = {name: given.narrow(axis, 0, 1).expand_as(given)}
                text = f"{name} is misread: index 0 is used all along its {owner} axis"
                yield Hypothesis("bias_misread", text, Rows.as_if, **first)


def mask_tensor(evidence: Evidence) -> Iterator[Hypothesis]:
    problem = evidence.problem
    if (mask := problem.mask) is None:
        return
    yield Hypothesis("mask_ignored", "the mask tensor is ignored", Rows.as_if, mask=None)
    for words, other in _misread(evidence, mask):
        if other is not None:
            text = f"the mask tensor is misread: {words}"
            yield Hypothesis("mask_misread", text, _reading, mask=other)
    if mask.dtype == torch.bool:
        text = "the boolean mask is inverted: True should mean visible"
        yield Hypothesis("mask_formula", text, _reading, mask=~mask)
        text = "the boolean mask is added to the logits, as 0 and 1"
        yield Hypothesis("mask_formula", text, _added_as_numbers)
    for hides in (True, False) if problem.softcap else ():
        text = "the softcap is applied after the mask tensor is added"
        yield Hypothesis("softcap", text, _before_softcap, hides=hides)
