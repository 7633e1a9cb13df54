"""Fresh workers in milliseconds: forks of a process that has imported torch, and done nothing else."""

import json
import os
import secrets
import select
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, NoReturn, Self

THREADS = ("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS")
# Names a running one, with @ for the NUL of its address. The tests thus import torch once for many commands.
SHARED = "DIFFTEST_FORK_SERVER"
# OpenMP's idle threads spin by default. With one core busy elsewhere, that made a shrink nine times slower.
_PATIENT = {"OMP_WAIT_POLICY": "passive"}


def boot(
    descriptors: Sequence[int], log: IO[bytes] | int, environment: Mapping[str, str]
) -> subprocess.Popen[bytes]:
    """Start boot.py. The same sys.path gives the child the same difftest, and the same kernels, as ours."""
    script, path = Path(__file__).with_name("boot.py"), json.dumps(list(map(str, sys.path)))
    return subprocess.Popen(
        [sys.executable, "-P", "-u", script, path, *map(str, descriptors)],
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        pass_fds=descriptors,
        env=_PATIENT | {**os.environ, **environment},
        start_new_session=True,
    )


class Fork:
    """As much of Popen as a supervisor needs. The pipe brings the process's id, and later its status."""

    def __init__(self, news: int, patience: float) -> None:
        self._news = open(news, "rb", buffering=0)  # noqa: SIM115
        self._code: int | None = None
        if not (line := self._line(patience)):
            raise ChildProcessError("the fork_server did not answer")
        self.pid = int(line)

    def _line(self, seconds: float) -> bytes | None:
        poll = select.poll()
        poll.register(self._news, select.POLLIN)
        return self._news.readline() if poll.poll(min(seconds * 1000, 2**30)) else None

    def poll(self, seconds: float = 0) -> int | None:
        if self._code is None and (line := self._line(seconds)) is not None:
            self._code = int(line or -signal.SIGKILL)
            self._news.close()
        return self._code

    def wait(self, timeout: float) -> int:
        if (code := self.poll(timeout)) is None:
            raise subprocess.TimeoutExpired("a worker", timeout)
        return code


class ForkServer:
    """It never loads a kernel or starts CUDA, so each fork is as clean as a new interpreter.

    This user's other processes can order forks too, at its address.
    """

    _process: subprocess.Popen[bytes] | None = None

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        if environment is None:  # Each fork will get its own number of threads.
            environment = {key: os.environ.get(key, "1") for key in THREADS}
        self.address = f"\0difftest-{secrets.token_hex(16)}"  # An abstract one leaves no file behind.
        self._orders, theirs = socket.socketpair()
        with theirs, socket.socket(socket.AF_UNIX) as door:
            door.bind(self.address)
            door.listen(socket.SOMAXCONN)
            self._process = boot([theirs.fileno(), door.fileno()], subprocess.DEVNULL, environment)

    @classmethod
    def at(cls, address: str) -> Self | None:
        """Another process's fork_server, if there is one."""
        orders = socket.socket(socket.AF_UNIX)
        with suppress(OSError):
            if address and orders.connect_ex(address) == 0 and _is_this_user(orders):
                fork_server = cls.__new__(cls)
                fork_server.address, fork_server._orders = address, orders
                return fork_server
        orders.close()
        return None

    @classmethod
    def start(cls, environment: Mapping[str, str] | None = None) -> Self:
        """A new one, unless a parent process shares its own."""
        return cls.at(os.environ.get(SHARED, "").replace("@", "\0", 1)) or cls(environment)

    def fork(
        self, descriptors: Sequence[int], log: IO[bytes], patience: float, environment: Mapping[str, str]
    ) -> Fork | None:
        """None if the fork_server has died. A worker that is started the slow way then shows why."""
        news, theirs = os.pipe()
        try:
            try:
                with tempfile.TemporaryFile("w+") as setting:
                    json.dump([{**os.environ, **environment}, list(map(str, sys.path)), os.getcwd()], setting)
                    setting.seek(0)
                    sent = [theirs, log.fileno(), setting.fileno(), *descriptors]
                    socket.send_fds(self._orders, [b"."], sent)
            finally:
                os.close(theirs)
        except OSError:
            os.close(news)
            return None
        try:
            return Fork(news, patience)
        except ChildProcessError:
            self.close()
            return None

    def close(self) -> None:
        self._orders.close()
        if self._process:
            self._process.kill()
            self._process.wait()


def _is_this_user(peer: socket.socket) -> bool:
    _, user, _ = struct.unpack("iII", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == os.geteuid())


def serve_forks(owner: int, door: int, work: Callable[..., None]) -> None:
    """The fork_server's own loop. It ends when its owner does."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    lines = {each: socket.socket(fileno=each) for each in (owner, door)}
    poll = select.poll()
    for each in lines:
        poll.register(each, select.POLLIN)
    while owner in lines:
        ready = poll.poll()[0][0]
        if ready == door:
            guest = lines[door].accept()[0]
            if _is_this_user(guest):
                lines[guest.fileno()] = guest
                poll.register(guest, select.POLLIN)
            else:
                guest.close()
        elif descriptors := _order(lines[ready]):
            if os.fork() == 0:
                for line in lines.values():
                    line.close()
                _keep(work, *descriptors)
            for each in descriptors:
                os.close(each)
        else:
            poll.unregister(ready)
            lines.pop(ready).close()


def _order(line: socket.socket) -> list[int]:
    """Empty once the other end has gone."""
    try:
        return socket.recv_fds(line, 1, 8)[1]
    except ConnectionError:
        return []


def _keep(work: Callable[..., None], news: int, log: int, setting: int, *pipes: int) -> NoReturn:
    """Be one worker's parent, since only a parent learns how a process died."""
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if (pid := os.fork()) == 0:
            os.setsid()
            os.write(news, b"%d\n" % os.getpid())
            os.dup2(log, 1)
            os.dup2(log, 2)
            os.close(news)
            os.close(log)
            with open(setting) as file:
                _become(*json.load(file))
            work(*pipes)
        else:
            for each in (log, setting, *pipes):
                os.close(each)
            os.write(news, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)


def _become(environment: dict[str, str], path: list[str], folder: str) -> None:
    """What a new process would be. CUDA has yet to read its variables, but OpenMP has read its own."""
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
