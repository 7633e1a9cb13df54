"""float8_e5m2 inputs."""

import feature_faults
import pytest
import torch
from difftest.impls.eager import fp32
from support import check

import difftest
from difftest.spec.predicate import parse_predicate
from difftest.tools.audit import serving
from difftest.tools.audit.planted import SERVING

CASE = "fp8e5m2-b2-h4-hkv2-sq72-sk300-d64"


def test_a_kernel_gets_e5m2_and_scales():
    x = difftest.make_inputs(CASE, device="cpu")
    assert {x.q.dtype, x.k.dtype, x.v.dtype} == {torch.float8_e5m2}
    assert x.k_scale.shape == (2, 2)
    assert difftest.Case(dtype="fp8e5m2", seqlen_q=1, seqlen_k=1, head_dim=16).id == "fp8e5m2-sq1-sk1-d16"


@pytest.mark.parametrize("rest", ["causal-v_offset", "len_holes-packed-rising", "page16-spare_nan-onehot"])
def test_correct_kernels_pass(rest):
    kernels = (fp32, SERVING["serving"], SERVING["fp8_p_times_256"])
    assert [check(kernel, f"{CASE}-{rest}").status for kernel in kernels] == ["pass"] * 3


@pytest.mark.parametrize("name", ["k_scale_ignored", "v_takes_k_scale", "scales_of_first_entry"])
def test_a_wrong_scale_is_named(name):
    assert check(getattr(feature_faults, name), f"{CASE}-rising").cause == "fp8_scale"


def test_a_kernel_that_declares_only_e4m3_is_not_given_the_case():
    kernel = difftest.implementation(dtypes=torch.float8_e4m3fn)(serving.kernel())
    assert difftest.check_case(kernel, CASE, device="cpu").reason == "does not take fp8e5m2"


@pytest.mark.parametrize(
    "condition",
    [
        'dtype == "float8_e5m2"',
        '"torch.float8_e5m2" == dtype',
        'dtype not in ["bfloat16", "float16"]',
        '(dtype, head_dim) in [("float8_e5m2", 16)]',
    ],
)
def test_a_condition_takes_the_spellings_that_a_suite_does(condition):
    holds = parse_predicate(condition)
    assert [holds(difftest.Case.parse(f"{dtype}-sq1-sk1-d16")) for dtype in ("fp8e5m2", "bf16")] == [
        True,
        False,
    ]
