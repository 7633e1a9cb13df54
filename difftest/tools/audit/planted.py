"""The planted faults, and the correct kernels that round in other ways. `a__b` has the switches a and b."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...adapter.declaration import declaration_of, implementation, with_declaration
from ...adapter.function import Implementation
from ...oracle.numerics import WITH_GRADIENTS
from ...spec.case import DTYPES, TILE, Case
from ...spec.coverage import FEATURES
from . import serving, sparse
from .tiled import kernel

Kernel = Callable[..., Any]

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
# These are switches of serving.py.
_KINDS |= {
    "packed lengths": (
        "diagonal_from_longest k_starts_at_q_offset next_sequence_leaks length_of_first_entry "
        "length_is_last_index stops_at_empty_sequence keyless_sequence_unwritten keyless_lse_is_zero "
        "packed_lse_transposed"
    ),
    "pages and spare rows": (
        "page_table_ignored pages_of_first_entry one_lookup_for_each_tile offset_in_page_lost v_page_lags "
        "partial_page_dropped page_tail_counts k_tail_not_cleared v_tail_not_cleared evicted_pages_read"
    ),
    "splits": (
        "splits_averaged combined_in_base_2 combined_without_max remainder_tiles_dropped splits_overlap "
        "empty_split_unwritten empty_split_lse_is_zero hidden_split_gives_nan sink_in_every_split "
        "lse_of_first_split partial_lses_rounded partial_outputs_rounded"
    ),
    "boolean masks": (
        "mask_tensor_ignored boolean_mask_inverted boolean_mask_added mask_of_first_head mask_of_first_entry "
        "mask_rows_assumed_dense mask_replaces_causal masked_rows_average"
    ),
    "additive masks": (
        "mask_scaled mask_without_log2e mask_before_softcap fp32_mask_read_as_bf16 mask_added_in_bf16"
    ),
    "ALiBi": (
        "alibi_ignored alibi_scaled alibi_without_log2e alibi_without_abs slopes_of_first_head "
        "slopes_of_first_entry"
    ),
    "ALiBi's backward pass": "backward_ignores_alibi",
    "top-k": (
        "minus_one_is_first_key minus_one_is_last_key stops_at_minus_one key_zero_is_unused "
        "last_slots_dropped indices_of_first_row indices_of_first_entry topk_drops_window topk_inside_window"
    ),
    "FP8": (
        "k_scale_ignored v_scale_ignored v_takes_k_scale scales_of_first_entry scales_by_query_head "
        "scales_in_powers_of_two descaled_after_softcap lse_keeps_the_256 p_saturates "
        "fp8_p_truncated output_through_fp8 p_in_e5m2 fp8_output_a_tenth_large"
    ),
    "the backward pass": (
        "dq_scale_missing dq_last_tile_dropped dq_accumulated_in_dtype padded_keys_unmasked "
        "delta_omitted delta_of_64_columns delta_of_first_head softcap_derivative_omitted ds_always_bf16 "
        "dk_scale_missing dk_keeps_log2e dv_scaled backward_p_in_fp8 backward_p_always_bf16 "
        "last_head_of_group group_averaged dkv_partial_q_tile_dropped dkv_accumulated_in_dtype "
        "backward_ignores_causal backward_ignores_window backward_ignores_mask_tensor "
        "backward_diagonal_off_by_one backward_without_sink backward_empty_rows_nan saved_lse_rounded "
        "dout_assumed_dense dsinks_sign dsinks_is_zero dsinks_scaled dsinks_in_base_2 dsinks_of_first_tile "
        "dsinks_of_last_entry dsinks_4_percent_large ds_an_ulp_small"
    ),
    "a lost NaN": "nan_logits_masked nan_sum_gives_zeros nan_lost_in_rope_columns",
    "a missing refusal": "shapes_unchecked",
}
# These are switches of sparse.py.
_SPARSE_KINDS = {
    "quantised caches": (
        "cache_scales_ignored scale_of_next_block scale_of_first_block scales_of_neighbour_token "
        "scales_of_first_token rope_dropped rope_read_as_fp8 q_quantised"
    ),
    "V4's pages": "scales_read_inline page_stride_unpadded pad_byte_read_as_scale",
    "V in K": "v_from_last_columns",
    "topk_length": (
        "topk_length_ignored topk_length_inclusive topk_length_rounded_up topk_length_of_first_row"
    ),
    "physical indices": "logical_used_as_physical physical_translated_again gathered_o_not_rescaled",
    "indices out of range": "index_clamped index_wrapped",
    "tiles of unused slots": "stops_at_unused_tile unused_tile_gives_nan",
    "a second pool": (
        "second_pool_missed second_pool_has_own_softmax second_pool_takes_first_page_size "
        "extra_length_ignored"
    ),
    "infinite sinks": "plus_inf_sink_gives_nan minus_inf_sink_gives_nan",
    "a sparse kernel's LSE and max logits": (
        "lse_has_the_sink empty_lse_is_minus_inf max_logits_unscaled max_logits_in_base_2 "
        "max_logits_with_sink empty_max_logit_is_zero"
    ),
    "a replay": "plan_kept",
}
_KINDS |= _SPARSE_KINDS
# The cases on which each of those kinds can show.
NEEDS: dict[str, Callable[[Case], bool]] = {
    "packed lengths": FEATURES["varlen (packed)"],
    "pages and spare rows": FEATURES["paged KV"],
    "splits": FEATURES["split-KV"],
    "boolean masks": FEATURES["boolean mask"],
    "additive masks": FEATURES["additive mask"],
    "ALiBi": FEATURES["ALiBi"],
    "ALiBi's backward pass": lambda case: bool(case.alibi and case.backward),
    "top-k": FEATURES["top-k"],
    "FP8": lambda case: bool(DTYPES[case.dtype].quantized),
    "the backward pass": FEATURES["backward"],
    "a lost NaN": FEATURES["NaN in an input"],
    "a missing refusal": FEATURES["shapes to refuse"],
    "quantised caches": FEATURES["quantised cache"],
    "V4's pages": lambda case: case.kv_format == "v4" and bool(case.page_size),
    "V in K": FEATURES["V is K's first columns"],
    "topk_length": FEATURES["topk_length"],
    "physical indices": FEATURES["paged top-k"],
    "indices out of range": FEATURES["indices out of range"],
    "tiles of unused slots": lambda case: case.topk_slots == "gaps",
    "a second pool": FEATURES["second pool"],
    "infinite sinks": FEATURES["infinite sinks"],
    "a sparse kernel's LSE and max logits": lambda case: bool(case.topk and case.sinks),
    "a replay": FEATURES["buffer reuse or graph replay"],
}
FAULTS = {name: kind for kind, names in _KINDS.items() for name in names.split()}


def has_a_feature(case: Case) -> bool:
    """Whether the case needs more than a dense forward kernel that trusts its inputs."""
    needed = (needs for kind, needs in NEEDS.items() if kind != "V in K")  # which only makes V a view
    return case.cached or any(needs(case) for needs in needed)


def _dense(function: Kernel, dtypes: tuple[str, ...] = ("bf16", "fp16", "fp32")) -> Kernel:
    return implementation(
        dtypes=dtypes, supports=lambda case: "trusts its inputs" if case.nan or case.misshape else None
    )(function)


def _serving(needs: Callable[[Case], bool], *switches: str, tile_n: int = TILE) -> Kernel:
    return implementation(
        dtypes=DTYPES,
        backward=True,
        tile_n=tile_n,
        nondeterministic=["dq"] * ("dq_atomics" in switches),
        supports=lambda case: None if needs(case) else "the case lacks the feature that it is about",
    )(serving.kernel(*switches, tile_n=tile_n))


def _sparse(needs: Callable[[Case], bool], *switches: str, logical: bool = False) -> Kernel:
    def supports(case: Case) -> str | None:
        if not (case.topk and case.shares_kv and case.heads_kv == 1) or (logical and not case.page_size):
            return "takes only sparse MLA"
        if case.side_stream or case.nan or case.misshape or case.layout == "stride0":
            return "runs on a CPU, and trusts its inputs"
        return None if needs(case) else "the case lacks the feature that it is about"

    return implementation(
        dtypes="bf16",
        layout="bshd",
        supports=supports,
        tile_n=sparse.TILE,
        kv_formats=(None, "v32", "v4"),
        lse_sink=False,
        empty_lse=math.inf,
        max_logits=True,
        out_of_range_indices=True,
    )((sparse.logical_kernel if logical else sparse.kernel)(*switches))


def faulty(name: str) -> Kernel:
    needs, switches = NEEDS.get(FAULTS[name]), name.split("__")
    if needs and FAULTS[name] in _SPARSE_KINDS:
        return _sparse(needs, *switches, logical=name == "logical_used_as_physical")
    return _serving(needs, *switches) if needs else _dense(kernel(*switches))


def _normalise_then_round(q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool) -> Tensor:
    k, v = (x.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    s = q.float() @ k.mT * scale
    if causal:
        seen = torch.ones(s.shape[2:], dtype=torch.bool, device=q.device).tril(s.shape[3] - s.shape[2])
        s = s.masked_fill(~seen, -torch.inf)
    return (s.softmax(-1).nan_to_num().to(q.dtype).float() @ v).to(q.dtype)


DENSE = {
    "plain": _dense(kernel("lse")),
    "narrow_tiles": _dense(kernel("lse", "reciprocal", tile_m=192, tile_n=48)),
    "exp2": _dense(kernel("lse", "exp2", "q_scaled_in_fp32", tile_n=256)),
    "lazy": _dense(kernel("lse", "lazy")),
    "backward": _dense(kernel("lse", "lazy", "backward")),
    "split": _dense(kernel("lse", "split")),
    "p_in_fp32": _dense(kernel("lse", "p_in_fp32")),
    "sum_of_rounded_p": _dense(kernel("lse", "sum_of_rounded_p")),
    "exp_cubic": _dense(kernel("lse", "exp_cubic"), ("bf16", "fp16")),
    "normalise_then_round": _dense(_normalise_then_round, ("bf16", "fp16")),
}
_fp8, _backward = NEEDS["FP8"], NEEDS["the backward pass"]
SERVING = {
    "serving": _serving(has_a_feature),
    "serving_narrow_tiles": _serving(has_a_feature, "last_tile_first", "sum_of_rounded_p", tile_n=48),
    "fp8_p_times_256": _serving(_fp8, "p_times_256"),
    "each_head_rounded": _serving(_backward, "each_head_rounded", "ds_scaled_first", "ds_from_rounded_p"),
    "dq_atomics": _serving(_backward, "dq_atomics", "exp2", tile_n=64),
    "sparse": _sparse(has_a_feature),
    "sparse_logical": _sparse(has_a_feature, logical=True),
}
CORRECT = DENSE | SERVING


def planted(name: str, choice: str | None = None) -> Implementation:
    """A fault or a correct kernel, which may declare a design choice."""
    function = CORRECT.get(name) or faulty(name)
    declared = declaration_of(function)
    if choice == "undefined_empty_rows":
        declared = replace(declared, undefined_empty_rows=True)
    elif choice:
        backward = declared.backward and choice in WITH_GRADIENTS
        declared = replace(declared, numerics=frozenset([choice]), backward=backward)
    return Implementation(with_declaration(function, declared) if choice else function)


def runnable(cases: Sequence[Case], choice: str | None = None) -> list[str]:
    """The faults and correct kernels that take at least one of these cases."""
    impls = {name: planted(name, choice) for name in (*FAULTS, *CORRECT)}
    if not impls["serving"].declared.backward:
        impls = {name: impl for name, impl in impls.items() if "backward pass" not in FAULTS.get(name, "")}
    return [name for name, impl in impls.items() if not all(map(impl.declines, cases))]
