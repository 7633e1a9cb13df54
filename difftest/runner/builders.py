"""Processes with no GPU that fill the cache with the kernels that a sweep will need."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from .. import cache
from ..toolchain import target
from .discovery import Subject
from .fork_server import THREADS, ForkServer
from .process import Limits, WorkerLost, Workers

_JOBS_AHEAD = 128


class Job(NamedTuple):
    subject: Subject
    cases: list[str]  # They probably need one kernel, so the first supported one is enough.


class Builders:
    """Starts `count` processes that compile jobs. It ignores errors: the sweep will meet and report them.

    `gpu` is the sweep's, as DIFFTEST_COMPILE_FOR takes it, or is empty.
    """

    def __init__(
        self, count: int, jobs: Iterator[Job], gpu: str, limits: Limits, fork_server: ForkServer
    ) -> None:
        self._gpu, self._stopped, self._lock = gpu, False, threading.Lock()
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
            subject = None
            while not self._stopped:
                with suppress(WorkerLost):
                    subject, cases = job = self._take(subject)
                    worker = pool[subject.spec.process]
                    if worker.ask("build", cases=cases, name=subject.info.name, **subject.source)["done"]:
                        cache.mark(self._done_key(job))
        pool.close()

    def _take(self, last: Subject | None) -> Job:
        """A process takes seconds over its first kernel of a library, so it keeps to one while it can."""
        with self._lock:
            soon = enumerate(islice(self._jobs, _JOBS_AHEAD))
            place = next((place for place, job in soon if job.subject is last), 0)
            job = self._jobs[place]
            del self._jobs[place]
            return job

    def _done_key(self, job: Job) -> str:
        """Return the key that lets a warm run skip this job. A stale one only leaves a build to the sweep."""
        subject, info = job.subject, job.subject.info
        kernel = info.argument, subject.spec.variant, info.version, info.fingerprint, info.mode
        return cache.key(repr((*kernel, self._gpu)), *job.cases)
