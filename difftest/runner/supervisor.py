"""Runs cases in workers, so that whatever a kernel does costs one result and no more."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from typing import Any

from ..results.records import FAILING, Result
from ..spec.case import Case
from .discovery import Subject
from .fork_server import ForkServer
from .process import Limits, WorkerLost, Workers
from .sharing import DeviceLock


class Supervisor:
    """`lock` is given when other workers share the GPU."""

    def __init__(
        self,
        device: str,
        limits: Limits,
        environment: Mapping[str, str],
        lock: DeviceLock | None = None,
        delay_seed: int = 0,
        fork_server: ForkServer | None = None,
    ) -> None:
        self.device, self.limits, self._lock, self._delay_seed = device, limits, lock, delay_seed
        self.workers = Workers(limits, environment, fork_server)
        self._workers = self.workers.started

    def run(self, case: Case, subjects: Sequence[Subject], emit: Callable[[Result], None]) -> None:
        """Emit one result for each subject, as soon as it is known."""
        doubted = []
        with self._hold(alone=False):
            for subject in subjects:
                result, crowded = self._attempt(case, subject)
                if crowded and self._lock:
                    doubted.append((subject, result))
                else:
                    emit(result)
            self.rest()
        for subject, first in doubted:
            with self._hold(alone=True):
                result, _ = self._attempt(case, subject)
                self.rest()
            result.notes.append(f"rerun with the GPU to itself, after: {first.diagnosis.splitlines()[0]}")
            emit(result)

    def time(self, case: Case, subject: Subject) -> dict[str, Any] | Result:
        """One round of timings, or the failure that ended it. `rest` frees the inputs."""
        reply = self._ask("time", case, subject)
        if isinstance(reply, WorkerLost):
            return Result.of(case.id, subject.info.name, reply.status, reply.failure, output=reply.output)
        if reply.get("restart"):
            self._workers[subject.spec.process].close()
        return Result.from_json(reply["result"]) if "result" in reply else reply

    @property
    def longest_call(self) -> float:
        """In the current workers, of the calls that returned, without their compiling."""
        return max((worker.longest_call for worker in self._workers.values()), default=0.0)

    def close(self) -> None:
        self.workers.close()

    def _hold(self, *, alone: bool) -> AbstractContextManager[None]:
        return self._lock.hold(alone=alone) if self._lock else nullcontext()

    def rest(self) -> None:
        for worker in self._workers.values():
            if not worker.closed:
                with suppress(WorkerLost):
                    worker.ask("rest")

    def _ask(self, method: str, case: Case, subject: Subject) -> dict[str, Any] | WorkerLost:
        self.workers.limits = self.limits
        info, worker = subject.info, self.workers[subject.spec.process]
        try:
            return worker.ask(
                method,
                case=case.id,
                name=info.name,
                device=self.device,
                delay_seed=self._delay_seed,
                **subject.source,
            )
        except WorkerLost as lost:
            return lost

    def _attempt(self, case: Case, subject: Subject, retry: bool = True) -> tuple[Result, bool]:
        """The result, and whether a crowded GPU could explain it."""
        info = subject.info
        if info.unavailable:
            return Result(case.id, info.name, "unavailable", reason=info.unavailable), False
        started = time.monotonic()
        reply, worker = self._ask("run", case, subject), self._workers[subject.spec.process]
        if isinstance(reply, WorkerLost):
            lost = reply
            innocent = lost.stage == "prepare"
            if innocent and retry and lost.status == "crash":
                return self._start_afresh(case, subject, str(lost))
            failure = replace(lost.failure, during="before the kernel was called, " * innocent)
            result = Result.of(
                case.id, info.name, lost.status, failure, output=lost.output, process=worker.name
            )
            return result, lost.status == "timeout"
        result = Result.from_json(reply["result"])
        result.process = worker.name
        if result.status in FAILING:
            result.output = worker.output()
        if reply.get("restart"):
            worker.close()
            if retry and reply["stage"] == "prepare":
                return self._start_afresh(case, subject, result.diagnosis)
        if result.status != "unsupported":
            result.seconds = round(time.monotonic() - started, 4)
        return result, reply.get("out_of_memory", False)

    def _start_afresh(self, case: Case, subject: Subject, cause: str) -> tuple[Result, bool]:
        """The worker failed before this kernel ran, so the damage is from an earlier call or from outside."""
        result, crowded = self._attempt(case, subject, retry=False)
        result.notes.append(f"a new worker was started, because before the kernel was called: {cause}")
        return result, crowded
