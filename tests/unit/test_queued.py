"""Calls and checks that are queued on the device give the results of those that are waited for."""

import json
import os
import select
import threading
from contextlib import closing, contextmanager
from unittest.mock import patch

import faults
import pytest
import torch
from difftest.impls import sdpa
from support import bench, check
from test_fused import device, one_thread  # noqa: F401
from tiled import kernel

import difftest
from difftest import Case
from difftest.adapter.function import Implementation
from difftest.adapter.registry import resolve
from difftest.check import case_check
from difftest.check.monitor import Monitor
from difftest.oracle.fused import oracle
from difftest.results.records import Result
from difftest.runner.plan import Plan
from difftest.runner.process import Limits
from difftest.runner.runner import Runner
from difftest.runner.sharing import DeviceLock
from difftest.transfer import Reads

CASE = "bf16-h2-sq20-sk50-d16"
good = kernel()


class InOrder:
    """A CPU runs everything in order."""

    def __init__(self):
        self.kernels = oracle.kernels_for("cpu")

    def start(self):
        pass

    @contextmanager
    def call(self, monitor):
        yield


@pytest.fixture
def both(device, monkeypatch, no_hypotheses):  # noqa: F811
    """Checks a new kernel from `make` in both ways, and returns the one result."""
    if device.type == "cpu":
        monkeypatch.setattr(case_check, "timeline_for", lambda call, case: InOrder())

    def check_both(make, case=CASE):
        with patch.object(case_check, "QueuedCalls", wraps=case_check.QueuedCalls) as spy:
            waited, queued = (check(make(), case, device.type, queued) for queued in (False, True))
        assert spy.called
        for name in ("status", "failed_checks", "cause", "digest", "blind_spots"):
            assert getattr(queued, name) == getattr(waited, name), (name, case)
        assert [x.code for x in queued.failures] == [x.code for x in waited.failures]
        assert queued.metrics == pytest.approx(waited.metrics, nan_ok=True)
        return queued

    return check_both


def by_turn(*steps, **declared):
    """Makes kernels whose n-th call is `steps[n](out, q)`, where `out` is right."""

    def make():
        turns = iter(steps)

        @difftest.implementation(**declared)
        def attention(q, k, v, *, scale):
            return next(turns, steps[-1])(good(q, k, v, scale=scale, causal=False), q)

        return attention

    return make


def right(out, q):
    return out


def negates_q(out, q):
    q.neg_()
    return out


def raises(out, q):
    raise ValueError("a repeat")


def test_every_planted_fault_gets_the_same_result(both):
    for name, (case, _) in faults.FAULTS.items():
        if Case.parse(case).repeats == 2 and not Case.parse(case).after:
            assert both(lambda name=name: getattr(faults, name), case).status == "fail", name


@pytest.mark.parametrize("case", [CASE, f"{CASE}-causal-sinks", f"{CASE}-nan_v", f"{CASE}-rep1"])
def test_a_right_kernel_gets_the_same_result(both, case):
    assert both(lambda: kernel("lse"), case).metrics["max_error"] > 0


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ((negates_q, negates_q), "changed its input q"),
        ((right, negates_q), "changed its input q"),
        ((negates_q, raises), "changed its input q"),
        ((right, lambda out, q: out * 1.01), "changed between 2 identical calls"),
        ((right, lambda out, q: out[:, :1]), "repeat"),
        ((lambda out, q: torch.empty_like(out), right), "left unwritten"),
        ((lambda out, q: out.float(), right), "float32"),
    ],
)
def test_a_breach_in_only_one_call_is_named(both, steps, words):
    assert words in both(by_turn(*steps)).diagnosis


@pytest.mark.parametrize("wrong", [0, 1])
def test_each_call_of_a_nondeterministic_kernel_is_judged(both, wrong):
    steps = [right, right]
    steps[wrong] = lambda out, q: out * 2
    assert both(by_turn(*steps, deterministic=False)).failed_checks[0] == "element"


def test_an_error_in_the_repeat_is_raised(both, device):  # noqa: F811
    with pytest.raises(ValueError, match="a repeat"):
        check(by_turn(right, raises)(), CASE, device.type, queued=True)


def test_reads_keep_every_bit():
    reads, values = (
        Reads(),
        [torch.tensor([True, False, True]), torch.tensor([[2**62 + 1]]), torch.tensor(0.1)],
    )
    assert [later().tolist() for later in [reads.later(x) for x in values]] == [x.tolist() for x in values]


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["bf16-h4-sq1100-sk1100-d64-causal", "bf16-h2-sq200-sk300-d64-bwd"])
def test_a_pass_waits_once(case):
    impl = Implementation(sdpa.flash)
    check(sdpa.flash, case, "cuda", queued=True)
    with torch.profiler.profile() as profile:
        assert bench(case, "cuda").check("kernel", impl, queued=True).status == "pass"
    waits = [event for event in profile.events() if "StreamSynchronize" in event.name]
    assert len(waits) == 1


@pytest.mark.gpu
def test_a_kernel_on_a_stream_of_its_own_is_waited_for():
    stream = torch.cuda.Stream()

    def attention(q, k, v, *, scale):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)
            return good(q, k, v, scale=scale, causal=False)

    for _ in range(2):
        torch.cuda._sleep(50_000_000)
        assert check(attention, CASE, "cuda", queued=True).status == "pass"


@pytest.mark.parametrize(("waited", "expected"), [("fail", "fail"), ("pass", "crash")])
def test_a_crash_among_queued_calls_is_run_again_with_waits_and_never_lost(waited, expected):
    asked = []

    def ask(worker, method, case, subject, queued, **_):
        asked.append(queued)
        result = Result(case.id, "fp32", "crash" if queued else waited)
        return {"result": result.to_json(), "restart": queued, "stage": "judge", "queued": queued}

    with closing(Runner(Plan.of(resolve(["fp32"]), "cpu", Limits()))) as runner:
        runner._lock, runner._ask = DeviceLock("test"), ask
        statuses = [runner._attempt(Case.parse(CASE), runner.plan.subjects[0])[0].status for _ in range(2)]
    assert statuses == [expected, waited]
    assert asked == [True, False, False]


def test_the_kernels_clock_runs_until_its_work_has_ended():
    read, write = os.pipe()
    monitor, ended = Monitor(os.fdopen(write, "wb")), threading.Event()
    polled = threading.Semaphore(0)
    monitor.judge_while_running(lambda: polled.release() or ended.is_set())
    assert all(polled.acquire(timeout=30) for _ in range(2))
    assert not select.select([read], [], [], 0)[0]
    ended.set()
    assert json.loads(os.read(read, 100)) == {"stage": "judge"}
