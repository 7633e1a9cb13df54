"""Running a sequence of calls in one supervised process."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from ...adapter.registry import Spec
from ...errors import UsageError
from ...results.records import Result
from ...runner.plan import Plan
from ...runner.process import Limits, WorkerLost, Workers
from ...runner.runner import Runner
from ...spec.case import Case
from ...text import last_line


class Step(NamedTuple):
    impl: str
    case: Case


Steps = tuple[Step, ...]  # the earlier calls, and then the one that fails


class StepRunner:
    def __init__(
        self,
        spec: Spec,
        device: str | None,
        limits: Limits,
        delay_seed: int,
        compile_only: bool,
        strict_hazards: bool = False,
    ) -> None:
        self.limits, self.delay_seed, self.strict_hazards = limits, delay_seed, strict_hazards
        self.runs = 0
        self.longest_call = 0.0  # seconds in a kernel that returned
        self.longest_run = 0.0  # the same, with loading, compiling and judging
        self.plan = plan = Plan.of(
            [spec],
            device,
            limits,
            compile_only=compile_only,
            delay_seed=delay_seed,
            strict_hazards=strict_hazards or None,
        )
        # A known failure can be shrunk too, so its own status is wanted.
        self._runner = Runner(plan, excuses_known_failures=False)
        if (count := len(plan.subjects)) > 1:
            self._runner.close()
            raise UsageError(f"--impl {spec.argument} stands for {count} implementations. Name one.")
        self._runner.restart()
        self.device, self.environment, self.subject = plan.run.device, plan.run.environment, plan.subjects[0]
        self.subjects = {self.subject.info.name: self.subject}

    def admit(self, specs: Mapping[str, Spec]) -> None:
        """Add the other implementations of a history to `subjects`, if they can run here."""
        process = self.subject.spec.process
        wanted = [replace(spec, name=name, named=False, process=process) for name, spec in specs.items()]
        plan = Plan.of(wanted, self.device, self.limits, compile_only=self.plan.run.compile_only)
        Runner(plan, self._runner.fork_server).close()
        self.subjects |= {each.info.name: each for each in plan.subjects if not each.info.unavailable}

    def run(self, steps: Steps, *, fresh: bool, timeout: float) -> Result:
        """The last step's result. Unless `fresh`, the process may have served earlier runs."""
        self.runs += 1
        if fresh:
            self._runner.restart()
        workers = self._runner.workers
        workers.limits = replace(self.limits, run=timeout)
        results: list[Result] = []
        for step in steps:
            self._runner.run(step.case, [self.subjects[step.impl]], results.append)
            self.longest_call = max([self.longest_call, *(w.longest_call for w in workers.started.values())])
            self.longest_run = max(self.longest_run, results[-1].seconds or 0)
            if results[-1].process != results[0].process:
                reason = "an earlier call ended the process"
                return Result(steps[-1].case.id, steps[-1].impl, "unsupported", reason=reason)
        return results[-1]

    def recipe(self, impl: str, case: Case, folder: str | None) -> list[dict[str, Any]]:
        """See runner/recipe.py."""
        self._runner.restart()
        spec = asdict(self.subjects[impl].spec)
        try:
            with closing(Workers(self.limits, {}, self._runner.fork_server)[""]) as worker:
                reply = worker.ask("recipe", spec=spec, case=case.id, device=self.device, folder=folder)
        except WorkerLost as lost:
            raise UsageError(f"{impl} no longer loads: {lost}. {last_line(lost.output)}") from None
        return reply["calls"]

    def close(self) -> None:
        self._runner.close()
