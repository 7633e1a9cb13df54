"""Everything that a pytest worker needs for a sweep. It travels as JSON, so workers need no shared disk."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from ..adapter.registry import Spec
from ..results.known_failures import Entry, parse_entry
from ..results.records import FAILING, Result, Run
from ..results.store import Contents
from ..spec.draws import Draws
from . import known
from .discovery import Discovery, Subject
from .process import Limits

Done = dict[str, dict[str, list[Any]]]  # case -> implementation -> [status, diagnosis, failed checks]


def done_from(results: Iterable[Result]) -> Done:
    done: Done = {}
    for result in results:
        diagnosis = result.diagnosis if result.status in FAILING else ""
        done.setdefault(result.case, {})[result.impl] = [result.status, diagnosis, result.failed_checks]
    return done


@dataclass
class Plan:
    """Until it adopts a discovery, its run has no implementations, and only the device that was asked for."""

    run: Run
    specs: list[Spec]
    limits: Limits
    ledger: list[dict[str, Any]]  # the user's own
    lenient: bool  # whether a named implementation that does not load is only unavailable
    done: Done = field(default_factory=dict)  # by an earlier run, or by a worker that was lost
    interactive: bool = False  # -s: kernels have the terminal
    tensors_folder: str | None = None  # --save-tensors
    # Under --for. It stays with the controller, which hands its cases to the workers.
    draws: Draws | None = None
    subjects: list[Subject] = field(default_factory=list)
    out_held: Contents = field(default_factory=dict)  # when it was made; for the controller alone

    @classmethod
    def of(cls, specs: list[Spec], device: str | None, limits: Limits, **run: Any) -> "Plan":
        """A plan with no cases or ledger, for a caller that chooses each case as it goes."""
        return cls(Run("", device or "", {}, [], timeout=limits.run, **run), specs, limits, [], lenient=False)

    def adopt(self, found: Discovery) -> None:
        self.subjects = found.subjects
        impls = [subject.info for subject in found.subjects]
        self.run = replace(self.run, device=found.device, environment=found.environment, impls=impls)
        for subject in found.subjects:
            subject.info.untested = known.untested(subject, self.ledger, found.device, self.run.capability)

    def known_failures(self) -> dict[str, list[Entry]]:
        """For each implementation, the entries of the user's ledgers and the shipped one that apply here."""
        shipped = [table for each in self.subjects for table in known.shipped_tables(each, "known")]
        entries, run = list(map(parse_entry, self.ledger + shipped)), self.run
        return {
            info.name: [e for e in entries if e.applies(info.name, info.version, run.device, run.capability)]
            for info in run.impls
        }

    def for_workers(self) -> str:
        """Return it as JSON, without what stays on this machine."""
        sent = replace(self, interactive=False, draws=None, subjects=[], out_held={})
        return json.dumps(msgspec.to_builtins(sent))  # msgspec's encoder refuses paths that are not UTF-8.
