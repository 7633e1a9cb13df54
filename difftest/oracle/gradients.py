"""The right gradients, and how far from them rounding can take a kernel. Names follow docs/oracle.md.

Several sums are bounded by their 2-norms. That holds because dO is noise, which no rounding error follows.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..inputs.problem import Problem
from .blocks import Block, blocks, by_kv_head
from .logits import LOG2E, precision_of
from .narrow import DEVIATIONS
from .numerics import Precision
from .reference import tie_masses


class Expected(NamedTuple):
    exact: Tensor
    bound: Tensor  # on an element's error, beyond the result's own rounding


class Gradients(NamedTuple):
    """By name: dq, dk, dv, and dsinks if there are sinks. When k is v, dk is the sum of both."""

    expected: dict[str, Expected]
    deviations: dict[str, Tensor]  # the unit of the bias check, which dsinks has too few values for


class Forward(Protocol):
    """What the gradients need of a `Reference`."""

    out: Tensor
    bound: Tensor
    deviation: Tensor

    @property
    def lse(self) -> Tensor: ...

    @property
    def lse_bound(self) -> Tensor: ...


class Sums(NamedTuple):
    """What `gradient_block` returns, for the whole problem."""

    dq: Sequence[Tensor] | Tensor
    dk: Sequence[Tensor] | Tensor
    dv: Sequence[Tensor] | Tensor


class Rows(NamedTuple):
    """Each is (B * Hkv, rows, columns or 1)."""

    dout: Tensor
    lse: Tensor
    delta: Tensor  # dO . o
    delta_error: Tensor  # d
    weight_error: Tensor  # rho: relative, and shared by all the P of a row


def plain_sums(problem: Problem, rows: Rows, numerics: frozenset[str]) -> Sums:
    precision = precision_of(problem)
    u, group = precision.rounding, problem.q.shape[1] // problem.k.shape[1]
    dq = torch.zeros(3, *by_kv_head(problem, problem.q).shape, dtype=torch.float64, device=problem.q.device)
    dk, dv = (
        dq.new_zeros(parts, *by_kv_head(problem, x).shape) for parts, x in ((6, problem.k), (4, problem.v))
    )
    for block in blocks(problem, numerics):
        h, r = block.heads, block.rows
        # A kernel may round the gradient of each query head, and then add up the group.
        parts = gradient_block(block, Rows(*(x[h, r] for x in rows)), problem, precision, u * (group > 1))
        dq[:, h, r] = parts[0]
        dk[:, h] += parts[1]
        dv[:, h] += parts[2]
    return Sums(dq, dk, dv)


def compute_gradients(
    problem: Problem,
    reference: Forward,
    numerics: frozenset[str],
    compute_sums: Callable[[Problem, Rows, frozenset[str]], Sums] = plain_sums,
) -> Gradients:
    assert problem.dout is not None
    k_is_v = problem.k is problem.v
    if "backward_prescale_k" in numerics and (factor := problem.scale * LOG2E):
        problem = replace(problem, k=(problem.k.float() * factor).to(problem.q.dtype).double() / factor)
    precision, rows = precision_of(problem), _rows(problem, reference)
    u, group = precision.rounding, problem.q.shape[1] // problem.k.shape[1]
    dq, dk, dv = compute_sums(problem, rows, numerics)

    def of_keys(sums: Sequence[Tensor] | Tensor, like: Tensor, more: Tensor | float = 0.0) -> Expected:
        exact, l1, squares, floor = sums[:4]
        bound = _sum_bound(l1, squares, 4) + u * exact.to(l1.dtype).abs() + floor + more + 2.0**-126
        bound += precision.underflow * group * (group > 1)
        return Expected(exact.view(like.shape), bound.view(like.shape))

    found = {
        "dq": Expected(dq[0].view(problem.q.shape), dq[1].view(problem.q.shape) + 2.0**-126),
        "dk": of_keys(dk, problem.k, _sum_bound(dk[4], dk[5], 1.5)),
        "dv": of_keys(dv, problem.v),
    }
    steady = {"dq": dq[2], "dk": dk[3], "dv": dv[3]}
    if k_is_v:
        steady["dk"] = steady["dk"] + steady.pop("dv")
        (a, a_bound), (b, b_bound) = found["dk"], found.pop("dv")
        found["dk"] = Expected(a + b, a_bound + b_bound + u * (a.abs() + b.abs()) + 2 * precision.underflow)
    if problem.sinks is not None:
        found["dsinks"] = _of_sinks(problem, problem.sinks, rows, reference)
    # A bound is 4 times the 2-norm of its random terms. The rest may be all bias, of which a tenth passes.
    deviations = {
        name: found[name].bound / 4 + 10 * (x.view(found[name].bound.shape) + precision.underflow * group)
        for name, x in steady.items()
    }
    if "round_lse" in numerics:  # Rows with nearly one LSE round it the same way.
        shared = 10 * u * reference.lse.nan_to_num(neginf=0.0).abs().max()
        deviations = {name: x + shared * found[name].exact.abs() for name, x in deviations.items()}
    return Gradients(found, deviations)


def bias_lines(name: str, exact: Tensor, averaged: Tensor, empty: Tensor) -> Tensor:
    """Flags of a gradient's rows that the bias check takes, from (B, Hq, Sq, 1) flags of the output's."""
    if name == "dq":
        return averaged[..., 0]
    # Where most keys tie, all of P rounds one way. So a KV head needs mostly rows of many keys.
    many, rows = (flags.reshape(*exact.shape[:2], -1).sum(-1) for flags in (averaged, ~empty))
    return (many >= 0.75 * rows)[..., None] & exact.any(-1)


def _sum_bound(l1: Tensor, squares: Tensor, deviations: float) -> Tensor:
    """A bound on a sum of errors: their 1-norm, or some multiple of their 2-norm if that is less."""
    return torch.minimum(l1, deviations * squares.sqrt())


def steady_error(problem: Problem, logit_error: Tensor, magnitude: Tensor) -> Tensor:
    """Relative errors that differ from key to key, and need not cancel: the logit's, exp's and the sums'."""
    all_rows = problem.q.shape[1] // problem.k.shape[1] * problem.q.shape[2]
    sums = max(all_rows, problem.k.shape[2]) / precision_of(problem).block + 8
    return (logit_error + 2.0**-21 * magnitude).clamp(max=20).expm1() + sums * 2.0**-23


