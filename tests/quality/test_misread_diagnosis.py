"""Wrong pages, slots, heads, windows and scales are named, and otherwise the keys that a row attends to."""

import functools
import math

import faults
import pytest
import torch
from listed_bugs import LISTED
from misreads import NAMED, kernel
from support import check

import difftest
from difftest.check import case_check
from difftest.diagnosis.weights import MOST_CALLS
from difftest.spec import layouts

SMALL = "bf16-sq4-sk80-d32"


@pytest.fixture(autouse=True)
def one_thread():
    """Diagnosis is many small steps, which threads only slow down."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def wrapped(function, call):
    """A kernel with the keywords of `function`, which runs `call(function, q, k, v, keywords)`."""
    return functools.wraps(function)(lambda q, k, v, **given: call(function, q, k, v, given))


def test_the_kernel_without_a_fault_passes_each_case():
    for case in {case for _, case, *_ in NAMED.values()}:
        assert check(kernel(), case).status == "pass", case


@pytest.mark.parametrize("name", NAMED)
def test_a_misread_is_named(name):
    function, case, cause, words = NAMED[name]
    result = check(function, case)
    assert (result.cause, words in result.diagnosis) == (cause, True), result.diagnosis


@pytest.mark.parametrize(
    ("names", "words"),
    [
        *((name, f"scale of {name.upper()} is") for name in "qkv"),
        *((a + b, f"scales of {a.upper()} and {b.upper()} are") for a, b in ("qk", "qv", "kv")),
        ("qkv", "scales of Q, K and V are"),
    ],
)
def test_just_the_fp8_scales_that_are_dropped_are_named(names, words):
    assert check(kernel(unscaled=names), "fp8-sq1-sk16-d64").diagnosis.startswith(f"the FP8 {words} ignored")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("v_page_not_advanced", "rows 32-63 of each 64 are read from rows 0-31, for V"),
        ("prefill_rounds_topk_length", "topk_length is rounded up to a tile of 64"),
        ("v_scales_interleaved", "the scales of V are transposed, as if stored 4 tokens at a time"),
        ("kv_scales_dropped", "the FP8 scales of K and V are ignored"),
        ("first_tile_unused", "the row maximum starts at -inf"),
    ],
)
def test_a_public_bug_is_named_on_its_case(name, words):
    assert words in check(LISTED[name].kernel, LISTED[name].case).diagnosis


def test_plain_scales_that_are_read_as_interleaved_are_named():
    def call(function, q, k, v, given):
        data, scales, overall = k
        pages, _, _, blocks = scales.shape
        read = scales.view(torch.uint8).reshape(pages, -1, blocks, 8).mT.reshape(scales.shape)
        return function(q, (data, read.view(scales.dtype), overall), v, **given)

    bug = LISTED["v_scales_interleaved"]
    words = "the scales of K are transposed, as if stored token by token and read 8 tokens at a time"
    assert words in check(wrapped(bug.right, call), "bf16-sq8-sk40-d64-page16-kv_nvfp4").diagnosis


def test_with_one_key_the_scales_of_q_and_k_are_not_blamed():
    assert check(kernel(unscaled="v"), "fp8-sq1-sk1-d64").diagnosis.startswith("the FP8 scale of V is")


@pytest.mark.parametrize(
    "words",
    [
        "sq1-sk300-d32-topk65-slots_gaps-seed4",  # 64 slots of -1, and then one key
        "sq12-sk300-d32-topk128-slots_gaps",
        "sq1-sk300-d32-causal-win50_0",
    ],
)
def test_nan_from_an_empty_first_tile_is_traced_to_the_maximum(words):
    result = check(kernel(unguarded_tile=64), f"bf16-{words}")
    assert (result.cause, "maximum starts at -inf" in result.diagnosis) == ("empty_rows", True)


def test_nan_in_every_call_is_not_blamed_on_the_first_tile():
    always = kernel(logits=lambda s: s * math.nan)
    assert check(always, "bf16-sq1-sk300-d32-topk65-slots_gaps-seed4").cause == "unexplained"


@pytest.mark.parametrize("words", ["sq1-sk4-topk1-slots_full-bwd_k", "sq1-sk4-topk1-slots_full-bwd"])
def test_nan_gradients_are_traced_to_empty_rows_when_every_row_is_empty(words):
    def attention(q, k, v, *, scale, causal, top_left, indices):
        logits = q.float() @ k.float().mT * scale - math.inf
        return (logits.softmax(-1) @ v.float()).where(torch.tensor(False), 0).to(q.dtype)

    declared = difftest.implementation(backward=True)(attention)
    assert check(declared, f"bf16-d8-causal-topleft-{words}").cause == "empty_rows"


@pytest.mark.parametrize(("wraps", "cause"), [(True, "offset_overflow"), (False, "unexplained")])
def test_a_wrapped_offset_is_named_only_if_smaller_strides_cure_it(wraps, cause, monkeypatch):
    """With 2^16 in the place of 2^32, to save 10 GB."""
    monkeypatch.setattr(layouts, "far_stride", lambda size: 2**16 * 8 // 7 // (size - 1))
    monkeypatch.setattr(case_check, "too_big", lambda *_: None)

    def attention(q, k, v, *, scale):
        v = v.clone()
        if not wraps or (k.shape[1] - 1) * k.stride(1) >= 2**16:
            v[:, -1] = v[:, -1].square()
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=scale)

    assert check(attention, "bf16-h4-sq8-sk20-d16-far_k_heads").cause == cause


TWO_GAPS = kernel(sees=lambda i, j, left, right: ~((j >= 5) & (j < 9) | (j >= 40) & (j < 48)))


@pytest.mark.parametrize(
    ("function", "case", "lines"),
    [
        (TWO_GAPS, "fp8-b2-h2-sq4-sk80-d64", ["missing: keys 5-8, 40-47"]),
        (
            kernel(sees=lambda i, j, left, right: (j >= i - left) & (j <= i) | (j < 4)),
            "bf16-sq2-sk500-d32-causal-win100_0",
            ["extra: keys 0-3 (rows 0-3 of KV tile 0), with a weight of"],
        ),
        (
            kernel(page=lambda table, b, i: table[b, i.where(i != 3, 1)]),
            "bf16-sq2-sk90-d32-page16",
            [
                "missing: keys 48-63 (in the sequence's page 3)",
                "weighted wrongly: keys 16-31 (in the sequence's page 1), by a factor of 2",
            ],
        ),
        (
            kernel("v", page=lambda table, b, i: torch.where(i == 2, table[1 - b, i], table[b, i])),
            "bf16-b2-sq2-sk90-d32-page16",
            ["missing: keys 32-47", "extra: V of other batch entries"],
        ),
        (
            kernel(page=lambda table, b, i: table[b, i] * (i != 2)),
            "bf16-sq2-sk90-d32-page16",
            ["missing: keys 32-47 (in the sequence's page 2)"],
        ),
        (
            kernel(listed=lambda x: x.where(torch.arange(32) // 4 != 2, -1)),
            "bf16-sq4-sk9000-d64-topk32-slots_full",
            ["(top-k slots 8-11)"],
        ),
    ],
)
def test_a_one_hot_v_shows_just_the_keys_that_are_wrong(function, case, lines):
    found = [line for line in check(function, case).diagnosis.splitlines() if line.startswith("  ")]
    assert len(found) == len(lines), found
    assert all(words in line for words, line in zip(lines, found, strict=True)), found


def test_the_extra_calls_are_bounded_however_many_keys_there_are():
    calls = []
    counted = wrapped(TWO_GAPS, lambda f, q, k, v, given: calls.append(None) or f(q, k, v, **given))
    assert "missing: keys 5-8, 40-47" in check(counted, "bf16-sq2-sk1000-d64-rep1").diagnosis
    assert len(calls) <= 1 + MOST_CALLS


@pytest.mark.parametrize("case", [SMALL, "bf16-sq4-sk200-d32"])
def test_no_key_is_blamed_for_a_fault_in_the_columns(case):
    def call(function, q, k, v, given):
        return function(q, k, v, **given) * (torch.arange(32) % 3).to(q.dtype)

    result = check(wrapped(kernel(), call), case)
    assert (result.cause, "one-hot" in result.diagnosis) == ("unexplained", False), result.diagnosis


def test_right_weights_are_said_to_be_right():
    squared = wrapped(kernel(), lambda f, q, k, v, given: f(q, k, v * v, **given))
    assert "gives every key the right weight" in check(squared, SMALL).diagnosis


def test_v_is_not_replaced_if_it_is_k():
    result = check(TWO_GAPS, f"{SMALL}-kisv")
    assert (result.cause, "one-hot" in result.diagnosis) == ("unexplained", False)


def test_an_exception_in_an_extra_call_leaves_the_verdict():
    def call(function, q, k, v, given):
        if v.min() >= 0:
            raise RuntimeError("V has no negative value")
        return function(q, k, v, **given)

    result = check(wrapped(TWO_GAPS, call), SMALL)
    assert (result.status, result.cause, "one-hot" in result.diagnosis) == ("fail", "unexplained", False)


def test_one_key_that_wins_is_not_taken_for_a_window():
    for seed in range(2):
        result = check(kernel(logits=lambda s: -50 * s.abs()), f"bf16-sq1-sk8-d64-seed{seed}")
        assert result.cause not in ("mask_unasked", "wrong_slot"), result.diagnosis


def test_a_dropped_last_tile_is_not_taken_for_a_permutation_of_k_and_v():
    result = check(faults.last_partial_tile_dropped, "bf16-h2-sq130-sk391-d64-sharp")
    assert result.cause in ("tile_dropped", "unexplained"), result.diagnosis
