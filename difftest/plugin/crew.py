"""The controller's side of xdist's workers: how many there are, where each sits, and what each has found."""

import json
import os
import threading
from collections.abc import Callable
from dataclasses import asdict
from functools import cached_property
from typing import Any

import psutil
import pytest

from ..results.records import Result
from ..worker.sharing import usable_cores, worker_count
from .plan import Plan
from .station import Seat, free_gpu_bytes

WORKER_INPUT = "difftest_plan"
# A worker takes seconds to start, which fewer cases than this do not repay.
_CASES_FOR_A_WORKER = 4


class Line:
    """What one worker sends. Its results are held back until its survey has been accepted."""

    def __init__(self, store: Callable[[Result], None], lock: threading.Lock) -> None:
        self._store, self._lock = store, lock
        self._held: list[str] = []
        self.is_open = False
        self.error: Exception | None = None

    def receive(self, text: str) -> None:
        """execnet calls this in a thread of its own."""
        with self._lock:
            if self.is_open:
                self._pass_on(text)
            else:
                self._held.append(text)

    @property
    def survey(self) -> dict[str, Any]:
        if not self._held:
            return {"usage": "it did not load difftest's pytest plugin."}
        return dict(json.loads(self._held[0]))

    def open(self) -> None:
        with self._lock:
            for text in self._held[1:]:
                self._pass_on(text)
            self.is_open = True

    def _pass_on(self, text: str) -> None:
        try:
            self._store(Result.from_json(json.loads(text)))
        except Exception as error:  # Such as a full disk. The main thread raises it.
            self.error = error


class Crew:
    def __init__(
        self, config: pytest.Config, plan: Plan, nursery: str, store: Callable[[Result], None]
    ) -> None:
        self._config, self._plan, self._nursery = config, plan, nursery
        self._specs: list[Any] = []
        self._store, self._lock = store, threading.Lock()
        self.lines: dict[Any, Line] = {}

    @cached_property
    def _gpu_free(self) -> list[int]:
        return free_gpu_bytes(self._plan)

    @cached_property
    def _plan_text(self) -> str:
        """Taken before any survey, so that a worker that joins late gets the same."""
        return json.dumps(self._plan.to_json())

    def hang_up(self) -> None:
        """Take no more results. After an interruption, workers may still be sending them."""
        with self._lock:
            for line in self.lines.values():
                line.is_open = False

    def own_seat(self) -> Seat:
        return Seat(gpu_free=self._gpu_free)

    def name(self, node: Any) -> str:
        """For messages. Empty for a worker that has this process's machine and settings."""
        spec = node.gateway.spec
        if _is_plain(spec):
            return ""
        place = spec.ssh or spec.socket or spec.via
        return f"worker {node.gateway.id}" + (f" ({place})" if place else "")

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_xdist_auto_num_workers(self) -> int | None:
        if "PYTEST_XDIST_AUTO_NUM_WORKERS" in os.environ:
            return None
        count = worker_count(usable_cores(), psutil.virtual_memory().available, self._gpu_free)
        if not (self._config.args or self._plan.draws):
            count = min(count, len(self._plan.run.cases) // _CASES_FOR_A_WORKER)
        return count if count > 1 else 0

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self, specs: list[Any]) -> None:
        self._specs = list(specs)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        channel, line = node.gateway.newchannel(), Line(self._store, self._lock)
        self.lines[node] = line
        channel.setcallback(line.receive)
        node.workerinput[WORKER_INPUT] = self._plan_text, asdict(self._seat(node.gateway.spec)), channel

    def _seat(self, spec: Any) -> Seat:
        """A worker that replaces another has the same spec, and so takes its seat."""
        neighbours = [other for other in self._specs if _host(other) == _host(spec)]
        index = next((i for i, other in enumerate(neighbours) if other is spec), 0)
        seat = Seat(index, max(1, len(neighbours)))
        if _is_plain(spec):
            seat.gpu_free, seat.nursery = self._gpu_free, self._nursery
        return seat


def _is_plain(spec: Any) -> bool:
    return spec.popen and not (spec.via or spec.python or spec.chdir or spec.env or spec.nice)


def _host(spec: Any) -> tuple[object, ...]:
    return spec.via, spec.ssh, spec.vagrant_ssh, spec.socket and spec.socket.rpartition(":")[0]
