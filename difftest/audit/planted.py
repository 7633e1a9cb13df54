"""The planted faults, and the correct kernels that round in other ways. `a__b` has the switches a and b."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..adapter.declaration import implementation
from .tiled import kernel

_KINDS = {
    "the online softmax": (
        "o_not_rescaled lazy__o_not_rescaled lazy__first_row_of_warp_decides lazy__lse__never_settles "
        "sum_not_rescaled max_starts_at_zero logits_clamped epsilon_in_sum"
    ),
    "tiles": (
        "last_partial_tile_dropped tiles_after_64_dropped third_tile_doubled padding_scores_zero "
        "head_dim_above_256_dropped"
    ),
    "masks": (
        "causal_top_left causal_sees_one_more causal_shift_clamped mask_is_finite masked_tile_gives_nan "
        "empty_rows_nan window_left_exclusive"
    ),
    "heads, strides and options": (
        "kv_head_modulo batch_ignored k_assumed_dense v_uses_k_strides scale_ignored "
        "scale_zero_means_default scale_cached_by_shape softcap_after_mask sink_of_first_head"
    ),
    "the LSE": (
        "lse__lse_base_2 lse__lse_of_first_row lse__lse_rounded lse__lse_without_sink lse__sink_overflows"
    ),
    "precision": (
        "p_in_fp8 p_always_bf16 p_truncated small_p_flushed exp_linear scale_rounded q_scaled_and_rounded "
        "logits_rounded alpha_rounded accumulator_rounded sum_rounded reciprocal_rounded "
        "rounded_before_division split__split_partials_rounded output_truncated output_through_fp16"
    ),
    "the contract": (
        "output_in_fp32 last_partial_q_tile_unwritten q_modified writes_before_k writes_past_output rare_race"
    ),
}
FAULTS = {name: kind for kind, names in _KINDS.items() for name in names.split()}


def faulty(name: str) -> Callable[..., Any]:
    return implementation(dtypes=("bf16", "fp16", "fp32"))(kernel(*name.split("__")))


def _normalise_then_round(q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool) -> Tensor:
    k, v = (x.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    s = q.float() @ k.mT * scale
    if causal:
        seen = torch.ones(s.shape[2:], dtype=torch.bool, device=q.device).tril(s.shape[3] - s.shape[2])
        s = s.masked_fill(~seen, -torch.inf)
    return (s.softmax(-1).nan_to_num().to(q.dtype).float() @ v).to(q.dtype)


_everything = implementation(dtypes=("bf16", "fp16", "fp32"))
CORRECT: dict[str, Callable[..., Any]] = {
    "plain": _everything(kernel("lse")),
    "narrow_tiles": _everything(kernel("lse", "reciprocal", tile_m=192, tile_n=48)),
    "exp2": _everything(kernel("lse", "exp2", "q_scaled_in_fp32", tile_n=256)),
    "lazy": _everything(kernel("lse", "lazy")),
    "backward": _everything(kernel("lse", "lazy", "backward")),
    "split": _everything(kernel("lse", "split")),
    "p_in_fp32": _everything(kernel("lse", "p_in_fp32")),
    "sum_of_rounded_p": _everything(kernel("lse", "sum_of_rounded_p")),
    "exp_cubic": kernel("lse", "exp_cubic"),
    "normalise_then_round": _normalise_then_round,
}
