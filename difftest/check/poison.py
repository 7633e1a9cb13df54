"""Poisoned memory, so that an output that was never written cannot hold a right answer by luck."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

# A NaN in bf16 and fp16, and, twice over, in fp32. No arithmetic makes this one from numbers.
_BITS = 0x7FED
_TAIL_BYTES = 4096
_FLOATS = {torch.bfloat16: torch.int16, torch.float16: torch.int16, torch.float32: torch.int32}
_PATTERN = {torch.int16: _BITS, torch.int32: _BITS << 16 | _BITS}
_INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64)
_UNSIGNED = (torch.uint8, torch.uint16, torch.uint32, torch.uint64)
# What each 16 bits of a new tensor hold. Integers get the floats' NaN, since a workspace of bytes is often
# cast to floats. As an int32 it is positive, and 1.2 million short of overflow: so a tile counter that was
# never cleared ends the kernel's loop, where a negative one would send it to write outside its tensors.
_FILLS = {
    **dict.fromkeys((*_FLOATS, *_INTEGERS, *_UNSIGNED), _BITS),
    **dict.fromkeys((torch.float8_e4m3fn, torch.float8_e5m2), 0x7F7F),
    torch.bool: 0x0101,  # Any byte but 0 and 1 is undefined behaviour in a bool.
}
_OPERATORS = ("empty.memory_format", "empty_strided")


def poison_bits(dtype: torch.dtype) -> int:
    return _PATTERN[_FLOATS[dtype]]


def unwritten(x: Tensor) -> Tensor:
    return x.view(_FLOATS[x.dtype]) == poison_bits(x.dtype)


def poison(x: Tensor) -> None:
    """Fill with NaN a tensor that is about to be freed, for allocations that `Allocations` does not see."""
    if x.dtype in _FLOATS:
        bits = _FLOATS[x.dtype]
        with torch.inference_mode():
            x.detach().view(bits).fill_(_PATTERN[bits])


class Allocations:
    """While `poisoned`, each new tensor is full of its dtype's `_FILLS`, and so is a guard band behind it.

    The hook replaces the kernels of `aten::empty`, so it also sees the outputs and scratch that
    C++ extensions allocate, and it costs other operators nothing.
    """

    def __init__(self, device: torch.device, after_fill: Callable[[], None] = lambda: None) -> None:
        self._key, self._after_fill = device.type.upper(), after_fill
        self._blocks: dict[StorageWeakRef, tuple[int, int]] = {}  # the bytes before each band, and its fill

    @contextmanager
    def poisoned(self) -> Iterator[None]:
        kernels = [torch.library.get_kernel(f"aten::{name}", self._key) for name in _OPERATORS]
        library = torch.library.Library("aten", "IMPL")
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                for name, kernel in zip(_OPERATORS, kernels, strict=True):
                    library.impl(name, self._hook(kernel, kernels[0]), self._key, with_keyset=True)
            yield
        finally:
            library._destroy()

    def _hook(self, kernel: Any, empty: Any) -> Callable[..., Tensor]:
        def allocate(keys: Any, *args: Any, **kwargs: Any) -> Tensor:
            x: Tensor = kernel.call_boxed(keys, *args, **kwargs)
            if x.dtype not in _FILLS or not x.numel() or kwargs.get("pin_memory"):
                return x
            size = (x.untyped_storage().nbytes() + 1) // 2 * 2
            block = empty.call_boxed(keys, [(size + _TAIL_BYTES) // 2], dtype=torch.int16, device=x.device)
            storage = block.fill_(_FILLS[x.dtype]).untyped_storage()
            self._blocks[StorageWeakRef(storage)] = size, _FILLS[x.dtype]
            self._after_fill()
            return x.set_(storage, 0, x.shape, x.stride())

        # Between the graphs of a compiled kernel, Dynamo would try to trace the hook.
        return torch.compiler.disable(allocate) if "torch._dynamo" in sys.modules else allocate

    def overrun(self, x: Tensor) -> Tensor:
        """Flags for what was written just past the end of the allocation that holds `x`."""
        storage = x.untyped_storage()
        size, fill = self._blocks.get(StorageWeakRef(storage), (0, 0))
        last = x.storage_offset() + sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
        resized = storage.nbytes() != size + _TAIL_BYTES or last * x.element_size() >= size
        if not size or resized:
            return x.new_zeros((), dtype=torch.bool)
        tail = x.new_empty(0, dtype=torch.int16).set_(storage, size // 2, (_TAIL_BYTES // 2,), (1,))
        return tail != fill
