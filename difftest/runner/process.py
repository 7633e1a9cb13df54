"""A supervised child process: start it, ask it, time it, and say how it died."""

import json
import os
import secrets
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from typing import Any

from ..errors import DebuggerQuit
from ..results.failures import Code, Failure
from ..results.summary import DEFAULT_TIMEOUT
from .fork_server import ForkServer, boot

_POLL_SECONDS = 0.1
_OUTPUT_BYTES = 4000
INTERACTIVE = "DIFFTEST_INTERACTIVE"  # tells a worker that it has the terminal


@dataclass(frozen=True)
class Limits:
    run: float = DEFAULT_TIMEOUT  # seconds for one call of a kernel
    compile: float = 600.0  # for compiling within a call, and for each stage of our own


class WorkerLost(Exception):
    def __init__(self, status: str, stage: str, failure: Failure, output: str) -> None:
        super().__init__(str(failure))
        self.status, self.stage, self.failure, self.output = status, stage, failure, output


class Worker:
    def __init__(self, pool: "Workers") -> None:
        self._pool = pool
        self._parent = os.getppid() if "PYTEST_XDIST_WORKER" in os.environ else None
        self.name = secrets.token_hex(4)  # Process ids repeat, across machines and resumed runs.
        self.longest_call = 0.0  # seconds, of the calls that returned
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        requests, self._requests = os.pipe()
        self._replies, replies = os.pipe()
        lifeline, self._lifeline = os.pipe()
        theirs = (requests, replies, lifeline)
        server, environment = pool.fork_server, pool.environment
        forked = server.fork(theirs, self._log, pool.limits.compile, environment) if server else None
        log, terminal = (None, {INTERACTIVE: "1"}) if pool.interactive else (self._log, {})
        self._process = forked or boot(theirs, log, {**environment, **terminal})
        for descriptor in theirs:
            os.close(descriptor)
        self._unread, self.closed = b"", False

    def ask(self, method: str, **arguments: Any) -> dict[str, Any]:
        """The reply. If there is none, the process is killed and WorkerLost is raised."""
        self._log.truncate(0)
        self._log.seek(0)  # The process shares this offset, and would write after a run of NULs.
        try:
            unsent = json.dumps({"method": method, **arguments}).encode() + b"\n"
            with suppress(BrokenPipeError):
                while unsent:
                    unsent = unsent[os.write(self._requests, unsent) :]
            return self._await_reply()
        except BaseException:
            self.close()
            raise

    def output(self) -> str:
        """The end of what it printed during the last request."""
        start = max(0, os.fstat(self._log.fileno()).st_size - _OUTPUT_BYTES)
        return os.pread(self._log.fileno(), _OUTPUT_BYTES, start).decode(errors="replace")

    def kill(self) -> None:
        """Any thread may call this. The one that asks then finds the worker lost."""
        if not self.closed:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        if self.closed:
            return
        self.kill()
        self.closed = True
        for descriptor in (self._requests, self._replies, self._lifeline):
            os.close(descriptor)
        self._log.close()
        # A process that is stuck in the GPU driver may take its time to go.
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(30)

    def _await_reply(self) -> dict[str, Any]:
        stage, compiling, where = "prepare", False, ""
        spent = {"run": 0.0, "compile": 0.0}
        messages: list[dict[str, Any]] | None = [{}]
        while True:
            # A child of the kernel's may hold the pipe open, so silence needs a look at the process.
            started, ended = time.monotonic(), not messages and self._process.poll() is not None
            messages = self._receive()
            clock = "run" if stage == "kernel" and not compiling else "compile"
            # If this process was suspended, so was the clock.
            spent[clock] += min(time.monotonic() - started, 10 * _POLL_SECONDS)
            for message in messages or []:
                if "reply" in message:
                    if message["reply"].get("interrupted"):
                        raise DebuggerQuit
                    return dict(message["reply"])
                if "debugging" in message:
                    spent = dict.fromkeys(spent, 0.0)
                elif "stage" in message:
                    self.longest_call = max(self.longest_call, spent["run"])
                    stage, compiling, where, spent = message["stage"], False, "", dict.fromkeys(spent, 0.0)
                else:
                    compiling, where = message["compiling"], message["where"]
            if messages is None or (ended and not messages):
                raise WorkerLost("crash", stage, self._cause_of_death(), self.output())
            if spent[clock] > (limit := getattr(self._pool.limits, clock)):
                flag = "--timeout" if clock == "run" else "--compile-timeout"
                data = {"seconds": limit, "flag": flag, "place": where}
                failure = Failure(Code.COMPILE_TIMEOUT if compiling else Code.HUNG, data=data)
                raise WorkerLost("timeout", stage, failure, self.output())
            if self._parent and os.getppid() != self._parent:
                raise KeyboardInterrupt  # The controller was killed, and nobody is left to tell.

    def _receive(self) -> list[dict[str, Any]] | None:
        """The messages that arrive within one poll, or None once the pipe has closed."""
        if not wait([self._replies], _POLL_SECONDS):
            return []
        if not (data := os.read(self._replies, 2**16)):
            return None
        *lines, self._unread = (self._unread + data).split(b"\n")
        return [json.loads(line) for line in lines]

    def _cause_of_death(self) -> Failure:
        try:
            return exit_failure(self._process.wait(30))
        except subprocess.TimeoutExpired:
            return Failure(Code.PIPE_CLOSED)


def exit_failure(code: int) -> Failure:
    """Return the failure of a process that ended with this return code."""
    if code >= 0:
        return Failure(Code.EXITED, data={"status": code})
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    hint = "perhaps for lack of memory" * (name == "SIGKILL")
    return Failure(Code.KILLED, data={"signal": name, "hint": hint})


@dataclass
class Workers:
    """A worker for each value of `Spec.process`. One is started when it is first needed, or has been lost."""

    limits: Limits
    environment: Mapping[str, str]
    fork_server: ForkServer | None = None
    interactive: bool = False
    started: dict[str, Worker] = field(default_factory=dict)

    def __getitem__(self, process: str) -> Worker:
        if process not in self.started or self.started[process].closed:
            self.started[process] = Worker(self)
        return self.started[process]

    def close(self) -> None:
        for worker in self.started.values():
            worker.close()
