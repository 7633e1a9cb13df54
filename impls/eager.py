"""Attention as the textbook has it, in float32: the reference that most kernel authors write."""

import torch
from torch import Tensor

import difftest

from . import masks, needs

_MOST_LOGITS = 2**28


def fits(case: difftest.Case) -> str | None:
    logits = case.batch * case.heads_q * case.seqlen_q * case.seqlen_k
    copied = case.batch * case.heads_q * case.seqlen_k * max(case.head_dim, case.head_dim_v)
    return (
        "would hold more than 2^28 logits or copied keys at once"
        if max(logits, copied) > _MOST_LOGITS
        else None
    )


@difftest.implementation(dtypes=("bf16", "fp16", "fp32"), supports=fits, probe=needs.torch_version)
def fp32(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    top_left: bool,
    window: masks.Window,
    sinks: Tensor | None,
    softcap: float | None,
) -> tuple[Tensor, Tensor]:
    tf32 = q.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    if tf32:
        raise NotImplementedError("another implementation has turned TF32 on in this process")
    difftest.report_backend("torch.matmul in float32")
    keys, values = (x.float().repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    s = q.float() @ keys.mT * scale
    if softcap:
        s = torch.tanh(s / softcap) * softcap
    if (seen := masks.visible(q, k, causal, window, top_left)) is not None:
        s = s.masked_fill(~seen, -torch.inf)
    if sinks is not None:
        s = torch.cat([s, sinks[:, None, None].expand(*s.shape[:3], 1)], dim=-1)
    lse = s.logsumexp(-1)
    p = s.softmax(-1).masked_fill(lse.isneginf()[..., None], 0)
    return (p[..., : k.shape[2]] @ values).to(q.dtype), lse
