"""The controller's side of xdist's workers: their number, their slots, and their messages."""

import json
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from typing import Any

import psutil
import pytest

from ..results.records import Result
from ..runner import gpus
from ..runner.build_ahead import may_build_ahead
from ..runner.fork_server import ForkServer
from ..runner.plan import Done, Plan
from ..runner.sharing import WorkerSlot, usable_cores, worker_count
from . import remote_files
from .options import hide_paths
from .timed_cases import TimedCases

WORKER_INPUT = "difftest_plan"
STOP = "stop"
# A worker takes seconds to start, which fewer cases than this do not repay.
_CASES_FOR_A_WORKER = 4
_SHARE_OF_BUILDERS = 3 / 8


class Inbox:
    """What one worker sends. Its results are held back until its discovery has been accepted."""

    def __init__(self, store: Callable[[Result], None], lock: threading.Lock) -> None:
        self._store, self._lock = store, lock
        self.held: list[str] = []
        self.last_case: list[Result] = []  # the results so far of the latest case
        self.is_open = False
        self.error: Exception | None = None

    def receive(self, text: str) -> None:
        """execnet calls this in a thread of its own."""
        with self._lock:
            if self.is_open:
                self._pass_on(text)
            else:
                self.held.append(text)

    @property
    def discovery(self) -> dict[str, Any]:
        return (
            json.loads(self.held[0]) if self.held else {"usage": "it did not load difftest's pytest plugin."}
        )

    def open(self) -> None:
        with self._lock:
            for text in self.held[1:]:
                self._pass_on(text)
            self.is_open = True

    def _pass_on(self, text: str) -> None:
        try:
            self._store(result := Result.from_json(json.loads(text)))
            self.last_case = [*(each for each in self.last_case if each.case == result.case), result]
        except Exception as error:  # Such as a full disk. The main thread raises it.
            self.error = error


class XdistWorkers:
    def __init__(
        self,
        config: pytest.Config,
        plan: Plan,
        fork_server: ForkServer,
        store: Callable[[Result], None],
        timed_cases: TimedCases | None,
    ) -> None:
        self._config, self._plan, self._fork_server = config, plan, fork_server
        self._timed_cases = timed_cases
        self._specs: list[Any] = []
        self._store, self._lock = store, threading.Lock()
        self.inboxes: dict[Any, Inbox] = {}
        self._channels: list[Any] = []
        self._done: Done = {}

    @cached_property
    def _gpu_free(self) -> list[int]:
        return [] if self._plan.run.device == "cpu" else gpus.free_bytes()

    @cached_property
    def _plan_text(self) -> str:
        """Taken before any discovery, so that a worker that joins late gets the same."""
        return self._plan.for_workers()

    @cached_property
    def _kernel_files(self) -> dict[str, Any]:
        return remote_files.pack(self._plan.specs)

    def tell_done(self, done: Done) -> None:
        """So that no worker runs these again. It arrives before any case that is scheduled after it."""
        self._done |= done
        self._tell(done)

    def tell_to_stop(self) -> None:
        """xdist would let each worker finish all the cases that it was given, which may be thousands."""
        self._tell(STOP)

    def _tell(self, news: Done | str) -> None:
        for channel in self._channels:
            with suppress(OSError):
                channel.send(news)

    def stop_receiving(self) -> None:
        """Take no more results. After an interruption, workers may still be sending them."""
        with self._lock:
            for inbox in self.inboxes.values():
                inbox.is_open = False

    def own_slot(self) -> WorkerSlot:
        return WorkerSlot(gpu_free=self._gpu_free)

    def name(self, node: Any) -> str:
        """For messages. Empty for a worker that has this process's machine and settings."""
        spec = node.gateway.spec
        if _is_local(spec):
            return ""
        place = spec.ssh or spec.socket or spec.via
        return f"worker {node.gateway.id}" + (f" ({place})" if place else "")

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_xdist_auto_num_workers(self) -> int | None:
        if "PYTEST_XDIST_AUTO_NUM_WORKERS" in os.environ:
            return None
        cores = usable_cores()
        if self._gpu_free and may_build_ahead(self._plan.specs):
            cores -= int(cores * _SHARE_OF_BUILDERS)
        count = worker_count(cores, psutil.virtual_memory().available, self._gpu_free)
        if not (self._config.args or self._plan.draws):
            count = min(count, len(self._plan.run.cases) // _CASES_FOR_A_WORKER)
        return count if count > 1 else 0

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self, specs: list[Any]) -> None:
        self._specs = list(specs)
        if not any(map(_is_local, specs)):
            self._fork_server.close()
        if not all(map(_is_local, specs)):
            hide_paths(self._config)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        channel, inbox = node.gateway.newchannel(), Inbox(self._store, self._lock)
        self.inboxes[node] = inbox
        channel.setcallback(inbox.receive)
        self._channels.append(channel)
        slot = asdict(self._slot(node.gateway.spec))
        given = node.workerinput[WORKER_INPUT] = {"plan": self._plan_text, "slot": slot, "channel": channel}
        given["done"] = self._done
        if self._timed_cases:
            given["timed_cases"] = node.gateway.newchannel()
            self._timed_cases.serve(node, given["timed_cases"])
        if not _is_local(node.gateway.spec):
            given |= {"kernel_files": self._kernel_files, "captures": node.gateway.newchannel()}
            remote_files.serve_captures(given["captures"])

    def _slot(self, spec: Any) -> WorkerSlot:
        """A worker that replaces another has the same spec, and so takes its slot."""
        neighbours = [other for other in self._specs if _host(other) == _host(spec)]
        index = next((i for i, other in enumerate(neighbours) if other is spec), 0)
        slot = WorkerSlot(index, max(1, len(neighbours)))
        if _is_local(spec):
            slot.gpu_free, slot.fork_server = self._gpu_free, self._fork_server.address
        return slot


def _is_local(spec: Any) -> bool:
    return spec.popen and not (spec.via or spec.python or spec.chdir or spec.env or spec.nice)


def _host(spec: Any) -> tuple[object, ...]:
    return spec.via, spec.ssh, spec.vagrant_ssh, spec.socket and spec.socket.rpartition(":")[0]
