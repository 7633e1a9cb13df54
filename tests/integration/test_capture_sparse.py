"""Recording paged, varlen, top-k and quantised calls."""

from dataclasses import replace
from pathlib import Path

import pytest
import sparse_mla
import torch
from difftest.impls.eager import fp32
from support import check

from difftest import Case, assert_attention_close, capture, compute_reference, make_inputs
from difftest.spec.suite import load_suite

MLA = "bf16-b3-h2-hkv1-sq3-sk40"
V4 = f"{MLA}-d512-sinks-infsinks-kisv-kv_v4-len_ragged-page8-topk8-tlen_seq-oor-xtopk6-xpage2"
# The seed gives other values, lengths and indices than a case that only had the recorded shapes would get.
SEED = "-seed7"


@pytest.fixture(autouse=True)
def own_cache(project, monkeypatch):
    monkeypatch.setenv("DIFFTEST_CACHE", str(project / "cache"))


def recorded(x, **changes):
    with capture() as record:
        record(x.q, x.k, x.v, **x.keywords | changes)
    (case,) = load_suite("captures/suite.toml").cases
    return Case.parse(case.id)


@pytest.mark.parametrize(
    ("source", "physical"),
    [
        ("bf16-b4-h4-hkv2-sq2-sk40-d16-causal-alibi-len_holes-page8-spare_nan", False),
        ("fp16-b6-h2-sq9-sk40-d16-causal-win5_0-topleft-len_holes-packed", False),
        ("bf16-b3-h2-sq9-sk40-d16-causal-win3_0-len_ragged-packed-page4-topk6-tlen", False),
        (f"{MLA}-d48-dv32-vink-len_ragged-packed-topk8-slots_gaps", True),
        (f"{MLA}-d32-page8-topk8-xtopk4-xsk9", False),
        (f"{MLA}-d576-dv512-vink-kv_v32-len_ragged-page8", False),
        (f"{MLA}-d32-kv_fp8_token-page8-topk8-tlen", True),
        (f"{MLA}-d32-kv_mxfp8-len_ragged", False),
        (V4, False),
        (V4, True),
    ],
)
def test_a_replay_has_the_features_and_the_answer_of_the_call(source, physical):
    x = make_inputs(source + SEED, device="cpu")
    slots = dict.fromkeys(("indices", "page_table", "seqlens_k")) | {"physical_indices": x.physical_indices}
    case = recorded(x, **slots if physical else {})
    kept = ("kv_format", "k_is_v", "v_in_k", "packed", "page_size", "inf_sinks", "alibi", "out_of_range")
    for name in (*kept, "topk", "topk_length", "extra_topk"):
        assert getattr(case, name) == getattr(x.case, name), name
    replayed, original = compute_reference(make_inputs(case, device="cpu")), compute_reference(x)
    torch.testing.assert_close((replayed.out, replayed.lse), (original.out, original.lse))
    assert check(fp32, case).status == "pass"
    smaller = replace(case, batch=2, seqlen_q=1, seqlen_k=2, topk=case.topk and 3)
    assert check(fp32, smaller).status == "pass"


def test_a_cache_in_a_users_own_format_replays_through_that_format():
    format = sparse_mla.ThreeTensors()
    x = make_inputs(f"{MLA}-d512-kisv-kv_own-page8-topk8{SEED}", device="cpu", kv_format=format)
    case = recorded(x, kv_format=format)
    assert (case.kv_format, check(sparse_mla.own_format(), case).status) == ("own", "pass")
    y = make_inputs(case, device="cpu", kv_format=format)
    out = compute_reference(x).out.bfloat16()
    assert_attention_close(out, y.q, y.k, y.v, **y.keywords | {"kv_format": format})


def test_without_its_file_a_ragged_case_can_be_described_but_not_run():
    case = recorded(make_inputs("bf16-b3-sq1-sk40-d16-len_ragged-page8", device="cpu"))
    next(Path("captures").glob("*.safetensors")).unlink()
    assert (case.lengths, case.has_empty_rows) == ("captured", False)
    with pytest.raises(ValueError, match="was not found"):
        make_inputs(case, device="cpu")


def test_an_unknown_keyword_suggests_the_nearest():
    with pytest.raises(TypeError, match="Did you mean 'topk_length'"):
        recorded(make_inputs("bf16-sq1-sk4-d16", device="cpu"), topk_len=None)
