"""Whether a stored run may be continued. Results of two kernels, machines or ledgers must not be mixed."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ..adapter.sources import fingerprint
from ..errors import UsageError
from ..results.known_failures import consult
from ..results.records import FAILING, Result, Run
from ..spec.case import Case
from ..text import plural
from .plan import Plan


def check_resumable(before: Run, results: Sequence[Result], plan: Plan, folder: Path) -> None:
    changes = list(_run_changes(before, plan.run)) or [*_edits(results), *_ledger_changes(results, plan)]
    if changes:
        raise UsageError(f"cannot resume {folder}: {'; '.join(changes)}. Start a new run with another --out.")


def _run_changes(before: Run, now: Run) -> Iterator[str]:
    for key in sorted(before.environment.keys() | now.environment.keys()):
        was, value = before.environment.get(key), now.environment.get(key)
        if was != value and not (key == "gpu" and value in (was or "").split(", ")):
            yield f"{key} was {was} and is {value}"
    if (before.compile_only, before.delay_seed) != (now.compile_only, now.delay_seed):
        yield "it had another --compile-only or --delay-seed"
    if before.strict_hazards != now.strict_hazards:
        yield "it had no --strict-hazards"
    old, new = ({info.name: info for info in run.impls} for run in (before, now))
    if old.keys() != new.keys():
        yield f"it ran {', '.join(old)}, not {', '.join(new)}"
    for name in sorted(old.keys() & new.keys()):
        if (old[name].version, old[name].fingerprint) != (new[name].version, new[name].fingerprint):
            yield f"the source or version of {name} has changed"
        elif old[name].argument.rpartition(":")[2] != new[name].argument.rpartition(":")[2]:
            yield f"{name} was {old[name].argument}"
    if not set(before.cases) <= set(now.cases):
        yield "it has cases that this command does not select"


def _edits(results: Sequence[Result]) -> Iterator[str]:
    """A file that is not here was temporary, or on another machine. If a kernel needs it, that will fail."""
    for name, digest in sorted({pair for result in results for pair in result.sources.items()}):
        if Path(name).is_file() and fingerprint([name]) != digest:
            yield f"the source {name} has changed"


def _ledger_changes(results: Sequence[Result], plan: Plan) -> Iterator[str]:
    entries = plan.known_failures()

    def is_excused(result: Result) -> bool:
        # The first release did not store the status that a known failure had.
        unknown = result.status == "known" and not result.known_as
        statuses = FAILING if unknown else [result.known_as or result.status]
        case, own = Case.parse(result.case), entries[result.impl]
        return any(
            consult(own, case, replace(result, status=status)).status == "known" for status in statuses
        )

    failures = (result for result in results if result.status in ("known", *FAILING))
    if count := sum(is_excused(result) != (result.status == "known") for result in failures):
        yield f"the ledger has changed, and with it the status of {plural(count, 'result')}"
