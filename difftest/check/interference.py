"""What other work on a GPU does to a kernel: it leaves shared memory dirty, and it delays warps.

These launches are made outside an implementation's session, and through `Kernels`, whose launches
the emulation ignores. So they count neither as the kernel under test nor as its fallback.
"""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import torch
from torch import Tensor

from ..adapter.call import Call
from ..oracle.fused.launch import Kernels

SOURCE = Path(__file__).with_suffix(".cu")
_LOAD_CYCLES = 3_000_000  # under 2 ms on an H100, and longer than the host takes to launch a kernel
_HEAD_START_CYCLES = 50_000
_LINES = 2**19  # 64 MiB, which is more than an H100's L2 holds
_THREADS = 128  # one warp for each of an SM's schedulers
_BLOCKS_ON_AN_SM = (1, 2, 4)  # More delay a warp for longer, and fewer fit beside a larger kernel.


class Interference:
    """The kernels of one GPU, and a stream for the load."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._kernels = kernels = Kernels(device, SOURCE.read_text())
        self._sms = kernels.device_attribute("MULTIPROCESSOR_COUNT")
        self._shared = kernels.device_attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        kernels.set_attribute("dirty_shared_memory", "MAX_DYNAMIC_SHARED_SIZE_BYTES", self._shared)
        # A busy SM cannot turn L1 into shared memory, so the kernel under test would wait for the load's end.
        kernels.set_attribute("load", "PREFERRED_SHARED_MEMORY_CARVEOUT", 100)

    def dirty_shared_memory(self) -> None:
        """Fill every SM's shared memory with NaN, in one launch on the current stream."""
        with torch.cuda.device(self._device):
            self._kernels("dirty_shared_memory", self._sms, 1024, self._shared // 4, shared=self._shared)

    def loader(self) -> Callable[[int], AbstractContextManager[None]]:
        """Returns a function from a seed to a context: the work that is queued within it runs under load."""
        memory = torch.zeros(_LINES, 32, dtype=torch.float32, device=self._device)
        return functools.partial(self._load, memory)

    @contextmanager
    def _load(self, memory: Tensor, seed: int) -> Iterator[None]:
        """Only the two streams wait for each other. The host does not."""
        with torch.cuda.device(self._device):
            main = torch.cuda.current_stream()
            self._stream.wait_stream(main)
            blocks = self._sms * _BLOCKS_ON_AN_SM[seed % len(_BLOCKS_ON_AN_SM)]
            with torch.cuda.stream(self._stream):
                self._kernels("load", blocks, _THREADS, seed, _LOAD_CYCLES, memory, _LINES)
            torch.cuda._sleep(_HEAD_START_CYCLES)  # A short kernel would end before the load began.
        try:
            yield
        finally:
            main.wait_stream(self._stream)  # This also makes `memory` safe to free.


@functools.cache
def _built(device: torch.device) -> Interference | str:
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        reason = "they need an NVIDIA GPU from Ampere on"
    else:
        try:
            with torch.cuda.device(device):
                return Interference(device)
        except (ImportError, OSError, RuntimeError) as error:
            reason = f"their kernels did not load: {error}"
    warnings.warn(f"difftest checks without dirty shared memory and load, as {reason}", stacklevel=1)
    return reason


def interference_for(call: Call) -> tuple[Interference | None, str]:
    """Returns what can interfere with this call, or else the reason, if something should have.

    Nothing should on a CPU, or under emulation, which has its own poison and delays.
    """
    device = call.arguments[0].device
    if device.type != "cuda" or not call.is_native:
        return None, ""
    built = _built(device)
    return (None, built) if isinstance(built, str) else (built, "")
