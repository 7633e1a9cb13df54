"""The host side of the runtime: the memory that emulates TMEM, and the reports of hazards."""

import struct

import torch

from . import constants
from .hazards import Hazard, KernelFault, Module, read_reports

# The register limit of a lowered kernel with 128 threads or more leaves room for no more than this.
_CTAS_ON_AN_SM = 4
# Words of a `DeviceState`, in record.cuh.
_SEED, _RECORDS = 2, 3
_REPORTED = slice(4, 4 + 2 * constants.HAZARD_KINDS * constants.REPORTS_OF_A_KIND)


class DeviceState:
    """The runtime's memory, one for each process, on the GPU that is current when it is made."""

    def __init__(self) -> None:
        self._device = torch.device("cuda", torch.cuda.current_device())
        sms = torch.cuda.get_device_properties(self._device).multi_processor_count
        records = min(constants.MOST_RECORDS, _CTAS_ON_AN_SM * sms)
        words = (records + 1) * constants.RECORD_BYTES // 4
        with torch.inference_mode(False):
            self._memory = torch.zeros(words, dtype=torch.int32, device=self._device)
            # In host memory, where they outlive a lost CUDA context.
            self._reports = torch.zeros(
                constants.REPORT_WORDS, dtype=torch.int32, device="cpu", pin_memory=True
            )
        self._memory[_RECORDS] = records
        self._seed = 0
        self._modules: list[Module] = []
        torch.cuda.synchronize(self._device)

    def bind(self, cubin: bytes, module: Module) -> bytes:
        """Point a cubin at this process's memory. Cached cubins hold placeholders."""
        placeholders = constants.ANCHOR_STATE, constants.ANCHOR_REPORTS, constants.ANCHOR_MODULE
        values = self._memory.data_ptr(), self._reports.data_ptr(), len(self._modules)
        self._modules.append(module)
        return cubin.replace(struct.pack("<3Q", *placeholders), struct.pack("<3Q", *values))

    def set_seed(self, seed: int) -> None:
        if seed != self._seed:
            self._memory[_SEED] = self._seed = seed
            torch.cuda.synchronize(self._device)

    def finish(self) -> list[Hazard]:
        """Wait for the launches so far, and return their hazards. Raises them if they lost the context."""
        try:
            torch.cuda.synchronize(self._device)
        except RuntimeError:
            if any(hazard.is_error for hazard in self._read()):
                raise KernelFault(self._read()) from None
            raise
        if not self._reports[0]:
            return []
        try:
            return self._read()
        finally:
            self._reports.zero_()
            self._memory[_REPORTED] = 0
            torch.cuda.synchronize(self._device)

    def _read(self) -> list[Hazard]:
        return read_reports(self._reports.numpy().view("uint32").data, self._modules)
