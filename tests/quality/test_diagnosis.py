"""A wrong output gets its cause, or "unexplained", and always a place."""

import functools
import json

import faults
import feature_faults
import pytest
import torch
from causes import CAUSES, FEATURE_CAUSES, MORE
from support import ROOT, check
from tiled import kernel

import difftest
from difftest.diagnosis.maps import error_map
from difftest.oracle.locate import place
from difftest.tools.audit import serving
from difftest.tools.audit.planted import FAULTS, NEEDS

# The status and the cause that the first release gave each planted fault.
RELEASED = json.loads((ROOT / "tests/aed614e/faults.json").read_text())
# It could not explain these.
RELEASED |= {x: ["fail", "precision"] for x in ("split__split_partials_rounded", "partial_outputs_rounded")}
PLAIN = "bf16-h2-sq384-sk512-d64"
OTHER_CASES = {"mask_ignored": f"{PLAIN}-causal", "window_halved": f"{PLAIN}-win100_0"}

# Their recorded cases fit several faults, or they are roundings that no hypothesis replays.
MAY_BE_UNEXPLAINED = {
    *("combined_without_max", "empty_split_lse_is_zero", "empty_split_unwritten", "topk_inside_window"),
    *("descaled_after_softcap", *(name for name, cause in FEATURE_CAUSES.items() if cause == "precision")),
}


def test_most_planted_faults_are_named_and_none_wrongly():
    named = 0
    for name, (case, _) in faults.FAULTS.items():
        result = check(getattr(faults, name), case)
        assert result.cause in (CAUSES[name], "unexplained"), (name, result.diagnosis)
        assert [result.status, result.cause] == RELEASED[name], name
        if result.cause == "unexplained":
            assert result.diagnosis.startswith("unexplained")
            assert "\nwhere: the " in result.diagnosis
        named += result.cause == CAUSES[name]
    print(f"{named} of {len(faults.FAULTS)}")
    assert named >= 0.8 * len(faults.FAULTS)


@pytest.mark.parametrize("kind", NEEDS)
def test_the_faults_of_a_feature_are_named_and_none_wrongly(kind):
    for name in (name for name in FAULTS if FAULTS[name] == kind):
        result = check(getattr(feature_faults, name), feature_faults.CASES[name])
        allowed = [FEATURE_CAUSES[name], *["unexplained"] * (name in MAY_BE_UNEXPLAINED)]
        assert result.cause in allowed, (name, result.diagnosis)
        assert name not in RELEASED or [result.status, result.cause] == RELEASED[name], name
        assert not result.diagnosis.startswith("where")


def serving_with(before=lambda **_: {}, after=lambda out: out):
    """The correct serving kernel, with its keywords or its output changed."""
    right = serving.kernel()

    @difftest.implementation(backward=True)
    @functools.wraps(right)
    def attention(q, k, v, **given):
        return after(right(q, k, v, **given | before(**given))[0])

    return attention


@pytest.mark.parametrize(
    "feature", ["len_ragged-packed", "len_ragged-page256", "len_ragged-mask_random", "mask_bias", "topk20"]
)
def test_a_wrong_window_is_named_whatever_else_hides_keys(feature):
    case = f"bf16-b3-h2-sq40-sk200-d32-causal-win50_0-{feature}"
    assert check(serving_with(lambda **_: {"window": (49, 0)}), case).cause == "mask_off_by_one"
    if "topk" not in feature:  # A window that has moved would count some listed keys twice.
        assert check(serving_with(lambda **_: {"top_left": True}), case).cause == "mask_alignment"


def test_a_fault_of_the_backward_pass_names_each_gradient_that_it_explains():
    diagnosis = check(feature_faults.delta_omitted, "fp16-sq40-sk70-d32-kisv-bwd").diagnosis
    assert diagnosis.startswith("dQ, dK: delta")


def with_dout(change):
    def hooked(out):
        out.register_hook(change)
        return out

    return serving_with(after=hooked)


def test_a_wrong_gradient_that_no_hypothesis_gives_is_unexplained():
    result = check(with_dout(lambda dout: dout.clamp(-1, 1).roll(1, 2)), "bf16-h4-sq70-sk140-d32-sinks-bwd")
    assert result.cause == "unexplained"
    assert "\nwhere: dQ" in result.diagnosis


def test_a_dq_that_is_always_nan_is_not_blamed_on_low_logits():
    always = with_dout(lambda dout: dout * torch.nan)
    assert check(always, feature_faults.CASES["padded_keys_unmasked"]).cause == "unexplained"


def test_the_lse_of_a_single_row_is_not_called_the_same_in_every_row():
    assert check(kernel("lse", "lse_rounded"), "bf16-b8-sq1-sk70-d32-high").cause == "precision"


