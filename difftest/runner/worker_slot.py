"""A pytest worker's share of its machine: a GPU, some cores, and the processes that run kernels."""

import os
from contextlib import ExitStack, closing
from dataclasses import dataclass

from . import gpus
from .discovery import Discovery, describe_machine, inspect_all
from .fork_server import THREADS, ForkServer
from .plan import Plan
from .sharing import DeviceLock, gpu_slots, usable_cores, visible_device
from .supervisor import Supervisor


@dataclass
class WorkerSlot:
    """What the controller knows of one pytest worker's place."""

    index: int = 0  # among the workers on that machine
    count: int = 1
    gpu_free: list[int] | None = None  # None if the worker must look for itself
    fork_server: str = ""  # the address of the controller's, if the worker may use it


def free_gpu_bytes(plan: Plan) -> list[int]:
    return [] if plan.run.device == "cpu" else gpus.free_bytes()


def occupy(
    slot: WorkerSlot, plan: Plan, fork_server: ForkServer, stack: ExitStack
) -> tuple[Supervisor, Discovery]:
    """Discovery the machine in the processes that go on to sweep, so that nothing is loaded twice."""

    def start(gpu_free: list[int]) -> tuple[Supervisor, Discovery]:
        supervisor = stack.enter_context(closing(_supervisor(slot, plan, fork_server, gpu_free)))
        return supervisor, describe_machine(supervisor.workers, plan.run.device or None)

    gpu_free = free_gpu_bytes(plan) if slot.gpu_free is None else slot.gpu_free
    supervisor, found = start(gpu_free)
    # The driver may see GPUs that this torch cannot use, or the reverse.
    if bool(gpu_free) != bool(found.gpu_free):
        supervisor.close()
        supervisor, found = start(found.gpu_free)
    supervisor.device = found.device
    found.subjects = inspect_all(
        supervisor.workers, plan.specs, found.device, plan.run.compile_only, lenient=plan.lenient
    )
    return supervisor, found


def _supervisor(slot: WorkerSlot, plan: Plan, fork_server: ForkServer, gpu_free: list[int]) -> Supervisor:
    threads = str(max(1, min(8, usable_cores() // slot.count)))
    environment = {key: os.environ.get(key, threads) for key in THREADS}
    environment["PYTEST_XDIST_WORKER_COUNT"] = str(slot.count)  # Only these share the host's memory.
    lock = None
    if slots := gpu_slots(gpu_free):
        gpu = environment["CUDA_VISIBLE_DEVICES"] = visible_device(slots[slot.index % len(slots)])
        lock = DeviceLock.of(gpu)
    return Supervisor(plan.run.device, plan.limits, environment, lock, plan.run.delay_seed, fork_server)
