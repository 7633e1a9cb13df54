"""Runs one kernel in a supervised worker, under any options of the decorator."""

import json
from dataclasses import dataclass, replace
from typing import Any

from ...adapter.interpreter import LABEL
from ...adapter.registry import Spec
from ...errors import UsageError
from ...results.failures import Code
from ...results.records import Result
from ...runner.discovery import Subject
from ...runner.plan import Plan
from ...runner.process import Limits, WorkerLost
from ...runner.runner import Runner
from ...spec.case import Case
from ...toolchain.modes import COMPILED, NEEDS_A_GPU

Options = dict[str, Any]  # keywords of the decorator
# Nobody raises these to refuse an input.
_MISTAKES = ("NameError", "UnboundLocalError", "ZeroDivisionError", "IndexError", "RecursionError")


def is_right(result: Result) -> bool:
    return result.status in ("pass", "inconclusive")


def is_refusal(result: Result) -> bool:
    """Whether the kernel skipped the case or raised. Wrong numbers, crashes and hangs are no refusals."""
    if result.status != "error":
        return result.status in ("unsupported", "unavailable")
    failure = result.failures[0]
    return failure.code == Code.EXCEPTION and not failure.during and failure.data["type"] not in _MISTAKES


@dataclass
class _Trial(Subject):
    details: bool = False

    @property
    def source(self) -> dict[str, Any]:
        return super().source | {"details": self.details}


class Trials:
    """Close it after use. `declared` has the values in the kernel's decorator, and `written` their source."""

    def __init__(self, spec: Spec, device: str | None, limits: Limits) -> None:
        self._runner = Runner(Plan.of([spec], device, limits), excuses_known_failures=False)
        self._results: dict[tuple[str, str, bool], Result] = {}
        try:
            self._subject = self._only_subject(spec.argument)
            spec = self._subject.spec
            decorator = self._runner.workers[spec.process].ask("declaration", spec=vars(spec))
        except BaseException as error:
            self.close()
            if isinstance(error, WorkerLost):
                raise UsageError(f"--impl {spec.argument}: while loading, {error}.") from None
            raise
        self.device, self.info = self._runner.plan.run.device, self._subject.info
        self.interpreted = (self.info.version or "").endswith(LABEL)
        self.declared: Options = decorator["values"]
        self.written: dict[str, str] = decorator["source"]

    def _only_subject(self, argument: str) -> Subject:
        subject, *more = self._runner.plan.subjects
        if more:
            raise UsageError(f"--impl {argument} stands for {len(more) + 1} implementations. Name one.")
        if reason := subject.info.unavailable or (subject.info.mode == COMPILED and NEEDS_A_GPU):
            raise UsageError(f"--impl {argument} cannot be tried here: {reason}.")
        return subject

    def run(
        self, case: Case, options: Options, *, diagnose: bool = False, device: str | None = None
    ) -> Result:
        """Without `diagnose`, which is most of a failure's cost, a `fail` has only its `ratios`."""
        device, overrides = device or self.device, json.dumps(options, sort_keys=True)
        name = f"{device} {overrides}"  # A worker loads an implementation once for each name.
        if (key := (case.id, name, diagnose)) not in self._results:
            spec, info = replace(self._subject.spec, overrides=overrides), replace(self.info, name=name)
            self._runner.plan.run.device = device
            trial = _Trial(spec, info, self._subject.files, details=diagnose)
            self._runner.run(case, [trial], lambda result: self._results.update({key: result}))
        return self._results[key]

    def restart(self) -> None:
        self._runner.restart()

    def close(self) -> None:
        self._runner.close()
