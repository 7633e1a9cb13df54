"""What both paths are given, a CTA's share of it, and how a row ends."""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Uint32, cute

from . import softmax
from .rows import Rows


class Operands(NamedTuple):
    """A matrix is the rows of one head, or of the heads that are packed together."""

    q: cute.Tensor  # (rows, D, matrices, batch)
    k: cute.Tensor  # (keys, D, KV heads, batch)
    v: cute.Tensor  # (keys, Dv, KV heads, batch)
    o: cute.Tensor  # (rows, Dv, matrices, batch)


class Options(NamedTuple):
    lse: cute.Tensor  # (tokens, heads, batch); a null pointer if it is not wanted
    sinks: cute.Tensor  # (heads,); a null pointer if there are none
    scale_log2: Float32
    normalize: Boolean


class Partials(NamedTuple):
    """With split keys, what each split leaves in the place of O and the LSE. All of it is float32."""

    o: cute.Tensor  # (rows, Dv, matrices, slots), relative to the split's maximum below, and not normalised
    statistics: cute.Tensor  # (2, rows, matrices, slots): the maximum and the sum
    splits: Int32  # A batch entry has this many slots, side by side.


class Place(NamedTuple):
    """A CTA's share of the problem."""

    tile_m: Int32
    tile_pv: Int32
    matrix: Int32
    kv_head: Int32
    batch: Int32
    first_tile: Int32
    tiles: Int32
    slot: Int32  # of the partials

    def split(self, index: Int32, splits: Int32, rows: Rows, width: int) -> "Place":
        """An even share of the KV tiles. A split with none gets the tile past the keys, which no row sees."""
        start, stop = (Int32(Uint32(self.tiles) * Uint32(i) // Uint32(splits)) for i in (index, index + 1))
        first = cutlass.select_(start < stop, self.first_tile + start, (rows.keys + width - 1) // width)
        return self._replace(
            first_tile=Int32(first), tiles=cutlass.max(stop - start, 1), slot=self.batch * splits + index
        )


@cute.jit
def finish_row(
    rows: Rows,
    options: Options,
    row: Int32,
    matrix: Int32,
    batch: Int32,
    row_max: Float32,
    row_sum: Float32,
    leads: Boolean,
) -> Float32:
    """Returns the factor for a row of O. Of the threads that share the row, one leads, and writes the LSE."""
    token, head = rows.locate(row)
    head, sink = matrix * rows.heads + head, Float32(-Float32.inf)
    if options.sinks.iterator.toint() != 0:
        sink = options.sinks[head]
    factor, lse = softmax.finish(row_max, row_sum, sink)
    if (options.lse.iterator.toint() != 0) & leads & (row < rows.tokens * rows.heads):
        options.lse[token, head, batch] = lse
    return factor if options.normalize else Float32(1)


@cute.jit
def leave_row(
    rows: Rows,
    partials: Partials,
    row: Int32,
    place: Place,
    row_max: Float32,
    row_sum: Float32,
    leads: Boolean,
) -> None:
    """`finish_row` for a split."""
    if leads & (row < rows.tokens * rows.heads):
        partials.statistics[0, row, place.matrix, place.slot] = row_max
        partials.statistics[1, row, place.matrix, place.slot] = row_sum


def columns(
    matrices: cute.Tensor, row: Int32, matrix: Int32, last: Int32, first: Int32, count: int
) -> cute.Tensor:
    """A run of one row, from a column that is a multiple of `count`."""
    start = matrices[row, None, matrix, last].iterator + cute.assume(Int32(first), divby=count)
    return cute.make_tensor(start, count)
