import math

import pytest
import torch
from support import check, python
from tiled import kernel

import difftest
from difftest import Case, assert_attention_close
from difftest.inputs.generate import generate
from difftest.oracle import blocks, reference
from difftest.oracle.checks import excess_error

CPU = torch.device("cpu")


def by_loops(p, b, h, i):
    """One row from the definition, in plain Python."""
    g = h // (p.q.shape[1] // p.k.shape[1])
    here = i if p.top_left else i + p.k.shape[2] - p.q.shape[2]
    weights = {}
    for j in range(p.k.shape[2]):
        if (p.causal and j > here) or (p.window and not here - p.window[0] <= j <= here + p.window[1]):
            continue
        s = p.scale * math.fsum(
            x * y for x, y in zip(p.q[b, h, i].tolist(), p.k[b, g, j].tolist(), strict=True)
        )
        weights[j] = math.exp(p.softcap * math.tanh(s / p.softcap) if p.softcap else s)
    total = math.fsum(weights.values()) + (0 if p.sinks is None else math.exp(p.sinks[h]))
    out = [sum(w * float(p.v[b, g, j, c]) / total for j, w in weights.items()) for c in range(p.v.shape[3])]
    return out, math.log(total) if total else -math.inf


@pytest.mark.parametrize(
    "options",
    ["", "-causal", "-causal-topleft", "-win2_1", "-causal-win1_5-topleft-sinks", "-causal-sinks-cap2"],
)
@pytest.mark.parametrize("lengths", ["sq5-sk9", "sq9-sk5"])
def test_reference_follows_the_definition(lengths, options):
    case = Case.parse(f"bf16-b2-h4-hkv2-{lengths}-d4-dv3{options}")
    problem = generate(case, CPU)
    ref = reference.compute_reference(problem)
    for b, h, i in torch.ones(2, 4, case.seqlen_q).nonzero().tolist():
        out, lse = by_loops(problem, b, h, i)
        assert ref.out[b, h, i].tolist() == pytest.approx(out, abs=1e-12)
        assert float(ref.lse[b, h, i]) == pytest.approx(lse, abs=1e-12)
    assert bool(ref.empty.any()) == case.has_empty_rows


def test_the_block_size_changes_nothing(monkeypatch):
    problem = generate(Case.parse("bf16-b2-h4-hkv2-sq70-sk150-d16-causal-sinks"), CPU)
    whole = reference.compute_reference(problem)
    monkeypatch.setitem(blocks._LOGITS, "cpu", 1)
    torch.testing.assert_close(vars(reference.compute_reference(problem)), vars(whole))


