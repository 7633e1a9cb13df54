"""What `difftest bench` times, counts and concludes. No test depends on how fast anything is."""

import itertools
import random
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import LUCKY, UNLUCKY, difftest, impl, results, silent_monitor

from difftest import Case, timed
from difftest.cli import main
from difftest.inputs.generate import generate
from difftest.oracle.logits import modifiers_of
from difftest.results.records import ImplInfo, Result
from difftest.runner import stopwatch
from difftest.tools.bench import statistics
from difftest.tools.bench.session import ROUNDS, TimedImpl, time_case
from difftest.tools.bench.work import bytes_moved, flops


def test_only_a_right_kernel_is_timed(project):
    done = difftest(
        "bench",
        "--case",
        LUCKY,
        "--impl=fp32",
        impl("scale_ignored", "faults"),
        impl("exp_linear", "faults"),
        "--device=cpu",
        "--out=out",
    )
    timing = results()[LUCKY, "fp32"]["timing"]
    assert (done.returncode, len(timing["rounds"]), "TFLOP/s" in done.stdout) == (1, ROUNDS, True)
    assert 0 < timing["low_ms"] <= timing["median_ms"] <= timing["high_ms"]
    assert "timing" not in results()[LUCKY, "exp_linear"]


WRONG_AT_13_KEYS = """\
import torch

def attention(q, k, v):
    out = (q.float() @ k.float().mT / 4).softmax(-1) @ v.float()
    return (out * (1 + (k.shape[2] == 13))).to(q.dtype)
"""
LEDGER = '[[known]]\nimpl = "attention"\nwhen = "seqlen_k == 13"\nreason = "Thirteen."\n'


def test_a_known_failure_is_excused_and_not_timed(project, capsys):
    Path("mine.py").write_text(WRONG_AT_13_KEYS)
    Path("known.toml").write_text(LEDGER)
    shipped = "bf16-sq8-sk8-d16-scale0-causal"
    words = [f"--case={UNLUCKY}", f"--case={LUCKY}", f"--case={shipped}", "--ledger=known.toml"]
    words += ["--impl=mine.py:attention", "--impl=sdpa-flash", "--device=cpu", "--out=out"]
    assert main(["bench", *words]) == 0
    for key in ((UNLUCKY, "attention"), (shipped, "sdpa-flash")):
        assert (results()[key]["status"], "timing" in results()[key]) == ("known", False)
    assert "not timed: known, Thirteen." in capsys.readouterr().out


def test_what_does_not_run_natively_is_refused(project):
    done = difftest("bench", "--case", LUCKY, "--impl=fmha", "--device=cpu", "--out=out")
    assert (done.returncode, "fmha cannot be timed" in done.stderr, Path("out").exists()) == (4, True, False)


def test_kernels_take_turns_and_an_emulated_one_has_none():
    turns = []

    def time(case, subject):
        turns.append(subject.info.name)
        return {"milliseconds": [1.0], "gpu": ""}

    def run(case, subjects, emit):
        emit(Result(case.id, subjects[0].info.name, "pass", mode=subjects[0].info.mode))

    supervisor = SimpleNamespace(run=run, time=time, release_inputs=lambda: None)
    infos = [ImplInfo(name, name, True, mode="emulated" * (name == "c")) for name in "abc"]
    found = time_case(
        Case.parse(LUCKY), [TimedImpl(SimpleNamespace(info=info), supervisor) for info in infos]
    )
    assert [bool(result.timing) for result in found] == [True, True, False]
    assert set(zip(turns[::2], turns[1::2], strict=True)) == {("a", "b"), ("b", "a")}


def test_marked_blocks_are_timed_and_conversions_are_not(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(stopwatch, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def call(marks):
        for seconds, marked in ((5, False), (1, marks), (7, False), (2, marks)):
            with timed() if marked else torch.no_grad():
                clock.now += seconds

    rounds = [
        stopwatch.Stopwatch(lambda m=m: call(m), torch.device("cpu"), silent_monitor()).round()
        for m in (True, False)
    ]
    assert rounds == [[3000], [15000]]


def test_work_counts_the_visible_keys():
    masks = itertools.product((False, True), (None, (0, 0), (3, 2), (40, 1)), (False, True))
    for (causal, window, top_left), (rows, keys) in itertools.product(masks, ((1, 9), (7, 20), (20, 7))):
        case = Case(
            seqlen_q=rows,
            seqlen_k=keys,
            head_dim=8,
            heads_q=2,
            heads_kv=1,
            causal=causal,
            window=window,
            top_left=top_left,
        )
        hidden = modifiers_of(generate(case, torch.device("cpu")), 0, 0, torch.arange(rows)).hidden
        seen = torch.ones(rows, keys, dtype=torch.bool) if hidden is None else ~hidden
        assert flops(case) == 2 * 2 * 16 * seen.sum()
        assert bytes_moved(case) == 2 * 16 * (2 * rows + seen.any(0).sum())


@pytest.mark.parametrize(
    ("factor", "noise", "verdict"),
    [(1, 0.01, "same"), (1.05, 0.01, "slower"), (0.9, 0.01, "faster"), (1, 0.3, "noisy")],
)
def test_a_comparison_tells_a_slowdown_from_noise(factor, noise, verdict):
    generator = random.Random(0)

    def timing(mean):
        # One round in ten is disturbed.
        return {
            "rounds": [mean * generator.lognormvariate(0, noise) * (1 + (i % 10 == 0)) for i in range(ROUNDS)]
        }

    assert [statistics.compare(timing(1), timing(factor))[0] for _ in range(50)].count(verdict) >= 48


def test_the_median_interval_covers_the_median():
    generator = random.Random(0)
    found = [
        statistics.median_time([generator.lognormvariate(0, 1) for _ in range(ROUNDS)]) for _ in range(1000)
    ]
    assert 930 <= sum(each.low <= 1 <= each.high for each in found) <= 990
