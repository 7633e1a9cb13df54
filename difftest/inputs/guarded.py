"""A kernel's own copy of an input, laid out among NaNs.

A read outside the tensor puts NaN in the output, and a write anywhere in the buffer is seen afterwards.
"""

import torch
from torch import Tensor

from ..results.failures import Code, Failure
from ..spec.layouts import Placement

# By the size of an element. 0x7F is a NaN in e4m3 and e5m2. 0x7FEB is one in bf16 and fp16, and, twice
# over, in fp32. As an int32, it is far beyond any index.
_GUARD_BITS = {1: 0x7F7F, 2: 0x7FEB, 4: 0x7FEB}
_TRUE_BITS = 0x0101
ALL_ONES = -1  # a NaN in every float dtype, for a buffer that holds several
_WIDEST_ROW = 2048
# A buffer that is mostly padding, and larger than this, is checked without a second copy.
_COPIED_WORDS = 2**28
_WIDE_COPY = 2**19
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def copy_bits(to: Tensor, source: Tensor) -> Tensor:
    """`to.copy_(source)` for one dtype. Where strides allow, it moves 8 bytes at a time, which is quicker."""
    if not to.is_cuda or to.numel() < _WIDE_COPY:
        return to.copy_(source)
    ratio = 8 // to.itemsize
    steps = (n for x in (to, source) for n in (x.storage_offset(), x.shape[-1], *x.stride()[:-1]))
    wide = to.stride(-1) == source.stride(-1) == 1 and not any(n % ratio for n in steps)
    if wide and to.shape == source.shape and source.data_ptr() % 8 == 0:
        to.view(torch.int64).copy_(source.view(torch.int64))
        return to
    return to.copy_(source)


class Guarded:
    rows = 256  # of each guard band. A script that runs under a memory checker sets it to 0.

    def __init__(
        self, name: str, values: Tensor, placement: Placement, guard_bits: int | None = None
    ) -> None:
        self.name, self._dtype = name, values.dtype
        self._guard = guard_bits or (
            _TRUE_BITS if values.dtype == torch.bool else _GUARD_BITS[values.itemsize]
        )
        # Two tiles of rows on each side, in a multiple of 256 elements, which keeps the alignment.
        guard = self.rows * min(values.shape[-1], _WIDEST_ROW)
        extent = 1 + sum((n - 1) * step for n, step in zip(values.shape, placement.strides, strict=True))
        words = 4 * -(-(2 * guard + placement.offset + extent) * values.element_size() // 8)
        self._bits = torch.full((words,), self._guard, dtype=torch.int16, device=values.device)
        self._geometry = (values.shape, placement.strides, guard + placement.offset)
        self.tensor = self._bits.view(self._dtype).as_strided(*self._geometry)
        self._distinct = tuple(slice(1 if step == 0 else None) for step in placement.strides)
        copy_bits(
            self._elements(self._bits), values.detach().view(_INTEGERS[values.itemsize])[self._distinct]
        )
        self.sparse = words > max(_COPIED_WORDS, 8 * values.numel())
        self._before = (self._elements(self._bits) if self.sparse else self._bits).clone()

    def _elements(self, bits: Tensor) -> Tensor:
        return bits.view(_INTEGERS[self._dtype.itemsize]).as_strided(*self._geometry)[self._distinct]

    def hold(self, other: "Guarded") -> None:
        """Takes the contents of a buffer of the same form, until `restore`."""
        self._bits.copy_(other._bits)

    def restore(self) -> None:
        (self._elements(self._bits) if self.sparse else self._bits).copy_(self._before)

    @property
    def copies(self) -> tuple[Tensor, Tensor]:
        """Unless it is `sparse`, the whole buffer, and what that should hold."""
        return self._bits, self._before

    def suspect(self) -> Tensor:
        """Returns flags, without waiting for the device. If none is set, `damage` would return None."""
        if self.sparse:
            return self._bits.new_ones((), dtype=torch.bool)
        return self._bits.view(torch.int64) != self._before.view(torch.int64)

    def damage(self) -> Failure | None:
        """Returns the failure if a kernel wrote to this buffer."""
        if not self.sparse and torch.equal(self._bits, self._before):
            return None
        now = self._elements(self._bits)
        if not torch.equal(now, self._before if self.sparse else self._elements(self._before)):
            return Failure(Code.INPUT_CHANGED, self.name)
        if self.sparse:
            now.copy_(self._bits.new_full((2,), self._guard).view(now.dtype)[0])
            extremes = self._bits.aminmax()
            now.copy_(self._before)
            if extremes.min == extremes.max:
                return None
        return Failure(Code.GUARD_WRITTEN, self.name)
