"""Exclusive use of a GPU, for timing."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import pynvml

from ...errors import UsageError
from ...runner.sharing import DeviceLock, visible_device

_IDLE_PERCENT, _WAIT_SECONDS = 5, 10


def _utilization(gpu: str) -> int:
    """Return the percentage of the last sample period in which a kernel ran, or 0 if NVML cannot tell."""
    try:
        pynvml.nvmlInit()
        if gpu.isdecimal():
            handle = pynvml.nvmlDeviceGetHandleByIndex(int(gpu))
        else:
            handle = pynvml.nvmlDeviceGetHandleByUUID(gpu)
        return pynvml.nvmlDeviceGetUtilizationRates(handle).gpu
    except pynvml.NVMLError:
        return 0


@contextmanager
def gpu_to_ourselves(device: str) -> Iterator[None]:
    """Lock the first visible GPU against this user's sweeps. Raises UsageError if others keep it busy."""
    if device != "cuda":
        yield
        return
    gpu = visible_device(0)
    with DeviceLock(gpu).hold(alone=True):
        deadline = time.monotonic() + _WAIT_SECONDS
        while (load := _utilization(gpu)) > _IDLE_PERCENT:
            if time.monotonic() > deadline:
                raise UsageError(
                    f"GPU {gpu} is {load}% busy with other work, so timings would mean nothing. "
                    "Wait, or choose another with CUDA_VISIBLE_DEVICES."
                )
            time.sleep(0.5)
        yield
