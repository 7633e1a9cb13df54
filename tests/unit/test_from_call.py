"""`assert_attention_close` on the very arguments that an adapter gets."""

import pytest
import torch
from difftest.impls import eager

from difftest import Case, assert_attention_close, capture
from difftest.adapter.support import Support
from difftest.inputs.arguments import Arguments
from difftest.inputs.from_call import KEYWORDS, read_call
from difftest.inputs.generate import generate, outline
from difftest.tools.audit.planted import faulty

CPU = torch.device("cpu")
VARLEN = "bf16-b7-h4-hkv2-sq30-sk150-d16-sinks-len_holes-packed"
PAGED = "bf16-b3-h4-hkv2-sq5-sk150-d16-len_ragged-page16-spare_nan"
TOPK = "bf16-b2-h4-hkv1-sq20-sk100-d16-causal-win7_0-kisv-topk16"
FP8 = "fp8-b2-h4-hkv2-sq9-sk40-d16"
# For each case, a planted fault that it catches.
FAULTS = {
    VARLEN: "k_starts_at_q_offset",
    PAGED: "page_table_ignored",
    "bf16-b3-h2-sq5-sk150-d16-len_ragged-spare_nan": "length_of_first_entry",
    "bf16-b7-h2-sq5-sk600-d16-causal-win100_0-len_holes-packed-page128-spare_nan": "evicted_pages_read",
    "fp16-b2-h2-sq5-sk850-d16-split3-rising_slow": "splits_averaged",
    "bf16-b2-h2-sq9-sk70-d16-len_ragged-page16-mask_bias-mtype_same-mlayout_per_head": "mask_scaled",
    TOPK: "minus_one_is_first_key",
    FP8: "v_takes_k_scale",
    "fp8-b3-h4-hkv2-sq5-sk40-d16-kisv-len_ragged-packed-page8-spare_nan": "k_scale_ignored",
    "fp8-b3-h4-hkv2-sq5-sk40-d16-len_ragged-packed-bshd": "scales_of_first_entry",
}


def arguments(case_id):
    case = Case.parse(case_id)
    given = Arguments(case, generate(case, CPU))
    return {"q": given.q, "k": given.k, "v": given.v, "return_lse": True} | given.keywords


def run(function, given):
    out, lse = function(*(given[name] for name in "qkv"), **Support(function).keywords(given))
    return {"out": out, "lse": lse}


@pytest.mark.parametrize(("case", "fault"), FAULTS.items())
def test_a_right_output_passes_and_a_planted_fault_fails(case, fault):
    given = arguments(case)
    assert_attention_close(**run(eager.fp32, given), **given)
    with pytest.raises(AssertionError, match="where: "):
        assert_attention_close(**run(faulty(fault), given), **given)


@pytest.mark.parametrize(
    ("case", "words"), [(PAGED, "page table is ignored"), (FP8, "V gets the FP8 scale of K")]
)
def test_a_fault_of_storage_is_named(case, words):
    given = arguments(case.replace("-spare_nan", ""))
    with pytest.raises(AssertionError, match=words):
        assert_attention_close(**run(faulty(FAULTS[case]), given), **given)


@pytest.mark.parametrize("case_id", FAULTS)
def test_the_problem_comes_back_from_its_arguments(case_id):
    case, given = Case.parse(case_id), arguments(case_id)
    right, found = generate(case, CPU), read_call(**given).problem
    assert (found.k is found.v) == (case.k_is_v and not right.quantized)
    assert (found.sequences, found.quantized) == (right.sequences, right.quantized)
    for entry, (queries, keys) in enumerate(case.sequences):
        seen = slice(max(0, keys - queries - case.window[0]) if case.window else 0, keys)
        for name, rows in (("q", slice(queries)), ("k", seen), ("v", seen)):
            assert (getattr(found, name)[entry, :, rows] == getattr(right, name)[entry, :, rows]).all()


@pytest.mark.parametrize("case_id", [*FAULTS, "fp32-sq3-sk5-d8-dv4-bwd"])
def test_an_outline_has_the_shapes_and_dtypes_of_the_problem(case_id):
    case = Case.parse(case_id)
    real, blank = (
        {name: (x.shape, x.dtype) for name, x in problem.tensors.items()}
        for problem in (generate(case, CPU), outline(case, "meta"))
    )
    assert real == blank


