"""Starts workers in milliseconds, as forks of a process that has only imported torch."""

import json
import os
import secrets
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import IO, NoReturn, Self, cast

THREADS = ("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS")
# Names a running one, with @ for the NUL of its address. The tests thus import torch once for many commands.
SHARED = "DIFFTEST_FORK_SERVER"
# OpenMP's idle threads spin by default. With one core busy elsewhere, that made a shrink nine times slower.
_NO_SPINNING = {"OMP_WAIT_POLICY": "passive"}


def boot(
    descriptors: Sequence[int], log: IO[bytes] | int | None, environment: Mapping[str, str]
) -> subprocess.Popen[bytes]:
    """Start boot.py. The same sys.path gives the child the same difftest, and the same kernels, as ours.

    Without a `log`, it shares this process's terminal.
    """
    script, path = Path(__file__).with_name("boot.py"), json.dumps(list(map(str, sys.path)))
    return subprocess.Popen(
        [sys.executable, "-P", "-u", script, path, *map(str, descriptors)],
        stdin=None if log is None else subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        pass_fds=descriptors,
        env=_NO_SPINNING | {**os.environ, **environment},
        start_new_session=True,
    )


class Fork:
    """As much of Popen as a supervisor needs. The pipe brings the process's id, and later its status."""

    def __init__(self, status_pipe: int, timeout: float) -> None:
        self._status_pipe = open(status_pipe, "rb", buffering=0)  # noqa: SIM115
        self._code: int | None = None
        if not (line := self._line(timeout)):
            raise ChildProcessError("the fork server did not answer")
        self.pid = int(line)

    def _line(self, seconds: float) -> bytes | None:
        return self._status_pipe.readline() if wait([self._status_pipe.fileno()], min(seconds, 1e6)) else None

    def poll(self, seconds: float = 0) -> int | None:
        if self._code is None and (line := self._line(seconds)) is not None:
            self._code = int(line or -signal.SIGKILL)
            self._status_pipe.close()
        return self._code

    def wait(self, timeout: float) -> int:
        if (code := self.poll(timeout)) is None:
            raise subprocess.TimeoutExpired("a worker", timeout)
        return code


class ForkServer:
    """A process that never loads a kernel or starts CUDA, so each fork is like a new interpreter.

    This user's other processes can ask for forks too, at its address.
    """

    _process: subprocess.Popen[bytes] | None = None

    def __init__(self) -> None:
        # Each fork will get its own number of threads.
        environment = {key: os.environ.get(key, "1") for key in THREADS}
        self.address = f"\0difftest-{secrets.token_hex(16)}"  # An abstract one leaves no file behind.
        self._requests, theirs = socket.socketpair()
        with theirs, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(self.address)
            listener.listen(socket.SOMAXCONN)
            self._process = boot([theirs.fileno(), listener.fileno()], subprocess.DEVNULL, environment)

    @classmethod
    def at(cls, address: str) -> Self | None:
        """Another process's fork server, if there is one."""
        requests = socket.socket(socket.AF_UNIX)
        with suppress(OSError):
            if address and requests.connect_ex(address) == 0 and _is_this_user(requests):
                fork_server = cls.__new__(cls)
                fork_server.address, fork_server._requests = address, requests
                return fork_server
        requests.close()
        return None

    @classmethod
    def start(cls) -> Self:
        """A new one, unless a parent process shares its own."""
        return cls.at(os.environ.get(SHARED, "").replace("@", "\0", 1)) or cls()

    def fork(
        self, descriptors: Sequence[int], log: IO[bytes], timeout: float, environment: Mapping[str, str]
    ) -> Fork | None:
        """A new worker, or None if the server has died. A worker that is started directly then shows why."""
        status_pipe, theirs = os.pipe()
        try:
            with tempfile.TemporaryFile("w+") as state:
                json.dump([{**os.environ, **environment}, list(map(str, sys.path)), os.getcwd()], state)
                state.seek(0)
                socket.send_fds(self._requests, [b"."], [theirs, log.fileno(), state.fileno(), *descriptors])
        except OSError:
            os.close(status_pipe)
            return None
        finally:
            os.close(theirs)
        try:
            return Fork(status_pipe, timeout)
        except ChildProcessError:
            self.close()
            return None

    def close(self) -> None:
        self._requests.close()
        if self._process:
            self._process.kill()
            self._process.wait()


def _is_this_user(peer: socket.socket) -> bool:
    _, user, _ = struct.unpack("iII", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == os.geteuid())


def serve_forks(owner: int, listener: int, work: Callable[..., None]) -> None:
    """The fork server's own loop. It ends when its owner does."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    lines = {each: socket.socket(fileno=each) for each in (owner, listener)}
    while owner in lines:
        ready = cast(int, wait(lines)[0])
        if ready == listener:
            client = lines[listener].accept()[0]
            if _is_this_user(client):
                lines[client.fileno()] = client
            else:
                client.close()
        elif descriptors := _receive_request(lines[ready]):
            if os.fork() == 0:
                for line in lines.values():
                    line.close()
                _fork_and_wait(work, *descriptors)
            for each in descriptors:
                os.close(each)
        else:
            lines.pop(ready).close()


def _receive_request(line: socket.socket) -> list[int]:
    """The descriptors of the next request, or none once the client has gone."""
    try:
        return socket.recv_fds(line, 1, 8)[1]
    except ConnectionError:
        return []


def _fork_and_wait(
    work: Callable[..., None], status_pipe: int, log: int, state: int, *pipes: int
) -> NoReturn:
    """Fork a worker and report its exit status, since only a parent learns how a process died."""
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if (pid := os.fork()) == 0:
            os.setsid()
            os.write(status_pipe, b"%d\n" % os.getpid())
            os.dup2(log, 1)
            os.dup2(log, 2)
            os.close(status_pipe)
            os.close(log)
            with open(state) as file:
                _set_up_fork(*json.load(file))
            work(*pipes)
        else:
            for each in (log, state, *pipes):
                os.close(each)
            os.write(status_pipe, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)


def _set_up_fork(environment: dict[str, str], path: list[str], folder: str) -> None:
    """Give a fork a new process's state. CUDA has yet to read its variables, but OpenMP has read its own."""
    torch, threads = sys.modules["torch"], environment.get("OMP_NUM_THREADS")
    if threads and threads != os.environ.get("OMP_NUM_THREADS") and threads.isdecimal() and int(threads):
        torch.set_num_threads(int(threads))
    os.environ.update(environment)
    os.chdir(folder)
    sys.path[:] = path + [entry for entry in sys.path if entry not in path]
    # No two new processes draw the same random numbers.
    torch.default_generator.seed()
    if random := sys.modules.get("numpy.random"):
        random.seed()
