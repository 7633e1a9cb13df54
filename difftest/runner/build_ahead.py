"""Which kernels to build ahead of the GPU, in which order, and on how many cores."""

import os
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path

import psutil

from ..adapter.registry import Spec
from ..errors import UsageError
from ..spec.case import TILE, Case
from ..toolchain import target
from ..toolchain.modes import hooks_enabled
from .builders import Builders, Job
from .discovery import Subject
from .fork_server import ForkServer
from .plan import Plan
from .planning import likely_kernel
from .sharing import GIB, WorkerSlot, usable_cores

VARIABLE = "DIFFTEST_BUILDERS"
_MOST_BUILDERS = 16
_BYTES_FOR_A_BUILDER = 2 * GIB
_BYTES_LEFT_FOR_A_WORKER = 2 * GIB  # to grow into
_CANDIDATES = 32
_CORES_FOR_AN_EXTRA = 8  # Workers leave their cores idle while they wait for the GPU, or for a builder.


def may_build_ahead(specs: Sequence[Spec]) -> bool:
    """Guess, before anything is loaded, whether some kernel declares an `arch`."""

    def source(spec: Spec) -> Path | None:
        module = spec.target.rpartition(":")[0]
        return (
            Path(str(files("difftest.impls") / f"{module.rpartition('.')[2]}.py"))
            if spec.built_in
            else spec.file
        )

    paths = [path for path in map(source, specs) if path and os.path.isfile(path)]
    return (
        hooks_enabled()
        and os.environ.get(VARIABLE) != "0"
        and any(b"arch=" in path.read_bytes() for path in paths)
    )


def builder_count(slot: WorkerSlot, on_gpu: bool) -> int:
    """Return how many builders this worker starts. The first worker on each machine starts them all."""
    asked = os.environ.get(VARIABLE, "")
    if asked and not (asked.isdecimal() and int(asked) <= 1024):
        raise UsageError(f"{VARIABLE}={asked}: use a number of processes up to 1024, or 0 for none.")
    target.named_target()  # A bad value stops the run, whichever kernels it has.
    if not hooks_enabled() or slot.index or not (asked or on_gpu):
        return 0
    memory = psutil.virtual_memory().available - slot.count * _BYTES_LEFT_FOR_A_WORKER
    cores = usable_cores()
    spare = min(
        cores - slot.count + cores // _CORES_FOR_AN_EXTRA, memory // _BYTES_FOR_A_BUILDER, _MOST_BUILDERS
    )
    return int(asked) if asked else max(0, spare)


def build_ahead(
    count: int, plan: Plan, cases: Sequence[str], workers: int, sms: int, fork_server: ForkServer
) -> Builders | None:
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
            kernels.setdefault((likely_kernel(case), _tiles(case)), []).append(case_id)
    for ids in kernels.values():
        yield from (Job(subject, ids[:_CANDIDATES]) for subject in subjects)


def _tiles(case: Case) -> tuple[bool, ...]:
    """Libraries also choose a kernel by how the lengths fill their tiles, and by where the diagonal lies."""
    return case.seqlen_q * case.group > TILE, case.seqlen_k % TILE == 0, case.top_left


def _starts(total: int, workers: int) -> list[int]:
    """Estimate when each case starts. xdist gives each worker a quarter of its share of what is left."""
    turns: list[int] = []
    while left := total - len(turns):
        start, size = len(turns) // workers, max(2, left // workers // 4)
        turns += ([*range(start, start + size)] * workers)[:left]
    return turns
