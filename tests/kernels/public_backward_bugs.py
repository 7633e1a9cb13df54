"""The held-out bugs of the backward pass. `public_bugs.py` describes and exports them."""

import functools
import math

import torch
from bug_model import EXP_OVERFLOWS, VARLEN, Bug, modelled, same_dims

BACKWARD = {
    "dropout_missing_from_backward": Bug(
        "nki-samples#81", "The backward pass leaves dP undropped and takes P after dropout, for dQ and dK."
    )  # No case has dropout.
}
bug = functools.partial(modelled, BACKWARD)


def _with_gradient(x, edit):
    """Return x, with `edit` applied to its gradient."""
    x = x.view_as(x)
    if x.requires_grad:
        x.register_hook(edit)
    return x


@bug(
    "flash-attention#2896",
    "bf16-sq64-sk64-d72-bwd",
    takes=f"causal window {VARLEN}",
    head_dims=range(8, 257, 8),
    backward=True,
)
def dq_accumulator_padding(c):
    """dQ's accumulator is written with the head dim padded to 16 but read with it padded to 32."""
    if math.ceil(c.q.shape[-1] / 16) * 16 in (80, 112):
        # The report counts four wrong values in each column. Assumed: they are the last rows.
        stale = c.arange(c.q.shape[-2])[:, None] >= c.q.shape[-2] - 4
        return c.right(q=_with_gradient(c.q, lambda dq: dq.masked_fill(stale, 0)))


@bug(
    "cudnn-frontend#1072",
    "bf16-h2-sq1-sk128-d64-bwd-very_low",
    takes="causal top_left window",
    head_dims=range(8, 257, 8),
    backward=True,
)
def one_query_with_low_lse(c):
    """With one query whose LSE is far below zero, dK and dV are NaN though the keys fill their tiles."""
    shape = c.q.shape[2:] == (1, 64) and c.k.shape[2] % 128 == 0
    if shape and c.q.dtype == torch.bfloat16 and not (c.causal or c.window):
        # Assumed: far means that exp(-LSE) overflows.
        low = (c.result[1] < -EXP_OVERFLOWS).view(*c.k.shape[:2], -1).any(-1)[..., None, None]
        k, v = (_with_gradient(x, lambda dx: dx.masked_fill(low, torch.nan)) for x in (c.k, c.v))
        return c.right(k=k, v=v)


@bug(
    "triton#4541",
    "fp16-sq128-sk128-d64-bwd",
    takes="causal",
    when=lambda case: (
        same_dims(case) and case.group == 1 and case.seqlen_q == case.seqlen_k and case.seqlen_q % 128 == 0
    ),
    dtypes=["fp16"],
    head_dims=[16, 32, 64, 128, 256],
    contiguous=True,
    backward=True,
    lse=False,
)
def backward_always_causal(c):
    """The tutorial's backward pass applies the causal mask even if the forward pass did not."""
    if not c.causal and any(x.requires_grad for x in (c.q, c.k, c.v)):
        masked = c.right(causal=True)[0]
        return c.edited(lambda out: out.detach() + (masked - masked.detach()))