def test_memory_does_not_grow_with_the_number_of_logits():
    script = """
import resource, torch
from difftest import Case
from difftest.inputs.generate import generate
from difftest.oracle.reference import compute_reference
for n in (512, 6000):
    compute_reference(generate(Case(seqlen_q=n, seqlen_k=n, head_dim=8), torch.device("cpu")))
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""
    small, large = map(int, python("-c", script).stdout.split())
    assert (large - small) * 1024 < 6000 * 6000 * 8 / 4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_only_the_nearest_number_has_no_excess_error(dtype):
    exact = torch.tensor([0.0, 1e-9, 0.99999, 1.00001, -1.7, 3.1, -2.0, 60000.3], dtype=torch.float64)
    nearest = exact.to(dtype)
    assert not excess_error(nearest, exact).any()
    for side in (-math.inf, math.inf):
        assert excess_error(nearest.nextafter(torch.full_like(nearest, side)), exact).all()


def test_a_case_that_zeros_would_pass_is_inconclusive():
    result = check(kernel(), "bf16-sq2-sk16000-d512-very_low")
    assert (result.status, result.blind_spots[0]) == ("inconclusive", "zeros")


def test_a_tile_with_no_weight_is_a_blind_spot():
    assert check(kernel(), "bf16-sq8-sk384-d16-falling").blind_spots == ["last tile dropped"]
    assert check(kernel(), "bf16-sq8-sk384-d16-rising").blind_spots == []


def test_tf32_is_not_fp32():
    def tf32(q, k, v, *, scale):
        q, k = ((x.contiguous().view(torch.int32) + 4096 & -8192).view(torch.float32) for x in (q, k))
        return (q @ k.mT * scale).softmax(-1) @ v

    assert check(difftest.implementation(dtypes="fp32")(tf32), "fp32-h2-sq40-sk33-d64").status == "fail"


def all_bf16(q, k, v, *, scale):
    return (q @ k.mT * scale).softmax(-1) @ v


@pytest.mark.parametrize("case", ["bf16-h2-sq128-sk256-d64-sharp", "bf16-h2-sq128-sk256-d128-sharp"])
def test_eager_attention_fails_and_is_told_what_to_declare(case):
    result = check(all_bf16, case)
    assert result.status == "fail"
    assert "rounded to the input dtype before the softmax" in result.diagnosis
    assert "numerics=[" in result.diagnosis
    declared = difftest.implementation(numerics=["round_qk", "round_logits"])(all_bf16)
    assert check(declared, case).status == "pass"


def test_declared_numerics_still_catch_faults():
    declare = difftest.implementation(numerics="round_logits")
    case = "bf16-h2-sq130-sk391-d64"
    assert check(declare(kernel("logits_rounded")), case).status == "pass"
    assert check(declare(kernel("logits_rounded", "last_partial_tile_dropped")), case).status == "fail"


def test_unnormalised_output_must_be_relative_to_the_true_maximum():
    declare, case = difftest.implementation(normalized=False), "bf16-sq128-sk256-d64-rising_slow"
    assert check(declare(kernel("lazy", "unnormalized")), case).status == "pass"
    assert check(declare(kernel("lazy", "unnormalized", "never_settles")), case).status == "fail"
    assert check(declare(kernel()), case).status == "fail"


@pytest.mark.parametrize(
    ("change", "status"),
    [
        (lambda out: out, "pass"),
        (lambda out: out.where(out.isfinite(), -out), "fail"),
        (lambda out: out.where(out.isfinite(), math.nan), "fail"),
        (lambda out: out.where(out.abs() < 5, out * math.inf), "fail"),
    ],
)
def test_unnormalised_output_is_infinite_only_where_fp16_cannot_hold_it(change, status):
    @difftest.implementation(normalized=False)
    def attention(q, k, v, *, scale):
        s = q.double() @ k.double().mT * scale
        out = ((s - s.amax(-1, keepdim=True)).exp() @ v.double()).half()
        assert out.isinf().any()
        return change(out)

    result = check(attention, "fp16-h4-sq33-sk8-d256-scale0.03-kisv-very_low")
    assert result.status == status, result.diagnosis
    assert math.isfinite(result.metrics["exact_rms_error"])


class TestAssertion:
    p = generate(Case.parse("fp16-h4-hkv2-sq40-sk150-d32"), CPU)

    def test_accepts_a_right_output_and_refuses_a_wrong_one(self):
        p = self.p
        out, lse = kernel("lse")(p.q, p.k, p.v, scale=p.scale, causal=True)
        assert_attention_close(out, p.q, p.k, p.v, lse=lse, causal=True)
        with pytest.raises(AssertionError, match="LSE"):
            assert_attention_close(out, p.q, p.k, p.v, lse=lse + 0.01, causal=True)
        out[0, 1, 7:9, 3] += 0.01
        with pytest.raises(AssertionError, match="head 1; rows 7-8; column 3"):
            assert_attention_close(out, p.q, p.k, p.v, causal=True)

    def test_nan_fails(self):
        with pytest.raises(AssertionError, match="NaN"):
            assert_attention_close(self.p.q * math.nan, self.p.q, self.p.k, self.p.v)

    def test_inputs_that_prove_nothing_fail(self):
        p = generate(Case.parse("bf16-sq2-sk16000-d512-very_low"), CPU)
        with pytest.raises(AssertionError, match="inconclusive"):
            assert_attention_close(torch.zeros_like(p.q), p.q, p.k, p.v, scale=p.scale)

    def test_shapes_that_do_not_fit_are_named(self):
        with pytest.raises(ValueError, match=r"k is \(1, 2, 149, 32\)"):
            assert_attention_close(self.p.q, self.p.q, self.p.k[:, :, 1:], self.p.v)