def dq_bound(dq: Tensor, l1: Tensor, squares: Tensor, floor: Tensor, shifted: Tensor, rho: Tensor) -> Tensor:
    """From the norms of its random terms, its steady part, and what a wrong delta adds."""
    return _sum_bound(l1, squares, 4) + floor + shifted + rho * dq.to(l1.dtype).abs()


def _rows(problem: Problem, reference: Forward) -> Rows:
    assert problem.dout is not None
    precision, dout, o = precision_of(problem), problem.dout.double(), reference.out
    # The kernel takes delta from its own output, which is rounded.
    terms = dout.abs() * (reference.bound + precision.rounding * o.abs())
    delta_error = _sum_bound(terms.sum(-1, keepdim=True), terms.square().sum(-1, keepdim=True), 4)
    delta_error += (o.shape[-1] / 2 + 4) * 2.0**-23 * (dout * o).abs().sum(-1, keepdim=True)
    lse = reference.lse.nan_to_num(neginf=0.0)
    weight_error = (reference.lse_bound + 2.0**-22 * lse.abs()).clamp(max=20).expm1()
    parts = (dout, lse, (dout * o).sum(-1, keepdim=True), delta_error, weight_error)
    return Rows(*(by_kv_head(problem, x) for x in parts))


def gradient_block(
    block: Block, rows: Rows, problem: Problem, precision: Precision, regrouped: float
) -> tuple[Tensor, Tensor, Tensor]:
    """dq, its bound and that bound's steady part; and for dk and dv, these rows' part of their sums."""
    s, k, (v, v_abs, _), scale = block.logits, block.k, block.moments, problem.scale
    q, dout, u, size = block.q.double(), rows.dout, precision.rounding, abs(scale)
    p = (s.values - rows.lse).exp_()
    gap = dout @ v.mT - rows.delta
    steady = steady_error(problem, s.error, s.magnitude)
    lost = 2 * p.clamp(max=precision.underflow)
    weights, random = p, (2 * u + precision.exp) * p
    if problem.softcap:
        slope, slope_error = s.slope(problem.softcap, precision)
        weights = p * slope
        random = (2 * u + precision.exp) * weights + slope_error * p
    ds, random = weights * gap, random * gap.abs()
    floor = steady * ds.abs() + lost * gap.abs()
    floor += weights * (dout.abs() @ v_abs.mT) * ((v.shape[-1] / precision.block + 4) * 2.0**-23)
    # dS may be rounded before the scale is applied, or after.
    floor += 2 * (ds.abs() + weights * rows.delta_error).clamp(max=precision.underflow / min(size or 1, 1))

    dq = ds @ k
    copies = (tie_masses(s.values, p) / p).nan_to_num_(nan=0.0).clamp_(max=k.shape[1])
    dq_floor = floor @ k.abs()
    norms = random @ k.abs(), (copies * random.square()) @ k.square()
    # A wrong delta also passes through the rounding of dS, where the keys no longer cancel.
    shifted = rows.delta_error * ((weights @ k).abs() + (2 * u + steady) * (weights @ k.abs()))
    bound = dq_bound(dq, *norms, dq_floor, shifted, rows.weight_error)

    def over_rows(errors: Tensor, x: Tensor) -> list[Tensor]:
        return [errors.mT @ x.abs(), errors.square().mT @ x.square()]

    dk = [
        ds.mT @ q * scale,
        *over_rows((random + (rows.weight_error + regrouped) * ds.abs()) * size, q),
        floor.mT @ q.abs() * size,
        *over_rows(weights * rows.delta_error * size, q),
    ]
    dv = [
        p.mT @ dout,
        *over_rows((u + precision.exp + rows.weight_error + regrouped) * p, dout),
        (steady * p + lost).mT @ dout.abs(),
    ]
    return torch.stack([dq * scale, bound * size, dq_floor * size]), torch.stack(dk), torch.stack(dv)


