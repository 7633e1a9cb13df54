"""Times two revisions in turns, each in workers of its own."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, chdir, closing

from ...adapter.pin import keep_apart
from ...adapter.registry import resolve
from ...errors import UsageError
from ...results.known_failures import read_ledger
from ...results.records import Result, Stored
from ...runner.plan import Plan
from ...runner.process import Limits
from ...runner.runner import Runner
from ...spec.case import Case
from ...text import plural
from ..bench.alone import gpu_to_ourselves
from ..bench.session import TimedImpl, time_case, why_not_timed
from .side import Side


class RevisionTimer:
    def __init__(self, device: str | None, limits: Limits, stack: ExitStack) -> None:
        self._device, self._limits, self._stack = device, limits, stack
        self._runners: dict[Side, Runner] = {}

    def load(self, side: Side, impls: Sequence[str], ledgers: Sequence[str]) -> None:
        """Load a side's kernels, so that what cannot be timed is refused before anything runs."""
        with chdir(side.cwd):
            plan = Plan.of(keep_apart(resolve(impls)), self._device, self._limits)
        plan.ledger = [entry for name in ledgers for entry in read_ledger(side.cwd / name)]
        plan.lenient = True
        self._runners[side] = self._stack.enter_context(closing(Runner(plan, environment=side.variables)))
        self._runners[side].restart()  # It holds no memory while the two sides are swept.
        for info in filter(why_not_timed, plan.run.available):
            raise UsageError(
                f"--bench: {info.name} cannot be timed, since {why_not_timed(info)}. Leave --bench out."
            )

    def run(self, cases: Mapping[Side, Sequence[str]], into: Mapping[Side, Stored]) -> None:
        every = list(dict.fromkeys(case for each in cases.values() for case in each))
        print(f"timing {plural(len(every), 'case')}", flush=True)
        for side, (run, _) in into.items():
            run.cases = list(dict.fromkeys([*run.cases, *cases[side]]))
        impls = [
            (side, TimedImpl(subject, runner))
            for side, runner in self._runners.items()
            for subject in runner.plan.subjects
            if not subject.info.unavailable
        ]
        with gpu_to_ourselves(impls[0][1].runner.plan.run.device if impls else "cpu"):
            for case in every:
                wanted = [(side, impl) for side, impl in impls if case in cases[side]]
                found = time_case(Case.parse(case), [impl for _, impl in wanted])
                for (side, _), result in zip(wanted, found, strict=True):
                    _keep(result, into[side][1])
        for side, (run, results) in into.items():
            timed = {impl.subject.info.name for owner, impl in impls if owner is side}
            for info in (info for info in run.impls if info.name not in timed):
                status = "unavailable" if info.unavailable else "unsupported"
                for case in cases[side]:
                    reason = info.unavailable or "only what --impl names is timed"
                    _keep(Result(case, info.name, status, reason=reason), results)


def _keep(result: Result, results: list[Result]) -> None:
    """A case may be in a suite too. Then a failure stands, whichever run found it."""
    for number, earlier in enumerate(results):
        if (earlier.case, earlier.impl) == (result.case, result.impl):
            if earlier.status == "pass" and result.status != "unsupported":
                results[number] = result
            return
    results.append(result)
