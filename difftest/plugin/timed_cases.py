"""Hands out the cases of a run under `--for`, one at a time, until the time is up.

pytest collects before it runs, and these cases have no end. So each worker collects one placeholder
item, and asks the controller for cases in its place. The controller has the only sequence and the only
clock, so the cases that ran are the start of the sequence however fast each worker is.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

NextCase = Callable[[], str | None]  # the next case's id, or None to stop


class TimedCases:
    def __init__(self, sequence: Iterable[str], seconds: float) -> None:
        self._sequence, self._seconds = sequence, seconds
        self._remaining = iter(sequence)
        self._lock = threading.Lock()  # xdist listens to each worker in a thread of its own.
        self._deadline: float | None = None
        self._count = 0
        self._stopped = False
        self._running: dict[object, str | None] = {}  # by worker
        self._to_rerun: list[str] = []
        self._lost: Counter[str] = Counter()
        self.time_is_up = False

    def next_case(self) -> str | None:
        """The next case's id, or None to stop. The clock starts with the first, after any slow start."""
        with self._lock:
            if self._to_rerun and (self.time_is_up or not self._stopped):
                return self._to_rerun.pop()
            if self._stopped:
                return None
            case_id, now = next(self._remaining, None), time.monotonic()
            if self._deadline is None:
                self._deadline = now + self._seconds
            elif now >= self._deadline:
                self._stopped = self.time_is_up = True
                return None
            self._count += 1
            return case_id

    @property
    def seconds_left(self) -> float:
        return self._seconds if self._deadline is None else max(0.0, self._deadline - time.monotonic())

    def keep_only_one(self) -> None:
        self._remaining = islice(self._remaining, 1)

    def stop(self) -> None:
        self._stopped = True

    def started(self) -> Iterable[str]:
        return islice(self._sequence, self._count)

    def serve(self, worker: object, channel: Any) -> None:
        """Answer an xdist worker on this channel."""

        def answer(_: None) -> None:
            self._running[worker] = case_id = self.next_case()
            channel.send(case_id)

        channel.setcallback(answer)

    def take_back(self, worker: object) -> None:
        """Give a lost worker's case to the next that asks, unless one was lost on it before."""
        with self._lock:
            if case_id := self._running.pop(worker, None):
                self._lost[case_id] += 1
                if self._lost[case_id] == 1:
                    self._to_rerun.append(case_id)

    @property
    def cut_short(self) -> bool:
        """Whether the run ended before its time, or left a lost worker's case unfinished."""
        return not self.time_is_up or bool(self._to_rerun) or any(n > 1 for n in self._lost.values())


def request_case(channel: Any) -> str | None:
    """Ask the controller for the next case, from an xdist worker."""
    try:
        channel.send(None)
        return channel.receive()
    except (EOFError, OSError):  # The controller is gone.
        return None
