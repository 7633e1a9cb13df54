"""Checks each entrant on a case, and then times those that are right, in turns."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median

from ...results.known_failures import Entry, consult
from ...results.records import Result
from ...runner.discovery import Subject
from ...runner.supervisor import Supervisor
from ...spec.case import Case
from .statistics import median_time
from .work import bytes_moved, flops

ROUNDS, _WARM_UP_ROUNDS = 30, 3


@dataclass(frozen=True)
class TimedImpl:
    """Entrants may share a supervisor. Two revisions of one kernel have one each."""

    subject: Subject
    supervisor: Supervisor
    known_failures: Sequence[Entry] = ()


def time_case(case: Case, entrants: Sequence[TimedImpl], rounds: int = ROUNDS) -> list[Result]:
    """A result for each entrant. It has a `timing` if the kernel ran natively, and was not wrong."""
    results: list[Result] = []
    for entrant in entrants:
        entrant.supervisor.run(case, [entrant.subject], results.append)
        results[-1].mode = entrant.subject.info.mode
    times: dict[int, list[float]] = {
        i: [] for i, result in enumerate(results) if result.status == "pass" and not result.mode
    }
    order, gpus = random.Random(case.id), {}
    for _ in range(_WARM_UP_ROUNDS + rounds):
        for i in order.sample(list(times), len(times)):
            reply = entrants[i].supervisor.time(case, entrants[i].subject)
            if isinstance(reply, Result):
                results[i] = replace(
                    reply, notes=[*reply.notes, "it passed its check, and failed while timed"]
                )
                del times[i]
            else:
                times[i].append(median(reply["milliseconds"]))
                gpus[i] = reply["gpu"]
    for entrant in entrants:
        entrant.supervisor.rest()
    for i, measured in times.items():
        estimate = median_time(measured[_WARM_UP_ROUNDS:])
        results[i].timing = {
            "median_ms": estimate.value,
            "low_ms": estimate.low,
            "high_ms": estimate.high,
            "tflops": flops(case) / estimate.value / 1e9,
            "gbps": bytes_moved(case) / estimate.value / 1e6,
            "gpu": gpus[i],
            "rounds": measured[_WARM_UP_ROUNDS:],
        }
    return [
        consult(each.known_failures, case, result) for each, result in zip(entrants, results, strict=True)
    ]
