"""The search over the serving and training features. Kernels run in this process, or are only predicates."""

import functools
from types import SimpleNamespace

import pytest
from difftest.impls.eager import fp32
from support import check

from difftest import Case, implementation
from difftest.results import failures
from difftest.results.records import ImplInfo, Result
from difftest.runner.process import Limits
from difftest.triage.shrink.messages import passing_lines
from difftest.triage.shrink.runner import Step
from difftest.triage.shrink.same_failure import FailureSignature
from difftest.triage.shrink.search import Failure, Rate, Search


def faulty(change, **declared):
    """`fp32`, called through `change(fp32, q, k, v, **options)`."""

    @functools.wraps(fp32, updated=())
    def attention(q, k, v, **options):
        return change(fp32, q, k, v, **options)

    return implementation(dtypes=("bf16", "fp16", "fp32", "fp8"), backward=True, **declared)(attention)


def with_gradient(x, change):
    x = x.view_as(x)
    if x.requires_grad:
        x.register_hook(change)
    return x


@faulty
def dk_halved(good, q, k, v, **options):
    return good(q, with_gradient(k, lambda dk: dk / 2), v, **options)


@faulty
def nan_dropped(good, q, k, v, **options):
    return good(q, k, v.nan_to_num(), **options)


@faulty
def values_cut(good, q, k, v, **options):
    return good(q, k, v[:, :, : k.shape[2]], **options)


@faulty
def spare_times_zero(good, q, k, v, **options):
    out, lse = good(q, k, v, **options)
    return out + 0 * v.float().sum().to(out.dtype), lse


class Direct:
    """A runner with no workers. `judge` gives the result of the last case, and is told all of them."""

    limits, longest_call = Limits(), 0
    subject = SimpleNamespace(info=ImplInfo("kernel", "kernel", True))

    def __init__(self, judge):
        self.judge, self.cases = judge, []

    def run(self, steps, **_):
        self.cases.append(steps[-1].case)
        return self.judge(*(step.case for step in steps))


def search(judge, *ids):
    runner, steps = Direct(judge), tuple(Step("kernel", Case.parse(each)) for each in ids)
    start = runner.run(steps)
    assert start.status == "fail"
    found = Search(runner, Failure(steps, start), Rate(10, 10), 300, lambda steps: None)
    found.run()
    return found.best.steps[-1].case, "\n".join(passing_lines(found)), runner.cases


def failing_when(condition):
    def judge(*cases):
        wrong = condition(*cases)
        return Result(cases[-1].id, "kernel", "fail" if wrong else "pass", failed_checks=["element"] * wrong)

    return judge


BIG = "b7-h4-hkv2-sq70-sk300-d64"
LEAST = "bf16-sq1-sk1-d8"


@pytest.mark.parametrize(
    "words",
    [
        "len_holes-packed-page16-spare_nan-split4",
        "len_edges-packed-bwd_kv-kisv",
        "mask_bias-mtype_fp32-mlayout_per_head-topk40-bwd-after_mask-far_mask_rows",
        f"mask_captured-rec{'0' * 16}-nan_v",
        "bad_more_heads",
    ],
)
def test_every_feature_that_the_fault_does_not_need_goes(words):
    assert search(failing_when(lambda case: True), f"fp16-{BIG}-{words}")[0].id == LEAST


