"""Whatever a kernel does costs one result, and an interrupted run loses none."""

import signal
import subprocess
import sys
import threading
import time
from contextlib import closing, nullcontext
from pathlib import Path

import psutil
import pytest
from support import (
    KERNELS,
    LATER,
    LUCKY,
    THREE_CASES,
    UNLUCKY,
    difftest,
    environment,
    impl,
    python,
    results,
    run,
    statuses,
)

from difftest import Case
from difftest.adapter.registry import resolve
from difftest.results.failures import Code, Failure
from difftest.runner.plan import Plan
from difftest.runner.process import Limits, WorkerLost
from difftest.runner.runner import Runner
from difftest.runner.sharing import GIB, DeviceLock, gpu_slots, visible_device, worker_count


def assert_only_the_unlucky_case_suffers(expected):
    stored = results()
    for name, (status, words) in expected.items():
        assert [stored[case, name]["status"] for case in (LUCKY, UNLUCKY, LATER)] == ["pass", status, "pass"]
        assert words in stored[UNLUCKY, name].get("diagnosis", stored[UNLUCKY, name].get("reason", ""))
    assert [stored[case, "good"]["status"] for case in (LUCKY, UNLUCKY, LATER)] == ["pass"] * 3


@pytest.mark.parametrize("workers", ["0", "2"])
def test_each_mishap_costs_one_result(project, workers):
    expected = {
        "segfault": ("crash", "SIGSEGV"),
        "killed": ("crash", "SIGKILL"),
        "exits": ("crash", "exited with status 0"),
        "sys_exits": ("error", "SystemExit"),
        "raises": ("error", "RuntimeError"),
        "declines": ("unsupported", "no thirteens"),
        "out_of_memory": ("error", "allocate"),
        "hangs": ("timeout", "unruly.py"),
        "hangs_holding_the_gil": ("timeout", "--timeout"),
        "noisy": ("pass", ""),
        "compiles_slowly": ("pass", ""),
    }
    done = run(*THREE_CASES, *map(impl, expected), impl("good"), "--timeout", 3, "-n", workers)
    assert done.returncode == 1
    assert_only_the_unlucky_case_suffers(expected)
    assert "unruly.py" in results()[UNLUCKY, "segfault"]["output"]
    assert not any("\0" in result.get("output", "") for result in results().values())
    assert "\x1b[31m" not in done.stdout
    assert "<script>" not in Path("out/report.html").read_text()


def test_a_wait_on_a_semaphore_that_was_never_cleared_ends_in_the_timeout(project):
    run(*THREE_CASES, impl("waits_on_a_new_semaphore"), impl("good"), "--timeout", 2, "-n", 0)
    assert_only_the_unlucky_case_suffers({"waits_on_a_new_semaphore": ("timeout", "unruly.py")})


@pytest.mark.gpu
def test_each_mishap_on_a_gpu_costs_one_result(project):
    expected = {
        "illegal_address": ("crash", "illegal memory access"),
        "out_of_memory": ("error", "out of memory"),
        "spins": ("timeout", "--timeout"),
    }
    faulty = [impl(name, "cuda_faults") for name in expected]
    assert run(*THREE_CASES, *faulty, impl("good"), "--timeout", 4, "-n", 2, device="cuda").returncode == 1
    assert_only_the_unlucky_case_suffers(expected)
    for name in ("out_of_memory", "spins"):
        assert "with the GPU to itself" in results()[UNLUCKY, name]["notes"][0]


def test_compiling_has_a_limit_of_its_own(project):
    (project / "k.py").write_text(
        "import difftest, time\ndef f(q, k, v):\n    with difftest.compiling():\n        time.sleep(100)"
    )
    run("--case", LUCKY, "--impl", "k.py:f", "--compile-timeout", 5, "--timeout", 1)
    assert "still compiling after 5 s" in results()[LUCKY, "f"]["diagnosis"]


def load(argument, **limits):
    return Runner(Plan.of(resolve([argument]), "cpu", Limits(**limits)))


