"""Loading and compiling happen once, and ahead of need."""

from pathlib import Path

import psutil
import pytest
from support import LUCKY, difftest, statuses

from difftest import Case, cache
from difftest.adapter.registry import resolve
from difftest.runner import build_ahead, planning
from difftest.runner.sharing import WorkerSlot

# The sweep's workers wait for the builders, which would otherwise race them.
KERNEL = """
import os, time
import difftest
from cutlass import cute
from difftest import cache

def note(text):
    with open("events", "a") as events:
        print(text, os.getpid(), file=events)

note(f"loaded {os.environ.get('CUDA_VISIBLE_DEVICES') == ''}")

@cute.kernel
def fill(out: cute.Tensor):
    out[0] = out.element_type(out.shape[3])

@cute.jit
def launch(out: cute.Tensor):
    fill(out).launch(grid=(1, 1, 1), block=(1, 1, 1))

@difftest.implementation(arch="sm_90a")
def mine(q, k, v):
    if cache.builder == "ahead" and q.shape[3] == 32:
        os.abort()
    if cache.builder == "ahead" and q.shape[3] == 64:
        note("stuck")
        time.sleep(1000)
    with difftest.compiling():
        while cache.builder != "ahead" and "stuck" not in open("events").read():
            time.sleep(0.05)
    out = q[..., :].contiguous().clone()
    launch(cute.runtime.from_dlpack(out))
    return out
"""


def test_each_kernel_is_built_once_and_a_builder_s_mishap_costs_nothing(project, monkeypatch):
    monkeypatch.setenv("DIFFTEST_CACHE", str(project / "cache"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    Path("k.py").write_text(KERNEL)
    Path("s.toml").write_text("[[sweep]]\nhead_dim = [16, 32, 64]\nseed = [0, 1, 2, 3]")
    words = ["run", "s.toml", "--impl=k.py:mine", "--compile-only", "--out=out", "-n2"]
    done = difftest(*words, DIFFTEST_BUILDERS="1")
    assert (done.returncode, list(statuses().values())) == (0, ["compiled"] * 12), done.stdout
    builds = [line.split() for line in Path("cache", cache.LOG).read_text().splitlines()]
    assert [who for _, _, who, _ in builds] == ["ahead", "on-demand", "on-demand"]
    events = [line.rsplit(maxsplit=1) for line in Path("events").read_text().splitlines()]
    # Two workers, which discover and sweep with one load; a builder; and the one after its crash.
    assert sorted(event for event, _ in events) == [*["loaded False"] * 2, *["loaded True"] * 2, "stuck"]
    assert not any(psutil.pid_exists(int(pid)) for _, pid in events)


def test_kernels_are_built_in_the_order_in_which_workers_reach_them():
    cases = [f"bf16-sq8-sk8-d{dim}-seed{seed}" for dim in range(8, 136, 8) for seed in (1, 2)]
    cases.append(f"{LUCKY}-bwd")

    def order(workers):
        return [int(job.cases[0].split("-")[3][1:]) for job in build_ahead.jobs(cases, workers, ["kernel"])]

    assert order(1) == list(range(8, 136, 8))
    assert order(2)[:4] == [8, 24, 16, 32]


@pytest.mark.parametrize(
    ("slot", "on_gpu", "expected"),
    [
        (WorkerSlot(0, 4), True, 14),
        (WorkerSlot(1, 4), True, 0),
        (WorkerSlot(0, 20), True, 0),
        (WorkerSlot(0, 4), False, 0),
    ],
)
def test_builders_take_the_cores_that_a_gpu_sweep_leaves(monkeypatch, slot, on_gpu, expected):
    plenty = psutil.virtual_memory()._replace(available=2**40)
    monkeypatch.delenv(build_ahead.VARIABLE, raising=False)
    monkeypatch.setattr(build_ahead, "usable_cores", lambda: 16)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: plenty)
    assert build_ahead.builder_count(slot, on_gpu) == expected


def test_backward_kernels_are_spread_over_the_first_quarter():
    cases = [Case.parse(f"bf16-sq8-sk8-d16-seed{seed}") for seed in range(97)]
    cases += [Case.parse(f"fp16-sq8-sk8-d{dim}-bwd") for dim in (16, 32, 64)]
    order = planning._select(cases, (1, 1), None)
    assert sorted(order) == sorted(case.id for case in cases)
    assert [place for place, case in enumerate(order) if "bwd" in case] == [0, 8, 16]


def test_cores_are_left_for_builders_only_if_a_kernel_may_need_them(project):
    Path("k.py").write_text(KERNEL)
    Path("plain.py").write_text("def mine(q, k, v): ...")
    wanted = {"fa4": True, "k.py:mine": True, "sdpa-flash": False, "plain.py:mine": False}
    assert {name: build_ahead.may_build_ahead(resolve([name])) for name in wanted} == wanted
