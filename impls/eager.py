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


@difftest.implementation(
    dtypes=("bf16", "fp16", "fp32", "fp8", "fp8e5m2"), backward=True, supports=fits, probe=needs.torch_version
)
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
    alibi_slopes: Tensor | None = None,
    mask: Tensor | None = None,
    indices: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    page_table: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    if q.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32":
        raise NotImplementedError("TF32 is on in this process, so its matmuls would not be in float32")
    difftest.report_backend("torch.matmul in float32")
    dtype = q.dtype if q_scale is None else torch.bfloat16

    def attend(entries: slice, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v = (
            x if by is None else x * _per_head(by[entries], x)[..., None, None]
            for x, by in ((q, q_scale), (k, k_scale), (v, v_scale))
        )
        s = q @ _per_head(k, q).mT * scale
        if softcap:
            s = torch.tanh(s / softcap) * softcap
        if alibi_slopes is not None:
            slopes = alibi_slopes if alibi_slopes.dim() == 1 else alibi_slopes[entries]
            row, key = (torch.arange(-x.shape[2], 0, device=x.device) for x in (q, k))
            s = s - slopes[..., None, None] * (row[:, None] - key).abs()
        listed = None if indices is None else indices[entries]
        given = None if mask is None else mask[entries, ..., : k.shape[2]]
        if (bias := masks.merged(given, masks.visible(q, k, causal, window, top_left, listed))) is not None:
            s = s.masked_fill(~bias, -torch.inf) if bias.dtype == torch.bool else s + bias
        if page_table is not None:  # A page that lies before every window may hold anything.
            v = v.masked_fill(s.isneginf().flatten(1, 2).all(1)[:, None, :, None], 0)
        if sinks is not None:
            s = torch.cat([s, sinks[:, None, None].expand(*s.shape[:3], 1)], dim=-1)
        # Filling in a row with no key before the softmax keeps NaN out of the gradients too.
        empty = s.isneginf().all(-1, keepdim=True)
        p = s.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)
        return (p[..., : k.shape[2]] @ _per_head(v, q)).to(dtype), s.logsumexp(-1)

    q, k, v = q.float(), k.float(), v.float()
    if cu_seqlens_q is None and seqlens_k is None:
        return attend(slice(None), q, k, v)
    queries = list(q) if cu_seqlens_q is None else q.split(cu_seqlens_q.diff().tolist(), 1)
    keys, values = (_sequences(x, cu_seqlens_k, page_table, seqlens_k) for x in (k, v))
    parts = [
        attend(slice(i, i + 1), *(x[None] for x in tensors))
        for i, tensors in enumerate(zip(queries, keys, values, strict=True))
    ]
    out, lse = (
        torch.cat(side) if cu_seqlens_q is None else torch.cat(side, 2)[0]
        for side in zip(*parts, strict=True)
    )
    return out, lse


def _per_head(x: Tensor, like: Tensor) -> Tensor:
    return x.repeat_interleave(like.shape[1] // x.shape[1], dim=1)


def _sequences(
    x: Tensor, offsets: Tensor | None, page_table: Tensor | None, lengths: Tensor | None
) -> list[Tensor]:
    """K or V of each batch entry, as (heads, length, head dim)."""
    if offsets is not None:
        return list(x.split(offsets.diff().tolist(), 1))
    assert lengths is not None
    rows = x if page_table is None else x[page_table].transpose(1, 2).flatten(2, 3)
    return [entry[:, :length] for entry, length in zip(rows, lengths.tolist(), strict=True)]
