"""Runs cases in workers, so that whatever a kernel does costs one result and no more."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from .. import cache
from ..results.records import FAILING, Result
from ..spec.case import Case
from .discovery import Subject
from .plan import Plan
from .process import WorkerLost, Workers
from .sharing import DeviceLock

_LONGEST_STEM = 200  # characters, which leaves room in a file's name


class Supervisor:
    """Sends cases to workers, and replaces those that die. `lock` is given when others share the GPU."""

    def __init__(self, workers: Workers, plan: Plan, lock: DeviceLock | None = None) -> None:
        self.workers, self._workers, self._plan, self._lock = workers, workers.started, plan, lock

    def run(self, case: Case, subjects: Sequence[Subject], emit: Callable[[Result], None]) -> None:
        """Emit one result for each subject, as soon as it is known."""
        to_rerun = []
        with self._hold(alone=False):
            for subject in subjects:
                result, maybe_contention = self._attempt(case, subject)
                if maybe_contention and self._lock:
                    to_rerun.append((subject, result))
                else:
                    emit(result)
            self.release_inputs()
        for subject, first in to_rerun:
            with self._hold(alone=True):
                result, _ = self._attempt(case, subject)
                self.release_inputs()
            result.notes.append(f"rerun with the GPU to itself, after: {first.diagnosis.splitlines()[0]}")
            emit(result)

    def time(self, case: Case, subject: Subject) -> dict[str, Any] | Result:
        """One round of timings, or the failure that ended it. `release_inputs` frees the inputs."""
        reply = self._ask("time", case, subject)
        if isinstance(reply, WorkerLost):
            return Result.of(case.id, subject.info.name, reply.status, reply.failure, output=reply.output)
        if reply.get("restart"):
            self._workers[subject.spec.process].close()
        return Result.from_json(reply["result"]) if "result" in reply else reply

    def _hold(self, *, alone: bool) -> AbstractContextManager[None]:
        return self._lock.hold(alone=alone) if self._lock else nullcontext()

    def release_inputs(self) -> None:
        for worker in self._workers.values():
            if not worker.closed:
                with suppress(WorkerLost):
                    worker.ask("release_inputs")

    def _ask(self, method: str, case: Case, subject: Subject, **more: Any) -> dict[str, Any] | WorkerLost:
        run, worker = self._plan.run, self.workers[subject.spec.process]
        more |= {"name": subject.info.name, "device": run.device, "delay_seed": run.delay_seed}
        try:
            return worker.ask(method, case=case.id, **subject.source, **more)
        except WorkerLost as lost:
            return lost

    def _attempt(self, case: Case, subject: Subject, retry: bool = True) -> tuple[Result, bool]:
        """The result, and whether other workers on the GPU could explain it."""
        info = subject.info
        if info.unavailable:
            return Result(case.id, info.name, "unavailable", reason=info.unavailable), False
        started = time.monotonic()
        reply = self._ask("run", case, subject, save_to=self._tensors_file(case, info.name))
        worker = self._workers[subject.spec.process]
        if isinstance(reply, WorkerLost):
            lost = reply
            before_call = lost.stage == "prepare"
            if before_call and retry and lost.status == "crash":
                return self._retry_in_new_worker(case, subject, str(lost))
            failure = replace(lost.failure, during="before the kernel was called, " * before_call)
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
                return self._retry_in_new_worker(case, subject, result.diagnosis)
        if result.status != "unsupported":
            result.seconds = round(time.monotonic() - started, 4)
        return result, reply.get("out_of_memory", False)

    def _tensors_file(self, case: Case, name: str) -> str | None:
        if self._plan.tensors_folder is None:
            return None
        stem = quote(f"{name}-{case.id}", safe="+")
        stem = stem if len(stem) <= _LONGEST_STEM else f"{stem[: _LONGEST_STEM - 33]}-{cache.key(stem)}"
        return f"{self._plan.tensors_folder}/{stem}.safetensors"

    def _retry_in_new_worker(self, case: Case, subject: Subject, cause: str) -> tuple[Result, bool]:
        """The worker failed before this kernel ran, so the damage is from an earlier call or from outside."""
        result, maybe_contention = self._attempt(case, subject, retry=False)
        result.notes.append(f"a new worker was started, because before the kernel was called: {cause}")
        return result, maybe_contention
