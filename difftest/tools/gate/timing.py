"""Times two revisions in turns, each in workers of its own."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, chdir, closing

from ...adapter.pin import keep_apart
from ...adapter.registry import resolve
from ...errors import UsageError
from ...results.known_failures import Entry, read_ledger
from ...results.records import Result, Run
from ...runner.discovery import Subject, discover
from ...runner.plan import Plan
from ...runner.process import Limits
from ...runner.supervisor import Supervisor
from ...spec.case import Case
from ...text import plural
from ..bench.alone import gpu_to_ourselves
from ..bench.session import TimedImpl, time_case
from .side import Side


class RevisionTimer:
    def __init__(
        self,
        impls: Mapping[Side, Sequence[str]],
        ledgers: Mapping[Side, Sequence[str]],
        device: str | None,
        limits: Limits,
    ) -> None:
        """Loads the kernels, so that what cannot be timed is refused before anything runs."""
        self._limits, self._device = limits, ""
        self._subjects: dict[Side, list[Subject]] = {}
        self._known: dict[Side, dict[str, list[Entry]]] = {}
        for side, arguments in impls.items():
            if not arguments:
                continue
            with chdir(side.cwd):
                specs = keep_apart(resolve(arguments))
            found = discover(specs, device, limits, environment=side.variables, lenient=True)
            self._device = found.device
            ledger = [entry for name in ledgers[side] for entry in read_ledger(side.cwd / name)]
            plan = Plan(Run("", found.device, {}, []), specs, limits, ledger, lenient=True)
            plan.adopt(found)
            self._known[side] = plan.known_failures()
            self._subjects[side] = [subject for subject in found.subjects if not subject.info.unavailable]
            for info in (subject.info for subject in self._subjects[side] if subject.info.mode):
                raise UsageError(
                    f"--bench: {info.name} cannot be timed, since it is "
                    f"{'emulated' if info.mode == 'emulated' else 'only compiled'} here. Leave --bench out."
                )

    def run(self, cases: Mapping[Side, Sequence[str]], into: Mapping[Side, tuple[Run, list[Result]]]) -> None:
        every = list(dict.fromkeys(case for each in cases.values() for case in each))
        print(f"timing {plural(len(every), 'case')}", flush=True)
        for side, (run, _) in into.items():
            run.cases = list(dict.fromkeys([*run.cases, *cases[side]]))
        with ExitStack() as stack:
            stack.enter_context(gpu_to_ourselves(self._device))
            field = []
            for side, subjects in self._subjects.items():
                supervisor = Supervisor(self._device, self._limits, side.variables)
                stack.enter_context(closing(supervisor))
                known = self._known[side]
                field += [(side, TimedImpl(each, supervisor, known[each.info.name])) for each in subjects]
            for case in every:
                entered = [(side, entrant) for side, entrant in field if case in cases[side]]
                found = time_case(Case.parse(case), [entrant for _, entrant in entered])
                for (side, _), result in zip(entered, found, strict=True):
                    _keep(result, into[side][1])
        for side, (run, results) in into.items():
            entered_names = {subject.info.name for subject in self._subjects.get(side, ())}
            for info in (info for info in run.impls if info.name not in entered_names):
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
