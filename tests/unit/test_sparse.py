"""Top-k in full, the second pool, and DeepSeek's conventions for the LSE."""

import math
import random

import pytest
import sparse_mla
import torch
from difftest.impls.eager import fp32

import difftest
from difftest import Case
from difftest.adapter.function import Implementation
from difftest.errors import UsageError
from difftest.inputs.arguments import Arguments
from difftest.inputs.generate import generate
from difftest.oracle import gathered, reference

CPU = torch.device("cpu")
MLA = "bf16-b6-h3-hkv1-sq2-sk90-d16-kisv"


def given(case):
    return Arguments(case := Case.parse(case), generate(case, CPU))


def random_case(seed):
    pick = random.Random(seed).choice
    size = pick([None, 1, 7, 64])
    return Case(
        batch=pick([1, 6]),
        heads_q=3,
        heads_kv=1,
        seqlen_q=pick([1, 5]),
        seqlen_k=pick([3, 90]),
        head_dim=16,
        **pick([{"k_is_v": True}, {"v_in_k": True, "head_dim_v": 8}]),
        **pick(
            [{}, {"causal": True}, {"extra_topk": size and 24, "extra_seqlen_k": 50, "extra_page_size": 2}]
        ),
        page_size=size,
        packed=pick([False, True]),
        lengths=pick([None, "ragged", "holes"]),
        topk=pick([1, 40]),
        topk_slots=pick(["mixed", "full", "gaps", "recent"]),
        topk_length=pick([None, "row", "seq"]),
        out_of_range=pick([False, True]),
        sinks=pick([False, True]),
        inf_sinks=pick([False, True]),
        spare=pick(["junk", "nan"]),
        seed=seed,
    )


@pytest.mark.parametrize("seed", range(30))
def test_logical_and_physical_indices_and_both_references_agree(seed, monkeypatch):
    case = random_case(seed)
    assert Case.parse(case.id) == case
    for kernel in (fp32, sparse_mla.sparse):
        result = difftest.check_case(kernel, case, device="cpu")
        assert result.status == "pass", result
    masked = reference.compute_reference(problem := generate(case, CPU))
    monkeypatch.setattr(gathered, "_LEAST_KEYS", 0)
    monkeypatch.setattr(gathered, "_KEYS_FOR_A_SLOT", 0)
    assert gathered.worth_gathering(problem)
    for name, x in vars(reference.compute_reference(problem)).items():
        if name != "truncated":
            torch.testing.assert_close(x, getattr(masked, name), rtol=1e-5, atol=1e-12)


@pytest.mark.parametrize("keys", [*range(1, 40), 17 * 64])
def test_no_row_lists_a_key_twice(keys):
    listed = generate(Case.parse(f"bf16-sq40-sk{keys}-d1-topk80"), CPU).indices.sort().values
    assert not ((listed.diff() == 0) & (listed[..., 1:] >= 0)).any()


def test_slots_beyond_topk_length_hold_keys():
    x = given(f"{MLA}-topk70-tlen").keywords
    beyond = torch.arange(70) >= x["topk_length"][..., None]
    assert {0, 70} < set(x["topk_length"].flatten().tolist())
    assert (x["indices"][beyond] >= 0).all()
    assert (x["indices"][~beyond] < 0).any()
    assert (given(f"{MLA}-topk70-tlen_seq").keywords["topk_length"].diff() == 0).all()


def test_gaps_leave_whole_tiles_unused_first_last_between_and_everywhere():
    indices = given("bf16-b6-sq1-sk900-d8-topk512-slots_gaps").keywords["indices"]
    empty = (indices.view(6, 4, 128) < 0).all(-1).int().tolist()
    assert empty == [[1, 0, 0, 0], [0, 0, 0, 1], [0, 1, 0, 1], [1, 1, 1, 1], [1, 1, 1, 0], [0, 0, 0, 0]]


def test_recent_slots_are_each_rows_window():
    assert given("bf16-sq3-sk4-d8-topk3-slots_recent").keywords["indices"][0].tolist() == [
        [0, 1, -1],
        [0, 1, 2],
        [1, 2, 3],
    ]


def test_out_of_range_indices_start_just_past_the_last_key():
    x = given(f"{MLA}-page16-topk70-oor")
    for name, limit in (("indices", 90), ("physical_indices", len(x.k) * 16)):
        assert {-1, limit, 2**31 - 1} < set(x.keywords[name].flatten().tolist())


