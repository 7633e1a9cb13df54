"""Ways to drive difftest: as a command, or in this process with no supervisor."""

import atexit
import functools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
KERNELS = ROOT / "tests" / "kernels"
LUCKY, UNLUCKY, LATER = (f"bf16-sq8-sk{keys}-d16" for keys in (12, 13, 14))
THREE_CASES = [word for case in (LUCKY, UNLUCKY, LATER) for word in ("--case", case)]


def environment():
    return {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")}


_AT_START = environment()


@functools.cache
def shared_fork_server():
    """The variable that lets commands skip importing torch, which is most of the time of a short run."""
    script = (
        "import sys; from difftest.runner.fork_server import ForkServer; "
        "server = ForkServer(); print(server.address[1:], flush=True); sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    owner = subprocess.Popen(
        [sys.executable, "-P", "-c", script], cwd=ROOT, env=_AT_START, text=True, **pipes
    )
    atexit.register(owner.communicate)
    return {"DIFFTEST_FORK_SERVER": f"@{owner.stdout.readline().strip()}"}


def python(*words, executable=sys.executable, **variables):
    command = [executable, *map(str, words)]
    env = environment() | (shared_fork_server() if executable == sys.executable else {}) | variables
    return subprocess.run(command, capture_output=True, text=True, env=env, timeout=550, check=False)


def difftest(*words, **variables):
    return python("-m", "difftest", *words, **variables)


def run(*words, device="cpu", out="out"):
    return difftest("run", "--device", device, "--out", out, *words)


def impl(name, file="unruly"):
    return f"--impl={KERNELS / file}.py:{name}"


def results(folder="out"):
    """(case, implementation) -> stored result. No pair may be stored twice."""
    lines = [json.loads(line) for line in Path(folder, "results.jsonl").read_text().splitlines()]
    stored = {(line["case"], line["impl"]): line for line in lines}
    assert len(stored) == len(lines)
    return stored


def statuses(folder="out"):
    return {key: line["status"] for key, line in results(folder).items()}


def silent_monitor():
    from difftest.check.monitor import Monitor

    return Monitor()


def bench(case, device="cpu", details=True):
    import torch

    from difftest import Case
    from difftest.check.case_check import CaseCheck

    return CaseCheck(
        Case.parse(case) if isinstance(case, str) else case, torch.device(device), silent_monitor(), details
    )


def check(function, case, device="cpu"):
    from difftest.adapter.function import Implementation

    return bench(case, device).check("kernel", Implementation(function))


@functools.cache
def suite(name):
    from difftest.spec.suite import load_suite

    return load_suite(name).cases


def copy_fmha_as_dsv4(folder, old=None, new=None):
    """A user's package, with our kernel in it and perhaps one edit to it."""
    package = Path(folder, "dsv4/kernels/attention/fmha")
    shutil.copytree(ROOT / "impls/fmha", package, ignore=shutil.ignore_patterns("__pycache__"))
    if old:
        source = (package / "blackwell.py").read_text()
        assert source.count(old) == 1
        (package / "blackwell.py").write_text(source.replace(old, new))
    return package
