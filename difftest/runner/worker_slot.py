"""A pytest worker's share of its machine: a GPU and some cores."""

import os
from dataclasses import dataclass

from .fork_server import THREADS
from .sharing import DeviceLock, gpu_slots, usable_cores, visible_device


@dataclass
class WorkerSlot:
    """What the controller knows of one pytest worker's place."""

    index: int = 0  # among the workers on that machine
    count: int = 1
    gpu_free: list[int] | None = None  # None if the worker must look for itself
    fork_server: str = ""  # the address of the controller's, if the worker may use it

    def share(self, gpu_free: list[int]) -> tuple[dict[str, str], DeviceLock | None]:
        """The environment of its processes, and the lock of its GPU."""
        threads = str(max(1, min(8, usable_cores() // self.count)))
        environment = {key: os.environ.get(key, threads) for key in THREADS}
        environment["PYTEST_XDIST_WORKER_COUNT"] = str(self.count)  # Only these share the host's memory.
        if not (slots := gpu_slots(gpu_free)):
            return environment, None
        gpu = visible_device(slots[self.index % len(slots)])
        return environment | {"CUDA_VISIBLE_DEVICES": gpu}, DeviceLock.of(gpu)