def test_a_timeout_on_a_shared_device_is_confirmed_alone(project):
    runner, lock, emitted = load(f"{KERNELS}/unruly.py:hangs_once", run=2), DeviceLock("test"), []
    runner._lock, lock._path = lock, project / "gpu.lock"
    thread = threading.Thread(
        target=runner.run, args=(Case.parse(UNLUCKY), runner.plan.subjects, emitted.append)
    )
    with lock.hold(alone=False):
        thread.start()
        wait_until(Path("hung").exists)
        thread.join(5)
        assert emitted == []
    thread.join()
    runner.close()
    assert emitted[0].status == "pass"
    assert "no answer after 2 s" in emitted[0].notes[0]


def test_a_compile_that_never_ends_does_not_take_the_gpu_from_other_workers(project):
    def ask(*_, **__):
        raise WorkerLost("timeout", "kernel", Failure(Code.COMPILE_TIMEOUT, data=limit), "")

    limit, held, emitted = {"seconds": 600, "flag": "--compile-timeout", "place": ""}, [], []
    with closing(load("fp32")) as runner:
        runner._lock, runner._ask = DeviceLock("test"), ask
        runner._hold = lambda alone: nullcontext(held.append(alone))
        runner.run(Case.parse(LUCKY), runner.plan.subjects, emitted.append)
    assert ([result.status for result in emitted], held) == (["timeout"], [False])


def test_a_worker_that_dies_between_cases_blames_no_kernel(project):
    runner, emitted = load("fp32"), []
    runner.run(Case.parse(LUCKY), runner.plan.subjects, emitted.append)
    runner.workers[""].kill()
    runner.run(Case.parse(LATER), runner.plan.subjects, emitted.append)
    runner.close()
    assert [result.status for result in emitted] == ["pass", "pass"]
    assert "a new worker was started" in emitted[1].notes[0]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("workers", ["0", "2"])
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_leaves_no_child_and_resumes(project, stop, workers):
    Path("stall").touch()
    words = ["run", "--device=cpu", "--out=out", "-n", workers, *THREE_CASES, impl("good"), impl("stalls")]
    command = [sys.executable, "-m", "difftest", *words]
    process = subprocess.Popen(command, env=environment(share_fork_server=False))
    wait_until(lambda: Path("pids").exists() and Path("out/results.jsonl").read_text().count(UNLUCKY))
    family = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
    assert int(Path("pids").read_text().split()[2]) in family
    process.send_signal(stop)
    assert process.wait(60) == (2 if stop == signal.SIGINT else -stop)
    wait_until(lambda: not any(map(alive, family)), 30)

    before = Path("out/results.jsonl").read_text()
    assert statuses()[UNLUCKY, "good"] == "pass"
    assert (UNLUCKY, "stalls") not in statuses()
    Path("out/results.jsonl").write_text(before + '{"case": "cut sho')
    assert "INCOMPLETE" in difftest("report", "out").stdout
    Path("stall").unlink()
    assert difftest("run", "--resume", "--out", "out").returncode == 0
    assert Path("out/results.jsonl").read_text().startswith(before)
    assert list(statuses().values()) == ["pass"] * 6


def test_worker_count_follows_cores_gpus_and_memory():
    plenty = 2000 * GIB
    assert worker_count(200, plenty, [170 * GIB]) == 16
    assert worker_count(200, plenty, [170 * GIB] * 8) == 32
    assert worker_count(200, plenty, [9 * GIB]) == 2
    assert worker_count(200, 10 * GIB, [170 * GIB]) == 3
    assert worker_count(2, plenty, []) == 2
    assert worker_count(8, 0, [0]) == 1


def test_workers_spread_over_the_gpus_that_have_room(monkeypatch):
    assert gpu_slots([80 * GIB, GIB, 5 * GIB, 80 * GIB])[:5] == [0, 2, 3, 0, 3]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    assert visible_device(1) == "7"


def test_no_bytecode_is_left_for_a_kernel_whatever_its_folder_is_called(project, monkeypatch):
    """It would miss an edit that keeps the file's size and second."""
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    (folder := Path("my-packages")).mkdir()
    (folder / "helper.py").write_text("from difftest.impls.eager import fp32")
    (folder / "mine.py").write_text("from helper import fp32")
    words = "run", "--device=cpu", f"--case={LUCKY}", "--impl=my-packages/mine.py:fp32"
    assert python("-m", "difftest", *words, DIFFTEST_FORK_SERVER="").returncode == 0
    assert not list(folder.rglob("*.pyc"))
