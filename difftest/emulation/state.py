"""The host side of the runtime: the memory that emulates TMEM, and the report of a fault."""

import struct

import torch

from .assemble import ANCHORS, MOST_RECORDS, RECORD_BYTES
from .faults import REPORT_WORDS, explain

# The register limit of a lowered kernel with 128 threads or more leaves room for no more than this.
_CTAS_ON_AN_SM = 4
_SEED, _RECORDS, _REPORTED = range(3)


class DeviceState:
    """The runtime's memory, one for each process, on the GPU that is current when it is made."""

    def __init__(self) -> None:
        self._device = torch.device("cuda", torch.cuda.current_device())
        sms = torch.cuda.get_device_properties(self._device).multi_processor_count
        records = min(MOST_RECORDS, _CTAS_ON_AN_SM * sms)
        with torch.inference_mode(False):
            self._memory = torch.zeros(
                (records + 1) * RECORD_BYTES // 4, dtype=torch.int32, device=self._device
            )
            # In host memory, where it outlives a lost CUDA context.
            self._report = torch.zeros(REPORT_WORDS, dtype=torch.int32, device="cpu", pin_memory=True)
        self._memory[_RECORDS] = records
        self._seed = 0
        torch.cuda.synchronize(self._device)

    def bind(self, cubin: bytes) -> bytes:
        """Point a cubin at this process's memory. Cached cubins hold placeholders."""
        placeholders = struct.pack("<2Q", *ANCHORS)
        return cubin.replace(
            placeholders, struct.pack("<2Q", self._memory.data_ptr(), self._report.data_ptr())
        )

    def set_seed(self, seed: int) -> None:
        if seed != self._seed:
            self._memory[_SEED] = self._seed = seed
            torch.cuda.synchronize(self._device)

    def finish(self, ptx: str) -> None:
        """Wait for the launches so far, and raise the first fault that one of them reported."""
        try:
            torch.cuda.synchronize(self._device)
        except RuntimeError:
            if self._report[0]:
                raise explain(self._report.tolist(), ptx) from None
            raise
        if self._report[0]:
            fault = explain(self._report.tolist(), ptx)
            self._report.zero_()
            self._memory[_REPORTED] = 0
            torch.cuda.synchronize(self._device)
            raise fault
