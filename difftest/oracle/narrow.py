"""The terms of the bound for arithmetic that is narrower than fp32. Names follow docs/oracle.md."""

import torch
from torch import Tensor

from .numerics import Precision

RANGES = 8
DEVIATIONS = 6  # how far an error that is a sum of many roundings may go


def partial_sums(weights: Tensor, v: Tensor, whole: Tensor, noise: Tensor) -> Tensor:
    """H: how large the sums of `weights * v` over ranges of keys can be, added up.

    `whole` is the 1-norm. Over long ranges, only a part of V that keeps its sign comes near that, and the
    rest is within `noise`.
    """
    ranges = zip(weights.tensor_split(RANGES, -1), v.tensor_split(RANGES, -2), strict=True)
    return torch.minimum(whole, sum(((w @ x).abs_() for w, x in ranges), noise))


def accumulation(p: Tensor, moments: tuple[Tensor, ...], L1: Tensor, precision: Precision) -> Tensor:
    """What PV's sum loses in fp16, or in 14 bits.

    Each step loses a last bit of the sum so far. Those losses add up only as far as V's signs agree.
    """
    v, _, v_squared = moments
    top = p.amax(-1, keepdim=True)
    size = partial_sums(p, v, L1, 3 * (p.square() @ v_squared).sqrt())

    def steps(counted: Tensor, keys: int) -> tuple[Tensor, Tensor]:
        n, agreeing = counted.sum(-1, keepdim=True), (counted.double() @ v.sign()).abs_()
        return n, torch.minimum(n / keys, (n / keys).sqrt() + agreeing / keys) + 8

    lost = torch.zeros_like(size)
    if precision.accumulator:
        lost += steps(p > 0, 16)[1] * (precision.accumulator * size + 2.0**-25 * top)
    if precision.narrow:
        # Each product is truncated, so two lose one bit, and so is the sum after each 32. The rest underflow.
        n, count = steps(p > precision.underflow * top, 2)
        lost += torch.minimum(n / 2 + 8, count + n / 32) * precision.narrow * size
    return lost


def logit_scatter(q: Tensor, k: Tensor, products: Tensor, sizes: Tensor, precision: Precision) -> Tensor:
    """e_j, before the scale: the error of each q.k whose operands or products are rounded."""
    if precision.qk is None:
        # A tree rounds each product and about ten partial sums of it, and its last sums are near q.k.
        norm = (q.square() @ k.square().mT).sqrt_()
        return precision.products * torch.minimum(8 * norm + 3 * products.abs(), 16 * sizes)
    relative, q_step, k_step = precision.qk
    of_q, of_k = relative * q.abs() + q_step, relative * k.abs() + k_step
    worst = of_q @ (k.abs() + of_k).mT + q.abs() @ of_k.mT
    variance = (of_q.square() @ k.square().mT + q.square() @ of_k.square().mT) / 3
    return torch.minimum(worst, DEVIATIONS * variance.sqrt_())
