"""What the gate makes of real kernels' errors, whatever the head declares and whatever failed before."""

import functools
import math
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from stored import GRID, info, store, sweep
from support import check
from test_gate import HOSTILE, KNOWN, gate, odd_one, only
from tiled import kernel
from variants import VARIANTS

from difftest import implementation
from difftest.cli import main
from difftest.tools.audit import serving

pytestmark = pytest.mark.usefixtures("project")

CASES = ("bf16-h2-sq48-sk300-d32-causal-sinks", "fp16-h2-sq48-sk200-d24-scale1", "bf16-sq40-sk20-d32-causal")
PLAIN = VARIANTS["plain"]


@functools.cache
def side(function, cases=CASES):
    return [replace(check(function, case), impl="mine") for case in cases]


def edited(out=lambda x: x, lse=lambda x: x, **declared):
    @implementation(**declared)
    def attention(q, k, v, *, scale, causal, sinks):
        found = PLAIN(q, k, v, scale=scale, causal=causal, sinks=sinks)
        return out(found[0]), lse(found[1])

    return attention


def with_nan(x, rows=1):
    x = x.clone()
    x[0, 0, -rows:] = math.nan
    return x


def as_first_release(results):
    def kept(metrics):
        return {key: x for key, x in metrics.items() if "exact" not in key and "nonfinite" not in key}

    return [replace(result, metrics=kept(result.metrics)) for result in results]


@pytest.mark.parametrize("normalized", [True, False])
@pytest.mark.parametrize(
    ("numerics", "switch"), [("prescale_q", "q_scaled_and_rounded"), ("round_logits", "logits_rounded")]
)
def test_declared_numerics_do_not_excuse_a_loss(numerics, switch, normalized):
    switches = (switch, *["unnormalized"] * (not normalized))
    head = side(implementation(numerics=numerics, normalized=normalized)(kernel("lse", *switches)))
    assert {result.status for result in head} == {"pass"}
    code, text = gate(side(PLAIN), head)
    assert (code, ": RMS error grew" in text, "declares `numerics`" in text) == (1, True, True)
    assert gate(head, head)[0] == gate(head, side(PLAIN))[0] == 0


def test_a_declared_loss_on_one_case_is_not_averaged_away():
    cases = (*(f"bf16-sq16-sk{keys}-d64" for keys in range(20, 50)), "bf16-sq16-sk50-d64-scale0.7")
    head = side(VARIANTS["declared_prescale"], cases)
    code, text = gate(side(PLAIN, cases), head)
    assert (code, "1 case: RMS error grew" in text) == (1, True)


def test_a_loss_is_seen_when_the_head_starts_to_normalise():
    base = side(VARIANTS["unnormalized"])
    assert gate(base, side(PLAIN))[0] == 0
    head = side(implementation()(kernel("lse", "rounded_before_division", "reciprocal_rounded")), CASES[:1])
    assert head[0].status == "pass"
    assert ": RMS error grew" in gate(base[:1], head)[1]


@pytest.mark.parametrize(
    "name", ["plain", "narrow_tiles", "exp2", "split", "unnormalized", "declared_base_2"]
)
def test_another_order_of_the_sums_passes(name):
    assert gate(side(PLAIN), side(VARIANTS[name]))[0] == 0


def test_growth_in_the_lse_blocks_unless_it_is_allowed():
    base, head = side(PLAIN), side(edited(lse=lambda x: x + 5e-5))
    assert {result.status for result in head} == {"pass"}
    code, text = gate(base, head)
    assert (code, "the LSE's RMS error grew" in text, ": RMS error" in text) == (1, True, False)
    assert [gate(base, head, f"--max-error-growth={percent}")[0] for percent in (900, 1e6)] == [1, 0]


def test_giving_up_determinism_is_lost_coverage():
    head = side(edited(deterministic=False))
    code, text = gate(side(PLAIN), head)
    assert (code, "deterministic=False" in text, gate(head, head)[0]) == (1, True, 0)


OFF, OFF_WITH_NAN = edited(lambda x: x * 1.05), edited(lambda x: with_nan(x * 1.05))
LSE_OFF = edited(lse=lambda x: x + 0.05)


