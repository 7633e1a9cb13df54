"""Having the GPU to ourselves."""

import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ...errors import UsageError
from ...runner.sharing import DeviceLock, visible_device

_IDLE_PERCENT, _PATIENCE_SECONDS = 5, 10


def _load(gpu: str) -> int:
    """The share of the last moment in which any process ran a kernel. 0 if that cannot be known."""
    if not shutil.which("nvidia-smi"):
        return 0
    query = ["nvidia-smi", f"--id={gpu}", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
    answer = subprocess.run(query, capture_output=True, text=True, check=False).stdout.strip()
    return int(answer) if answer.isdecimal() else 0


@contextmanager
def gpu_to_ourselves(device: str) -> Iterator[None]:
    """Of the first visible GPU. This user's sweeps wait meanwhile; others' work is refused."""
    if device != "cuda":
        yield
        return
    gpu = visible_device(0)
    with DeviceLock.of(gpu).hold(alone=True):
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while (load := _load(gpu)) > _IDLE_PERCENT:
            if time.monotonic() > deadline:
                raise UsageError(
                    f"GPU {gpu} is {load}% busy with other work, so timings would mean nothing. "
                    "Wait, or choose another with CUDA_VISIBLE_DEVICES."
                )
            time.sleep(0.5)
        yield
