"""`make_inputs`, `compute_reference` and `assert_attention_close` on quantised and sparse calls."""

import math
import random

import pytest
import sparse_mla
import torch
from difftest.impls.eager import fp32

import difftest
from difftest import Case, assert_attention_close, compute_reference, make_inputs
from difftest.errors import UsageError
from difftest.inputs.conventions import Conventions
from difftest.inputs.from_call import KEYWORDS, read_call
from difftest.inputs.generate import generate
from difftest.oracle.exact import ExactOracle
from difftest.spec import case as fields

CPU = torch.device("cpu")
V4 = "bf16-b3-h4-hkv1-sq2-sk40-d512-sinks-infsinks-kisv-kv_v4-len_ragged-page8-topk8-tlen_seq-oor-xtopk6"
OWN = "bf16-b2-h2-hkv1-sq3-sk20-d512-kisv-kv_own-page4-topk8"
FLASHMLA = {"lse_sink": False, "empty_lse": math.inf}
POSITIONS = ("indices", "page_table", "seqlens_k")


class Flat(difftest.KVFormat):
    """It keeps no axes."""

    head_dim = None

    def pack(self, x):
        return x.to(torch.float8_e4m3fn).flatten()

    def unpack(self, packed):
        return packed.float()


def random_case(seed):
    draw = random.Random(seed)
    choices = {
        "dtype": ["bf16", "bf16", "bf16", "fp16", "fp8"],
        "kv_format": [None, None, None, *fields.KV_FORMATS],
        "lengths": [None, "ragged", "holes", "mostly_empty"],
        "page_size": [None, 1, 8],
        "topk": [None, 5, 12, 40],
        "topk_slots": ["mixed", "full", "gaps", "recent"],
        "topk_length": [None, "row", "seq"],
        "extra_seqlen_k": [None, 7],
        "extra_page_size": [None, 2],
        "window": [None, None, None, (5, 1)],
        "spare": ["junk", "nan"],
        "heads_kv": [1, 2],
        "layout": ["bhsd", "bshd"],
        **{name: [False, True] for name in ("sinks", "inf_sinks", "packed", "out_of_range")},
        **{name: [False, False, False, True] for name in ("causal", "alibi", "shared_prefix")},
    }
    sharing = [{}, {"k_is_v": True}, {"v_in_k": True, "head_dim_v": 32}]
    mla = {
        "v4": {"head_dim": 512, "k_is_v": True},
        "v32": {"head_dim": 576, "head_dim_v": 512, "v_in_k": True},
    }
    while True:
        given = {name: draw.choice(values) for name, values in choices.items()}
        given |= mla.get(given["kv_format"]) or {"head_dim": 64} | draw.choice(sharing)
        if seed % 3 == 0:
            given |= {"extra_topk": 6, "causal": False, "window": None, "alibi": False}
        try:
            return Case(batch=4, heads_q=2, seqlen_q=3, seqlen_k=21, seed=seed, **given)
        except UsageError:
            continue


@pytest.mark.parametrize("seed", range(60))
def test_a_cases_inputs_read_back_give_its_own_reference(seed):
    case = random_case(seed)
    own = Flat() if case.kv_format == "own" else None
    q_format = "mxfp8" if seed % 4 == 1 and case.dtype != "fp8" else None
    declared = FLASHMLA if seed % 2 else {}
    oracle = ExactOracle(
        generate(case, CPU, conventions=Conventions(own, q_format, **declared)), frozenset(), True, 128
    )
    x = make_inputs(case, device="cpu", kv_format=own, q_format=q_format)
    keywords = x.keywords | declared | {"q_format": q_format, "kv_format": own or case.kv_format}
    calls = [keywords]
    if case.topk:
        unused = ("indices",) if case.window or case.alibi else POSITIONS
        both = keywords | {"physical_indices": x.physical_indices}
        calls += [both, both | dict.fromkeys(unused)]
    for given in calls:
        call = read_call(x.q, x.k, x.v, case=case, **given)
        found = ExactOracle(call.problem, frozenset(), True, 128)
        assert call.problem.infinite_sinks == case.inf_sinks
        for name in ("out", "lse", "max_logits"):
            rows = max(queries for queries, _ in case.sequences)
            got, right = (each.expected(name).exact[:, :, :rows] for each in (found, oracle))
            torch.testing.assert_close(got, right, rtol=1e-9, atol=1e-9, msg=f"{name} of {case.id}")
    reference = compute_reference(x, **declared)
    torch.testing.assert_close(reference.lse, call.outputs.store("lse", found.expected("lse").exact))


