"""The worker's side of the protocol: JSON lines on a pipe of their own, where no print can reach."""

import json
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any, BinaryIO

from ..adapter import facts

# A stack that passes through one of these is compiling, or importing.
_COMPILERS = (
    "/cutlass/base_dsl/",
    "/triton/compiler/",
    "/triton/runtime/build.py",
    "/triton/runtime/autotuner.py",
    "/torch/_dynamo/convert_frame.py",
    "/torch/utils/cpp_extension.py",
    "<frozen importlib",
)
_FRAMEWORK = str(Path(__file__).parents[1]) + "/"
_PULSE_SECONDS = 0.1


class Monitor:
    """Tells the supervisor which stage the worker is in, and so which clock runs and whom to blame.

    Without a pipe it only keeps the stage. `interactive` means that a user's terminal is attached.
    """

    def __init__(self, pipe: BinaryIO | None = None, interactive: bool = False) -> None:
        self._pipe, self._lock, self.interactive = pipe, threading.RLock(), interactive
        self.stage = "idle"
        self._has_ended: Callable[[], bool] | None = None
        if pipe:
            threading.Thread(target=self._pulse, args=(threading.get_ident(),), daemon=True).start()

    def enter(self, stage: str) -> None:
        """The stages are "prepare", then "kernel" for each call, then "judge"."""
        with self._lock:
            self.stage, self._has_ended = stage, None
            self._send({"stage": stage})

    def judge_while_running(self, has_ended: Callable[[], bool]) -> None:
        """Enter "judge". The kernel's clock runs on until its work on the GPU has ended."""
        with self._lock:
            self.stage, self._has_ended = "judge", has_ended

    def reply(self, reply: dict[str, Any]) -> None:
        with self._lock:
            self.stage, self._has_ended = "idle", None
            self._send({"reply": reply})

    def _send(self, message: dict[str, Any]) -> None:
        if self._pipe:
            self._pipe.write(json.dumps(message).encode() + b"\n")
            self._pipe.flush()

    def _pulse(self, thread: int) -> None:
        while True:
            time.sleep(_PULSE_SECONDS)
            with self._lock:
                if self._has_ended and self._has_ended():
                    self.enter("judge")
                if self.stage == "kernel" or self.interactive:
                    stack = list(_stack(sys._current_frames().get(thread)))
                    if self.interactive and any(file.endswith("/bdb.py") for file, _ in stack):
                        self._send({"debugging": True})
                    elif self.stage == "kernel":
                        self._send(_observe(stack))


def _stack(frame: FrameType | None) -> Iterator[tuple[str, int]]:
    while frame is not None:
        yield frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back


def _observe(stack: list[tuple[str, int]]) -> dict[str, Any]:
    compiling = facts.current.compiling > 0 or any(mark in file for file, _ in stack for mark in _COMPILERS)
    theirs = (
        f"{Path(file).name}, line {line}"
        for file, line in stack
        if not file.startswith(_FRAMEWORK) and "/torch/" not in file and file[0] != "<"
    )
    return {"compiling": compiling, "where": next(theirs, "")}