def _of_sinks(problem: Problem, sinks: Tensor, rows: Rows, reference: Forward) -> Expected:
    precision = precision_of(problem)
    dout, lse, delta, delta_error, weight_error = (x.reshape(*problem.q.shape[:3], -1) for x in rows)
    share = (sinks.double()[:, None, None] - lse).exp()
    terms = share * delta

    def total(x: Tensor) -> Tensor:
        return x.sum((0, 2, 3))

    steady = (terms[:, 0].numel() / 2 + 8) * 2.0**-23 + 2.0**-21 * sinks.double().abs()
    random, wrong_delta = terms.abs() * (weight_error + precision.exp), share * delta_error
    bound = _sum_bound(total(random), total(random.square()), 4) + steady * total(terms.abs())
    underflow = 2.0**-120 * (1 + total(delta.abs()))
    # Over all rows and columns, dO makes the errors of the output one Gaussian.
    variance = reference.deviation.square() + (precision.rounding * reference.out).square() / 3
    summed = DEVIATIONS * total((share * dout).square() * variance).sqrt()
    summed += (dout.shape[-1] / 2 + 4) * 2.0**-23 * total(share * (dout * reference.out).abs())
    bound += summed.minimum(_sum_bound(total(wrong_delta), total(wrong_delta.square()), 1.5)) + underflow
    # Sinks that a kernel keeps in the input dtype get a gradient in it too.
    return Expected(-total(terms), bound + precision.rounding * total(terms).abs())