@pytest.mark.parametrize("status", ["fail", "known"])
@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        (OFF, OFF_WITH_NAN, "the output has NaN"),
        (OFF, edited(lambda x: x * 1.2), "the output is much further off"),
        (OFF, edited(lambda x: x.float()), "no longer returns anything"),
        (OFF_WITH_NAN, edited(lambda x: with_nan(x * 1.05, 9)), "the output has more NaN"),
        (OFF_WITH_NAN, edited(lambda x: with_nan(x * 1.5)), "the output is much further off"),
        (OFF_WITH_NAN, edited(lambda x: with_nan(x * 1.05), lambda x: None), "LSE is no longer returned"),
        (OFF_WITH_NAN, edited(lambda x: with_nan(x * 1.05), lambda x: x + 1), "the LSE is much further off"),
        (LSE_OFF, edited(lse=with_nan), "the LSE has NaN"),
        (LSE_OFF, edited(lse=lambda x: x + 0.5), "the LSE is much further off"),
        (OFF, edited(lambda x: x * 1.06), None),
        (OFF_WITH_NAN, OFF_WITH_NAN, None),
        (OFF_WITH_NAN, OFF, None),
        (edited(lambda x: x * math.nan), OFF, None),
    ],
)
def test_a_failure_on_both_sides_blocks_if_it_got_much_worse(before, after, words, status):
    base, head = (side(function, CASES[:1]) for function in (before, after))
    assert base[0].status == head[0].status == "fail"
    code, text = gate(*([replace(each[0], status=status)] for each in (base, head)))
    assert (code, (words or "1 failed before") in text) == (int(bool(words)), True)


def test_a_wrong_gradient_hides_neither_a_nan_nor_the_others_loss():
    def faulty(factor, *switches):
        inner = serving.kernel(*switches)

        @functools.wraps(inner)
        def attention(q, k, v, **options):
            scaled = q.view_as(q)
            scaled.register_hook(lambda gradient: gradient * factor)
            return inner(scaled, k, v, **options)

        return side(implementation(backward=True)(attention), ("bf16-h8-hkv2-sq70-sk130-d64-bwd",))

    base = faulty(1.5)
    assert base[0].failed_checks == ["dq"]
    assert "dQ has NaN" in gate(base, faulty(torch.nan))[1]
    assert "dV's RMS error grew" in gate(base, faulty(1.5, "each_head_rounded"))[1]


@pytest.mark.parametrize(
    ("before", "after", "code"),
    [
        (only("known", "x") | {"known_as": "error"}, only("known", "x") | {"known_as": "crash"}, 1),
        (only("known", "x") | {"known_as": "error"}, only("known", "y") | {"known_as": "error"}, 0),
        (KNOWN, only("known") | {"known_as": "timeout"}, 1),
        (KNOWN, KNOWN | {"failed_checks": ["element", "lse"]}, 1),
        (KNOWN, KNOWN | {"ratios": {"element": 5000.0}}, 1),
        (KNOWN, KNOWN | {"ratios": {"element": None}}, 1),
        (
            KNOWN | {"failed_checks": ["contract"], "cause": "not_refused"},
            KNOWN | {"failed_checks": ["contract"], "cause": "stray_write"},
            1,
        ),
    ],
)
def test_the_ledger_is_no_cover_for_a_worse_failure(before, after, code):
    found, text = gate(odd_one(before), odd_one(after))
    assert (found, "**Worse failure**" in text) == (code, bool(code))


def test_known_errors_alone_compare_nothing():
    errors = sweep("mine", lambda case: only("known") | {"known_as": "error"})
    assert gate(errors, errors)[0] == 4


def test_a_run_of_the_first_release_gates_and_what_it_lacks_is_named():
    declared = side(VARIANTS["declared_prescale"])
    code, text = gate(as_first_release(declared), declared)
    assert (code, "NOT COMPARED for mine on 3 cases" in text) == (0, True)
    assert "NOT COMPARED" not in gate(declared, declared)[1]
    assert "the output has NaN" in gate(as_first_release(side(OFF)), side(OFF_WITH_NAN))[1]


def test_a_pass_names_what_both_sides_skipped(capsys):
    reasons = {1: "no decode", 65: HOSTILE.replace("\ud800", "")}
    results = sweep(
        "mine",
        lambda case: case.seqlen_q < 200 and {"status": "unsupported", "reason": reasons[case.seqlen_q]},
    )
    results += sweep("peer", lambda case: {"status": "unavailable", "reason": "install it"})
    impls = [info("mine"), info("peer", named=False, unavailable="install it")]
    assert main(["gate", *(store(name, results, impls) for name in "ab"), "--out=out"]) == 0
    printed, page = capsys.readouterr().out, Path("out/gate.html").read_text()
    for text in (printed, page, Path("out/gate.md").read_text()):
        for words in ("60 results compared", "300 results skipped on both sides", "no decode", "install it"):
            assert words in text
    assert ("mine, 60 cases, unsupported: no decode" in printed, "<img" in page) == (True, False)
    skipped = [each.text for each in ElementTree.parse("out/gate.xml").iter("skipped")]
    assert (skipped.count("no decode"), skipped.count("install it")) == (60, len(GRID))
