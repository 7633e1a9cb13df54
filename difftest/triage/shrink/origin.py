"""Where a search starts: a failure chosen from a stored run, and making it happen again."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ...adapter.registry import Spec, resolve
from ...errors import UsageError, suggest
from ...results.records import FAILING, Result, Run
from ...results.store import read_results, read_run
from ...spec.case import Case
from ...spec.files import at
from ...text import plural
from .runner import Step, StepRunner, Steps
from .same_failure import FailureSignature
from .search import Failure, Rate

_RUNS_BEFORE_HISTORY, _RUNS_WITH_HISTORY, _MOST_RUNS = 2, 3, 50


@dataclass
class Stored:
    run: Run
    result: Result
    spec: Spec
    earlier: list[Result]  # of the same process
    others: int  # failures that could have been chosen instead


def choose(folder: Path, case: Case | None, impl: str | None) -> Stored | None:
    """Returns the cheapest failure that matches. A known failure counts only if its case is named."""
    run, results = read_run(folder), read_results(folder)
    arguments = {info.name: info.argument for info in run.impls}
    if impl is not None:
        # A path may differ from the run's, so the name decides.
        names = [name for name, argument in arguments.items() if impl in (name, argument)]
        if names:
            arguments = {name: arguments[name] for name in names}
        elif ":" in impl and (name := _name_in(impl)) in arguments:
            arguments = {name: impl}
        else:
            raise UsageError(f"--impl {impl}: {folder} has no results for it. {suggest(impl, arguments)}")
    fitting = [r for r in results if r.impl in arguments and (case is None or r.case == case.id)]
    if case and not fitting:
        raise UsageError(f"{folder} has no result for {case.id}. To run it anyway, leave the folder out.")
    statuses = (*FAILING, "known") if case else FAILING
    if not (failures := [result for result in fitting if result.status in statuses]):
        return None
    result = min(failures, key=lambda each: (each.status == "known", _work(each.case)))
    before = results[: results.index(result)]
    # The kernel is rerun with no ledger, and must fail as it did before the ledger excused it.
    result = replace(result, status=result.known_as or ("fail" if result.failed_checks else result.status))
    earlier = [other for other in before if result.process and other.process == result.process]
    with at("shrink needs the working directory that the run had"):
        spec = replace(resolve([arguments[result.impl]])[0], name=result.impl)
    return Stored(run, result, spec, earlier, len(failures) - 1)


def _name_in(argument: str) -> str:
    spec = resolve([argument])[0]
    return spec.name or spec.argument.rpartition(":")[2]


def _work(case_id: str) -> tuple[bool, int]:
    case = Case.parse(case_id)
    products = case.batch * case.heads_q * case.seqlen_q * case.seqlen_k * case.head_dim
    return bool(case.far), products * case.repeats


def reproduce(
    runner: StepRunner, case: Case, stored: Stored | None, seconds: float, say: Callable[[str], None]
) -> tuple[Failure, Rate]:
    """Reruns the case until it fails, for about `seconds`. Returns the calls, their result and its rate."""
    alone: Steps = (Step(runner.subject.info.name, case),)
    expected = FailureSignature.of(stored.result) if stored and stored.result.status in FAILING else None
    seen: dict[Steps, list[Result]] = {}

    def attempt(steps: Steps) -> bool:
        result = runner.run(steps, fresh=True, timeout=runner.limits.run)
        seen.setdefault(steps, []).append(result)
        return result.status in FAILING and (
            expected is None or expected.resembles(FailureSignature.of(result))
        )

    def found(steps: Steps) -> tuple[Failure, Rate]:
        failures = [result for result in seen[steps] if result.status in FAILING]
        return Failure(steps, (failures or seen[steps])[-1]), Rate(len(failures), len(seen[steps]))

    for _ in range(_RUNS_BEFORE_HISTORY):
        if attempt(alone) or seen[alone][-1].status in ("unsupported", "unavailable", "compiled"):
            return found(alone)
    if stored and stored.earlier:
        calls = plural(len(stored.earlier), "earlier call")
        say(f"It does not fail that way in a fresh process. Replaying the {calls} of its worker.")
        steps = (*_history(runner, stored, say), *alone)
        if any(attempt(steps) for _ in range(_RUNS_WITH_HISTORY)):
            return found(steps)
    deadline = time.monotonic() + seconds
    while not found(alone)[1].hits and len(seen[alone]) < _MOST_RUNS and time.monotonic() < deadline:
        attempt(alone)
    return found(alone)


def _history(runner: StepRunner, stored: Stored, say: Callable[[str], None]) -> Steps:
    names, specs = {result.impl for result in stored.earlier} - runner.subjects.keys(), {}
    for info in stored.run.impls:
        if info.name in names:
            with suppress(UsageError):
                specs[info.name] = resolve([info.argument])[0]
    if specs:
        runner.admit(specs)
    if absent := names - runner.subjects.keys():
        say(f"The calls of {', '.join(sorted(absent))} are left out: it cannot be loaded here.")
    return tuple(Step(r.impl, Case.parse(r.case)) for r in stored.earlier if r.impl in runner.subjects)
