"""CuTe tensors from an address, a shape and strides that are known only at run time."""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, cute


class View(NamedTuple):
    """A torch tensor as the compiled entry gets it. One that is absent is all zeros."""

    address: Int64
    shape: tuple[Int32, ...]
    strides: tuple[Int64, ...]

    def packed(self, count: Int32, by_token: Boolean) -> "View":
        """(B, H, T, D) as (B, H / count, T x count, D), where the strides allow it."""
        (batch, heads, tokens, width), (batch_stride, head_stride, row_stride, last) = (
            self.shape,
            self.strides,
        )
        row_stride = Int64(cutlass.select_((count > 1) & (by_token | (tokens == 1)), head_stride, row_stride))
        shape = (batch, heads // count, tokens * count, width)
        return View(self.address, shape, (batch_stride, head_stride * Int64(count), row_stride, last))


def pointer(dtype: type[cutlass.Numeric], address: Int64, align: int = 16) -> cute.Pointer:
    return cute.make_ptr(dtype, address, cutlass.AddressSpace.gmem, assumed_align=align)


def as_tensor(dtype: type[cutlass.Numeric], view: View) -> cute.Tensor:
    """With torch's order of axes. If it is absent, its pointer is null."""
    start = pointer(dtype, view.address, dtype.width // 8)
    return cute.make_tensor(start, cute.make_layout(view.shape, stride=view.strides))


def as_matrices(dtype: type[cutlass.Numeric], view: View) -> cute.Tensor:
    """(B, H, rows, columns) as (rows, columns, H, B), with every row aligned to 16 bytes."""
    batch, heads, rows, width = map(Int32, view.shape)
    batch_stride, head_stride, row_stride = (
        cute.assume(Int64(x), divby=128 // dtype.width) for x in view.strides[:3]
    )
    layout = cute.make_layout((rows, width, heads, batch), stride=(row_stride, 1, head_stride, batch_stride))
    return cute.make_tensor(pointer(dtype, view.address), layout)


def is_given(tensor: cute.Tensor) -> Boolean:
    return tensor.iterator.toint() != 0
