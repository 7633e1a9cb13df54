"""Running the script: plainly, to see that it fails, or under compute-sanitizer."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ...errors import UsageError
from ...results.records import Result
from .same_failure import same_fault, same_message
from .script import LAST_CALL, PASSED

_SANITIZER = "compute-sanitizer"
_PREFIX = "========= "
_SUMMARY = re.compile(r"^=+ (?:ERROR|RACECHECK) SUMMARY: (\d+) .*", re.MULTILINE)
_LINES_SHOWN = 12
# From the script's `say_outcome`, and from faulthandler.
_OUTCOME = re.compile(r"^Outcome: (fail|error|crash) (.*)", re.MULTILINE)
_HANG = re.compile(r"Timeout \([\d:., days]+\)!$", re.MULTILINE)


def interpreter(emulated: bool, delay_seed: int) -> list[str]:
    """The words before the script's name."""
    delay = ["--delay-seed", str(delay_seed)] if delay_seed else []
    return [sys.executable, *(["-m", "difftest", "exec", *delay] if emulated else [])]


def _run(command: Sequence[str], seconds: float, variables: Mapping[str, str]) -> tuple[int | None, str]:
    """The exit status, or None after `seconds`, and what it printed. None of its children outlives it."""
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env={**os.environ, "PYTHONDONTWRITEBYTECODE": "1", **variables},
            start_new_session=True,
        )
        try:
            code = process.wait(seconds)
        except subprocess.TimeoutExpired:
            code = None
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
        log.seek(0)
        return code, log.read().decode(errors="replace")


def why_not_failing(
    python: Sequence[str], script: Path, seconds: float, tries: int, expected: Result
) -> str | None:
    """None if the script's call under test fails as `expected` did, in one of the tries."""
    why = None
    for _ in range(tries):
        code, output = _run([*python, str(script.absolute())], seconds, {})
        if LAST_CALL not in output:
            return "it stopped before the call: " + output.strip().rpartition("\n")[2]
        same, why = _ending(code, output.partition(LAST_CALL)[2], expected)
        if same:
            return None
    return why


def _ending(code: int | None, output: str, expected: Result) -> tuple[bool, str]:
    """Whether the script ended as expected, and how it ended."""
    if outcome := _OUTCOME.search(output):
        status, detail = outcome.groups()
        if status == "fail":
            same = expected.status == "fail" and same_fault(expected, set(detail.split()))
            return same, f"it failed other checks: {detail}"
        if expected.cause == "protocol":  # The emulator raises what a worker stores as a wrong result.
            same = detail.startswith("KernelFault: ")
        else:
            # A GPU reports its faults late, in the words of whichever library meets them.
            same = status == expected.status and (status == "crash" or same_message(expected, detail))
        return same, f"it raised {detail[:400]}"
    if code is None or _HANG.search(output):
        return expected.status == "timeout", "it hung"
    if PASSED in output:
        return False, "it passed"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    how = f"exited with status {code}" if code >= 0 else f"was killed by {name}"
    return expected.status == "crash" and bool(re.search(rf"{how}\b", expected.diagnosis)), f"it {how}"


def find_sanitizer() -> str:
    homes = [*filter(None, map(os.environ.get, ("CUDA_HOME", "CUDA_PATH"))), "/usr/local/cuda"]
    folders = [*os.get_exec_path(), *(f"{home}/bin" for home in homes)]
    if found := shutil.which(_SANITIZER, path=os.pathsep.join(folders)):
        return found
    raise UsageError(
        f"--sanitize: {_SANITIZER} is not on PATH, or in CUDA_HOME. It comes with the CUDA Toolkit: "
        "install that, and set CUDA_HOME to its folder."
    )


@dataclass
class Findings:
    ran: bool  # whether the call was made, and the tool gave its verdict
    lines: list[str]


def sanitize(program: str, tool: str, python: Sequence[str], script: Path, seconds: float) -> Findings:
    # A library may probe the driver with calls that fail, which is not the kernel's fault.
    command = [program, "--tool", tool, "--report-api-errors", "no", "--show-backtrace", "device"]
    # Inside a block of torch's caching allocator, an overrun is a valid address.
    variables = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    code, output = _run([*command, *python, str(script.absolute()), "--bare"], seconds, variables)
    lines = [line.removeprefix(_PREFIX) for line in output.splitlines() if line.startswith(_PREFIX)]
    lines = [line for line in lines if line.strip() and line != "COMPUTE-SANITIZER"]
    summary = _SUMMARY.search(output)
    if code is None or summary is None or LAST_CALL not in output or "Device not supported" in output:
        why = f"no answer after {seconds:g} s" if code is None else f"it exited with status {code}"
        return Findings(False, [f"no verdict: {why}", *lines[:3], *output.strip().splitlines()[-3:]])
    details = [line for line in lines if " SUMMARY: " not in line]
    more = ["..."] * (len(details) > _LINES_SHOWN)
    return Findings(True, [summary[0].lstrip("= "), *details[:_LINES_SHOWN], *more])
