"""Fresh workers in milliseconds: forks of a process that has imported torch, and done nothing else."""

import json
import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, NoReturn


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
        env={**os.environ, **environment},
        start_new_session=True,
    )


class Fork:
    """As much of Popen as a supervisor needs. The pipe brings the process's id, and later its status."""

    def __init__(self, news: int, patience: float) -> None:
        self._news = open(news, "rb", buffering=0)  # noqa: SIM115
        self._code: int | None = None
        if not (line := self._line(patience)):
            raise ChildProcessError("the nursery did not answer")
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


class Nursery:
    """It never loads a kernel or starts CUDA, so each fork is as clean as a new interpreter."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._orders, theirs = socket.socketpair()
        with theirs:
            self._process = boot([theirs.fileno()], subprocess.DEVNULL, environment)

    def fork(self, descriptors: Sequence[int], log: IO[bytes], patience: float) -> Fork | None:
        """None if the nursery has died. A worker that is started the slow way then shows why."""
        news, theirs = os.pipe()
        try:
            try:
                socket.send_fds(self._orders, [b"."], [theirs, log.fileno(), *descriptors])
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
        self._process.kill()
        self._process.wait()


def breed(descriptor: int, work: Callable[..., None]) -> None:
    """The nursery's own loop. It ends when its owner does."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=descriptor) as orders:
        while descriptors := socket.recv_fds(orders, 1, 8)[1]:
            if os.fork() == 0:
                orders.close()
                _keep(work, *descriptors)
            for each in descriptors:
                os.close(each)


def _keep(work: Callable[..., None], news: int, log: int, *pipes: int) -> NoReturn:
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
            _reseed()
            work(*pipes)
        else:
            for each in (log, *pipes):
                os.close(each)
            os.write(news, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)


def _reseed() -> None:
    """Otherwise every fork would draw the same random numbers, as no two new processes do."""
    sys.modules["torch"].default_generator.seed()
    if random := sys.modules.get("numpy.random"):
        random.seed()
