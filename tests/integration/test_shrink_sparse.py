"""Shrinking, and repro.py, for quantised caches, sparse attention and calls as a server makes them."""

import functools
from collections import namedtuple
from dataclasses import replace

import pytest
import sparse_mla
import torch
from difftest.impls.eager import fp32
from safetensors.torch import load_file
from support import bench, check
from test_shrink_features import search
from test_shrink_script import Local, run, why_not_failing, write

from difftest import Case
from difftest.adapter.declaration import declaration_of, with_declaration
from difftest.adapter.function import Implementation
from difftest.results.failures import Code, Failure
from difftest.results.records import Result
from difftest.triage.shrink.moves import changed, simpler
from difftest.triage.shrink.same_failure import FailureSignature

pytestmark = pytest.mark.usefixtures("project", "no_hypotheses")

MLA = "bf16-b3-h2-hkv1-sq2-sk20"
V4 = f"{MLA}-d512-sinks-infsinks-kisv-kv_v4-len_ragged-page8-topk8-slots_gaps-tlen-oor-xtopk6-xsk50-xpage2"
EVERYTHING = V4.replace("page8", "page8-prefix") + "-replay_graph"
OWN = f"{MLA}-d512-kisv-kv_own-page4-topk8"


def wrong(case, *checks):
    return Result(
        case.id, "kernel", "fail", failed_checks=list(checks), failures=[Failure(Code.BEYOND_BOUND)]
    )


@pytest.mark.parametrize(
    ("start", "fails", "smallest"),
    [
        (EVERYTHING, lambda c: True, "bf16-sq1-sk1-d8"),
        (EVERYTHING, lambda c: c.kv_format == "v4", "bf16-sq1-sk1-d512-kisv-kv_v4"),
        (
            EVERYTHING,
            lambda c: c.kv_format and c.page_size,
            "bf16-sq1-sk1-d16-kisv-kv_fp8_token-page1-spare_nan",
        ),
        (
            EVERYTHING,
            lambda c: c.shared_prefix and c.replay,
            "bf16-b2-sq1-sk2-d8-page1-prefix-replay_buffers",
        ),
        (EVERYTHING, lambda c: c.topk_length, "bf16-sq1-sk1-d8-kisv-topk1-slots_full-tlen_seq"),
        (
            EVERYTHING,
            lambda c: c.extra_keys > 30 and c.extra_topk > 2,
            "bf16-sq1-sk1-d8-kisv-page1-topk1-slots_full-xtopk3-xsk31",
        ),
        (f"{MLA}-d576-dv512-vink-kv_v32-stream", lambda c: c.v_in_k, "bf16-sq1-sk1-d16-dv8-vink"),
        (
            f"{MLA}-d256-kv_mxfp8",
            lambda c: c.kv_format == "mxfp8" and c.head_dim > 128,
            "bf16-sq1-sk1-d160-kv_mxfp8",
        ),
    ],
)
def test_only_what_the_fault_needs_is_kept(start, fails, smallest):
    found, *_ = search(lambda c: wrong(c, "element") if fails(c) else Result(c.id, "kernel", "pass"), start)
    assert found.id == smallest


def test_no_move_leads_back_to_nan_in_both_k_and_v():
    case = Case.parse("bf16-sq1-sk1-d16-kv_fp8_token-page1-spare_nan_k")
    cases = [changed(case, changes) for line in simpler(case, 128, 128) for changes in line]
    assert replace(case, spare="nan") not in cases


def test_wrong_max_logits_are_a_symptom_of_their_own():
    case = Case.parse(V4)
    first, *others = (FailureSignature.of(wrong(case, x)) for x in ("max_logits", "lse", "element"))
    assert [first.resembles(other) for other in (first, *others)] == [True, False, False]


def edited(right, change=lambda *returned: returned, calls=None, **declared):
    """A kernel with its results changed. It notes the form and the bytes of its arguments."""

    def form(x):
        if isinstance(x, tuple):
            return getattr(x, "_fields", ()), *map(form, x)
        if not isinstance(x, torch.Tensor):
            return x
        return x.dtype, x.shape, x.stride(), x.flatten().clone().view(torch.uint8).tolist()

    @functools.wraps(right, updated=())
    def attention(q, k, v, **options):
        if calls is not None:
            shared = v is k, torch.is_tensor(k) and k.data_ptr() == v.data_ptr()
            calls.append([shared, *map(form, (q, k, v)), {name: form(x) for name, x in options.items()}])
        return change(*right(q, k, v, **options))

    return with_declaration(attention, replace(declaration_of(right), **declared))


class Named(sparse_mla.ThreeTensors):
    def pack(self, x):
        return namedtuple("Cache", "nope scale rope")(*super().pack(x))


def doubled(out, *rest):
    return out * 2, *rest


@pytest.mark.parametrize(
    ("right", "change", "case"),
    [
        (sparse_mla.sparse, doubled, V4),
        (sparse_mla.sparse, lambda out, lse, peak: (out, lse.nan_to_num(posinf=0), peak), V4),
        (sparse_mla.sparse, lambda out, lse, peak: (out, None, peak + 1), V4),
        (sparse_mla.sparse, lambda out, lse, peak: (out, lse), V4),
        (sparse_mla.sparse, doubled, f"{MLA}-d48-dv32-vink-len_ragged-packed-topk8"),
        (sparse_mla.own_format(Named()), doubled, OWN),
        (sparse_mla.own_format(quantizes_q=True, q_format=sparse_mla.ThreeTensors()), doubled, OWN),
        (fp32, doubled, f"{MLA}-d32-kv_mxfp8-page4"),
        (fp32, doubled, f"{MLA}-d32-kv_nvfp4-page4-topk4-xtopk2"),
    ],
)
def test_a_standalone_script_makes_the_sweeps_call_and_passes_without_the_fault(right, change, case, capfd):
    calls = []
    faulty = edited(right, change, calls)
    result = check(faulty, case)
    assert write(Local(faulty), case, result=result).standalone
    assert why_not_failing(faulty, result, capfd) is None
    assert calls[-1] == calls[0]
    assert (run(right), run(faulty, "--bare")) == (0, 0)


def planned(q, k, v, *, scale, plan):
    return ((q.float() @ k.float().mT * plan).softmax(-1) @ v.float()).to(q.dtype), None


@pytest.mark.parametrize(
    ("right", "case"),
    [
        (sparse_mla.sparse, f"{V4}-replay_buffers"),
        (sparse_mla.own_format(), f"{OWN}-replay_buffers"),
        (edited(planned, plan=lambda q, k, v, *, scale: scale), "bf16-sq2-sk9-d16"),
    ],
)
def test_a_replay_or_a_plan_is_left_to_check_case(right, case):
    faulty = edited(right, doubled)
    assert not write(Local(faulty), case, result=check(faulty, case)).standalone
    assert (bool(run(faulty)), run(faulty, "--bare"), run(right)) == (True, 0, 0)


def test_the_tensors_of_a_tuple_and_the_max_logits_are_saved():
    faulty = edited(sparse_mla.own_format(), lambda out, lse, peak: (out, lse, peak + 1))
    saved = load_file(bench(OWN).check("kernel", Implementation(faulty), "saved.safetensors").tensors)
    assert sparse_mla.ThreeTensors().unpack([saved[f"k[{n}]"] for n in range(3)]).shape[1:] == (4, 1, 512)
    torch.testing.assert_close(saved["max_logits"] - 1, saved["max_logits_reference"].float())
