"""Running the script: plainly, to see that it fails, or under compute-sanitizer."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ...errors import UsageError
from ...results.failures import Code, Failure
from ...results.records import Result
from ...runner.process import exit_failure
from ...text import last_line
from .script import LAST_CALL, OUTCOME

_SANITIZER = "compute-sanitizer"
_PREFIX = "========= "
_SUMMARY = re.compile(r"^=+ (?:ERROR|RACECHECK) SUMMARY: (\d+) .*", re.MULTILINE)
_LINES_SHOWN = 12
_OUTCOME = re.compile(rf"^{OUTCOME} (\[.*\])$", re.MULTILINE)
_HANG = re.compile(r"Timeout \([\d:., days]+\)!$", re.MULTILINE)  # from faulthandler
_COLOUR, _NUMBER = re.compile(r"\x1b\[[0-9;]*m"), re.compile(r"0x[0-9a-f]+|[\d.]*\d")
_FORM = (
    Code.WRONG_RETURN,
    Code.NO_MAX_LOGITS,
    Code.NOT_A_TENSOR,
    Code.WRONG_SHAPE,
    Code.WRONG_DTYPE,
    Code.WRONG_DEVICE,
)
# A script has one code for a wrong form, and one for a hang. Chance decides between a bias and a bound.
_SAME_CODE: dict[str, str] = {
    **dict.fromkeys(_FORM, "wrong_form"),
    Code.COMPILE_TIMEOUT: Code.HUNG,
    Code.BIASED: Code.BEYOND_BOUND,
    Code.NOISY: Code.BEYOND_BOUND,
}


def interpreter(emulated: bool, delay_seed: int) -> list[str]:
    """Returns the command that runs a script, up to its name."""
    delay = ["--delay-seed", str(delay_seed)] if delay_seed else []
    return [sys.executable, *(["-m", "difftest", "exec", *delay] if emulated else [])]


def _run(command: Sequence[str], seconds: float, variables: Mapping[str, str]) -> tuple[int | None, str]:
    """Returns the exit status, or None after `seconds`, and the output. No child process outlives it."""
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
    """Returns None if the call under test fails as `expected` did in some try, or else what it did."""
    why = None
    for _ in range(tries):
        code, output = _run([*python, str(script.absolute())], seconds, {})
        if LAST_CALL not in output:
            return f"it stopped before the call: {last_line(output)}"
        found = _failures(code, output.partition(LAST_CALL)[2])
        if any(_kind(first) in map(_kind, found) for first in expected.failures[:1]):
            return None
        why = _summary(found)
    return why


def _failures(code: int | None, output: str) -> list[Failure]:
    """Returns what the script reported, or else how its process ended."""
    if outcome := _OUTCOME.search(output):
        return [Failure(**each) for each in json.loads(outcome[1])]
    return [Failure(Code.HUNG) if code is None or _HANG.search(output) else exit_failure(code)]


def _kind(failure: Failure) -> tuple[object, ...]:
    """Returns what a worker's failure and a script's must share."""
    data = failure.data
    if failure.code != Code.EXCEPTION:
        code = _SAME_CODE.get(failure.code, failure.code)
        return code, failure.tensor, data.get("signal"), data.get("status", 0)
    message = _COLOUR.sub("", data.get("message", "")).strip().partition("\n")[0]
    return failure.code, data["type"], _NUMBER.sub("#", message)[:200]


def _summary(found: list[Failure]) -> str:
    match found:
        case []:
            return "it passed"
        case [Failure(data={"type": name, "message": message})]:
            return f"it raised {name}: {message[:400]}"
        case [Failure(Code.HUNG)]:
            return "it hung"
        case [Failure(Code.EXITED, data={"status": status})]:
            return f"it exited with status {status}"
        case [Failure(Code.KILLED, data={"signal": name})]:
            return f"it was killed by {name}"
    return f"it failed other checks: {', '.join(f'{each.code} {each.tensor}'.strip() for each in found)}"


def find_sanitizer() -> str:
    homes = [*filter(None, map(os.environ.get, ("CUDA_HOME", "CUDA_PATH"))), "/usr/local/cuda"]
    folders = [*os.get_exec_path(), *(f"{home}/bin" for home in homes)]
    if found := shutil.which(_SANITIZER, path=os.pathsep.join(folders)):
        return found
    raise UsageError(
        f"--sanitize: {_SANITIZER} is not on PATH, or in CUDA_HOME. It comes with the CUDA Toolkit: "
        "install that, and set CUDA_HOME to its folder."
    )


class Findings(NamedTuple):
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
