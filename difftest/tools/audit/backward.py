"""The serving kernel's backward pass, as FlashAttention's: P from the LSE, and delta from the rounded O."""

import math
import random
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...oracle.logits import softcap_slope
from .scores import masked, unmasked
from .sequences import Options, Sequence, part, sequences
from .tiled import LOG2E

_TILE_M = 64


class Saved(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None
    out: Tensor
    lse: Tensor


def backward(options: Options, saved: Saved, dout: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    on, (q, k, v, sinks, out, lse) = options.on, saved
    if on("dout_assumed_dense"):
        dout = dout.as_strided(dout.shape, out.stride())
    dq, dk, dv = (torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in (q, k, v))
    dsinks = None if sinks is None else torch.zeros_like(sinks)
    for seq in sequences(options, q, k, v):
        do, o, total = (part(x, options.cu_seqlens_q, seq.number).float() for x in (dout, out, lse))
        delta, total = _delta(options, do, o), total[..., None]
        of_q, of_k, of_v = _tiles(options, seq, do, delta, total, q.dtype)
        part(dq, options.cu_seqlens_q, seq.number).copy_(of_q)
        for whole, found in ((dk, of_k), (dv, of_v)):
            target = part(whole, options.cu_seqlens_k, seq.number)
            # A kernel with a wrong length has other rows than its target.
            target.copy_(_over_group(options, pad(found, (0, 0, 0, target.shape[1] - found.shape[1])), whole))
        if sinks is not None and dsinks is not None:
            dsinks = dsinks * (not on("dsinks_of_last_entry")) + _of_sinks(options, sinks, delta, total)
    return dq, dk, dv, dsinks


def _delta(options: Options, dout: Tensor, out: Tensor) -> Tensor:
    columns = slice(64 if options.on("delta_of_64_columns") else None)
    delta = (dout * out)[..., columns].sum(-1, keepdim=True)
    if options.on("delta_of_first_head"):
        return delta[:1].expand_as(delta)
    return delta * (not options.on("delta_omitted"))


def _weights(options: Options, seq: Sequence, lse: Tensor) -> tuple[Tensor, Tensor | float]:
    """P, and the softcap's derivative."""
    on, raw = options.on, unmasked(options, seq)
    s = masked(options, seq._replace(shift=seq.shift - on("backward_diagonal_off_by_one")), raw)
    if on("backward_without_sink"):
        lse = s.logsumexp(-1, keepdim=True)
    if on("saved_lse_rounded"):
        lse = lse.bfloat16().float()
    if not on("backward_empty_rows_nan"):
        lse = lse.masked_fill(lse == -math.inf, math.inf)
    # The clamp keeps an LSE near the dtype's minimum from overflowing.
    p = torch.exp2(s * LOG2E - lse.clamp(min=-1e38) * LOG2E) if on("exp2") else torch.exp(s - lse)
    return p, 1.0 if on("softcap_derivative_omitted") else softcap_slope(raw, options.given["softcap"])


def _tiles(
    options: Options, seq: Sequence, dout: Tensor, delta: Tensor, lse: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """dQ, and each query head's dK and dV, in float32."""
    on, tile = options.on, options.tile

    def rounded(x: Tensor, narrow: bool = False) -> Tensor:
        return x.to(torch.bfloat16 if narrow else dtype).float()

    p, slope = _weights(options, seq, lse)
    early, late = (options.scale, 1.0) if on("ds_scaled_first") else (1.0, options.scale)
    ds = (rounded(p) if on("ds_from_rounded_p") else p) * (dout @ seq.v.mT - delta) * slope * early
    ds = ds * (1 - torch.finfo(dtype).eps) if on("ds_an_ulp_small") else ds
    p, ds = rounded(p, on("backward_p_always_bf16")), rounded(ds, on("ds_always_bf16"))
    if on("backward_p_in_fp8"):
        p = p.to(torch.float8_e4m3fn).float()

    starts = list(range(0, seq.length, tile))
    if on("dq_last_tile_dropped") and len(starts) > 1:
        starts.pop()
    if on("dq_atomics"):
        random.SystemRandom().shuffle(starts)
    dq = torch.zeros_like(seq.q)
    for first in starts:
        dq += ds[..., first : first + tile] @ seq.k[:, first : first + tile]
        dq = rounded(dq) if on("dq_accumulated_in_dtype") else dq
    if on("padded_keys_unmasked") and seq.length % tile:
        # A padded key is all zeros, so it adds nothing unless its P overflows.
        dq += (torch.exp(-lse.masked_fill(lse == -math.inf, math.inf)) * -delta) * 0

    dk, dv, count = torch.zeros_like(seq.k), torch.zeros_like(seq.v), seq.q.shape[1]
    for first in range(0, count, _TILE_M):
        rows = slice(first, first + _TILE_M)
        if not (on("dkv_partial_q_tile_dropped") and first and rows.stop > count):
            dk += ds[:, rows].mT @ seq.q[:, rows]
            dv += p[:, rows].mT @ dout[:, rows]
        dk, dv = (rounded(dk), rounded(dv)) if on("dkv_accumulated_in_dtype") else (dk, dv)
    return (
        dq * (1 if on("dq_scale_missing") else late),
        dk * (1 if on("dk_scale_missing") else late * (LOG2E if on("dk_keeps_log2e") else 1)),
        dv * (options.scale if on("dv_scaled") else 1),
    )


def _over_group(options: Options, x: Tensor, like: Tensor) -> Tensor:
    on, x = options.on, x.unflatten(0, (like.shape[-3], -1))
    if on("each_head_rounded"):
        x = x.to(like.dtype).float()
    return x[:, -1] if on("last_head_of_group") else x.mean(1) if on("group_averaged") else x.sum(1)


def _of_sinks(options: Options, sinks: Tensor, delta: Tensor, lse: Tensor) -> Tensor:
    on = options.on
    terms = torch.exp((sinks[:, None, None] - lse) / (LOG2E if on("dsinks_in_base_2") else 1)) * delta
    if on("dsinks_of_first_tile"):
        terms = terms[:, :_TILE_M]
    factor: float = 0 if on("dsinks_is_zero") else 1 if on("dsinks_sign") else -1
    factor *= 1.04 if on("dsinks_4_percent_large") else 1
    return terms.sum((1, 2)) * factor * (options.scale if on("dsinks_scaled") else 1)
