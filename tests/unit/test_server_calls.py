"""Plans, replays and side streams."""

import pytest
import sparse_mla
import torch
from difftest.impls.eager import fp32

import difftest
from difftest.errors import UsageError

CASE = "bf16-b3-h2-sq2-sk40-d16-len_ragged-page8"
SPARSE = "bf16-b3-h2-hkv1-sq2-sk40-d16-kisv-len_ragged-page8-topk16-tlen"
OFF = {"causal": False, "top_left": False, "window": None, "sinks": None, "softcap": None}


def planned(plan):
    @difftest.implementation(plan=plan)
    def attention(q, k, v, *, scale, page_table, seqlens_k, plan):
        return fp32(q, k, v, scale=scale, page_table=page_table, seqlens_k=plan, **OFF)

    return attention


def test_a_plan_is_made_once_for_each_set_of_values_and_gets_the_one_before():
    calls = []

    def plan(q, k, v, *, seqlens_k, plan):
        calls.append((seqlens_k.clone(), plan))
        return calls[-1][0]

    assert difftest.check_case(planned(plan), f"{CASE}-replay_buffers-rep3", device="cpu").status == "pass"
    (earlier, nothing), (now, previous) = calls
    assert (nothing, previous is earlier) == (None, True)
    assert not torch.equal(earlier, now)


def test_a_plan_that_is_never_renewed_is_named():
    def plan(q, k, v, *, seqlens_k, plan):
        return seqlens_k.clone() if plan is None else plan

    assert difftest.check_case(planned(plan), CASE, device="cpu").status == "pass"
    assert difftest.check_case(planned(plan), f"{CASE}-replay_buffers", device="cpu").cause == "stale_plan"


@pytest.mark.parametrize("kept", ["q", "k", "cu_seqlens_q", "page_table", "seqlens_k"])
def test_every_input_has_other_values_in_the_earlier_step(kept):
    def attention(q, k, v, *, scale, cu_seqlens_q, page_table, seqlens_k):
        given = dict(q=q, k=k, v=v, cu_seqlens_q=cu_seqlens_q, page_table=page_table, seqlens_k=seqlens_k)  # noqa: C408
        given[kept] = vars(given[kept]).setdefault("copy", given[kept].clone())
        return fp32(**given, scale=scale, **OFF)

    case = CASE.replace("sq2", "sq9") + "-packed-replay_buffers"
    assert difftest.check_case(attention, case, device="cpu").cause == "stale_plan"


def test_a_plan_needs_a_parameter():
    with pytest.raises(UsageError, match="needs a `plan` parameter"):
        difftest.check_case(difftest.implementation(plan=lambda q, k, v: 0)(lambda q, k, v: q), CASE)


@pytest.mark.parametrize("word", ["stream", "replay_graph"])
def test_streams_and_graphs_are_not_passed_without_a_gpu(word):
    result = difftest.check_case(sparse_mla.sparse, f"{SPARSE}-{word}", device="cpu")
    assert (result.status, result.reason) == ("unsupported", "streams and CUDA graphs need a GPU")


def sparse(wrap):
    def attention(q, k, v, *, scale, physical_indices, topk_length):
        def tokens(cache, index):
            return cache.reshape(-1, 16)[index].float()

        def launch(lengths=topk_length):
            return sparse_mla.attend(q, [(k, physical_indices, lengths)], scale, None, 16, tokens)[0]

        return wrap(launch, topk_length)

    return difftest.implementation(layout="bshd", cuda_graph=True)(attention)


def on_the_default_stream(launch, lengths):
    with torch.cuda.stream(torch.cuda.default_stream()):
        return launch()


def with_the_first_lengths(launch, lengths):
    return launch(vars(lengths).setdefault("copy", lengths.clone()))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("word", "fault", "cause"),
    [
        ("stream", on_the_default_stream, "wrong_stream"),
        ("replay_graph", with_the_first_lengths, "stale_plan"),
    ],
)
def test_a_server_call_passes_a_right_kernel_and_names_a_wrong_one(word, fault, cause):
    assert difftest.check_case(sparse(lambda launch, _: launch()), f"{SPARSE}-{word}").status == "pass"
    assert difftest.check_case(sparse(fault), SPARSE).status == "pass"
    assert difftest.check_case(sparse(fault), f"{SPARSE}-{word}").cause == cause
