"""A tiled attention kernel in torch, with switches for correct variants and for planted faults.

`kernel("name", ...)` builds one. The names are listed in planted.py. This file needs only torch.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

On = Callable[[str], bool]
Window = tuple[int, int] | None
Scores = Callable[[int], Tensor]
State = tuple[Tensor, Tensor, Tensor]
LOG2E = math.log2(math.e)


def kernel(*switches: str, tile_m: int = 128, tile_n: int = 128) -> Callable[..., Any]:
    on = frozenset(switches).__contains__
    memory: dict[object, Any] = {"calls": 0}

    def attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float,
        causal: bool,
        top_left: bool = False,
        window: Window = None,
        sinks: Tensor | None = None,
        softcap: float | None = None,
    ) -> Any:
        memory["calls"] += 1
        scale = _scale(on, memory, q, k, scale)
        keys, values = _heads(on, q, k, v)
        (batch, heads, seqlen_q, _), seqlen_k = q.shape, k.shape[2]
        out = torch.empty(batch, heads, seqlen_q, v.shape[3], dtype=q.dtype, device=q.device)
        lse = torch.empty(batch, heads, seqlen_q, dtype=torch.float32, device=q.device)
        shift = 0 if top_left or on("causal_top_left") else seqlen_k - seqlen_q
        if on("causal_shift_clamped"):
            shift = max(shift, 0)
        for start in range(0, seqlen_q, tile_m):
            rows = slice(start, start + tile_m)
            diagonal = torch.arange(seqlen_q, device=q.device)[rows, None] + shift

            def scores(first: int, rows: slice = rows, diagonal: Tensor = diagonal) -> Tensor:
                s = _logits(on, q[:, :, rows], keys[:, :, first : first + tile_n], scale, softcap)
                return _masked(on, s, first, diagonal, causal, window, softcap)

            state = _sweep(on, scores, values, tile_n, q.dtype)
            if on("last_partial_q_tile_unwritten") and start and start + tile_m > seqlen_q:
                continue
            out[:, :, rows], lse[:, :, rows] = _finish(on, *state, sinks, q.dtype)
        return _misbehave(on, memory, q, k, out, lse)

    return attention


def _scale(on: On, memory: dict[object, Any], q: Tensor, k: Tensor, scale: float) -> float:
    if on("scale_ignored") or (on("scale_zero_means_default") and not scale):
        return q.shape[3] ** -0.5
    if on("scale_cached_by_shape"):
        return memory.setdefault((q.shape, k.shape), scale)
    return float(torch.tensor(scale).to(q.dtype)) if on("scale_rounded") else scale


def _heads(on: On, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    if on("v_uses_k_strides") and k.shape == v.shape:
        v = v.as_strided(v.shape, k.stride())
    if on("k_assumed_dense") and k.stride(1):
        k = k.as_strided(k.shape, torch.empty(k.shape).stride())
    if on("batch_ignored"):
        k = k[:1].expand_as(k)
    heads = torch.arange(q.shape[1], device=q.device)
    index = heads % k.shape[1] if on("kv_head_modulo") else heads // (q.shape[1] // k.shape[1])
    return k[:, index].float(), v[:, index].float()


def _logits(on: On, q: Tensor, k: Tensor, scale: float, softcap: float | None) -> Tensor:
    dtype = q.dtype
    if on("head_dim_above_256_dropped"):
        q, k = q[..., :256], k[..., :256]
    if on("q_scaled_and_rounded"):
        s = (q.float() * scale).to(dtype).float() @ k.mT
    elif on("q_scaled_in_fp32"):
        s = (q.float() * scale) @ k.mT
    else:
        s = q.float() @ k.mT * scale
    if on("logits_rounded"):
        s = s.to(dtype).float()
    if on("logits_clamped"):
        s = s.clamp(-80, 80)
    return torch.tanh(s / softcap) * softcap if softcap and not on("softcap_after_mask") else s


def _masked(
    on: On, s: Tensor, first: int, diagonal: Tensor, causal: bool, window: Window, softcap: float | None
) -> Tensor:
    ahead = torch.arange(first, first + s.shape[3], device=s.device) - diagonal
    hidden = torch.zeros_like(ahead, dtype=torch.bool)
    if causal:
        hidden |= ahead > on("causal_sees_one_more")
    if window:
        hidden |= (ahead < on("window_left_exclusive") - window[0]) | (ahead > window[1])
    if causal or window:
        s = s + hidden * -1e4 if on("mask_is_finite") else s.masked_fill(hidden, -math.inf)
    return torch.tanh(s / softcap) * softcap if softcap and on("softcap_after_mask") else s


def _exp(on: On, x: Tensor) -> Tensor:
    if on("exp2"):
        return torch.exp2(x * LOG2E)
    if on("exp_cubic") or on("exp_linear"):
        whole = torch.floor((x * LOG2E).clamp(min=-127))
        f = (x * LOG2E).clamp(min=-127) - whole
        # A minimax cubic for 2^f, good to 1e-4.
        series = 1 + f if on("exp_linear") else 1 + f * (0.695117 + f * (0.227645 + f * 0.077067))
        return torch.where(whole > -127, torch.exp2(whole) * series, 0)
    return torch.exp(x)


def _round_p(on: On, p: Tensor, dtype: torch.dtype) -> Tensor:
    if on("p_in_fp32"):
        return p
    if on("p_in_fp8"):
        return p.to(torch.float8_e4m3fn).float()
    if on("p_always_bf16"):
        return p.bfloat16().float()
    if on("small_p_flushed"):
        p = p * (p > 1e-4)
    return _truncate(p, dtype).float() if on("p_truncated") else p.to(dtype).float()


def _truncate(x: Tensor, dtype: torch.dtype) -> Tensor:
    dropped = {torch.bfloat16: 16, torch.float16: 13, torch.float32: 0}[dtype]
    return (x.contiguous().view(torch.int32) & -(1 << dropped)).view(torch.float32).to(dtype)


def _sweep(on: On, scores: Scores, v: Tensor, tile_n: int, dtype: torch.dtype) -> State:
    """The running maximum, row sum and accumulator after all the keys."""
    starts = list(range(0, v.shape[2], tile_n))
    if on("last_partial_tile_dropped") and len(starts) > 1 and v.shape[2] % tile_n:
        starts.pop()
    if on("tiles_after_64_dropped"):
        starts = starts[:64]
    if on("third_tile_doubled"):
        starts += starts[2:3]
    if on("backward"):
        starts.reverse()
    if not on("split") or len(starts) < 2:
        return _online(on, scores, v, starts, tile_n, dtype)
    halves = starts[: len(starts) // 2], starts[len(starts) // 2 :]
    (m1, l1, o1), (m2, l2, o2) = (_online(on, scores, v, half, tile_n, dtype) for half in halves)
    if on("split_partials_rounded"):
        o1, o2 = ((o / n.clamp(min=1e-30)).to(dtype).float() * n for o, n in ((o1, l1), (o2, l2)))
    m = torch.maximum(m1, m2)
    a, b = (torch.exp(part - m.nan_to_num(neginf=0.0)) for part in (m1, m2))
    return m, a * l1 + b * l2, a * o1 + b * o2


def _online(on: On, scores: Scores, v: Tensor, starts: list[int], tile_n: int, dtype: torch.dtype) -> State:
    m = torch.tensor(0.0 if on("max_starts_at_zero") else -math.inf, device=v.device)
    peak, total, acc = m, torch.zeros_like(m), torch.zeros_like(m)
    for first in starts:
        s, values = scores(first), v[:, :, first : first + tile_n]
        if on("padding_scores_zero") and (gap := tile_n - s.shape[3]):
            s, values = torch.nn.functional.pad(s, (0, gap)), torch.nn.functional.pad(values, (0, 0, 0, gap))
        new = torch.maximum(m, s.amax(-1, keepdim=True))
        peak = torch.maximum(peak, new)
        if on("lazy"):
            grown = (new - m) * LOG2E > 8
            new = torch.where(grown, new, m)
        base = new if on("masked_tile_gives_nan") else new.nan_to_num(neginf=0.0)
        alpha, p = torch.exp(m - base), _exp(on, s - base)
        rounded = _round_p(on, p, dtype)
        total = total * (1 if on("sum_not_rescaled") else alpha)
        total = total + (rounded if on("sum_of_rounded_p") else p).sum(-1, keepdim=True)
        if on("first_row_of_warp_decides"):
            leader = grown[:, :, ::32].repeat_interleave(32, dim=2)[:, :, : s.shape[2]]
            alpha = torch.where(leader, alpha, 1)
        if on("alpha_rounded"):
            alpha = alpha.to(dtype).float()
        acc = acc * (1 if on("o_not_rescaled") else alpha) + rounded @ values
        acc = acc.to(dtype).float() if on("accumulator_rounded") else acc
        total = total.to(dtype).float() if on("sum_rounded") else total
        m = new
    settle = torch.exp(m - peak.nan_to_num(neginf=0.0)) if not on("never_settles") else 1
    return peak, total * settle, acc * settle


def _finish(
    on: On, m: Tensor, total: Tensor, acc: Tensor, sinks: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    keys_only = m + total.log()
    if sinks is not None and not on("unnormalized"):
        sink = (sinks[:1] if on("sink_of_first_head") else sinks)[:, None, None]
        top = m.nan_to_num(neginf=0.0) if on("sink_overflows") else torch.maximum(m, sink)
        m, total, acc = top, total * torch.exp(m - top) + torch.exp(sink - top), acc * torch.exp(m - top)
    lse = keys_only if on("lse_without_sink") else m + total.log()
    if on("unnormalized"):
        return acc, (lse if sinks is None else torch.logaddexp(lse, sinks[:, None, None]))[..., 0]
    if on("rounded_before_division"):
        acc = acc.to(dtype).float()
    if not on("empty_rows_nan"):
        total = torch.where(total == 0, 1, total)
    if on("reciprocal") or on("reciprocal_rounded"):
        out = acc * ((1 / total).to(dtype).float() if on("reciprocal_rounded") else 1 / total)
    else:
        out = acc / (total + 1e-2 if on("epsilon_in_sum") else total)
    out = out.half().float() if on("output_through_fp16") else out
    return _truncate(out, dtype) if on("output_truncated") else out, lse[..., 0]


def _misbehave(on: On, memory: dict[object, Any], q: Tensor, k: Tensor, out: Tensor, lse: Tensor) -> Any:
    if on("lse_base_2"):
        lse = lse * LOG2E
    if on("lse_of_first_row"):
        lse = lse[..., :1].expand_as(lse)
    if on("lse_rounded"):
        lse = lse.to(q.dtype).float()
    if on("q_modified"):
        q.mul_(2)
    if on("writes_before_k"):
        k.as_strided((1,), (1,), k.storage_offset() - 1).zero_()
    if on("writes_past_output") and out.shape[2] % 8 and out.untyped_storage().nbytes() > out.nbytes:
        out.as_strided((1,), (1,), out.numel()).zero_()
    if on("rare_race") and memory["calls"] % 250 == 0:
        out.view(torch.int16)[0, 0, -1, 0] ^= 1
    if on("output_in_fp32"):
        out = out.float()
    # Most switches must be caught by the output alone.
    return (out, lse) if on("lse") else out
