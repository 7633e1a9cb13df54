"""Checks each implementation on a case, and then times those that are right, in turns."""

import random
from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from typing import NamedTuple

from ...results.records import ImplInfo, Result
from ...runner.discovery import Subject
from ...runner.runner import Runner
from ...spec.case import Case
from .statistics import median_time
from .work import bytes_moved, flops

ROUNDS, _WARM_UP_ROUNDS = 30, 3


class TimedImpl(NamedTuple):
    """Several may share a runner. Two revisions of one kernel have one each."""

    subject: Subject
    runner: Runner


def why_not_timed(info: ImplInfo) -> str:
    """Empty if it runs natively here."""
    return info.unavailable or (info.mode and f"it is {info.mode.replace('compiled', 'only compiled')} here")


def time_case(case: Case, impls: Sequence[TimedImpl]) -> list[Result]:
    """A result for each implementation. It has a `timing` if the kernel ran natively, and was not wrong."""
    results: list[Result] = []
    for impl in impls:
        impl.runner.run(case, [impl.subject], results.append)
    times: dict[int, list[float]] = {
        i: [] for i, result in enumerate(results) if result.status == "pass" and not result.mode
    }
    order, gpus = random.Random(case.id), {}
    for _ in range(_WARM_UP_ROUNDS + ROUNDS):
        for i in order.sample(list(times), len(times)):
            reply = impls[i].runner.time(case, impls[i].subject)
            if isinstance(reply, Result):
                results[i] = replace(
                    reply, notes=[*reply.notes, "it passed its check, and failed while timed"]
                )
                del times[i]
            else:
                times[i].append(median(reply["milliseconds"]))
                gpus[i] = reply["gpu"]
    for impl in impls:
        impl.runner.release_inputs()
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
    return results
