"""What the kernels are given, and how a row of the output ends."""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from . import softmax
from .views import View, as_matrices, is_given


class Operands(NamedTuple):
    """Of the dense kernels. A matrix is the rows of one head, or of the heads that are packed together."""

    q: cute.Tensor  # (rows, D, matrices, batch)
    k: cute.Tensor  # (keys, D, KV heads, batch)
    v: cute.Tensor  # (keys, Dv, KV heads, batch)
    o: cute.Tensor  # (rows, Dv, matrices, batch)


class Partials(NamedTuple):
    """With split keys, what each split leaves in the place of O and the LSE. All of it is float32."""

    o: cute.Tensor  # (tokens, Dv, heads, slots), relative to the split's maximum below, and not normalised
    statistics: cute.Tensor  # (tokens, 2, heads, slots): the maximum and the sum
    splits: Int32  # A batch entry has this many slots, side by side.

    @classmethod
    def of(cls, workspace: cute.Pointer, shape: tuple[Int32, ...], splits: Int32) -> "Partials":
        """For an output of this shape, (B, H, T, Dv)."""
        (batch, heads, tokens, width), start = shape, workspace.toint()
        slots, head_rows, rows = batch * splits, Int64(tokens), Int64(tokens * heads)
        strides = tuple(count * Int64(width) for count in (rows, head_rows, Int64(1)))
        o = as_matrices(Float32, View(start, (slots, heads, tokens, width), strides))
        after = cute.make_ptr(Float32, start + 4 * strides[0] * Int64(slots), cutlass.AddressSpace.gmem)
        layout = cute.make_layout((tokens, 2, heads, slots), stride=(2, 1, 2 * head_rows, 2 * rows))
        return cls(o, cute.make_tensor(after, layout), splits)


class Row(NamedTuple):
    """A row of the output. One that is not `real` pads a tile: it names a real row, and is never written."""

    token: Int32
    head: Int32
    batch: Int32
    split: Int32
    real: Boolean


class Output(NamedTuple):
    o: cute.Tensor  # (tokens, Dv, heads, batch)
    lse: cute.Tensor  # (batch, heads, tokens); a null pointer if it is not wanted
    sinks: cute.Tensor  # (heads,); a null pointer if there are none
    scale_log2: Float32
    normalize: Boolean
    partials: Partials | None  # If there are any, they take the place of `o` and `lse`.

    @property
    def splits(self) -> Int32 | int:
        return 1 if self.partials is None else self.partials.splits

    @property
    def slack(self) -> Float32:
        """For `softmax.raised_max`. Unnormalised output is relative to the true maximum, so it has none."""
        return Float32(cutlass.select_(self.normalize, Float32(softmax.SLACK), Float32(0)))

    def sink(self, row: Row) -> Float32:
        return _sink(self.sinks, row.head) if self.partials is None else Float32(-Float32.inf)

    def finish(self, row: Row, row_max: Float32, row_sum: Float32, sink: Float32, leads: Boolean) -> Float32:
        """Return the factor for a row of O. Of the threads that share it, one leads, and writes its LSE."""
        if self.partials is not None:
            statistics, slot = self.partials.statistics, row.batch * self.splits + row.split
            _write(statistics, (row.token, 0, row.head, slot), row_max, leads & row.real)
            _write(statistics, (row.token, 1, row.head, slot), row_sum, leads & row.real)
            return Float32(1)
        factor, lse = softmax.finish(row_max, row_sum, sink)
        _write(self.lse, (row.batch, row.head, row.token), lse, leads & row.real & is_given(self.lse))
        return Float32(cutlass.select_(self.normalize, factor, Float32(1)))

    def columns(self, row: Row, first: Int32, count: int) -> cute.Tensor:
        """Where a run of the row goes, from a column that is a multiple of `count`."""
        target = self.o if self.partials is None else self.partials.o
        whole = target[row.token, None, row.head, row.batch * self.splits + row.split]
        return cute.make_tensor(whole.iterator + cute.assume(Int32(first), divby=count), count)


@cute.jit
def _sink(sinks: cute.Tensor, head: Int32) -> Float32:
    sink = Float32(-Float32.inf)
    if is_given(sinks):
        sink = sinks[head]
    return sink


@cute.jit
def _write(tensor: cute.Tensor, place: tuple, value: Float32, wanted: Boolean) -> None:
    if wanted:
        tensor[place] = value
