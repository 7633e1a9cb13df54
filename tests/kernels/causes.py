"""The cause that diagnosis should name for each planted fault, and more faults that only it needs.

A fault that maps to no cause is beyond every hypothesis, and must be "unexplained".
"""

import faults
import feature_faults
import torch
from tiled import kernel

_PLANTED = {
    "o_not_rescaled": "o_not_rescaled lazy__o_not_rescaled lazy__first_row_of_warp_decides",
    "stale_max": "lazy__lse__never_settles",
    "sum_not_rescaled": "sum_not_rescaled",
    "underflow": "max_starts_at_zero",
    "flat_logits": "logits_clamped",
    "row_sum": "epsilon_in_sum",
    "tile_dropped": "last_partial_tile_dropped tiles_after_64_dropped",
    "tile_doubled": "third_tile_doubled",
    "tile_unmasked": "padding_scores_zero",
    "channels_dropped": "head_dim_above_256_dropped",
    "mask_alignment": "causal_top_left causal_shift_clamped",
    "mask_off_by_one": "causal_sees_one_more window_left_exclusive",
    "mask_finite": "mask_is_finite",
    "empty_rows": "masked_tile_gives_nan empty_rows_nan",
    "wrong_kv_head": "kv_head_modulo",
    "wrong_batch": "batch_ignored",
    "wrong_strides": "k_assumed_dense v_uses_k_strides",
    "wrong_scale": "scale_ignored scale_zero_means_default scale_cached_by_shape scale_rounded",
    "softcap": "softcap_after_mask",
    "sink": "sink_of_first_head lse__lse_without_sink",
    "lse_base": "lse__lse_base_2",
    "lse_same_in_every_row": "lse__lse_of_first_row",
    "overflow": "lse__sink_overflows",
    "form": "output_in_fp32",
    "unwritten": "last_partial_q_tile_unwritten",
    "stray_write": "q_modified writes_before_k writes_past_output",
    "race": "rare_race",
}
CAUSES = dict.fromkeys(faults.FAULTS, "precision") | {
    name: cause for cause, names in _PLANTED.items() for name in names.split()
}
_OF_FEATURES = {
    "wrong_length": (
        "next_sequence_leaks length_of_first_entry length_is_last_index partial_page_dropped page_tail_counts"
    ),
    "wrong_offset": "k_starts_at_q_offset",
    "wrong_page": (
        "page_table_ignored pages_of_first_entry one_lookup_for_each_tile offset_in_page_lost v_page_lags"
    ),
    "spare_rows": "k_tail_not_cleared v_tail_not_cleared evicted_pages_read",
    "unwritten": "stops_at_empty_sequence keyless_sequence_unwritten dsinks_is_zero",
    "race": "empty_split_unwritten",
    "empty_rows": (
        "keyless_lse_is_zero hidden_split_gives_nan backward_empty_rows_nan unused_tile_gives_nan "
        "empty_lse_is_minus_inf"
    ),
    "lse_misplaced": "packed_lse_transposed",
    "lse_formula": "lse_keeps_the_256",
    "split_combine": "splits_averaged combined_in_base_2 empty_split_lse_is_zero lse_of_first_split",
    "underflow": "combined_without_max",
    "overflow": "padded_keys_unmasked",
    "tile_dropped": (
        "remainder_tiles_dropped dq_last_tile_dropped dkv_partial_q_tile_dropped dsinks_of_first_tile"
    ),
    "tile_doubled": "splits_overlap",
    "sink": (
        "sink_in_every_split backward_without_sink dsinks_in_base_2 plus_inf_sink_gives_nan "
        "minus_inf_sink_gives_nan lse_has_the_sink"
    ),
    "softcap": "mask_before_softcap softcap_derivative_omitted",
    "mask_alignment": "diagonal_from_longest",
    "mask_off_by_one": "backward_diagonal_off_by_one",
    "mask_ignored": (
        "mask_tensor_ignored mask_replaces_causal backward_ignores_causal backward_ignores_window "
        "backward_ignores_mask_tensor"
    ),
    "mask_misread": "mask_of_first_head mask_of_first_entry mask_rows_assumed_dense fp32_mask_read_as_bf16",
    "mask_formula": "boolean_mask_inverted boolean_mask_added mask_scaled mask_without_log2e",
    "bias_ignored": "alibi_ignored backward_ignores_alibi",
    "bias_formula": "alibi_scaled alibi_without_log2e alibi_without_abs",
    "bias_misread": "slopes_of_first_head slopes_of_first_entry",
    "mask_finite": "masked_rows_average",
    "topk_unused": (
        "minus_one_is_first_key minus_one_is_last_key stops_at_minus_one key_zero_is_unused index_clamped "
        "index_wrapped stops_at_unused_tile"
    ),
    "topk_misread": "last_slots_dropped indices_of_first_row indices_of_first_entry",
    "topk_window": "topk_drops_window topk_inside_window",
    "fp8_scale": (
        "k_scale_ignored v_scale_ignored v_takes_k_scale scales_of_first_entry scales_by_query_head "
        "scales_in_powers_of_two descaled_after_softcap"
    ),
    "gradient_factor": (
        "dq_scale_missing dk_scale_missing dk_keeps_log2e dv_scaled group_averaged dsinks_sign dsinks_scaled"
    ),
    "gradient_delta": "delta_omitted delta_of_64_columns delta_of_first_head",
    "gradient_group": "last_head_of_group",
    "wrong_strides": "dout_assumed_dense",
    "wrong_batch": "dsinks_of_last_entry",
    "nan_lost": "nan_logits_masked nan_sum_gives_zeros nan_lost_in_rope_columns",
    "not_refused": "shapes_unchecked",
    "cache_scale": (
        "cache_scales_ignored scale_of_next_block scale_of_first_block scales_of_neighbour_token "
        "scales_of_first_token pad_byte_read_as_scale"
    ),
    "cache_layout": "scales_read_inline page_stride_unpadded",
    "rope": "rope_dropped rope_read_as_fp8",
    "wrong_tensor": "v_from_last_columns",
    "topk_length": (
        "topk_length_ignored topk_length_inclusive topk_length_rounded_up topk_length_of_first_row "
        "extra_length_ignored"
    ),
    "topk_address": "logical_used_as_physical physical_translated_again",
    "o_not_rescaled": "gathered_o_not_rescaled",
    "second_pool": "second_pool_missed second_pool_has_own_softmax second_pool_takes_first_page_size",
    "max_logits": "max_logits_unscaled max_logits_in_base_2 max_logits_with_sink empty_max_logit_is_zero",
    "stale_plan": "plan_kept",
}
FEATURE_CAUSES = dict.fromkeys(feature_faults.CASES, "precision") | {
    name: cause for cause, names in _OF_FEATURES.items() for name in names.split()
}


