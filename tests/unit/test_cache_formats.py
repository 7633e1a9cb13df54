"""Quantised caches: their bytes, their values, and a user's own format."""

import math
from dataclasses import replace

import pytest
import sparse_mla
import torch
from difftest.impls.eager import fp32
from sparse_mla import E4M3, ThreeTensors, own_format

import difftest
from difftest import Case, KVFormat
from difftest.adapter.function import Implementation
from difftest.errors import UsageError
from difftest.inputs.arguments import Arguments
from difftest.inputs.conventions import Conventions
from difftest.inputs.formats import parts_of
from difftest.inputs.generate import generate, outline

CPU = torch.device("cpu")
SHAPES = dict.fromkeys(("fp8_head", "fp8_token", "mxfp8", "nvfp4"), "hkv2-d64")
SHAPES |= {"v32": "hkv1-d576-dv512-vink", "v4": "hkv1-d512-kisv"}
OWN = "bf16-b2-h2-hkv1-sq1-sk70-d512-kisv-kv_own-page16-topk32"


def case_of(name, more="", dtype="bf16"):
    return Case.parse(f"{dtype}-b3-h4-sq2-sk40-{SHAPES[name]}-kv_{name}{more}")


def test_v4_has_a_page_of_tokens_and_then_their_scales():
    x = torch.zeros(2, 3, 1, 512, dtype=torch.bfloat16)
    x[1, 2, 0, [64, 65, 448]] = torch.tensor([450.0, -3.0, 1.5], dtype=torch.bfloat16)
    packed = KVFormat.named("v4").pack(x)
    assert (packed.shape, packed.stride(0)) == ((2, 3, 1, 584), 4 * 576)
    page = packed[1].flatten()
    token, scales = page[2 * 576 : 3 * 576], page[3 * 576 + 2 * 8 :]
    assert token[64:66].view(E4M3).tolist() == [224, -1.5]
    assert token[448:].view(torch.bfloat16)[0] == 1.5
    assert scales.tolist() == [127 - 13, 127 + 1, *[127 - 13] * 5, 0xFF]


def test_v32_has_each_tokens_scales_between_its_values_and_its_rope():
    x = torch.zeros(1, 2, 1, 576, dtype=torch.bfloat16)
    x[0, 1, 0, [128, 575]] = torch.tensor([224.0, 1.5], dtype=torch.bfloat16)
    token = KVFormat.named("v32").pack(x)[0, 1, 0]
    assert token[128:129].view(E4M3).item() == 448
    assert token[512:528].view(torch.float32).tolist() == [2**-13, 0.5, 2**-13, 2**-13]
    assert token[528:].view(torch.bfloat16).tolist() == [0] * 63 + [1.5]


def test_nvfp4_rounds_ties_to_even_and_puts_the_first_value_in_the_low_bits():
    x = torch.tensor([6, -0.25, 0.75, 1.25, 1.75, 2.5, 3.5, -5] * 2).view(1, 1, 1, 16) * 448
    data, scales, overall = packed = KVFormat.named("nvfp4").pack(x.bfloat16())
    assert (data.flatten()[:4].tolist(), scales.item(), overall.item()) == ([0x87, 0x22, 0x44, 0xE6], 448, 1)
    assert (KVFormat.named("nvfp4").unpack(packed).flatten()[:8] / 448).tolist() == [6, 0, 1, 1, 2, 2, 4, -4]


@pytest.mark.parametrize(("amax", "exponent"), [(448, 127), (450, 128), (224, 126), (0, 0)])
def test_mxfp8_rounds_its_scale_up(amax, exponent):
    _, scales = KVFormat.named("mxfp8").pack(torch.full((1, 1, 1, 32), amax, dtype=torch.bfloat16))
    assert scales.view(torch.uint8).item() == exponent


@pytest.mark.parametrize("name", SHAPES)
def test_the_reference_has_exactly_the_unpacked_values_and_they_fit_16_bits(name):
    for dtype in ("bf16",) if name[0] == "v" else ("bf16", "fp16"):
        problem = generate(case := case_of(name, "-outliers", dtype), CPU)
        assert problem.k.dtype == problem.v.dtype == problem.q.dtype
        unpacked = KVFormat.named(name).unpack(Arguments(case, problem).k)
        assert torch.equal(unpacked.transpose(1, 2), problem.k.float())


