"""Hypotheses about dQ, dK and dV, for a kernel whose forward pass is right."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..oracle.logits import LOG2E
from .context import dense_strides, restrided
from .declarable import offer
from .evidence import Finding, Hypothesis
from .gradient_model import GradientBlock, GradientEvidence
from .keys import masks_ignored
from .mask_tensor import biases_ignored

_FIT_ABOVE, _OVERFLOW, _MOST_TILES = 8.0, 88.7, 8


def known_factors(evidence: GradientEvidence) -> dict[float, str]:
    scale = evidence.problem.scale or 1.0
    names: dict[float, str] = {}
    for factor, words in (
        (1 / scale, "the scale is missing"),
        (scale, "the scale is applied once too often"),
        (-1.0, "the sign is wrong"),
        (LOG2E, "the log2(e) of an exp2 is kept"),
        (1 / LOG2E, "there is an ln(2) too many"),
        (1 / evidence.group, "the query heads of a group are averaged"),
    ):
        names[factor] = f"{names[factor]}, or {words}" if factor in names else words
    return {
        factor: f"the values are {factor:.4g} times the right ones ({words})"
        for factor, words in names.items()
        if factor != 1
    }


def factors(evidence: GradientEvidence) -> Iterator[Hypothesis]:
    texts, place = known_factors(evidence), evidence.probe[1]
    got, right = evidence.got[place].double(), evidence.right[place]
    best = float((got * right).sum() / right.square().sum())
    if evidence.ratios.nan_to_num(0.0).max() > _FIT_ABOVE and 1e-3 < abs(best) < math.inf:
        for gain in (float(f"{best:.{digits}g}") for digits in (2, 3)):
            texts.setdefault(gain, f"the values are {gain:g} times the right ones")
    for gain, text in texts.items():
        yield Hypothesis("gradient_factor", text, gain=gain)


def deltas(evidence: GradientEvidence) -> Iterator[Hypothesis]:
    delta, group, width = evidence.delta, evidence.group, evidence.out.shape[3]
    mistakes: dict[str, Callable[[GradientBlock], Tensor]] = {
        "is left out": lambda x: 0 * x.delta,
        "is added, and not subtracted": lambda x: -x.delta,
        "is that of the first head": lambda x: delta[x.batch, 0, x.positions],
        "is that of the group's first head": lambda x: delta[x.batch, x.heads // group * group, x.positions],
        "is that of the first batch entry": lambda x: delta[0, x.heads, x.positions],
        "is multiplied by the scale": lambda x: x.delta * x.problem.scale,
    }
    for count in (count for count in (32, 64, 128, 256) if count < width):
        mistakes[f"has only the first {count} of the {width} columns"] = partial(
            lambda x, n: (x.dout * x.out)[:, :n].sum(-1, keepdim=True), n=count
        )
    for words, pick in mistakes.items() if evidence.name != "dv" else ():
        yield Hypothesis("gradient_delta", f"delta, the sum of dO O, {words}", _set, delta=pick)


def _set(block: GradientBlock, **picks: Callable[[GradientBlock], Any]) -> GradientBlock:
    return block.but(**{field: pick(block) for field, pick in picks.items()})


def weights(evidence: GradientEvidence) -> Iterator[Hypothesis]:
    """Hypotheses about P, which the backward pass computes again from the LSE."""
    problem, again = evidence.problem, "the backward pass"
    for factor, words in ((LOG2E, "has log2(e) once too often"), (1 / LOG2E, "enters exp2 without log2(e)")):
        pick = partial(lambda x, by: x.lse * by, by=factor)
        yield Hypothesis("lse_base", f"in {again}, the LSE {words}", _set, lse=pick)
    text = f"precision is lost: {again} reads an LSE that is rounded to the input dtype"
    text += offer("round_lse", evidence.declared.numerics)
    yield Hypothesis("precision", text, _set, lse=lambda x: x.lse.to(problem.q.dtype).double())
    if (sinks := problem.sinks) is not None:

        def without_sink(x: GradientBlock) -> Tensor:
            lse = x.lse + (-(sinks[x.heads, None] - x.lse).exp()).log1p()
            return lse.nan_to_num(math.inf, neginf=math.inf)

        yield Hypothesis("sink", f"{again} leaves the sink out of P", _set, lse=without_sink)
    if problem.softcap:
        yield Hypothesis("softcap", "the softcap's derivative is left out", slope=1.0)
        text = "the softcap's derivative takes the capped logit for the tanh"
        yield Hypothesis("softcap", text, _set, slope=lambda x: 1 - x.logits.square())
        text = f"{again} ignores the softcap"
        yield Hypothesis("softcap", text, lambda x: x.but(logits=x.q @ x.k.T * problem.scale, slope=1.0))


def masks(evidence: GradientEvidence) -> Iterator[Hypothesis]:
    problem = evidence.problem
    for given, words, changes in (
        (problem.causal, "the causal mask", {"causal": False}),
        (problem.window, "the window", {"window": None}),
        (problem.mask is not None, "the mask tensor", {"mask": None}),
        (problem.indices is not None, "the indices", {"indices": None}),
        (problem.causal and problem.window, "both masks", {"causal": False, "window": None}),
    ):
        if given:
            text = f"the backward pass ignores {words}"
            yield Hypothesis("mask_ignored", text, GradientBlock.as_if, **changes)
    for ignored in (masks_ignored, biases_ignored):
        yield from ignored(evidence.probe[0], "the backward pass ignores {}")
    if not (problem.causal or problem.window):
        return
    text = f"the backward pass aligns the mask {'bottom-right' if problem.top_left else 'top-left'}"
    yield Hypothesis("mask_alignment", text, GradientBlock.as_if, top_left=not problem.top_left)
    edges = {"right": "the mask's right edge"}
    if problem.window:
        edges |= {"left": "the window's left edge", "shift": "the whole mask"}
    for edge, words in edges.items():
        for step in (1, -1):
            text = f"in the backward pass, {words} is off by one"
            yield Hypothesis("mask_off_by_one", text, GradientBlock.band_moved, **{edge: step})


def _tile_dropped(block: GradientBlock, of_keys: bool, tile: int, index: int) -> GradientBlock:
    """Drops one tile. An index of -1 is the last tile, if there are several."""
    places = block.modifiers.keys if of_keys else block.positions[:, None]
    length = block.band.seqlen_k if of_keys else block.band.seqlen_q
    return block.but(times=places // tile != (index if index >= 0 else (length - 1) // tile or -1))


def terms(evidence: GradientEvidence) -> Iterator[Hypothesis]:
    """Hypotheses about what is summed: tiles, and the query heads of a group."""
    of_keys, group, declared = evidence.name == "dq", evidence.group, evidence.declared
    noun, length = ("keys", evidence.problem.k.shape[2]) if of_keys else ("queries", evidence.out.shape[2])
    for tile in dict.fromkeys((declared.tile_n if of_keys else declared.tile_m, 128, 64, 32)):
        for index in (-1, *range(min(_MOST_TILES, (length - 1) // tile))) if tile < length else ():
            which = "the last tile" if index < 0 else f"tile {index}"
            text = f"the backward pass drops {which} (assuming tiles of {tile} {noun})"
            yield Hypothesis("tile_dropped", text, _tile_dropped, of_keys=of_keys, tile=tile, index=index)
    for member, words in ((0, "first"), (group - 1, "last")) if group > 1 and not of_keys else ():
        pick = partial(lambda x, member: x.heads[:, None] % group == member, member=member)
        text = f"only the {words} query head of each group counts, and not their sum"
        yield Hypothesis("gradient_group", text, _set, times=pick)


def _with_dout(block: GradientBlock, dout: Tensor) -> GradientBlock:
    read = dout[block.batch, block.heads.to(dout.device), block.positions.to(dout.device)].to(block.dout)
    return block.but(dout=read, delta=(read * block.out).sum(-1, keepdim=True))


def strides(evidence: GradientEvidence) -> Iterator[Hypothesis]:
    given = evidence.context.buffers.get("dout")
    for words, order in (("BHSD", (0, 1, 2, 3)), ("BSHD", (0, 2, 1, 3))):
        if given is None or "cu_seqlens_q" in evidence.context.buffers:
            return
        if (dout := restrided(given, dense_strides(given, order))) is not None:
            text = f"the strides of dO are ignored: it is read as if dense, in the order {words}"
            yield Hypothesis("wrong_strides", text, _with_dout, dout=dout)


FAMILIES = (factors, deltas, weights, masks, terms, strides)


def special_values(evidence: GradientEvidence) -> Iterator[Finding]:
    """Findings about zeros and NaNs. These say little, so a cause must predict exactly where they are."""
    got, wrong, problem = evidence.got, evidence.wrong, evidence.problem
    if not got[wrong].any() and wrong.sum() > 1:
        yield Finding("unwritten", "the values are exactly 0 there, as if a zeroed buffer was left unwritten")
    if evidence.name == "dsinks" or got[wrong].isfinite().any():
        return
    lengths = problem.sequences or [(problem.q.shape[2], problem.k.shape[2])]
    queries, keys = torch.tensor(lengths, device=got.device).T[..., None, None]
    broken, lse = wrong.any(-1), evidence.lse[..., 0]
    real = (torch.arange(lse.shape[2], device=got.device) < queries).expand(lse.shape)
    empty = real & (lse == -math.inf)
    no_key = Finding("empty_rows", "in the backward pass, a row that sees no key gives NaN")
    if evidence.name != "dq":  # Such a row reaches every key of its KV head.
        heads, with_empty = broken.any(-1), empty.reshape(*got.shape[:2], -1).any(-1)
        if torch.equal(heads, with_empty) and (not heads.all() or torch.equal(empty, real)):
            yield no_key
        return
    spared = bool((real & ~broken).any())
    if torch.equal(broken, empty):
        yield no_key
    low = real & lse.isfinite() & (lse < -_OVERFLOW)
    for tile in dict.fromkeys((evidence.declared.tile_n, 128, 64)):
        if torch.equal(broken, low & (keys % tile > 0)) and (spared or _finite_at_logits_of_zero(evidence)):
            text = (
                "NaN arises where exp(-LSE) overflows, as it does if the last tile's padded keys are unmasked"
            )
            yield Finding("overflow", f"in the backward pass, {text}")
            return


def _finite_at_logits_of_zero(evidence: GradientEvidence) -> bool:
    """Whether dQ is finite for a Q of zeros. If every row is NaN, only this shows that low logits are why."""
    if (rerun := evidence.context.rerun) is None:
        return False
    dq = rerun(replace(evidence.problem, q=torch.zeros_like(evidence.problem.q))).get("dq")
    return dq is not None and bool(dq.isfinite().all())
