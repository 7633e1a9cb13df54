"""Processes with no GPU that fill the cache with the kernels that a sweep will need."""

import os
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import psutil

from .. import cache
from ..errors import UsageError
from ..spec.case import Case
from ..toolchain import target
from ..toolchain.modes import hooks_enabled
from .discovery import Subject
from .fork_server import THREADS, ForkServer
from .plan import Plan
from .planning import likely_kernel
from .process import Limits, WorkerLost, Workers
from .sharing import GIB, WorkerSlot, usable_cores

VARIABLE = "DIFFTEST_BUILDERS"
_MOST_BUILDERS = 16
_BYTES_FOR_A_BUILDER = 2 * GIB
_BYTES_LEFT_FOR_A_WORKER = 2 * GIB  # to grow into
_CANDIDATES = 32


class Job(NamedTuple):
    subject: Subject
    cases: list[str]  # They probably need one kernel, so the first supported one is enough.


def builder_count(slot: WorkerSlot, on_gpu: bool) -> int:
    """Return how many builders this worker starts. The first worker on each machine starts them all."""
    asked = os.environ.get(VARIABLE, "")
    if asked and not (asked.isdecimal() and int(asked) <= 1024):
        raise UsageError(f"{VARIABLE}={asked}: use a number of processes up to 1024, or 0 for none.")
    target.named_target()  # A bad value stops the run, whichever kernels it has.
    if not hooks_enabled() or slot.index or not (asked or on_gpu):
        return 0
    memory = psutil.virtual_memory().available - slot.count * _BYTES_LEFT_FOR_A_WORKER
    spare = min(usable_cores() - slot.count, memory // _BYTES_FOR_A_BUILDER, _MOST_BUILDERS)
    return int(asked) if asked else max(0, spare)


def build_ahead(
    count: int, plan: Plan, cases: Sequence[str], workers: int, sms: int, fork_server: ForkServer
) -> "Builders | None":
    subjects = [subject for subject in plan.subjects if subject.buildable]
    if not (count and subjects):
        return None
    capability = plan.run.environment.get("compute capability")
    gpu = f"{capability}:{sms}" if capability else os.environ.get(target.VARIABLE, "")
    return Builders(count, jobs(cases, workers, subjects), gpu, plan.limits, fork_server)


def jobs(cases: Sequence[str], workers: int, subjects: Sequence[Subject]) -> Iterator[Job]:
    """Yield a job for each likely kernel, in the order in which the workers will need them."""
    kernels: dict[tuple[object, ...], list[str]] = {}
    for _, case_id in sorted(zip(_starts(len(cases), workers), cases, strict=True), key=lambda pair: pair[0]):
        if not (case := Case.parse(case_id)).backward:  # Autograd needs a GPU.
            kernels.setdefault(likely_kernel(case), []).append(case_id)
    for ids in kernels.values():
        yield from (Job(subject, ids[:_CANDIDATES]) for subject in subjects)


def _starts(total: int, workers: int) -> list[int]:
    """Estimate when each case starts. xdist gives each worker a quarter of its share of what is left."""
    turns: list[int] = []
    while left := total - len(turns):
        start, size = len(turns) // workers, max(2, left // workers // 4)
        turns += ([*range(start, start + size)] * workers)[:left]
    return turns


class Builders:
    """Starts `count` processes that compile jobs. It ignores errors: the sweep will meet and report them.

    `gpu` is the sweep's, as DIFFTEST_COMPILE_FOR takes it, or is empty.
    """

    def __init__(
        self, count: int, jobs: Iterator[Job], gpu: str, limits: Limits, fork_server: ForkServer
    ) -> None:
        self._gpu, self._stopped = gpu, False
        self._jobs: deque[Job] = deque()
        environment = dict.fromkeys(THREADS, "1") | {"CUDA_VISIBLE_DEVICES": "", target.VARIABLE: gpu}
        self._pools = [Workers(limits, environment, fork_server) for _ in range(count)]
        self._thread = threading.Thread(target=self._run_jobs, args=(jobs,), daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stopped = True
        while self._thread.is_alive():
            for pool in self._pools:
                for worker in list(pool.started.values()):
                    worker.kill()
            self._thread.join(0.02)

    def _run_jobs(self, jobs: Iterator[Job]) -> None:
        self._jobs.extend(job for job in jobs if not cache.is_marked(self._done_key(job)))
        threads = [threading.Thread(target=self._work, args=(pool,), daemon=True) for pool in self._pools]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    def _work(self, pool: Workers) -> None:
        # No job is left, the machine has no room for a process, or the controller has died.
        with suppress(IndexError, OSError, KeyboardInterrupt):
            while not self._stopped:
                with suppress(WorkerLost):
                    subject, cases = job = self._jobs.popleft()
                    worker = pool[subject.spec.process]
                    if worker.ask("build", cases=cases, name=subject.info.name, **subject.source)["done"]:
                        cache.mark(self._done_key(job))
        pool.close()

    def _done_key(self, job: Job) -> str:
        """Return the key that lets a warm run skip this job. A stale one only leaves a build to the sweep."""
        subject, info = job.subject, job.subject.info
        kernel = info.argument, subject.spec.variant, info.version, info.fingerprint, info.mode
        return cache.key(repr((*kernel, self._gpu)), *job.cases)
