"""The serving and training features: their inputs, what a kernel is given, and the reference."""

import hashlib
import json
from pathlib import Path

import pytest
import torch
from difftest.impls import eager, sdpa
from support import bench, check, suite

from difftest import Case, assert_attention_close, implementation
from difftest.adapter.call import Call
from difftest.adapter.function import Implementation
from difftest.check.memory import too_big
from difftest.errors import UsageError
from difftest.inputs import guarded
from difftest.inputs.generate import generate, outline
from difftest.oracle.exact import ExactOracle
from difftest.oracle.fused.passes import normal
from difftest.spec import layouts
from difftest.spec.suite import load_suite

CPU = torch.device("cpu")
# Users replay stored case ids. Add to this file for a new value of a field, and never change a digest.
RECORDED = json.loads(Path(__file__).with_name("feature_digests.json").read_text())


def given(case, device=CPU, function=eager.fp32):
    case = Case.parse(case)
    return Call(Implementation(function), case, generate(case, device, normal))


def digest(case, device=CPU):
    state = hashlib.sha256()
    for name, buffer in given(case, device).buffers.items():
        if name == "physical_indices":  # It follows from the others.
            continue
        x = buffer.tensor.detach()
        state.update(f"{name} {list(x.shape)} {x.stride()} {x.dtype}".encode())
        state.update(x.float().nan_to_num(1234.5).cpu().contiguous().numpy().tobytes())
    return state.hexdigest()[:16]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_what_a_kernel_is_given_keeps_its_bits(device):
    assert {case: digest(case, torch.device(device)) for case in RECORDED} == RECORDED


def test_packed_tensors_have_no_batch_axis_and_pages_are_shuffled():
    call = given("bf16-b7-h4-hkv2-sq9-sk40-d16-len_holes-packed-page8-spare_nan")
    (q, k, _), options = call.arguments, call.options
    assert q.shape == (4, int(options["cu_seqlens_q"][-1]), 16)
    assert (k.shape[1:], options["cu_seqlens_k"]) == ((2, 8, 16), None)
    assert 0 in options["seqlens_k"]
    assert 0 in options["cu_seqlens_q"].diff()
    pages = options["page_table"].flatten().tolist()
    assert len(set(pages)) == len(pages)
    assert pages != sorted(pages)
    assert k.isfinite().all(-1).sum() == 2 * options["seqlens_k"].sum()


def test_topk_lists_no_key_twice_and_none_of_the_window_or_the_future():
    indices = given("bf16-b2-sq40-sk300-d16-causal-win31_0-topk128").options["indices"]
    for row, listed in enumerate(indices[1].tolist()):
        used = [key for key in listed if key != -1]
        assert len(set(used)) == len(used)
        assert all(0 <= key < row + 260 - 31 for key in used)
    assert (indices == -1).all(-1).any()
    assert (indices >= 0).float().mean() > 0.4


def test_fp8_values_times_their_scales_are_exactly_the_problem():
    case = "fp8-b2-h4-hkv2-sq9-sk40-d32-padded-outliers"
    call, problem = given(case), generate(Case.parse(case), CPU)
    for name, x in zip("qkv", call.arguments, strict=True):
        scale = call.options[f"{name}_scale"]
        assert (x.dtype, scale.shape) == (torch.float8_e4m3fn, (2, 2))
        assert not any(step % 16 for step in (*x.stride()[:3], x.data_ptr()))
        assert torch.equal(
            x.float() * scale.repeat_interleave(x.shape[1] // 2, 1)[..., None, None], getattr(problem, name)
        )
    assert len(call.options["k_scale"].unique()) > 1


@pytest.mark.parametrize("options", ["causal-sinks-cap2", "kisv-mask_bias", "scale0.5-win3_2-topk4"])
def test_the_reference_gradients_are_those_of_autograd_in_float64(options):
    problem = generate(Case.parse(f"bf16-b2-h4-hkv2-sq9-sk20-d16-{options}-bwd"), CPU)
    leaves = {
        f"d{name}": x.double().requires_grad_()
        for name, x in problem.tensors.items()
        if name in ("q", "k", "v", "sinks")
    }
    if problem.k is problem.v:
        del leaves["dv"]
    k, v = (leaves.get(name, leaves["dk"]).repeat_interleave(2, 1) for name in ("dk", "dv"))
    s = leaves["dq"] @ k.mT * problem.scale
    s = torch.tanh(s / 2) * 2 if problem.softcap else s
    seen = eager.masks.visible(problem.q, k, problem.causal, problem.window, False, problem.indices)
    s = s + problem.mask if seen is None else s.masked_fill(~seen, -torch.inf)
    total = s.exp().sum(-1, keepdim=True) + (
        leaves["dsinks"].exp()[:, None, None] if "dsinks" in leaves else 0
    )
    right = torch.autograd.grad(s.exp() / total @ v, list(leaves.values()), problem.dout.double())
    ours = ExactOracle(problem, frozenset(), True, 128).gradients
    assert list(ours) == list(leaves)
    for name, gradient in zip(leaves, right, strict=True):
        torch.testing.assert_close(ours[name].exact, gradient, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("name", ["serving", "training"])
def test_torch_passes_a_spread_of_the_suite(name):
    impls, checked = [Implementation(f) for f in (eager.fp32, sdpa.math)], 0
    for case in [case for case in suite(name) if case.seqlen_q * case.seqlen_k * case.batch < 2**16][::25]:
        shared = bench(case)
        for impl in (impl for impl in impls if not impl.declines(case)):
            result = shared.check("kernel", impl)
            assert result.status in ("pass", "inconclusive"), (case.id, result.diagnosis)
            checked += result.status == "pass"
    assert checked > 20


def test_a_backward_pass_must_be_declared_and_must_reach_every_input():
    def detached(q, k, v):
        return eager.fp32(
            q, k.detach(), v, scale=0.25, causal=False, top_left=False, window=None, sinks=None, softcap=None
        )

    case = "bf16-sq8-sk12-d16-bwd"
    assert Implementation(detached).declines(Case.parse(case)) == "does not declare backward=True"
    result = check(implementation(backward=True)(detached), case)
    assert (result.status, result.diagnosis) == ("fail", "dK is None, not a tensor")
    assert check(implementation(backward=True)(detached), f"{case}_qv").status == "pass"


def test_a_refusal_counts_only_after_a_pass_with_the_right_shapes():
    def refuses_all(q, k, v):
        raise ValueError

    with pytest.raises(ValueError):  # noqa: PT011
        check(refuses_all, "bf16-sq4-sk5-d16-bad_more_values")
    assert check(sdpa.math, "bf16-sq4-sk5-d16-bad_more_values").status == "pass"


@pytest.mark.parametrize("far", ["q_rows", "k_heads", "v_batch", "mask_rows"])
def test_a_far_stride_passes_2_to_the_32_and_is_declined_where_it_does_not_fit(far, monkeypatch):
    case = Case.parse(f"bf16-b2-h2-sq64-sk40-d16-mask_bias-far_{far}")
    x = Call(Implementation(eager.fp32), case, outline(case, "meta")).buffers[far.partition("_")[0]].tensor
    assert 2**32 < sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True)) < 1.2 * 2**32
    monkeypatch.setenv("PYTEST_XDIST_WORKER_COUNT", "1000")
    assert "needs about 18 GiB" in str(too_big(case, CPU))