def test_a_shared_prefix_is_stored_once():
    case = f"{MLA}-page16-prefix-len_ragged-win20_0"
    x = given(case).keywords
    long = x["page_table"][x["seqlens_k"] >= 32]
    assert len(long) > 1
    assert (len(long[:, :2].unique()), len(long[:, 2].unique())) == (2, len(long))
    assert difftest.check_case(fp32, case, device="cpu").status == "pass"


def test_v_is_a_view_of_ks_first_columns():
    x = given("bf16-sq1-sk9-d576-dv512-vink-page4")
    assert (x.v.data_ptr(), x.v.stride(), x.v.shape[-1]) == (x.k.data_ptr(), x.k.stride(), 512)


def test_a_sink_of_plus_infinity_gives_zeros_and_one_of_minus_infinity_does_nothing():
    infinite, none = (
        reference.compute_reference(generate(Case.parse(MLA + x), CPU)) for x in ("-sinks-infsinks", "")
    )
    assert not infinite.out[:, 1].any()
    assert infinite.lse[:, 1].isposinf().all()
    assert torch.equal(infinite.out[:, 2], none.out[:, 2])
    assert infinite.bound.isfinite().all()


@pytest.mark.parametrize(
    ("declared", "check"), [({"lse_sink": True}, "lse"), ({"empty_lse": -math.inf}, "lse")]
)
def test_a_convention_is_checked_as_it_is_declared(declared, check):
    kernel = difftest.implementation(**sparse_mla.DECLARED | declared)(sparse_mla.run)
    assert difftest.check_case(kernel, f"{MLA}-sinks-topk8-slots_gaps", device="cpu").failed_checks == [check]


@pytest.mark.parametrize(
    ("change", "checks"),
    [
        (lambda out, lse, peak: (out, lse, peak * 1.001), ["max_logits"]),
        (lambda out, lse, peak: (out, lse, peak.nan_to_num()), ["max_logits"]),
        (lambda out, lse, peak: (out, lse, peak.bfloat16()), ["form"]),
        (lambda out, lse, peak: (out, lse), ["form"]),
        (lambda out, lse, peak: (out, lse, None), []),
    ],
)
def test_max_logits_are_checked(change, checks):
    def kernel(q, k, v, *, scale, physical_indices):
        tokens = lambda cache, index: cache.reshape(-1, 16)[index].float()  # noqa: E731
        out, lse, peak = sparse_mla.attend(q, [(k, physical_indices, None)], scale, None, 16, tokens)
        return change(out, lse.mT, peak.mT)

    declared = difftest.implementation(**sparse_mla.DECLARED)(kernel)
    assert difftest.check_case(declared, f"{MLA}-topk8-slots_gaps", device="cpu").failed_checks == checks


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("tlen", "has no `topk_length` parameter"),
        ("oor", "does not declare out_of_range_indices=True"),
        ("packed", "does not declare varlen_indices=True"),
        ("page4-xtopk4", "has no `extra_k` parameter"),
        ("replay_graph", "does not declare cuda_graph=True"),
    ],
)
def test_a_kernel_gets_no_new_meaning_that_it_did_not_ask_for(words, reason):
    def kernel(q, k, v, *, indices, page_table, seqlens_k, cu_seqlens_q, cu_seqlens_k): ...

    assert Implementation(kernel).declines(Case.parse(f"{MLA}-topk8-{words}")) == reason


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("d64-vink", "v_in_k needs head_dim_v below head_dim"),
        ("d64-kv_v4", "needs bf16, heads_kv = 1, head_dim = 512 and k_is_v"),
        ("d48-kv_mxfp8", "multiples of 32"),
        ("d64-topk4-xtopk4", "extra_topk needs topk and page_size"),
        ("d64-tlen", "topk_length has no effect without topk"),
        ("d64-page16-prefix", "shared_prefix has no effect without 2 or more sequences"),
        ("d64-replay_graph-bwd", "a replay case takes no"),
    ],
)
def test_fields_that_do_not_go_together_say_why(words, message):
    with pytest.raises(UsageError, match=message):
        Case.parse(f"bf16-sq1-sk40-{words}")
