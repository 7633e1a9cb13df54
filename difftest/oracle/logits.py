"""The float64 logits of a block of rows, with the error that a correct kernel's may have.

No adapter or kernel may share this module's mask or head mapping: a shared mistake would pass.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..inputs.problem import Problem
from .numerics import PRECISIONS

LOG2E = 1 / math.log(2)


class Logits(NamedTuple):
    values: Tensor  # (heads, rows, keys); -inf where masked
    visible: Tensor  # (rows, 1): how many keys each row sees
    magnitude: Tensor  # (heads, rows, 1): M, the largest |scale| |q|.|k| of a visible key
    error: Tensor  # (heads, rows, 1): e_s
    flips: Tensor | None  # (heads, rows, keys): how far a declared rounding may go the other way


def hidden_keys(problem: Problem, positions: Tensor) -> Tensor | None:
    """For the queries at these positions, (rows, keys) flags of the keys that they must not see."""
    if not problem.causal and problem.window is None:
        return None
    seqlen_q, seqlen_k = problem.q.shape[2], problem.k.shape[2]
    diagonal = positions if problem.top_left else positions + (seqlen_k - seqlen_q)
    ahead = torch.arange(seqlen_k, device=positions.device) - diagonal[:, None]
    if problem.window is None:
        return ahead > 0
    left, right = problem.window
    return (ahead < -left) | (ahead > (0 if problem.causal else right))


def logits(problem: Problem, q: Tensor, k: Tensor, positions: Tensor, numerics: frozenset[str]) -> Logits:
    """`q` is (heads, rows, D) in the input dtype, and `k` is (heads, keys, D) in float64."""
    return masked_logits(q, k, hidden_keys(problem, positions), problem.scale, problem.softcap, numerics)


def masked_logits(
    q: Tensor, k: Tensor, hidden: Tensor | None, scale: float, softcap: float | None, numerics: frozenset[str]
) -> Logits:
    dtype, precision = q.dtype, PRECISIONS[str(q.dtype)]
    if "prescale_q" in numerics:
        q, scale = (q.float() * scale).to(dtype), 1.0
    elif "prescale_q_log2e" in numerics:
        q, scale = (q.float() * (scale * LOG2E)).to(dtype), 1 / LOG2E
    q = q.double()
    products, sizes = q @ k.mT, q.abs() @ k.abs().mT
    relative = (q.shape[-1] / precision.block + 4) * 2.0**-23

    def finish(x: Tensor) -> Tensor:
        x = (x.to(dtype).double() if "round_qk" in numerics else x) * scale
        x = x.to(dtype).double() if "round_logits" in numerics else x
        return torch.tanh(x / softcap) * softcap if softcap else x

    values, flips = finish(products), None
    if numerics & {"round_qk", "round_logits"}:
        flips = (finish(products + relative * sizes) - finish(products - relative * sizes)).abs_()

    visible = torch.full((q.shape[-2], 1), k.shape[-2], device=q.device)
    if hidden is not None:
        visible = visible - hidden.sum(-1, keepdim=True)
        sizes.masked_fill_(hidden, 0)
        values.masked_fill_(hidden, -math.inf)
    magnitude = sizes.amax(-1, keepdim=True) * abs(scale)
    error = relative * magnitude
    if softcap:
        # tanh has a slope of at most 1. When built from exp, it also has an absolute error.
        largest = values.nan_to_num(neginf=0.0).abs_().amax(-1, keepdim=True)
        error = error + precision.tanh * largest + 2.0**-22 * softcap
    return Logits(values, visible, magnitude, error, flips)
