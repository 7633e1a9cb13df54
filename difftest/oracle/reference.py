"""The right answer, and how far from it rounding can take a kernel. Names follow docs/oracle.md."""

import math
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from ..inputs.problem import Problem
from ..spec.case import TILE
from .blocks import BINS, blocks, by_kv_head
from .gathered import gathered, worth_gathering
from .logits import LOG2E, Logits, precision_of
from .narrow import DEVIATIONS, accumulation, partial_sums
from .numerics import Precision


@dataclass
class Reference:
    """Every field is (B, Hq, Sq, Dv) or (B, Hq, Sq, 1)."""

    out: Tensor
    bound: Tensor  # on an element's error, beyond the output's own rounding
    deviation: Tensor  # the size that such an error is expected to have
    rms: Tensor  # the most that its RMS can be. Only a P in FP8 is held to it.
    averaged: Tensor  # rows with enough keys for the bias check
    lse: Tensor
    lse_bound: Tensor
    row_max: Tensor
    row_max_bound: Tensor
    empty: Tensor  # rows that see no key
    truncated: Tensor  # deliberately wrong: the output without the last tile of keys


def compute_reference(
    problem: Problem, numerics: frozenset[str] = frozenset(), normalized: bool = True, tile_n: int = TILE
) -> Reference:
    # The steps of INT8 follow the largest of all the keys.
    if worth_gathering(problem) and "quantize_qk_int8" not in numerics:
        return _joined(
            problem, [compute_reference(x, numerics, normalized, tile_n) for x in gathered(problem)]
        )
    precision, cut = precision_of(problem, numerics), (problem.k.shape[2] - 1) // tile_n * tile_n
    whole: dict[str, Tensor] = {}
    for block in blocks(problem, numerics):
        parts = reference_block(block.logits, block.moments, block.sinks, precision, normalized, cut)
        for field in fields(parts):
            part = getattr(parts, field.name)
            if field.name not in whole:
                whole[field.name] = part.new_empty(*problem.q.shape[:3], part.shape[-1])
            by_kv_head(problem, whole[field.name])[block.heads, block.rows] = part
    return Reference(**whole)


def _joined(problem: Problem, parts: list[Reference]) -> Reference:
    """The reference of a problem, from those of its gathered queries."""
    whole = {
        field.name: torch.cat([getattr(x, field.name)[:, :, 0] for x in parts]) for field in fields(Reference)
    }
    by_entry = {name: x.unflatten(0, (len(problem.q), -1)).transpose(1, 2) for name, x in whole.items()}
    return Reference(**{name: x.contiguous() for name, x in by_entry.items()})


def tie_masses(s: Tensor, p: Tensor) -> Tensor:
    """For each key, the weight of all those whose P has the same mantissa. Their rounding errors add up."""
    bins = (s * (LOG2E * BINS)).nan_to_num_(neginf=0.0).floor_().long().bitwise_and_(BINS - 1)
    return p.new_zeros(*p.shape[:-1], BINS).scatter_add_(-1, bins, p).gather(-1, bins)


