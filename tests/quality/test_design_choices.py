"""A declared design choice passes its kernel, is named when missing, and hides no gross fault."""

import math

import faults
import pytest
import torch
from design_choices import CHOICES, e5m2_pv, kernel
from support import bench, check

import difftest
from difftest import implementation
from difftest.errors import UsageError
from difftest.oracle.numerics import BOUNDED_NUMERICS
from difftest.tools.audit import serving
from difftest.tools.audit.planted import faulty, planted

EMPTY = "bf16-b2-h2-sq40-sk9-d32-causal"


def test_every_bounded_choice_has_a_kernel():
    assert set(BOUNDED_NUMERICS) <= set(CHOICES)


@pytest.mark.parametrize("name", CHOICES)
def test_a_choice_is_named_and_then_passes(name):
    function, options, case = CHOICES[name]
    undeclared = check(implementation(**options)(function), case)
    assert undeclared.status == "fail"
    assert f"declare numerics=[{name!r}]" in undeclared.diagnosis
    assert check(implementation(numerics=name, **options)(function), case).status == "pass"


@pytest.mark.parametrize("pattern", ["randn", "rising", "v_offset", "outliers", "repeated_keys", "onehot"])
@pytest.mark.parametrize("name", CHOICES)
def test_a_declared_choice_passes_on_other_values(name, pattern):
    function, options, case = CHOICES[name]
    case = f"{case.split('-')[0]}-h2-hkv1-sq20-sk200-d64-causal{'-bwd' * ('backward' in options)}-{pattern}"
    # Logits this large, with three bits each, leave a bound that would pass zeros.
    expected = "inconclusive" if (name, pattern) == ("quantize_qk_fp8", "rising") else "pass"
    assert check(implementation(numerics=name, **options)(function), case).status == expected


@pytest.mark.parametrize("choice", [*BOUNDED_NUMERICS, "undefined_empty_rows"])
def test_a_choice_hides_no_lost_key_or_rescale(choice):
    for fault, case in (
        ("causal_sees_one_more", "bf16-sq32-sk32-d32-causal"),
        ("o_not_rescaled", "bf16-sq16-sk300-d32"),
        ("last_partial_tile_dropped", "bf16-sq16-sk140-d32"),
    ):
        assert bench(case, details=False).check(fault, planted(fault, choice)).status == "fail", fault


def test_a_gross_fault_is_not_offered_a_choice():
    assert "declare" not in check(faulty("kv_head_modulo"), "bf16-h4-hkv2-sq16-sk64-d32").diagnosis


@pytest.mark.parametrize("fault", ["p_truncated", "alpha_rounded", "small_p_flushed"])
def test_a_rounding_that_is_proved_is_not_offered_another_choice(fault):
    result = check(getattr(faults, fault), faults.FAULTS[fault][0])
    assert result.cause == "precision"
    assert "declare" not in result.diagnosis


def test_a_small_factor_on_each_row_is_not_called_rounding():
    assert check(faults.epsilon_in_sum, "bf16-h2-sq130-sk391-d64-sharp").cause == "unexplained"


@pytest.mark.parametrize("value", [math.nan, 7.0])
def test_rows_with_no_key_may_be_declared_undefined(value):
    function = kernel(empty=value)
    assert "undefined_empty_rows=True" in check(function, EMPTY).diagnosis
    assert check(implementation(undefined_empty_rows=True)(function), EMPTY).status == "pass"


@pytest.mark.parametrize(
    "case",
    [
        "bf16-b5-h2-sq9-sk40-d32-len_holes-packed-bshd-sinks",
        "bf16-b5-h2-sq2-sk40-d32-len_holes-page16",
    ],
)
def test_undefined_rows_may_be_left_unwritten(case):
    function = serving.kernel("keyless_sequence_unwritten")
    assert check(function, case).status == "fail"
    assert check(implementation(undefined_empty_rows=True)(function), case).status == "pass"


def test_undefined_rows_excuse_no_other_row():
    def one_row_more(q, k, v, *, scale, causal):
        out, _ = kernel()(q, k, v, scale=scale, causal=causal)
        out[:, :, : q.shape[2] - k.shape[2] + 1] = math.nan
        return out

    assert check(implementation(undefined_empty_rows=True)(one_row_more), EMPTY).status == "fail"


def test_a_broadcast_result_with_undefined_rows_is_judged():
    assert (
        bench(EMPTY).check("kernel", planted("lse__lse_of_first_row", "undefined_empty_rows")).status
        == "fail"
    )


def test_the_assertion_takes_the_same_declarations():
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(1, 2, rows, 32, generator=generator).bfloat16() for rows in (40, 9, 9))
    out, lse = kernel(empty=math.nan)(q, k, v, scale=32**-0.5, causal=True)
    declared = {"numerics": ["round_lse"], "undefined_empty_rows": True}
    difftest.assert_attention_close((out, lse.bfloat16()), q, k, v, causal=True, **declared)
    assert out.isnan().any()
    for name in declared:
        with pytest.raises(AssertionError):
            difftest.assert_attention_close(
                (out, lse.bfloat16()), q, k, v, causal=True, **{name: declared[name]}
            )


def test_choices_with_no_bound_together_are_refused():
    with pytest.raises(UsageError, match="Keep one"):
        implementation(numerics=["quantize_qk_int8", "quantize_qk_fp8"])
    with pytest.raises(UsageError, match="backward=True has no bounds"):
        implementation(numerics="quantize_qk_int8", backward=True)


def test_fp8_has_no_slack_for_hopper_elsewhere():
    case = "fp8-h2-sq72-sk300-d128"
    assert check(implementation(dtypes="fp8")(kernel()), case).blind_spots == []
    assert "RMS error" in check(implementation(dtypes="fp8")(kernel(pv=e5m2_pv)), case).diagnosis


@pytest.mark.parametrize("numerics", [[], ["accumulate_14_bits"]])
def test_fp8_stays_conclusive_at_32k_keys(numerics):
    assert (
        check(implementation(dtypes="fp8", numerics=numerics)(kernel()), "fp8-sq8-sk32768-d64").status
        == "pass"
    )


def test_a_gradient_within_its_bounds_may_be_biased():
    result = check(faulty("ds_an_ulp_small"), "bf16-b2-h4-hkv2-sq130-sk200-d64-causal-bwd-bshd")
    assert [(x.code, x.tensor) for x in result.failures][:1] == [("biased", "dq")]
    assert "on average, the values are 0.99" in result.diagnosis


def test_a_lost_key_that_shows_only_in_the_lse_is_not_offered_a_choice():
    def attention(q, k, v, *, scale, causal, window):
        s = (q.float() @ k.float().mT * scale)[..., -window[0] :]
        return (s.softmax(-1) @ v.float()[:, :, -window[0] :]).to(q.dtype), s.logsumexp(-1)

    result = check(attention, "bf16-h4-sq1-sk1100-d64-causal-win127_0-v_offset")
    assert (result.failed_checks, "declare" in result.diagnosis) == (["lse"], False)