def test_it_takes_every_keyword_of_an_adapter():
    assert set(Support(eager.fp32).parameters) | set(arguments(VARLEN)) <= {"q", "k", "v", *KEYWORDS}


def test_scales_with_all_their_bits_are_not_rounded():
    given = arguments(FP8)
    for name in ("q_scale", "k_scale", "v_scale"):
        given[name] = given[name] * torch.tensor([1.0371, 0.9137])
    assert_attention_close(**run(eager.fp32, given), **given)
    q, k, v = map(given.pop, "qkv")
    problem = read_call(q, k, v, **given).problem
    logits = q[1, 3].double() @ k[1, 1].double().T * given["q_scale"][1, 1] * given["k_scale"][1, 1]
    found = problem.q[1, 3].double() @ problem.k[1, 1].double().T
    torch.testing.assert_close(found, logits, rtol=0, atol=1e-5)


def test_the_page_table_may_hold_anything_for_unused_pages():
    given = arguments(PAGED)
    outputs = run(eager.fp32, given)
    unused = torch.arange(10) * 16 >= given["seqlens_k"][:, None]
    assert unused.any()
    for junk in (-1, 10**9):
        assert_attention_close(
            **outputs, **given | {"page_table": given["page_table"].masked_fill(unused, junk)}
        )


@pytest.mark.parametrize(
    ("case", "name", "change", "words"),
    [
        (VARLEN, "cu_seqlens_q", lambda x: x + 1, "rise from 0"),
        (VARLEN, "cu_seqlens_k", lambda x: x.flip(0), "rise from 0"),
        (VARLEN, "cu_seqlens_k", lambda x: x[[0, -1]], "number of sequences"),
        (VARLEN, "cu_seqlens_k", lambda x: None, "must be non-empty and"),
        (VARLEN, "cu_seqlens_q", lambda x: x.float(), "int32"),
        (VARLEN, "cu_seqlens_q", lambda x: x.tolist(), "torch tensor"),
        (VARLEN, "q", lambda x: x[None], "heads, total"),
        (VARLEN, "max_seqlen_k", lambda x: x - 1, "longest length"),
        (VARLEN, "sinks", lambda x: x[:2], r"shape \(4,\)"),
        (VARLEN, "num_splits", lambda x: "2", "whole number"),
        (PAGED, "seqlens_k", lambda x: None, "needs seqlens_k"),
        (PAGED, "seqlens_k", lambda x: x + 100, "160 slots"),
        (PAGED, "page_table", lambda x: x + 100, "must name pages"),
        (PAGED, "page_table", lambda x: x[:2], "number of sequences"),
        (PAGED, "page_table", lambda x: x * 0, "must be finite"),
        (PAGED, "k_scale", lambda x: torch.ones(3, 2), "needs k in FP8"),
        (TOPK, "indices", lambda x: x * 0, "twice"),
        (TOPK, "indices", lambda x: x[0], "must have shape"),
        (TOPK, "indices", lambda x: x.float(), "int32"),
        (FP8, "v_scale", lambda x: x[0], r"shape \(2, 2\)"),
        (FP8, "v_scale", lambda x: x * 0, "positive"),
        (FP8, "q", lambda x: x.bfloat16(), "must share"),
    ],
)
def test_a_bad_argument_is_a_value_error(case, name, change, words):
    given = arguments(case)
    outputs = run(eager.fp32, given)
    with pytest.raises(ValueError, match=words):
        assert_attention_close(**outputs, **given | {name: change(given.get(name))})


def test_a_varlen_output_must_have_the_shape_of_q():
    given = arguments(VARLEN)
    with pytest.raises(AssertionError, match=r"should have \(4, \d+, 16\)"):
        assert_attention_close(run(eager.fp32, given)["out"][None], **given)


def test_an_unknown_keyword_suggests_the_nearest():
    x = torch.ones(1, 1, 2, 4)
    with pytest.raises(TypeError, match="Did you mean 'seqlens_k'"):
        assert_attention_close(x, x, x, x, seqlen_k=None)


def test_a_recording_refuses_fp8(tmp_path):
    with pytest.raises(ValueError, match="must share bf16"), capture(tmp_path) as record:
        record(*map(arguments(FP8).get, "qkv"))
