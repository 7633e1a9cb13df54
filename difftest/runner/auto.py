"""The cases of the suite `auto`, which the kernels' own processes choose before a run is planned."""

from contextlib import closing
from typing import NamedTuple

from ..errors import UsageError
from ..spec.auto.combinations import combinations_in
from ..spec.case import Case
from .fork_server import ForkServer
from .plan import Plan
from .process import WorkerLost
from .runner import Runner


class Chosen(NamedTuple):
    cases: list[Case]
    combinations: dict[str, int]  # for each implementation, the three-way ones in the cases that it takes


def choose_cases(plan: Plan, seed: int, fork_server: ForkServer | None = None) -> Chosen:
    """For each of the plan's implementations in turn, add the cases that it still lacks."""
    cases: dict[str, Case] = {}
    counts, reasons = {}, []
    with closing(Runner(plan, fork_server)) as runner:
        for subject in plan.subjects:
            name, reason = subject.info.name, subject.info.unavailable
            if not reason:
                try:
                    reply = runner.workers[subject.spec.process].ask(
                        "auto",
                        name=name,
                        device=plan.run.device,
                        others=[*cases],
                        seed=seed,
                        **subject.source,
                    )
                except WorkerLost as lost:
                    raise UsageError(f"auto: while asking what {name} supports, {lost}") from None
                own = {case_id: cases.get(case_id) or Case.parse(case_id) for case_id in reply["cases"]}
                cases |= own
                counts[name] = combinations_in(own.values()).count()
            reasons.append(f"{name}: {reason or 'it supports no case that was tried'}")
    if not cases:
        raise UsageError(f"auto has no case. {'; '.join(reasons[:3])}")
    return Chosen(list(cases.values()), counts)
