"""The serving kernel's forward pass: an online softmax in each split of the keys, then their combination."""

import math

import torch
from torch import Tensor

from .scores import descale, masked, unmasked
from .sequences import Options, Sequence, part, sequences
from .tiled import LOG2E


def forward(options: Options, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    on, dtype = options.on, q.dtype if q.element_size() > 1 else torch.bfloat16
    out = torch.empty(*q.shape[:-1], v.shape[-1], dtype=dtype, device=q.device)
    lse = torch.empty(q.shape[:-1], dtype=torch.float32, device=q.device)
    if on("nan_lost_in_rope_columns"):
        q, k = map(_without_rope_nan, (q, k))
    for seq in sequences(options, q, k, v):
        s = masked(options, seq, unmasked(options, seq))
        if on("nan_logits_masked"):
            s = s.where(s > -math.inf, -math.inf)
        parts = [_online(options, seq, s, starts, q.dtype) for starts in _splits(options, seq.length)]
        partials, lses = (torch.stack(side) for side in zip(*parts, strict=True))
        o, total = _combined(options, partials, lses, sinks)
        if on("output_through_fp8"):
            unit = descale(options, "v", seq)
            o = _rounded(o / unit, torch.float8_e4m3fn) * unit
        o = o * 1.1 if on("fp8_output_a_tenth_large") else o
        if on("keyless_lse_is_zero") and not seq.length:
            total = torch.zeros_like(total)
        part(out, options.cu_seqlens_q, seq.number).copy_(o)
        part(lse, options.cu_seqlens_q, seq.number).copy_(total[..., 0])
    if on("packed_lse_transposed") and options.cu_seqlens_q is not None:
        lse = lse.T.reshape(lse.shape)
    return out, lse


def _without_rope_nan(x: Tensor) -> Tensor:
    """A NaN becomes 0 in the last third of the columns, where MLA has its RoPE part."""
    start, wide = x.shape[-1] * 2 // 3 + 1, x.to(torch.float32, copy=True)
    wide[..., start:].nan_to_num_(0.0)
    return wide.to(x.dtype)


def _splits(options: Options, length: int) -> list[range]:
    """The first key of each tile, for each split. With more splits than tiles, the last have none."""
    on, count, tile = options.on, options.num_splits or 1, options.tile
    tiles = -(-length // tile)
    each = max(1, tiles // count) if on("remainder_tiles_dropped") else -(-tiles // count)
    starts = range(0, length, tile)
    return [starts[i * each : (i + 1) * each + on("splits_overlap")] for i in range(count)]


def _rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    saturated = x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max) if dtype.itemsize == 1 else x
    return saturated.to(dtype).float()


def _round_p(options: Options, p: Tensor, dtype: torch.dtype) -> Tensor:
    on = options.on
    if dtype.itemsize > 1:
        return _rounded(p, dtype)
    # FlashAttention 3 moves P up by 2^8, to use more of e4m3's range.
    lift = 256 if on("p_times_256") else 1024 if on("p_saturates") else 1
    if on("p_in_e5m2"):
        return _rounded(p, torch.float8_e5m2)
    if on("fp8_p_truncated"):
        p = (p.view(torch.int32) & -(1 << 20)).view(torch.float32)
    return _rounded(p * lift, dtype) / lift


def _online(
    options: Options, seq: Sequence, s: Tensor, starts: range, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """One split's output, already divided by its own row sum, and its LSE."""
    on, v = options.on, seq.v
    m = s.new_full((*s.shape[:2], 1), -math.inf)
    total, acc = torch.zeros_like(m), s.new_zeros(*s.shape[:2], v.shape[2])
    if not starts and (on("empty_split_unwritten") or on("empty_split_lse_is_zero")):
        return (torch.empty_like(acc), m) if on("empty_split_unwritten") else (acc, total)
    for first in reversed(starts) if on("last_tile_first") else starts:
        keys = slice(first, first + options.tile)
        new = torch.maximum(m, s[..., keys].amax(-1, keepdim=True))
        base = new.masked_fill(new == -math.inf, 0)
        alpha, p, m = torch.exp(m - base), torch.exp(s[..., keys] - base), new
        rounded = _round_p(options, p, dtype)
        total = total * alpha + (rounded if on("sum_of_rounded_p") else p).sum(-1, keepdim=True)
        acc = acc * alpha + rounded @ v[:, keys]
    if on("nan_sum_gives_zeros"):
        acc, m, total = (x.where(total > 0, 0) for x in (acc, m, total))
    lse = m + total.log() + on("lse_keeps_the_256") * math.log(256)
    if not (on("hidden_split_gives_nan") and starts):
        total = total.masked_fill(total == 0, 1)
    return acc * (descale(options, "v", seq) / total), lse


def _combined(options: Options, parts: Tensor, lses: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """The splits are the first axis. A sink is one more split, with an output of 0."""
    on, count = options.on, len(parts)
    if on("partial_outputs_rounded"):
        parts = parts.bfloat16().float()
    if on("partial_lses_rounded"):
        lses = lses.bfloat16().float()
    if sinks is not None:
        copies = count if on("sink_in_every_split") else 1
        lses = torch.cat([lses, sinks[:, None, None].expand(copies, *lses.shape[1:])])
    top = lses.amax(0)
    top = torch.zeros_like(top) if on("combined_without_max") else top.masked_fill(top == -math.inf, 0)
    weights = torch.exp((lses - top) / (LOG2E if on("combined_in_base_2") else 1))
    lse = lses[0] if on("lse_of_first_split") else top + weights.sum(0).log()
    if on("splits_averaged"):
        weights = (lses > -math.inf).float()
    total = weights.sum(0)
    return (weights[:count] / total.masked_fill(total == 0, 1) * parts).sum(0), lse
