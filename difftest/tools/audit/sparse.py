"""A sparse MLA kernel in torch, with FlashMLA's conventions and switches as in tiled.py.

It gathers tokens by physical index from one or two pools, and decodes their bytes itself.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .tiled import LOG2E, On

TILE = 64  # slots
_E4M3, _ROPE = torch.float8_e4m3fn, 64


class Pool(NamedTuple):
    cache: (
        Tensor  # (pages, page size, 1, columns or bytes), or (tokens, 1, columns) if varlen and not quantised
    )
    indices: Tensor  # (..., slots), physical
    lengths: Tensor | None
    page_size: int


def _bytes(on: On, pool: Pool, index: Tensor, offset: Callable[[Tensor], Tensor], count: int) -> Tensor:
    """`count` bytes of each token, from an offset in its page that depends on its place there."""
    cache, size = pool.cache, pool.page_size
    stride = cache[0].numel() if on("page_stride_unpadded") else cache.stride(0)
    memory = cache.as_strided(((len(cache) - 1) * cache.stride(0) + cache[0].numel(),), (1,))
    start = index // size * stride + offset(index % size)
    return memory[start.clamp(0, len(memory) - count)[..., None] + torch.arange(count, device=index.device)]


def _decoded(on: On, pool: Pool, index: Tensor, kv_format: str) -> Tensor:
    """The tokens of a cache in DeepSeek-V3.2's or V4's format."""
    other = index - index % pool.page_size if on("scales_of_first_token") else index
    other = other ^ 1 if on("scales_of_neighbour_token") else other
    if kv_format == "v32":
        token, block = _bytes(on, pool, index, lambda i: i * 656, 656), 128
        scales = _bytes(on, pool, other, lambda i: i * 656 + 512, 16).view(torch.float32)
    else:
        width, tail, step = (584, 576, 584) if on("scales_read_inline") else (576, pool.page_size * 576, 8)
        token, block = _bytes(on, pool, index, lambda i: i * width, 576), 64
        exponents = _bytes(on, pool, other, lambda i: tail + i * step + on("pad_byte_read_as_scale"), 7)
        scales = exponents.view(torch.float8_e8m0fnu).float()
    if on("scale_of_next_block"):
        scales = scales.roll(-1, -1)
    if on("scale_of_first_block"):
        scales = scales[..., :1].expand_as(scales)
    codes, rope = token[..., : scales.shape[-1] * block].view(_E4M3).float(), token[..., -2 * _ROPE :]
    values = codes if on("cache_scales_ignored") else codes * scales.repeat_interleave(block, -1)
    rope = rope[..., :_ROPE].view(_E4M3) if on("rope_read_as_fp8") else rope.view(torch.bfloat16)
    return torch.cat([values, rope.float()], -1)


def _used(on: On, pool: Pool, count: int, second: bool) -> tuple[Tensor, Tensor]:
    """The indices, and flags of the slots that count. The pool has `count` tokens."""
    index, lengths = pool.indices.long(), pool.lengths
    if on("index_clamped"):
        index = index.clamp(max=count - 1)
    if on("index_wrapped"):
        index = index.where(index < 0, index % count)
    used, slots = (index >= 0) & (index < count), index.shape[-1]
    if lengths is not None and not on("topk_length_ignored") and not (second and on("extra_length_ignored")):
        lengths = lengths + on("topk_length_inclusive") + on("topk_length_rounded_up") * (-lengths % TILE)
        lengths = lengths.flatten()[0] if on("topk_length_of_first_row") else lengths
        used &= torch.arange(slots, device=index.device) < lengths[..., None]
    if on("stops_at_unused_tile"):
        tiles = pad(used, (0, -slots % TILE)).unflatten(-1, (-1, TILE)).any(-1)
        used &= tiles.cumprod(-1).repeat_interleave(TILE, -1)[..., :slots] > 0
    return index * used, used


def _gathered(on: On, pool: Pool, kv_format: str | None, second: bool) -> tuple[Tensor, Tensor]:
    """The (..., slots, D) keys, and flags of the slots that count."""
    tokens = pool.cache.shape[:-1].numel()
    if not tokens:
        return torch.zeros(*pool.indices.shape, pool.cache.shape[-1]).to(pool.cache.device), pool.indices < -1
    index, used = _used(on, pool, tokens, second)
    keys = _decoded(on, pool, index, kv_format) if kv_format else pool.cache.flatten(0, -2)[index].float()
    return keys.masked_fill(~used[..., None], 0), used


def _attend(
    on: On, q: Tensor, k: Tensor, used: Tensor, scale: float, sinks: Tensor | None, head_dim_v: int
) -> tuple[Tensor, Tensor, Tensor]:
    """An online softmax over tiles of slots. Returns O in float32, the LSE and the max logits."""
    v = k[..., -head_dim_v:] if on("v_from_last_columns") else k[..., :head_dim_v]
    columns = slice(-_ROPE if on("rope_dropped") else None)
    s = (q[..., columns] @ k[..., columns].mT * scale).masked_fill(~used[..., None, :], -math.inf)
    peak, total, out = torch.full_like(s[..., :1], -math.inf), torch.zeros_like(s[..., :1]), torch.zeros(())
    for logits, values in zip(s.split(TILE, -1), v.split(TILE, -2), strict=True):
        old, peak = peak, peak.maximum(logits.amax(-1, keepdim=True))
        base = peak if on("unused_tile_gives_nan") else peak.nan_to_num(math.nan, neginf=0.0)
        alpha, p = (old - base).exp(), (logits - base).exp()
        total = total * alpha + p.sum(-1, keepdim=True)
        out = out * (1 if on("gathered_o_not_rescaled") else alpha) + p.bfloat16().float() @ values
    lse, out = peak + total.log(), out / total.where(total != 0, 1)
    if sinks is not None:
        sink = sinks[:, None]
        if on("plus_inf_sink_gives_nan"):  # The sink joins the maximum, and inf - inf is NaN.
            top = lse.maximum(sink).nan_to_num(math.nan, math.inf, 0.0)
            out = out * (lse - top).exp() / ((lse - top).exp() + (sink - top).exp()).clamp(min=1e-30)
        else:
            share = (lse - sink).sigmoid()
            out = out * (share if on("minus_inf_sink_gives_nan") else share.masked_fill(total == 0, 0))
        lse = torch.logaddexp(lse, sink) if on("lse_has_the_sink") else lse
        peak = peak.maximum(sink) if on("max_logits_with_sink") else peak
    peak = peak / scale if on("max_logits_unscaled") else peak * LOG2E if on("max_logits_in_base_2") else peak
    peak = peak.masked_fill(total == 0, 0) if on("empty_max_logit_is_zero") else peak
    lse = lse if on("empty_lse_is_minus_inf") else lse.masked_fill(lse == -math.inf, math.inf)
    return out, lse[..., 0].mT, peak[..., 0].mT


def _quantized(q: Tensor) -> Tensor:
    scale = q.abs().amax(-1, keepdim=True).clamp(min=2.0**-60) / 448
    return (q / scale).to(_E4M3).float() * scale


def _through(page_table: Tensor, indices: Tensor, size: int) -> Tensor:
    pages = (indices.long() // size).clamp(0, page_table.shape[1] - 1)
    physical = page_table.gather(1, pages.flatten(1)).view_as(indices) * size + indices % size
    return physical.where(indices >= 0, -1)


def kernel(*switches: str) -> Callable[..., Any]:
    """A kernel that takes physical indices, in the layout "bshd"."""
    on = frozenset(switches).__contains__

    def attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float,
        physical_indices: Tensor,
        sinks: Tensor | None = None,
        topk_length: Tensor | None = None,
        extra_k: Tensor | None = None,
        extra_indices: Tensor | None = None,
        extra_topk_length: Tensor | None = None,
        page_table: Tensor | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_k: Tensor | None = None,
        kv_format: str | None = None,
        head_dim_v: int | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        size = k.shape[1] if k.dim() == 4 else max(1, len(k))
        if on("physical_translated_again") and page_table is not None:
            table = (
                page_table if cu_seqlens_q is None else page_table.repeat_interleave(cu_seqlens_q.diff(), 0)
            )
            physical_indices = _through(table, physical_indices, size)
        if on("plan_kept") and topk_length is not None:  # It is made once for each buffer of lengths.
            topk_length = vars(topk_length).setdefault("plan", topk_length.clone())
        pools = [Pool(k, physical_indices, topk_length, size)]
        if extra_k is not None and extra_indices is not None and not on("second_pool_missed"):
            size = size if on("second_pool_takes_first_page_size") else extra_k.shape[1]
            pools.append(Pool(extra_k, extra_indices, extra_topk_length, size))
        parts = [_gathered(on, pool, kv_format, bool(number)) for number, pool in enumerate(pools)]
        wide = _quantized(q.float()) if on("q_quantised") else q.float()
        options = (scale, sinks, head_dim_v or v.shape[-1])
        keys, used = torch.cat([x for x, _ in parts], -2), torch.cat([x for _, x in parts], -1)
        out, lse, peak = _attend(on, wide, keys, used, *options)
        if on("second_pool_has_own_softmax"):
            out = torch.stack([_attend(on, wide, x, flags, *options)[0] for x, flags in parts]).sum(0)
        return out.to(q.dtype), lse, peak

    return attention


def logical_kernel(*switches: str) -> Callable[..., Any]:
    """A kernel that takes logical indices and a page table."""
    physical = kernel(*switches)

    def attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float,
        indices: Tensor,
        page_table: Tensor,
        seqlens_k: Tensor,
        sinks: Tensor | None = None,
        kv_format: str | None = None,
        head_dim_v: int | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        indices = indices.where(indices < seqlens_k[:, None, None], -1)
        slots = (
            indices if "logical_used_as_physical" in switches else _through(page_table, indices, k.shape[1])
        )
        options = {"scale": scale, "sinks": sinks, "kv_format": kv_format, "head_dim_v": head_dim_v}
        return physical(q, k, v, physical_indices=slots, **options)

    return attention
