"""A kernel's own copy of an input, laid out among NaNs.

A read outside the tensor spoils the output, and a write anywhere in the buffer is seen afterwards.
"""

import torch
from torch import Tensor

from ..case.layouts import Placement

# A NaN in bf16 and fp16, and, twice over, in fp32.
_GUARD_BITS = 0x7FEB
_GUARD_ROWS = 256


class Guarded:
    def __init__(self, name: str, values: Tensor, placement: Placement) -> None:
        self.name = name
        # Two tiles of rows on each side, in a multiple of 256 elements, which keeps the alignment.
        guard = _GUARD_ROWS * values.shape[-1]
        extent = 1 + sum((n - 1) * step for n, step in zip(values.shape, placement.strides, strict=True))
        words = (2 * guard + placement.offset + extent) * values.element_size() // 2
        self._bits = torch.full((words,), _GUARD_BITS, dtype=torch.int16, device=values.device)
        self._geometry = (values.shape, placement.strides, guard + placement.offset)
        self._dtype = values.dtype
        self.tensor = self._view(self._bits)
        heads = slice(1 if placement.strides[1] == 0 else None)
        self.tensor[:, heads] = values[:, heads]
        self._before = self._bits.clone()

    def _view(self, bits: Tensor) -> Tensor:
        return bits.view(self._dtype).as_strided(*self._geometry)

    def damage(self) -> str | None:
        """What a kernel did to this buffer, if anything."""
        if torch.equal(self._bits, self._before):
            return None
        now, before = (self._view(bits).contiguous().view(torch.int16) for bits in (self._bits, self._before))
        if not torch.equal(now, before):
            return f"the kernel changed its input {self.name}"
        return f"the kernel wrote outside its tensors, into the guard band or padding of {self.name}"
