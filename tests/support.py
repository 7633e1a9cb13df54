"""Ways to drive difftest: as a command, or in this process with no supervisor."""

import functools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import forked

from difftest.runner.fork_server import SHARED

ROOT = Path(__file__).parents[1]
KERNELS = ROOT / "tests" / "kernels"
LUCKY, UNLUCKY, LATER = (f"bf16-sq8-sk{keys}-d16" for keys in (12, 13, 14))
THREE_CASES = [word for case in (LUCKY, UNLUCKY, LATER) for word in ("--case", case)]
_TIMEOUT = 550


def environment(share_fork_server=True):
    """Return the variables for a command. Without the tests' fork server, it starts one as a user's does."""
    dropped = ("PYTEST_",) if share_fork_server else ("PYTEST_", SHARED)
    return {key: value for key, value in os.environ.items() if not key.startswith(dropped)}


def python(*words, executable=sys.executable, **variables):
    command = [executable, *map(str, words)]
    # Another environment's workers must run its own copy of difftest.
    env = environment(share_fork_server=executable == sys.executable) | variables
    return subprocess.run(command, capture_output=True, text=True, env=env, timeout=_TIMEOUT, check=False)


def difftest(*words, **variables):
    if variables:
        return python("-m", "difftest", *words, **variables)
    return forked.run(list(map(str, words)), environment(), _TIMEOUT)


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


def check(function, case, device="cpu", queued=False):
    from difftest.adapter.function import Implementation

    return bench(case, device).check("kernel", Implementation(function), queued=queued)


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