def test_a_buffer_that_is_mostly_padding_is_watched_without_a_copy(monkeypatch):
    monkeypatch.setattr(guarded, "_COPIED_WORDS", 0)
    buffer = guarded.Guarded("k", torch.ones(1, 1, 3, 8), layouts.Placement((0, 0, 1024, 1)))
    assert buffer.damage() is None
    buffer.tensor.as_strided((1,), (1,), buffer.tensor.storage_offset() + 500).zero_()
    assert buffer.damage().code == "guard_written"
    buffer.tensor.mul_(2)
    assert buffer.damage().code == "input_changed"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("packed-mask_random", "takes no mask"),
        ("page16-bwd", "no page_size"),
        ("causal-mask_lowest", "takes no causal"),
        ("far_q_batch", "2 or more entries"),
        ("bad_larger_batch", "may be broadcast"),
        ("mask_sparse", "mask = 'sparse' is unknown"),
        ("page0", "page_size = 0 is out of range"),
    ],
)
def test_fields_that_describe_no_call_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        Case.parse(f"bf16-sq4-sk5-d16-{options}")


def test_the_assertion_takes_a_mask():
    problem = generate(Case.parse("bf16-h2-sq9-sk30-d16-mask_bias-mlayout_shared"), CPU)
    q, k, v, mask = problem.q, problem.k, problem.v, problem.mask[0, 0]
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)
    assert_attention_close(out, q, k, v, mask=mask)
    with pytest.raises(AssertionError, match="beyond rounding"):
        assert_attention_close(out, q, k, v, mask=mask.isfinite())
    with pytest.raises(ValueError, match="mask must broadcast"):
        assert_attention_close(out, q, k, v, mask=mask.T)


def test_a_wrong_shape_is_told_in_the_kernels_own_layout():
    @implementation(layout="bshd")
    def with_a_batch_axis(q, k, v, *, cu_seqlens_q, cu_seqlens_k):
        return q[None] + 1

    result = check(with_a_batch_axis, "bf16-b3-h2-sq7-sk40-d64-packed")
    assert "has shape (1, 21, 2, 64), and should have (21, 2, 64)" in result.diagnosis


def test_a_key_that_no_case_could_use_is_refused(project):
    with pytest.raises(UsageError, match="spare has no effect without page_size"):
        Case.parse("bf16-sq8-sk40-d64-spare_nan")
    Path("s.toml").write_text('[[sweep]]\nmask_layout = "shared"\nmask = ["none", "random"]')
    assert len(load_suite("s.toml").cases) == 2
    Path("s.toml").write_text('[[sweep]]\nmask_layout = "shared"')
    with pytest.raises(UsageError, match="mask_layout has no effect without a mask"):
        load_suite("s.toml")


def test_serving_pairs_each_feature_with_each_option():
    features = ("packed", "page_size", "splits", "mask", "topk")
    options = ("scale", "window", "top_left", "sinks", "softcap", "k_is_v")
    for feature in features:
        cases = [case for case in suite("serving") if getattr(case, feature)]
        assert all(any(getattr(case, option) for case in cases) for option in options), feature
        assert {case.dtype for case in cases} >= {"bf16", "fp16", "fp8"}
        assert any(case.group > 1 and case.head_dim != case.head_dim_v for case in cases)


def test_a_misspelt_keyword_is_named_where_its_cases_are_declined():
    impl = Implementation(lambda q, k, v, *, cu_seqlen_q=None, cu_seqlens_k=None: q)
    reason = impl.declines(Case.parse("bf16-sq8-sk40-d64-packed"))
    assert reason == "has no `cu_seqlens_q` parameter, though it has `cu_seqlen_q`"
