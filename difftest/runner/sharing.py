"""How many workers to start, which GPU and cores each gets, and how one gets a GPU to itself."""

import fcntl
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from .fork_server import THREADS

GIB = 2**30
# Compiling takes cores, so several workers share a GPU. Each holds a CUDA context of about 1 GiB.
_WORKERS_FOR_A_GPU = 16
_MOST_WORKERS = 32
_GPU_BYTES_FOR_A_WORKER = 4 * GIB
_HOST_BYTES_FOR_A_WORKER = {"cpu": GIB, "cuda": 3 * GIB}


def usable_cores() -> int:
    """Return the cores that this process may use, within any CPU quota of its container."""
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, -(-int(quota) // int(period)))
    return cores


def gpu_slots(free: Sequence[int]) -> list[int]:
    """The GPU for each worker in turn: round robin over those with enough memory, or else the emptiest."""
    fits = [min(_WORKERS_FOR_A_GPU, size // _GPU_BYTES_FOR_A_WORKER) for size in free]
    slots = [gpu for turn in range(max(fits, default=0)) for gpu, size in enumerate(fits) if turn < size]
    return slots or ([free.index(max(free))] if free else [])


def worker_count(cores: int, host_free: int, gpu_free: Sequence[int]) -> int:
    host = host_free // _HOST_BYTES_FOR_A_WORKER["cuda" if gpu_free else "cpu"]
    return max(1, min(cores, host, _MOST_WORKERS, len(gpu_slots(gpu_free)) or cores))


def visible_device(gpu: int) -> str:
    """The value of CUDA_VISIBLE_DEVICES that leaves only this one of the GPUs that we can see."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[gpu].strip() if visible else str(gpu)


class DeviceLock:
    """A lock on a GPU: shared while a case runs, and exclusive for a worker that needs it alone."""

    def __init__(self, gpu: str) -> None:
        self._path = Path(tempfile.gettempdir(), f"difftest-{os.getuid()}-gpu-{gpu.replace('/', '_')}.lock")

    @contextmanager
    def hold(self, *, alone: bool) -> Iterator[None]:
        with self._path.open("a") as lock:
            # A waiter holds this second lock, so new shared holders cannot starve an exclusive one.
            with self._path.with_suffix(".gate").open("a") as gate:
                fcntl.flock(gate, fcntl.LOCK_EX)
                fcntl.flock(lock, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
            yield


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
        return environment | {"CUDA_VISIBLE_DEVICES": gpu}, DeviceLock(gpu)
