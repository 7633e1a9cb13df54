"""The float64 logits of a block of rows, with the error that a correct kernel's may have."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .numerics import Precision
from .numerics import precision_of as precision_of

LOG2E = 1 / math.log(2)
# A key this far below the row's best has a weight that float32 cannot hold.
_NEGLIGIBLE = 110


class Logits(NamedTuple):
    values: Tensor  # (heads, rows, keys); -inf where masked
    visible: Tensor  # (rows, 1) or (heads, rows, 1): how many keys each row sees
    magnitude: Tensor  # (heads, rows, 1): M, the largest |scale| |q|.|k| of a visible key
    error: Tensor  # (heads, rows, 1): e_s
    flips: Tensor | None  # (heads, rows, keys): how far a declared rounding may go the other way
    noise: Tensor | None = None  # (heads, rows, 1): e_n, from a narrow accumulator


def masked_logits(
    q: Tensor,
    k: Tensor,
    hidden: Tensor | None,
    scale: float,
    softcap: float | None,
    numerics: frozenset[str],
    precision: Precision,
    bias: Tensor | None = None,
) -> Logits:
    """`q` is (heads, rows, D) in the input dtype, and `k` is (heads, keys, D) in float64."""
    dtype = q.dtype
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
    noise = (q.shape[-1] / 4 + 4) * precision.narrow * magnitude if precision.narrow else None
    if softcap:
        # tanh has a slope of at most 1. When built from exp, it also has an absolute error.
        largest = values.nan_to_num(neginf=0.0).abs_().amax(-1, keepdim=True)
        error = error + precision.tanh * largest + 2.0**-22 * softcap
    if bias is not None:
        # Only keys that can carry weight count, or one entry at the dtype's minimum would excuse anything.
        values += bias
        floor = values.amax(-1, keepdim=True) - 2 * error - _NEGLIGIBLE
        added = (bias.abs() * (values + 2.0**-20 * bias.abs() > floor)).amax(-1, keepdim=True)
        magnitude, error = magnitude + added, error + 2.0**-21 * added
    return Logits(values, visible, magnitude, error, flips, noise)
