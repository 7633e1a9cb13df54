"""Planted faults, each with a `pr` case that catches it and a check that fails there.

A name lists the switches of `tiled.kernel`. To sweep one: difftest run pr --impl tests/kernels/faults.py:NAME
"""

from tiled import kernel

FAULTS = {
    # The online softmax
    "o_not_rescaled": ("bf16-sq128-sk256-d64", "element"),
    "lazy__o_not_rescaled": ("bf16-sq128-sk256-d64-rising", "element"),
    "lazy__first_row_of_warp_decides": ("bf16-sq128-sk256-d64-rows_differ", "element"),
    "lazy__lse__never_settles": ("bf16-sq128-sk512-d64", "lse"),
    "sum_not_rescaled": ("bf16-sq128-sk512-d64", "element"),
    "max_starts_at_zero": ("bf16-sq33-sk7-d64-low", "element"),
    "logits_clamped": ("bf16-h2-sq130-sk391-d64-high", "element"),
    "epsilon_in_sum": ("fp16-h2-sq130-sk391-d64-sharp", "element"),
    # Tiles
    "last_partial_tile_dropped": ("bf16-h2-sq130-sk391-d64", "element"),
    "tiles_after_64_dropped": ("bf16-sq4-sk66000-d32-needles", "element"),
    "third_tile_doubled": ("bf16-sq128-sk512-d64", "element"),
    "padding_scores_zero": ("bf16-sq33-sk127-d64-low", "element"),
    "head_dim_above_256_dropped": ("fp16-h2-sq72-sk200-d512-kisv", "element"),
    # Masks
    "causal_top_left": ("bf16-h2-sq130-sk391-d64-causal", "element"),
    "causal_sees_one_more": ("bf16-h2-sq130-sk391-d64-causal-ramp_up", "element"),
    "causal_shift_clamped": ("bf16-h2-sq5-sk3-d64-causal-low", "form"),
    "mask_is_finite": ("bf16-h2-sq130-sk391-d64-causal-cliff", "element"),
    "masked_tile_gives_nan": ("bf16-h2-sq5-sk3-d64-causal-low", "form"),
    "empty_rows_nan": ("bf16-h2-sq5-sk3-d64-causal-low", "form"),
    "window_left_exclusive": ("bf16-h2-sq400-sk100-d64-win32_8", "element"),
    # Heads, strides and options
    "kv_head_modulo": ("bf16-b2-h8-hkv2-sq1-sk257-d128", "element"),
    "batch_ignored": ("bf16-b33-sq4-sk161-d64", "element"),
    "k_assumed_dense": ("fp16-b2-h4-sq65-sk200-d64-bshd", "element"),
    "v_uses_k_strides": ("fp16-b2-h4-sq65-sk200-d64-mixed", "element"),
    "scale_ignored": ("bf16-h2-sq130-sk391-d64-scale3", "element"),
    "scale_zero_means_default": ("bf16-h2-sq130-sk391-d64-scale0", "element"),
    "scale_cached_by_shape": ("bf16-h2-sq72-sk136-d64-after_scale", "element"),
    "softcap_after_mask": ("bf16-h2-sq130-sk391-d64-causal-cap2", "element"),
    "sink_of_first_head": ("fp16-h4-hkv2-sq140-sk100-d64-causal-sinks", "element"),
    # The LSE
    "lse__lse_base_2": ("bf16-sq128-sk512-d64", "lse"),
    "lse__lse_of_first_row": ("bf16-sq128-sk512-d64", "lse"),
    "lse__lse_rounded": ("bf16-sq128-sk512-d64-rising_under", "lse"),
    "lse__lse_without_sink": ("bf16-b2-h4-hkv2-sq1-sk300-d64-sinks", "lse"),
    "lse__sink_overflows": ("bf16-b2-h4-hkv2-sq1-sk300-d64-sinks-outliers", "lse"),
    # Precision, down to one extra rounding
    "p_in_fp8": ("bf16-b2-h4-hkv1-sq128-sk256-d64", "element"),
    "p_always_bf16": ("fp16-h2-sq130-sk391-d64-repeated_keys", "element"),
    "p_truncated": ("bf16-h4-sq256-sk640-d128-v_offset", "bias"),
    "small_p_flushed": ("bf16-h2-sq130-sk391-d64-sharp", "element"),
    "exp_linear": ("bf16-h8-hkv1-sq128-sk256-d64", "element"),
    "scale_rounded": ("bf16-h2-sq130-sk391-d64-scale0.3-causal-onehot", "element"),
    "q_scaled_and_rounded": ("bf16-h2-sq130-sk391-d64-scale3-rising", "element"),
    "logits_rounded": ("bf16-h2-sq130-sk391-d64-low", "element"),
    "alpha_rounded": ("bf16-sq72-sk8300-d64-causal-v_offset", "element"),
    "accumulator_rounded": ("bf16-h2-sq128-sk2000-d64-scale0.03-v_offset", "element"),
    "sum_rounded": ("bf16-h2-sq128-sk2000-d64-scale0.03-v_offset", "element"),
    "reciprocal_rounded": ("bf16-h2-sq128-sk2000-d64-scale0.03-v_offset", "element"),
    "rounded_before_division": ("bf16-h2-sq128-sk2000-d64-scale0.03-v_offset", "element"),
    "split__split_partials_rounded": ("bf16-h2-sq128-sk2000-d64-scale0.03-v_offset", "element"),
    "output_truncated": ("bf16-h2-sq130-sk391-d64-causal-constant_v", "bias"),
    "output_through_fp16": ("bf16-h2-sq130-sk391-d64-v_scaled", "form"),
    # The contract
    "output_in_fp32": ("bf16-sq128-sk512-d64", "form"),
    "last_partial_q_tile_unwritten": ("bf16-h2-sq130-sk391-d64", "contract"),
    "q_modified": ("bf16-sq128-sk512-d64", "contract"),
    "writes_before_k": ("bf16-sq128-sk512-d64", "contract"),
    "writes_past_output": ("bf16-h2-sq130-sk391-d64", "contract"),
    "rare_race": ("bf16-sq64-sk256-d64-rising-rep300", "contract"),
}
globals().update({name: kernel(*name.split("__")) for name in FAULTS})
