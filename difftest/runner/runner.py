"""Runs cases in supervised workers, so that whatever a kernel does costs one result and no more."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

from .. import cache
from ..results.failures import Code
from ..results.known_failures import consult
from ..results.records import FAILING, Result
from ..spec.case import Case
from . import gpus
from .discovery import Discovery, Subject, describe_machine, inspect_all
from .fork_server import ForkServer
from .plan import Plan
from .process import Worker, WorkerLost, Workers
from .sharing import WorkerSlot

_LONGEST_STEM = 200  # characters, which leaves room in a file's name


class Runner:
    """Loads a plan's implementations, and completes the plan with what it finds. Close it after use.

    With a `slot`, it takes that share of a machine. Without, it has all cores and the first visible GPU.
    """

    def __init__(
        self,
        plan: Plan,
        fork_server: ForkServer | None = None,
        slot: WorkerSlot | None = None,
        environment: Mapping[str, str] | None = None,
        *,
        excuses_known_failures: bool = True,
        budgets_diagnosis: bool = False,
    ) -> None:
        self.plan, self._environment = plan, dict(environment or {})
        self._budgets_diagnosis = budgets_diagnosis
        self._waited_for: set[str] = set()  # Kernels that have crashed or hung get a wait after each call.
        with ExitStack() as self._stack:
            if plan.interactive:  # Only a process that starts here inherits the terminal.
                fork_server = None
            elif fork_server is None:
                fork_server = self._stack.enter_context(closing(ForkServer.start()))
            self.fork_server = fork_server
            self.discovery = self._discover(slot)
            plan.adopt(self.discovery)
            self._known = plan.known_failures() if excuses_known_failures else {}
            self._stack = self._stack.pop_all()

    def _discover(self, slot: WorkerSlot | None) -> Discovery:
        """In the processes that go on to run the cases, so that nothing is loaded twice."""
        plan, gpu_free = self.plan, list[int]()
        if slot and plan.run.device != "cpu":
            gpu_free = gpus.free_bytes() if slot.gpu_free is None else slot.gpu_free
        found = self._start(slot or WorkerSlot(), gpu_free)
        # The driver may see GPUs that this torch cannot use, or the reverse.
        if slot and bool(gpu_free) != bool(found.gpu_free):
            self.workers.close()
            found = self._start(slot, found.gpu_free)
        found.subjects = inspect_all(
            self.workers,
            plan.specs,
            found.device,
            plan.run.compile_only,
            lenient=plan.lenient,
            emulate=bool(plan.run.emulate),
        )
        return found

    def _start(self, slot: WorkerSlot, gpu_free: list[int]) -> Discovery:
        plan, (environment, self._lock) = self.plan, slot.share(gpu_free)
        self.workers = Workers(
            plan.limits, environment | self._environment, self.fork_server, plan.interactive
        )
        self._stack.callback(self.workers.close)
        return describe_machine(self.workers, plan.run.device or None)

    def run(self, case: Case, subjects: Sequence[Subject], emit: Callable[[Result], None]) -> None:
        """Emit each subject's result, as soon as it is known."""
        to_rerun = []
        with self._hold(alone=False):
            for subject in subjects:
                result, maybe_contention = self._attempt(case, subject)
                if maybe_contention and self._lock:
                    to_rerun.append((subject, result))
                else:
                    emit(self._finish(case, subject, result))
            self.release_inputs()
        for subject, first in to_rerun:
            with self._hold(alone=True):
                result, _ = self._attempt(case, subject)
                self.release_inputs()
            result.notes.append(f"rerun with the GPU to itself, after: {first.diagnosis.splitlines()[0]}")
            emit(self._finish(case, subject, result))

    def time(self, case: Case, subject: Subject) -> dict[str, Any] | Result:
        """One round of timings, or the failure that ended it. `release_inputs` frees the case's memory."""
        worker = self.workers[subject.spec.process]
        try:
            reply = self._ask(worker, "time", case, subject)
        except WorkerLost as lost:
            result = Result.of(case.id, subject.info.name, lost.status, lost.failure, output=lost.output)
            return self._finish(case, subject, result)
        if reply.get("restart"):
            worker.close()
        return self._finish(case, subject, Result.from_json(reply["result"])) if "result" in reply else reply

    def restart(self) -> None:
        """End the processes. The next case starts fresh ones."""
        self.workers.close()

    def close(self) -> None:
        self._stack.close()

    def _finish(self, case: Case, subject: Subject, result: Result) -> Result:
        result.mode = subject.info.mode
        result = consult(self._known.get(result.impl, ()), case, result)
        if result.status == "known" and result.tensors:
            Path(result.tensors).unlink(missing_ok=True)
            result.tensors = ""
        return result

    def _hold(self, *, alone: bool) -> AbstractContextManager[None]:
        return self._lock.hold(alone=alone) if self._lock else nullcontext()

    def release_inputs(self) -> None:
        for worker in self.workers.started.values():
            if not worker.closed:
                with suppress(WorkerLost):
                    worker.ask("release_inputs")

    def _ask(self, worker: Worker, method: str, case: Case, subject: Subject, **more: Any) -> dict[str, Any]:
        more |= {"name": subject.info.name, "device": self.plan.run.device}
        return worker.ask(method, case=case.id, delay_seed=self.plan.run.delay_seed, **subject.source, **more)

    def _attempt(self, case: Case, subject: Subject, retry: bool = True) -> tuple[Result, bool]:
        """The result, and whether other workers on the GPU could explain it."""
        info = subject.info
        if info.unavailable:
            return Result(case.id, info.name, "unavailable", reason=info.unavailable), False
        started, worker = time.monotonic(), self.workers[subject.spec.process]
        # With a lock, a timeout is run again, and then it is sure to be of one call.
        queued = bool(self._lock) and not (self.plan.interactive or info.name in self._waited_for)
        try:
            save_to, strict = self._tensors_file(case, info.name), bool(self.plan.run.strict_hazards)
            options = {"save_to": save_to, "strict_hazards": strict, "queued": queued}
            reply = self._ask(
                worker, "run", case, subject, full_search=self._searches(case, info.name), **options
            )
        except WorkerLost as lost:
            before_call = lost.stage == "prepare"
            if before_call and retry and lost.status == "crash":
                return self._retry_in_new_worker(case, subject, str(lost))
            failure = replace(lost.failure, during="before the kernel was called, " * before_call)
            result = Result.of(
                case.id, info.name, lost.status, failure, output=lost.output, process=worker.name
            )
            self._waited_for.add(info.name)
            # A compile does not wait for the GPU, and its rerun would stop every other worker for as long.
            return result, failure.code == Code.HUNG
        result = Result.from_json(reply["result"])
        result.process = worker.name
        if result.status in FAILING:
            result.output = worker.output()
        if reply.get("restart"):
            worker.close()
            if retry and reply["stage"] == "prepare":
                return self._retry_in_new_worker(case, subject, result.diagnosis)
            if reply["queued"] and result.status == "crash":
                # A stray write of the first call may be why the repeat crashed.
                self._waited_for.add(info.name)
                if (again := self._attempt(case, subject))[0].status in FAILING:
                    return again
        if result.status != "unsupported":
            result.seconds = round(time.monotonic() - started, 4)
        return result, reply.get("out_of_memory", False)

    def _searches(self, case: Case, name: str) -> bool:
        """Whether a failure gets a full diagnosis, as it must if a known failure's `match` will read it."""
        entries = self._known.get(name, ())
        return not self._budgets_diagnosis or any(entry.match and entry.when(case) for entry in entries)

    def _tensors_file(self, case: Case, name: str) -> str | None:
        if self.plan.tensors_folder is None:
            return None
        stem = quote(f"{name}-{case.id}", safe="+")
        stem = stem if len(stem) <= _LONGEST_STEM else f"{stem[: _LONGEST_STEM - 33]}-{cache.key(stem)}"
        return f"{self.plan.tensors_folder}/{stem}.safetensors"

    def _retry_in_new_worker(self, case: Case, subject: Subject, cause: str) -> tuple[Result, bool]:
        """The worker failed before this kernel ran, so the damage is from an earlier call or from outside."""
        result, maybe_contention = self._attempt(case, subject, retry=False)
        result.notes.append(f"a new worker was started, because before the kernel was called: {cause}")
        return result, maybe_contention
