"""Takes `check_case` into supervised processes, for every command that runs kernels."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from ..results.known_failures import consult
from ..results.records import Result
from ..spec.case import Case
from . import gpus
from .discovery import Discovery, Subject, describe_machine, inspect_all
from .fork_server import ForkServer
from .plan import Plan
from .process import Workers
from .supervisor import Supervisor
from .worker_slot import WorkerSlot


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
    ) -> None:
        self.plan, self._environment = plan, dict(environment or {})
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
            self.workers, plan.specs, found.device, plan.run.compile_only, lenient=plan.lenient
        )
        return found

    def _start(self, slot: WorkerSlot, gpu_free: list[int]) -> Discovery:
        plan, (environment, lock) = self.plan, slot.share(gpu_free)
        environment |= self._environment
        self.workers = Workers(plan.limits, environment, self.fork_server, plan.interactive)
        self._stack.callback(self.workers.close)
        self._supervisor = Supervisor(self.workers, plan, lock)
        return describe_machine(self.workers, plan.run.device or None)

    def run(self, case: Case, subjects: Sequence[Subject], emit: Callable[[Result], None]) -> None:
        """Emit each subject's result, as soon as it is known."""
        modes = {subject.info.name: subject.info.mode for subject in subjects}
        self._supervisor.run(
            case, subjects, lambda result: emit(self._finish(case, result, modes[result.impl]))
        )

    def time(self, case: Case, subject: Subject) -> dict[str, Any] | Result:
        """One round of timings, or the failure that ended it. `release_inputs` frees the case's memory."""
        reply = self._supervisor.time(case, subject)
        return self._finish(case, reply, subject.info.mode) if isinstance(reply, Result) else reply

    def release_inputs(self) -> None:
        self._supervisor.release_inputs()

    def restart(self) -> None:
        """End the processes. The next case starts fresh ones."""
        self.workers.close()

    def close(self) -> None:
        self._stack.close()

    def _finish(self, case: Case, result: Result, mode: str) -> Result:
        result.mode = mode
        result = consult(self._known.get(result.impl, ()), case, result)
        if result.status == "known" and result.tensors:
            Path(result.tensors).unlink(missing_ok=True)
            result.tensors = ""
        return result