def reference_block(
    s: Logits,
    moments: tuple[Tensor, Tensor, Tensor],
    sink: Tensor | None,
    precision: Precision,
    normalized: bool,
    cut: int,
) -> Reference:
    v, v_abs, v_squared = moments
    empty = (s.visible == 0).expand_as(s.magnitude)
    peak = s.values.amax(-1, keepdim=True)
    lse = of_keys = s.values.logsumexp(-1, keepdim=True)
    M, e_s = s.magnitude, s.error
    # A sink is one more key, with a value of 0. Unnormalised output does not depend on it.
    total = lse
    if sink is not None:
        lse = torch.logaddexp(lse, sink)
        total = lse if normalized else total
    p = (s.values - total.masked_fill(empty, 0)).exp_()
    p_sink = (
        torch.zeros_like(lse)
        if sink is None
        else (sink - lse).exp().nan_to_num().masked_fill(sink == math.inf, 1)
    )
    e_sink = 0 if sink is None else 2.0**-21 * p_sink * sink.abs().nan_to_num(posinf=0.0)

    o, L1 = p @ v, p @ v_abs
    w = tie_masses(s.values, p).mul_(p)
    R = (w.sum(-1, keepdim=True) + p_sink.square()).sqrt()
    L2 = (w @ v_squared).sqrt()
    u = precision.rounding + precision.exp + (0 if s.noise is None else s.noise.clamp(max=20).expm1())
    c = u * (4 * R).clamp(max=1) + e_sink
    e_a = (s.visible.double() / precision.block + 8) * 2.0**-23
    t = 2 * p.clamp(max=precision.underflow)
    if precision.fp8_p:
        # FP8 holds P relative to the row's maximum, with full precision down to its least normal number.
        top = torch.maximum(p.amax(-1, keepdim=True), p_sink * normalized)
        t = p.minimum(precision.underflow * top) * (p < precision.underflow / precision.rounding * top)
    t_sum, underflow = t.sum(-1, keepdim=True), t @ v_abs
    if precision.fp8_p:
        noise = 4 * (tie_masses(s.values, t).mul_(t) @ v_squared).sqrt()
        underflow = partial_sums(t, v, underflow, noise)
    # The last term lets a kernel flush fp32 subnormals.
    F = (e_a + 2.0**-21 * M) * L1 + underflow + 2.0**-126
    lse_bound = c + precision.exp + e_s + e_a + t_sum + 2.0**-22 * lse.abs().nan_to_num(posinf=0.0)
    peak_bound = e_s + 2.0**-21 * peak.abs().nan_to_num(posinf=0.0) + 2.0**-126
    # Of F: the part that may be all bias, and the part that is a maximum of noise.
    cut_off: Tensor | float = 0.0
    scattered: Tensor | float = 0.0
    if precision.narrow or precision.accumulator:
        F += (cut_off := accumulation(p, moments, L1, precision))
    if precision.partials or precision.v:
        # 2^-25 is where fp16 underflows. V in e4m3 may be scaled by its largest value.
        F += (precision.partials + precision.v) * partial_sums(p, v, L1, 4 * L2)
        F += 2.0**-25 * (0 < precision.partials < 2.0**-10) * ~empty
        F += precision.v * 2.0**-5 / 448 * v_abs.amax((-2, -1), keepdim=True) * ~empty
    if precision.lse:
        lse_bound += precision.lse * lse.abs().nan_to_num(posinf=0.0)
    if s.scatter is not None:
        # m: the weight that each key may gain. A key of no weight may take over, so p is not a factor.
        shift = (p * s.scatter).sum(-1, keepdim=True)
        log_p = s.values - total.masked_fill(empty, 0) + shift / 2
        m = ((log_p + s.scatter).clamp_(max=0).exp_() * -(-s.scatter).expm1()).nan_to_num_()
        squares = tie_masses(s.values, m).mul_(m)
        centred = squares @ v_squared - 2 * o * (squares @ v)
        centred += (squares.sum(-1, keepdim=True) + (shift * p_sink).square()) * o.square()
        scattered = centred.clamp_(min=0).sqrt_()
        most = (s.scatter * s.values.isfinite()).amax(-1, keepdim=True)
        F += scattered if normalized else scattered + (2 * most).clamp(max=20).expm1() * L1
        lse_bound += ((s.values + s.scatter).logsumexp(-1, keepdim=True) - of_keys).nan_to_num_()
        peak_bound += most
    if s.noise is not None:
        lse_bound += s.noise
        peak_bound += s.noise
    if s.flips is not None:
        moved = p * s.flips.clamp(max=20).expm1()
        share = moved.sum(-1, keepdim=True)
        F += moved @ v_abs + share * (o.abs() if normalized else L1)
        most = (s.flips * s.values.isfinite()).amax(-1, keepdim=True)
        lse_bound += most.minimum(share)
        peak_bound += most
    rounding = u * torch.minimum(L1, 4 * L2)
    truncated = p[..., :cut] @ v[..., :cut, :]

    if not normalized:
        row_sum = (total - peak).exp().masked_fill(empty, 0)
        bound = row_sum * (rounding + (2 * e_s).clamp(max=20).expm1() * L1 + F)
        averaged = torch.zeros_like(empty)
        return Reference(
            row_sum * o,
            bound,
            bound,
            bound,
            averaged,
            lse,
            lse_bound,
            peak,
            peak_bound,
            empty,
            row_sum * truncated,
        )

    spread = torch.minimum((p @ v_squared - o.square()).clamp_(min=0).sqrt(), L1 + o.abs())
    F += e_s.clamp(max=20).expm1() * spread + t_sum * o.abs()
    # A narrow accumulator's loss counts tenfold, since the bias check allows a tenth.
    deviation = u * (L2 + R * o.abs()) / math.sqrt(3) + F + 9 * cut_off - (1 - 2 / DEVIATIONS) * scattered
    return Reference(
        out=o,
        bound=rounding + c * o.abs() + F,
        deviation=deviation,
        rms=torch.hypot(u * L2 / math.sqrt(3), F - underflow / 2) if precision.fp8_p else deviation,
        averaged=(R < 0.25) & ~empty,
        lse=lse,
        lse_bound=lse_bound,
        row_max=peak,
        row_max_bound=peak_bound,
        empty=empty,
        truncated=(truncated / (p[..., :cut].sum(-1, keepdim=True) + p_sink)).nan_to_num_(),
    )
