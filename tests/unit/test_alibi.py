"""ALiBi means what it does in FlashAttention, wherever a case's field is used."""

import faults
import pytest
import torch
from difftest.impls.eager import fp32
from support import check

import difftest
from difftest.tools.audit.planted import SERVING


@pytest.mark.parametrize(("seed", "shape"), [(0, (4,)), (1, (2, 4))])
def test_the_bias_is_minus_the_slope_times_the_distance_from_the_bottom_right_diagonal(seed, shape):
    x = difftest.make_inputs(f"fp32-b2-h4-sq3-sk5-d8-cap2-alibi-seed{seed}", device="cpu")
    assert (x.alibi_slopes.shape, x.alibi_slopes.dtype) == (shape, torch.float32)
    distance = torch.tensor([[2, 1, 0, 1, 2], [3, 2, 1, 0, 1], [4, 3, 2, 1, 0]])
    logits = 2 * (x.q.double() @ x.k.double().mT * x.scale / 2).tanh()
    logits -= x.alibi_slopes[..., None, None].double() * distance
    torch.testing.assert_close(difftest.compute_reference(x).out, logits.softmax(-1) @ x.v.double())


def test_the_slopes_of_a_case_never_change():
    x = difftest.make_inputs("bf16-b2-h3-sq1-sk1-d8-alibi-seed1", device="cpu")
    assert (x.alibi_slopes * 2048).tolist() == [[40, 704, 72], [52, 768, 104]]


@pytest.mark.parametrize(
    "feature",
    [
        "causal-topleft-bwd",
        "win20_5-sinks-cap3-bwd",
        "len_holes-packed-bwd",
        "len_ragged-page16-seed1",
        "mask_bias-bwd-seed1",
        "topk8-high",
        "batchinv-seed1",
    ],
)
@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_correct_kernels_pass_with_other_features(dtype, feature):
    case = f"{dtype}-b3-h4-hkv2-sq70-sk150-d32-alibi-{feature}"
    assert [check(kernel, case).status for kernel in (fp32, SERVING["serving"])] == ["pass", "pass"]


def test_a_kernel_without_the_keyword_is_not_given_the_case():
    result = difftest.check_case(faults.o_not_rescaled, "bf16-sq4-sk8-d16-alibi", device="cpu")
    assert (result.status, result.reason) == ("unsupported", "has no `alibi_slopes` parameter")


def test_the_assertion_takes_the_slopes():
    x = difftest.make_inputs("bf16-h2-sq70-sk150-d32-alibi", device="cpu")
    out, _ = fp32(x.q, x.k, x.v, **x.keywords, top_left=False, window=None, sinks=None, softcap=None)
    difftest.assert_attention_close(out, x.q, x.k, x.v, alibi_slopes=x.alibi_slopes)
    with pytest.raises(AssertionError, match="alibi_slopes is added twice"):
        difftest.assert_attention_close(out, x.q, x.k, x.v, alibi_slopes=x.alibi_slopes / 2)