@pytest.mark.parametrize("name", SHAPES)
def test_bytes_that_no_token_owns_are_nan(name):
    case = case_of(name, "-len_ragged-page16")
    given = Arguments(case, generate(case, CPU))
    finite = KVFormat.named(name).unpack(given.k).isfinite()
    assert torch.equal(finite.all(-1), finite.any(-1))
    assert finite.all(-1).sum() == given.keywords["seqlens_k"].sum() * case.heads_kv
    assert (parts_of(given.k)[0][0].view(torch.uint8) == 0xFF).all()
    assert case.spare == "nan"


def test_neighbouring_blocks_and_tokens_differ_by_orders_of_magnitude_and_some_blocks_are_zero():
    amax = generate(case_of("v4"), CPU).k[..., :448].float().unflatten(-1, (7, 64)).abs().amax(-1)
    assert 0.05 < (amax == 0).float().mean() < 0.2
    for axis in (2, 3):
        steps = amax.log2().diff(dim=axis).abs()
        assert steps[steps.isfinite()].median() > 4


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("storage", ["-len_holes-page16-causal", "-len_holes-packed"])
def test_fp32_passes_and_a_build_needs_no_values(name, storage):
    case = case_of(name, storage)
    assert difftest.check_case(fp32, case, device="cpu").status == "pass"
    real, blank = (parts_of(Arguments(case, x).k) for x in (generate(case, CPU), outline(case, "meta")))
    assert [(x.shape, x.dtype) for x in real] == [(x.shape, x.dtype) for x in blank]


def test_far_pages_keep_their_alignment():
    case = case_of("v4", "-page16-far_k_batch")
    k = Arguments(case, outline(case, "meta")).k
    assert k.stride(0) % 576 == 0
    assert k.stride(0) * (len(k) - 1) > 2**32


def test_a_kernel_takes_only_the_formats_that_it_declares():
    plain, own = Implementation(lambda q, k, v, causal: q), Implementation(own_format())
    assert plain.declines(case_of("v4")) == own.declines(case_of("v4")) == "does not take kv_format v4"
    assert own.declines(replace(Case.parse(OWN), kv_format=None)) == "takes only a quantised cache"
    assert own.declines(Case.parse(OWN.replace("d512", "d256"))) == "ThreeTensors does not take head dim 256"


class ScaledByPage(ThreeTensors):
    page_size = 16

    def pack(self, x):
        scale = (
            x[..., :448].float().nan_to_num().abs().amax((1, 3), keepdim=True).clamp(min=448 / 2**30) / 448
        )
        return (x[..., :448] / scale).to(E4M3), scale[..., 0].expand(x.shape[:3]), x[..., 448:]


def test_a_format_of_ones_own_may_have_several_tensors_and_scales_that_span_a_page():
    for format in (ThreeTensors(), ScaledByPage()):
        assert difftest.check_case(own_format(format), f"{OWN}-len_ragged", device="cpu").status == "pass"
    other_pages = difftest.check_case(
        own_format(ScaledByPage()), OWN.replace("page16", "page8"), device="cpu"
    )
    assert other_pages.reason == "ScaledByPage takes only pages of 16"


def broken(**methods):
    return type("Broken", (ThreeTensors,), methods)()


good = ThreeTensors()


