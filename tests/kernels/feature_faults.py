"""The planted faults of the serving and training features, by the case that catches each.

To sweep one: difftest run pr --impl tests/kernels/feature_faults.py:NAME
"""

from difftest.tools.audit.planted import faulty

_V4 = "bf16-b3-h64-hkv1-sq2-sk200-d512-sinks-kisv-kv_v4"
_CAUGHT = {
    "bf16-b7-h4-hkv2-sq130-sk300-d64-len_holes-packed": (
        "k_starts_at_q_offset next_sequence_leaks length_is_last_index stops_at_empty_sequence "
        "keyless_sequence_unwritten keyless_lse_is_zero packed_lse_transposed"
    ),
    "bf16-b4-h4-hkv2-sq130-sk300-d64-causal-len_ragged-packed": (
        "diagonal_from_longest length_of_first_entry"
    ),
    "bf16-b3-h4-hkv2-sq5-sk600-d64-len_ragged-page16": (
        "page_table_ignored pages_of_first_entry one_lookup_for_each_tile v_page_lags partial_page_dropped "
        "page_tail_counts"
    ),
    "bf16-b3-h4-hkv2-sq5-sk600-d64-causal-len_holes-page128-spare_nan": (
        "k_tail_not_cleared v_tail_not_cleared"
    ),
    "bf16-b3-h4-hkv2-sq5-sk600-d64-len_ragged-page256": ("offset_in_page_lost"),
    "bf16-b2-h4-hkv2-sq5-sk850-d64-split3-rising_slow": (
        "splits_averaged combined_in_base_2 remainder_tiles_dropped splits_overlap lse_of_first_split"
    ),
    "bf16-b2-h4-hkv2-sq5-sk300-d64-split8-low": (
        "combined_without_max empty_split_unwritten empty_split_lse_is_zero partial_lses_rounded"
    ),
    "bf16-b2-h4-hkv2-sq5-sk850-d64-causal-win464_0-sinks-split3": (
        "hidden_split_gives_nan sink_in_every_split"
    ),
    "bf16-b2-h4-hkv2-sq5-sk2000-d64-scale0.03-split2-v_offset": ("partial_outputs_rounded"),
    "bf16-b2-h2-sq136-sk264-d64-causal-mask_random-mlayout_padded": (
        "mask_tensor_ignored boolean_mask_inverted boolean_mask_added mask_of_first_head "
        "mask_of_first_entry mask_rows_assumed_dense mask_replaces_causal"
    ),
    "bf16-b2-h2-sq136-sk264-d64-mask_blocks-mlayout_shared": ("masked_rows_average"),
    "bf16-b2-h2-sq136-sk264-d64-mask_bias-mtype_same-mlayout_per_head": ("mask_scaled mask_without_log2e"),
    "bf16-b2-h2-sq136-sk264-d64-cap2-mask_bias-mtype_same-mlayout_transposed": ("mask_before_softcap"),
    "bf16-b2-h2-sq136-sk264-d64-mask_bias-mtype_fp32-high": ("fp32_mask_read_as_bf16 mask_added_in_bf16"),
    "bf16-b2-h4-hkv2-sq130-sk200-d64-alibi-seed1": (
        "alibi_ignored alibi_scaled alibi_without_log2e slopes_of_first_head slopes_of_first_entry "
        "alibi_without_abs"
    ),
    "bf16-b2-h4-hkv2-sq130-sk200-d64-causal-alibi-bwd": ("backward_ignores_alibi"),
    "bf16-b2-h4-hkv1-sq20-sk300-d128-topk80": (
        "minus_one_is_first_key minus_one_is_last_key stops_at_minus_one key_zero_is_unused "
        "last_slots_dropped indices_of_first_row indices_of_first_entry"
    ),
    "bf16-b2-h4-hkv1-sq20-sk300-d128-causal-win127_0-sinks-kisv-topk128": (
        "topk_drops_window topk_inside_window"
    ),
    "fp8-b2-h4-hkv2-sq72-sk300-d128": (
        "k_scale_ignored v_scale_ignored v_takes_k_scale scales_of_first_entry scales_by_query_head "
        "lse_keeps_the_256 p_in_e5m2 fp8_output_a_tenth_large"
    ),
    "fp8-b2-h4-hkv2-sq72-sk300-d128-scale0.03-v_offset": (
        "scales_in_powers_of_two p_saturates fp8_p_truncated"
    ),
    "fp8-b2-h4-hkv2-sq72-sk300-d128-v_scaled": ("output_through_fp8"),
    "fp8-b2-h4-hkv2-sq72-sk300-d128-causal-cap30": ("descaled_after_softcap"),
    "bf16-b2-h4-hkv2-sq130-sk200-d64-causal-bwd-bshd": (
        "dq_scale_missing dq_last_tile_dropped delta_omitted delta_of_first_head dk_scale_missing "
        "dk_keeps_log2e dv_scaled backward_p_in_fp8 last_head_of_group group_averaged "
        "dkv_partial_q_tile_dropped backward_ignores_causal backward_diagonal_off_by_one "
        "dout_assumed_dense"
    ),
    "bf16-b2-h4-sq130-sk200-d64-causal-win100_0-sinks-bwd": (
        "backward_ignores_window backward_without_sink dsinks_sign dsinks_is_zero dsinks_scaled "
        "dsinks_in_base_2 dsinks_of_first_tile dsinks_of_last_entry dsinks_4_percent_large ds_an_ulp_small"
    ),
    "bf16-h2-sq130-sk200-d128-cap2-bwd": ("delta_of_64_columns softcap_derivative_omitted"),
    "fp16-h2-sq130-sk200-d64-bwd-repeated_keys": ("ds_always_bf16"),
    "fp16-h2-sq5-sk200-d64-bwd": ("backward_p_always_bf16"),
    "bf16-h2-sq130-sk200-d64-bwd-sunken": ("padded_keys_unmasked saved_lse_rounded"),
    "bf16-h2-sq130-sk70-d64-causal-bwd-padded": ("backward_empty_rows_nan"),
    "bf16-h2-sq72-sk200-d64-mask_bias-mtype_same-bwd": ("backward_ignores_mask_tensor"),
    "bf16-sq16-sk8300-d64-scale0.03-bwd-repeated_keys": ("dq_accumulated_in_dtype"),
    "bf16-sq8300-sk16-d64-scale0.03-bwd": ("dkv_accumulated_in_dtype"),
    "bf16-h2-sq72-sk200-d64-nan_q": ("nan_logits_masked"),
    "bf16-h2-sq72-sk200-d64-nan_k": ("nan_sum_gives_zeros"),
    "bf16-h2-sq72-sk200-d64-nan_k-nanat_last": ("nan_lost_in_rope_columns"),
    "bf16-b3-h4-hkv2-sq5-sk600-d64-causal-win200_0-len_holes-page128-spare_nan": ("evicted_pages_read"),
    "bf16-b2-h64-hkv1-sq1-sk200-d576-dv512-vink-kv_v32-page64-spare_nan-topk128": (
        "cache_scales_ignored scale_of_next_block scale_of_first_block scales_of_neighbour_token "
        "scales_of_first_token rope_dropped rope_read_as_fp8 q_quantised v_from_last_columns"
    ),
    f"{_V4}-page64-spare_nan-topk128-slots_full": (
        "scales_read_inline page_stride_unpadded pad_byte_read_as_scale"
    ),
    f"{_V4}-page64-spare_nan-topk128-slots_recent-xtopk64-xsk90-xpage2": (
        "second_pool_takes_first_page_size"
    ),
    f"{_V4}-len_ragged-page64-spare_nan-topk128-tlen_seq-xtopk64-replay_buffers": ("plan_kept"),
    "bf16-b3-h3-hkv1-sq2-sk300-d64-sinks-infsinks-kisv-page64-topk192-slots_gaps-oor": (
        "logical_used_as_physical physical_translated_again gathered_o_not_rescaled index_clamped "
        "index_wrapped stops_at_unused_tile unused_tile_gives_nan plus_inf_sink_gives_nan "
        "minus_inf_sink_gives_nan lse_has_the_sink empty_lse_is_minus_inf empty_max_logit_is_zero"
    ),
    "bf16-b3-h3-hkv1-sq2-sk300-d64-sinks-kisv-page64-topk192-tlen-oor-xtopk200-xpage16": (
        "topk_length_ignored topk_length_inclusive topk_length_rounded_up topk_length_of_first_row "
        "extra_length_ignored second_pool_missed second_pool_has_own_softmax max_logits_unscaled "
        "max_logits_in_base_2 max_logits_with_sink"
    ),
    # `pr` has no shapes to refuse.
    "bf16-sq8-sk20-d64-bad_more_values": ("shapes_unchecked"),
}
CASES = {name: case for case, names in _CAUGHT.items() for name in names.split()}
globals().update({name: faulty(name) for name in CASES})