@pytest.mark.parametrize("name", MORE)
def test_a_fault_is_named_only_if_a_hypothesis_explains_it(name):
    cause, function = MORE[name]
    assert check(function, OTHER_CASES.get(name, PLAIN)).cause == (cause or "unexplained")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("rescale_lost_in_some_columns", ["in part of the output", "columns 32-63"]),
        ("rescale_lost_in_one_warp", ["rows 96-127 of each tile"]),
        ("backward_64", ["tiles of 64 keys, walked backward"]),
        ("scale_fitted", ["0.134 fits"]),
        ("rows_swizzled", ["row i holds row i ^ 8"]),
    ],
)
def test_the_diagnosis_gives_the_particulars(name, words):
    diagnosis = check(MORE[name][1], PLAIN).diagnosis
    assert all(text in diagnosis for text in words), diagnosis


@pytest.mark.parametrize("rounded_sum", [False, True])
@pytest.mark.parametrize("first_row", [0, 7])  # CUTLASS's Blackwell example fails so from row 7.
def test_p_that_underflows_in_fp16_is_named(first_row, rounded_sum):
    def attend(q, k, v, *, scale, window):
        s = q.float() @ k.float().mT * scale
        behind = torch.arange(k.shape[2] - q.shape[2], k.shape[2])[:, None] - torch.arange(k.shape[2])
        s = s.masked_fill((behind < 0) | (behind > window[0]), -torch.inf)
        peak = s.amax(-1, keepdim=True)
        peak[:, :, first_row:].clamp_(min=0)
        p = (s - peak).exp()
        total = (p.half().float() if rounded_sum else p).sum(-1, keepdim=True)
        return (p.half().float() @ v.float() / total.clamp(min=1e-30)).half()

    result = check(attend, "fp16-b2-h2-sq9-sk1025-d32-scale1-win255_0-falling-seed80")
    assert result.cause == "underflow", result.diagnosis
    assert "the row maximum starts at 0" in result.diagnosis


def test_a_case_that_fits_two_faults_names_neither():
    result = check(faults.max_starts_at_zero, "bf16-sq33-sk7-d64-low")
    assert result.cause == "unexplained"
    assert "the row maximum starts at 0" in result.diagnosis
    assert "padded keys count" in result.diagnosis


@pytest.mark.parametrize(
    "case", [f"{PLAIN}-rising", "fp16-b2-h4-hkv2-sq70-sk600-d64-causal-win300_0-sinks-cap5"]
)
def test_unnormalised_output_is_diagnosed_too(case):
    declared = difftest.implementation(normalized=False)(kernel("unnormalized", "o_not_rescaled"))
    assert check(declared, case).cause == "o_not_rescaled"


def test_the_assertion_gives_the_diagnosis():
    q, k, v = torch.randn(3, 1, 2, 200, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    with pytest.raises(AssertionError, match=r"^the causal mask is off by one"):
        difftest.assert_attention_close(
            faults.causal_sees_one_more(q, k, v, scale=0.125, causal=True), q, k, v, causal=True
        )


@pytest.mark.parametrize(
    ("region", "words"),
    [
        ((..., slice(32, 64)), "columns 32-63"),
        ((slice(None), slice(1, None)), "heads after the first"),
        ((1, 2, slice(256, None)), "batch entry 1; head 2; rows 256-299 (the last, partial tile)"),
        ((..., slice(1, None, 2), slice(None)), "odd rows"),
        ((..., slice(128, None), slice(None)), "rows 128-299 (every tile after the first)"),
        ((...,), ""),
    ],
)
def test_a_place_is_given_in_tiles_and_heads(region, words):
    bad = torch.zeros(2, 4, 300, 64, dtype=torch.bool)
    bad[region] = True
    assert place(bad) == words


def test_scattered_errors_are_not_taken_for_a_band():
    generator = torch.Generator().manual_seed(0)
    for density in (0.005, 0.02, 0.1, 0.5) * 25:
        bad = torch.rand(1, 1, 512, 1, generator=generator) < density
        assert not bad.any() or "of each" not in place(bad)


def test_the_map_keeps_the_worst_of_each_block():
    ratios = torch.full((1, 2, 300, 64), 0.9)
    ratios[0, 1, 299, 63], ratios[0, 0, 8, 2] = torch.nan, 5
    picture = error_map(ratios, "output")
    assert (picture["row_step"], picture["column_step"], picture["heads"]) == (8, 2, "29")
    assert (picture["grid"][1][:3], picture["grid"][-1][-1], set(picture["grid"][0])) == ("020", "9", {"0"})