@pytest.mark.parametrize(
    ("words", "condition", "least", "control"),
    [
        (
            "page256-len_holes",
            lambda c: c.seqlen_k > (c.page_size or 999),
            "sk2-page1",
            "page_size 1 -> none",
        ),
        ("split64", lambda c: (c.splits or 0) > 2, "split3", "splits 3 -> none"),
        ("topk300", lambda c: (c.topk or 0) > 64, "topk65-slots_full", "topk 65 -> 64"),
        ("len_holes", lambda c: bool(c.lengths), "len_ragged", "lengths ragged -> none"),
        ("page4-spare_nan", lambda c: c.spare in ("nan", "nan_v"), "page1-spare_nan_v", "nan_v -> zeros"),
        ("bwd", lambda c: "v" in (c.backward or ""), "bwd_v", "backward v -> none"),
        ("bwd-kisv", lambda c: c.k_is_v and "v" in (c.backward or ""), "kisv-bwd_kv", "backward kv -> none"),
        (
            "len_edges-packed-bwd",
            lambda c: bool(c.lengths and c.backward),
            "len_ragged-packed-bwd_q",
            "packed true -> false",
        ),
        (
            "mask_bias-mtype_fp32-mlayout_padded",
            lambda c: c.mask_dtype != "bool",
            "mask_causal-mtype_same",
            "(mask causal -> none)",
        ),
        ("mask_random-after_mask", lambda c: bool(c.after), "mask_causal-after_mask", "mask causal -> none"),
        ("bad_larger_batch", lambda c: bool(c.misshape), "b2-bad_larger_batch", "larger_batch -> none"),
    ],
)
def test_a_feature_that_it_needs_gets_simpler_and_is_off_in_a_control(words, condition, least, control):
    case, passing, _ = search(failing_when(condition), f"bf16-{BIG}-{words}")
    assert case == Case.parse(f"bf16-sq1-d8-{least}" + "-sk1" * ("sk2" not in least))
    assert control in passing


def test_fp8_keeps_head_dims_that_are_multiples_of_16():
    judge = failing_when(lambda case: case.dtype == "fp8" and case.head_dim > 40)
    case, passing, _ = search(judge, "fp8-sq1-sk1-d128")
    assert (case.head_dim, "fp8 -> bf16" in passing) == (48, True)


def test_a_far_case_takes_few_runs_with_its_huge_buffer():
    start = "fp16-b7-h16-hkv4-sq700-sk3000-d128-causal-far_k_heads"
    assert sum(bool(case.far) for case in search(failing_when(lambda case: True), start)[2]) <= 2
    case, passing, runs = search(failing_when(lambda case: bool(case.far)), start)
    assert (case.id, "far k_heads -> none" in passing) == ("bf16-h2-sq1-sk1-d8-far_k_heads", True)
    assert len({case for case in runs if case.far}) <= 12


def test_an_earlier_call_that_no_after_stands_for_is_kept():
    assert search(failing_when(lambda *cases: len(cases) > 1), "bf16-sq2-sk2-d8", LEAST)[0].id == LEAST


def way(checks, cause="unexplained", code="beyond_bound", tensor="out", **ratios):
    ratios = dict.fromkeys(checks, 50) | ratios
    return FailureSignature.of(
        Result(
            LEAST,
            "k",
            "fail",
            failures=[failures.Failure(code, tensor)],
            failed_checks=checks,
            ratios=ratios,
            cause=cause,
        )
    )


def test_each_way_of_failing_is_told_from_the_others():
    ways = [
        way(["element"]),
        way(["lse"]),
        way(["dq"]),
        way(["dk"]),
        way(["dk"], dk=None),
        way(["form"], code="not_finite"),
        way(["form"], "nan_lost", "nan_lost"),
        way(["form"], "spare_rows", "not_finite"),
        way(["contract"], "not_refused", "not_refused"),
        way(["contract"], "race", "nondeterministic"),
        way(["contract"], "race", "nondeterministic", "dq"),
    ]
    assert all(a.resembles(b) == (a is b) for a in ways for b in ways)


def test_fewer_gradients_fail_the_same_way():
    assert way(["dq", "dk"]).covers(way(["dk"]))
    assert way(["element", "dq"], element=2).covers(way(["element"], element=2))
    assert way(["lse", "dq"]).covers(way(["lse"]))


@pytest.mark.parametrize(
    ("kernel", "words", "kept", "control"),
    [
        (dk_halved, "len_holes-packed-bwd-sinks", {"backward": "k", "packed": False}, "backward k -> none"),
        (nan_dropped, "nan_v-mask_random", {"nan": "v", "mask": None, "seqlen_k": 1}, "nan v -> none"),
        (values_cut, "bad_more_values-causal", {"misshape": "more_values", "batch": 1}, "values -> none"),
        (spare_times_zero, "len_holes-page8-spare_nan", {"spare": "nan_v", "batch": 1}, "nan_v -> zeros"),
    ],
)
def test_a_real_fault_shrinks(kernel, words, kept, control):
    case, passing, _ = search(lambda case: check(kernel, case), f"fp16-b3-h2-sq9-sk20-d16-{words}")
    assert {key: getattr(case, key) for key in kept} == kept
    assert control in passing