@pytest.mark.parametrize(
    ("format", "message"),
    [
        (
            broken(unpack=lambda _, p: good.unpack((p[0], p[1].roll(1, 1), p[2]))),
            "not undo pack.*columns 0 to 447",
        ),
        (
            broken(unpack=lambda _, p: good.unpack((p[0], p[1], p[2] * 0))),
            "not undo pack.*columns 448 to 511",
        ),
        (broken(unpack=lambda _, p: p[0].float()), r"floats of the shape that pack got, \(3, 64, 1, 512\)"),
        (broken(unpack=lambda _, p: p[3]), "unpack raised IndexError"),
        (broken(pack=lambda _, x: {"k": x}), "pack must return a tensor"),
        (broken(pack=lambda _, x: good.pack(x + x.amax() * 0)), "NaNs in unused slots reach other tokens"),
        (broken(pack=lambda _, x: good.pack(x + torch.rand_like(x) / 50)), "must not round at random"),
        (broken(block=128), "head_dim = 512 must be rope = 64 plus one or more blocks of 128"),
    ],
)
def test_a_format_that_does_not_fit_itself_is_a_usage_error_before_any_call(format, message):
    with pytest.raises(UsageError, match=f"the format Broken: .*{message}"):
        Implementation(own_format(format)).probe("cpu")


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"kv_formats": ["v5"]}, "'v5' is unknown"),
        ({"kv_formats": [ThreeTensors]}, r"write ThreeTensors\(\)"),
        ({"kv_formats": [good, ThreeTensors()]}, "at most one is your own"),
        ({"kv_formats": []}, "one or more formats"),
        ({"q_format": 8}, "the name of a format"),
        ({"q_format": "mxfp8", "backward": True}, "no bounds"),
        ({"empty_lse": math.nan}, "-math.inf or math.inf"),
    ],
)
def test_a_bad_declaration_says_what_to_write(declared, message):
    with pytest.raises(UsageError, match=message):
        difftest.implementation(**declared)


def test_a_kernel_that_quantises_q_passes_only_if_it_says_so_and_its_loss_is_still_measured():
    declared = difftest.check_case(own_format(quantizes_q=True, q_format=good), OWN, device="cpu")
    plain = difftest.check_case(own_format(), OWN, device="cpu")
    assert (declared.status, plain.status) == ("pass", "pass")
    assert declared.metrics["exact_rms_error"] > 3 * plain.metrics["exact_rms_error"]
    assert difftest.check_case(own_format(quantizes_q=True), OWN, device="cpu").status == "fail"


@pytest.mark.parametrize("seed", range(3))
def test_a_scale_that_rows_of_q_share_comes_from_the_varlen_rows_alone(seed):
    case = Case.parse(f"bf16-b7-h4-sq30-sk9-d16-len_mostly_empty-packed-heavy_tails-seed{seed}")
    problem = generate(case, CPU, conventions=Conventions(q_format="fp8_head"))
    given, format = Arguments(case, problem, "bshd"), KVFormat.named("fp8_head")
    expected = given.outputs.store("out", problem.quantized_q)
    assert torch.equal(format.unpack(format.pack(given.q[None]))[0], expected)


def test_a_kernel_that_reads_v4s_bytes_by_address_passes():
    result = difftest.check_case(sparse_mla.sparse, case_of("v4", "-page7-topk16-len_ragged"), device="cpu")
    assert result.status == "pass"


class LongScales(ThreeTensors):
    """Its dequantised values need more bits than bf16 has."""

    def pack(self, x):
        nope, scale, rope = super().pack(x)
        return nope, scale * 1.003, rope


def test_a_kernel_that_rounds_the_dequantised_values_is_told_to_round_in_unpack():
    @difftest.implementation(layout="bshd", kv_formats=[LongScales()])
    def attention(q, k, v, *, scale, physical_indices):
        def tokens(cache, index):
            return good.unpack(cache).flatten(0, 2)[index].bfloat16().float()

        return sparse_mla.attend(q, [(k, physical_indices, None)], scale, None, 512, tokens)[0]

    assert (
        "end unpack with .to(torch.bfloat16)" in difftest.check_case(attention, OWN, device="cpu").diagnosis
    )


def test_far_pages_need_a_format_that_takes_any_page_stride():
    case = Case.parse(f"{OWN}-far_k_batch")
    assert "does not set any_page_stride" in Implementation(own_format()).declines(case)
    strided = broken(any_page_stride=True)
    assert not Implementation(own_format(strided)).declines(case)
    nope, *_ = Arguments(case, outline(case, "meta", Conventions(strided))).k
    assert nope.stride(0) * (len(nope) - 1) > 2**32
