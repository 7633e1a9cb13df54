"""Attention as the textbook has it, in float32: the reference that most kernel authors write."""

from typing import Any

import torch
from torch import Tensor

import difftest

from . import masks, needs

_MOST_LOGITS = 2**28


def fits(case: difftest.Case) -> str | None:
    logits = case.batch * case.heads_q * case.seqlen_q * case.all_keys
    copied = case.batch * case.heads_q * case.all_keys * max(case.head_dim, case.head_dim_v)
    return (
        "would hold more than 2^28 logits or copied keys at once"
        if max(logits, copied) > _MOST_LOGITS
        else None
    )


@difftest.implementation(
    dtypes=("bf16", "fp16", "fp32", "fp8", "fp8e5m2"),
    kv_formats=(None, "fp8_head", "fp8_token", "v32", "v4", "mxfp8", "nvfp4"),
    varlen_indices=True,
    out_of_range_indices=True,
    backward=True,
    any_last_stride=True,
    supports=fits,
    probe=needs.torch_version,
)
def fp32(
    q: Tensor,
    k: Any,
    v: Any,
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
    topk_length: Tensor | None = None,
    extra_k: Any = None,
    extra_v: Any = None,
    extra_indices: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    kv_format: str | None = None,
    head_dim_v: int | None = None,
) -> tuple[Tensor, Tensor]:
    if q.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32":
        raise NotImplementedError("TF32 is on in this process, so its matmuls would not be in float32")
    difftest.report_backend("torch.matmul in float32")
    dtype = q.dtype if q_scale is None else torch.bfloat16
    if kv_format:
        unpack = difftest.KVFormat.named(kv_format).unpack
        k, v, extra_k, extra_v = (
            x if x is None else unpack(x).transpose(1, 2) for x in (k, v, extra_k, extra_v)
        )
        k, v = (x if cu_seqlens_k is None else x[0, :, : cu_seqlens_k[-1]] for x in (k, v))
        v = v[..., :head_dim_v]

    def of_sequence(x: Tensor, entries: slice) -> Tensor:
        """A tensor with a row for each query, as (B, Sq, ...)."""
        return x[entries] if cu_seqlens_q is None else x.split(cu_seqlens_q.diff().tolist())[entries][0][None]

    def used(slots: Tensor, lengths: Tensor | None, keys: int, entries: slice) -> Tensor:
        """The indices, with -1 in every slot that does not count."""
        slots, slot = of_sequence(slots, entries), torch.arange(slots.shape[-1], device=q.device)
        slots = (
            slots
            if lengths is None
            else slots.masked_fill(slot >= of_sequence(lengths, entries)[..., None], -1)
        )
        return slots.masked_fill(slots >= keys, -1)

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
        listed = None if indices is None else used(indices, topk_length, k.shape[2], entries)
        given = None if mask is None else mask[entries, ..., : k.shape[2]]
        if (bias := masks.merged(given, masks.visible(q, k, causal, window, top_left, listed))) is not None:
            s = s.masked_fill(~bias, -torch.inf) if bias.dtype == torch.bool else s + bias
        if page_table is not None:  # A page that lies before every window may hold anything.
            v = v.masked_fill(s.isneginf().flatten(1, 2).all(1)[:, None, :, None], 0)
        if extra_indices is not None:
            more_k, more_v = (x.transpose(0, 1).flatten(1, 2)[None].float() for x in (extra_k, extra_v))
            more = q @ _per_head(more_k, q).mT * scale
            more = torch.tanh(more / softcap) * softcap if softcap else more
            listed = used(extra_indices, extra_topk_length, more_k.shape[2], entries)
            seen = masks.visible(q, more_k, False, None, False, listed)
            assert seen is not None
            s = torch.cat([s, more.masked_fill(~seen, -torch.inf)], dim=-1)
            v = torch.cat([v, more_v[..., : v.shape[3]].masked_fill(~seen.any(2)[..., None], 0)], dim=2)
        if sinks is not None:
            s = torch.cat([s, sinks[:, None, None].expand(*s.shape[:3], 1)], dim=-1)
        # Filling in a row with no key, or with a sink of +inf, keeps NaN out of the gradients too.
        empty = s.isneginf().all(-1, keepdim=True)
        empty = empty if sinks is None else empty | sinks.isposinf()[:, None, None]
        p = s.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)
        return (p[..., : v.shape[2]] @ _per_head(v, q)).to(dtype), s.logsumexp(-1)

    if k.shape[:-1] != v.shape[:-1]:
        raise ValueError(f"k of {tuple(k.shape)} and v of {tuple(v.shape)} differ in more than the head dim")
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