def test_it_takes_every_keyword_of_the_convention():
    assert set(fields.KEYWORDS) <= set(KEYWORDS)


def flashmla_call(case=V4):
    """Returns what a gather kernel gives, and its arguments: no page table, and one length for a sequence."""
    x = make_inputs(case, device="cpu")
    names = (
        "scale",
        "sinks",
        "physical_indices",
        "topk_length",
        "extra_k",
        "extra_indices",
        "extra_topk_length",
    )
    given = {name: getattr(x, name) for name in (*names, "kv_format")}
    out, lse, peak = sparse_mla.run(
        x.q.transpose(1, 2), x.k, x.v, **given, cu_seqlens_q=None, cu_seqlens_k=None
    )
    given |= {name: given[name][:, 0] for name in ("topk_length", "extra_topk_length")}
    return (out.transpose(1, 2), lse, peak), {
        "q": x.q,
        "k": x.k,
        "v": x.v,
        "plan": object(),
    } | given | FLASHMLA


def test_a_gather_kernel_passes_and_each_of_its_outputs_is_checked():
    (out, lse, peak), given = flashmla_call()
    assert_attention_close((out, lse, peak), **given)
    assert_attention_close(
        out, lse=lse, max_logits=peak, **given | {"kv_format": difftest.KVFormat.named("v4")}
    )
    for wrong, words in (
        ((out * 2, lse, peak), "output elements"),
        ((out, lse + 0.1), "LSE values"),
        ((out, None, peak + 0.1), "max logits"),
    ):
        with pytest.raises(AssertionError, match=words):
            assert_attention_close(wrong, **given)
    for change in ({"lse_sink": True}, {"topk_length": None}, {"extra_topk_length": None}):
        with pytest.raises(AssertionError):
            assert_attention_close((out, lse), **given | change)


def test_fp32_takes_the_keywords_of_a_v4_case():
    x = make_inputs(V4, device="cpu")
    out, lse = fp32(x.q, x.k, x.v, **{"top_left": False, "window": None, "softcap": None} | x.keywords)
    assert_attention_close((out, lse), x.q, x.k, x.v, **x.keywords)


def test_a_kernel_that_quantises_q_passes_only_if_that_is_declared():
    format = sparse_mla.ThreeTensors()
    x = make_inputs(OWN, device="cpu", kv_format=format, q_format=format)
    given = {"scale": x.scale, "sinks": None, "physical_indices": x.physical_indices, "topk_length": None}
    out, lse, _ = sparse_mla.own_format(quantizes_q=True)(x.q.transpose(1, 2), x.k, x.v, **given)
    out = out.transpose(1, 2)
    assert_attention_close((out, lse), x.q, x.k, x.v, **given, kv_format=format, q_format=format)
    assert ((out - (reference := compute_reference(x)).out).abs() <= reference.bound).all()
    with pytest.raises(AssertionError):
        assert_attention_close((out, lse), x.q, x.k, x.v, **given, kv_format=format)


@pytest.mark.parametrize("keyword", ["indices", "physical_indices"])
def test_only_slots_that_are_read_must_be_finite(keyword):
    q, k = torch.ones(1, 1, 1, 8), torch.randn(1, 1, 9, 8)
    k[:, :, [0, 5, 8]] = math.nan
    given = {keyword: torch.tensor([[[3, -1, 9, 5]]]), "topk_length": torch.tensor([3])}
    assert_attention_close(k[:, :, 3:4], q, k, k, **given)
    for change in ({"topk_length": None}, {"window": (0, 0)}):
        with pytest.raises(ValueError, match="must be finite"):
            assert_attention_close(k[:, :, 3:4], q, k, k, **given | change)