def edited(before=None, after=None, **tiles):
    """The right kernel, with its arguments or its output changed. `after` also gets another kernel's call."""
    right = kernel(**tiles)

    def attention(q, k, v, *, scale, causal, top_left=False, window=None, sinks=None, softcap=None):
        given = {"q": q, "k": k, "v": v, "scale": scale, "causal": causal, "top_left": top_left}
        given |= {"window": window, "sinks": sinks, "softcap": softcap}
        out = right(**given | (before(**given) if before else {}))
        return after(out, lambda *switches: kernel(*switches)(**given)).to(q.dtype) if after else out

    return attention


def index(x, axis):
    return torch.arange(x.shape[axis], device=x.device)


def flipped(x, axis, bit):
    return x.index_select(axis, (i := index(x, axis) ^ bit).where(i < x.shape[axis], index(x, axis)))


def only(where, *switches):
    return edited(after=lambda out, call: torch.where(where(out), call(*switches), out))


def noisy(out, call):
    return out * (
        1 + 0.05 * torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out.device)
    )


MORE = {
    "rescale_lost_in_some_columns": (
        "o_not_rescaled",
        only(lambda x: index(x, 3) // 32 == 1, "o_not_rescaled"),
    ),
    "rescale_lost_in_one_warp": (
        "sum_not_rescaled",
        only(lambda x: index(x, 2)[:, None] % 128 >= 96, "sum_not_rescaled"),
    ),
    "backward_64": ("o_not_rescaled", kernel("backward", "o_not_rescaled", tile_n=64)),
    "nothing_rescaled": ("nothing_rescaled", kernel("o_not_rescaled", "sum_not_rescaled")),
    "unnormalized": ("unnormalized", edited(after=lambda out, call: call("unnormalized"))),
    "scale_fitted": ("wrong_scale", edited(lambda scale, **_: {"scale": scale * 1.07})),
    "mask_ignored": ("mask_ignored", edited(lambda **_: {"causal": False, "window": None})),
    "rows_swizzled": ("rows_permuted", edited(after=lambda out, _: flipped(out, 2, 8))),
    "columns_swizzled": ("columns_permuted", edited(after=lambda out, _: flipped(out, 3, 8))),
    "heads_swapped": ("heads_permuted", edited(after=lambda out, _: flipped(out, 1, 1))),
    "v_swizzled": ("keys_permuted", edited(lambda v, **_: {"v": flipped(v, 2, 4)})),
    "v_in_fp8": ("precision", edited(lambda v, **_: {"v": v.to(torch.float8_e5m2).to(v.dtype)})),
    "halved": ("gain", edited(after=lambda out, _: out / 2)),
    "zeroed_rows": ("unwritten", edited(after=lambda out, _: out * (index(out, 2)[:, None] < 64))),
    "noise": (None, edited(after=noisy)),
    "offset": (None, edited(after=lambda out, _: out + 0.02)),
    "clipped": (None, edited(after=lambda out, _: out.clamp(-0.2, 0.2))),
    "q_channels_swapped": (None, edited(lambda q, **_: {"q": flipped(q, 3, 2)})),
    "v_reversed": (None, edited(lambda v, **_: {"v": v.flip(2)})),
    "one_key_negated": (
        None,
        edited(lambda k, **_: {"k": k * (1 - 2 * (index(k, 2)[:, None] == 5)).to(k.dtype)}),
    ),
    "window_halved": (
        "wrong_window",
        edited(lambda window, **_: {"window": window and (window[0] // 2, window[1])}),
    ),
}