def test_a_sequence_copies_only_the_slots_that_it_lists():
    pool, slots = torch.ones(1, 1, 1, 8).expand(2**20, 1, 64, 8), torch.arange(32 * 4).view(32, 1, 4) * 2**19
    given = {"physical_indices": slots, "extra_k": pool, "extra_indices": slots}
    assert read_call(torch.ones(32, 2, 1, 8), pool, pool, **given).problem.k.shape == (32, 1, 8, 8)


@pytest.mark.parametrize("keyword", ["indices", "physical_indices"])
def test_the_reference_follows_an_edit_to_either_kind_of_indices(keyword):
    x = make_inputs("bf16-b2-sq1-sk20-d16-page4-topk4-slots_full", device="cpu")
    getattr(x, keyword)[1] = -1
    assert compute_reference(x).lse.isneginf().flatten().tolist() == [False, True]


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("kv_format", lambda x: None, "pass kv_format"),
        ("kv_format", lambda x: "v5", "unknown"),
        ("kv_format", lambda x: "own", "instance of your"),
        ("kv_format", lambda x: sparse_mla.ThreeTensors, "instance of your"),
        ("kv_format", lambda x: sparse_mla.ThreeTensors(), "cannot unpack k"),
        ("kv_format", lambda x: "v32", r"as \(1, 1, 1, 656\)"),
        ("kv_format", lambda x: "fp8_token", "packs one token"),
        ("k", lambda x: None, "must be a tensor"),
        ("q", lambda x: x.float(), "needs q in bfloat16"),
        ("head_dim_v", lambda x: 576, "at most"),
        ("physical_indices", lambda x: None, "topk_length needs indices"),
        ("physical_indices", lambda x: x[0], "must have shape"),
        ("physical_indices", lambda x: x * 0, "twice"),
        ("topk_length", lambda x: x[:2], r"shape \(3, 2\) or \(3,\)"),
        ("topk_length", lambda x: x + 9, "from 0 to the 8 slots"),
        ("extra_indices", lambda x: None, "needs extra_indices"),
        ("extra_indices", lambda x: x.float(), "int32"),
        ("extra_k", lambda x: None, "needs extra_k"),
        ("v", torch.clone, "needs extra_v"),
        ("window", lambda x: (3, 0), "number of sequences"),
        ("empty_lse", lambda x: 0.0, "math.inf"),
        ("q_format", lambda x: "v32", "does not take head dim 512"),
        ("lse", lambda x: torch.ones(1), "both"),
    ],
)
def test_a_bad_argument_is_a_value_error(name, change, words):
    outputs, given = flashmla_call()
    with pytest.raises(ValueError, match=words):
        assert_attention_close(outputs, **given | {name: change(given.get(name))})


def test_two_kinds_of_indices_must_agree():
    x = make_inputs("bf16-b2-sq1-sk20-d16-page4-topk4-slots_full", device="cpu")
    with pytest.raises(ValueError, match="list different keys"):
        read_call(x.q, x.k, x.v, **x.keywords, physical_indices=x.physical_indices.flip(-1))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: compute_reference(V4), r"Write compute_reference\(make_inputs"),
        (lambda: difftest.check_case("fp32", V4), "needs a function"),
        (lambda: make_inputs(V4, device="gpu"), 'Use "cpu" or "cuda"'),
        (lambda: make_inputs(OWN, device="cpu"), "needs your KVFormat"),
        (lambda: make_inputs(V4, device="cpu", kv_format=Flat()), "kv_own"),
        (lambda: make_inputs(OWN.replace("512", "64"), kv_format=sparse_mla.ThreeTensors()), "head dim 64"),
    ],
)
def test_a_misuse_says_what_to_write(call, words):
    with pytest.raises(UsageError, match=words):
        call()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_asking_for_an_absent_gpu_names_the_argument():
    with pytest.raises(UsageError, match='device="cpu"'):
        make_inputs(V4, device="cuda")
