"""The work as a list of shares, and the order in which CTAs take them."""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, Uint32, cute

from .rows import Divisor, Rows, divide, divisor
from .work import Operands, Output, Row

_L2_BYTES = 32 * 2**20  # of K and V that CTAs may walk at one time, and still find in L2


class Share(NamedTuple):
    tile_pv: Int32
    tile_m: Int32
    split: Int32
    matrix: Int32
    kv_head: Int32
    batch: Int32


class Shares(NamedTuple):
    """A walk is one split of one matrix of one batch entry. It has a share for each M tile and PV tile.

    Walks are taken a section at a time, and in a section the last M tiles come first, as a causal mask
    gives them most keys. So the longest shares start first, and neighbours read the same keys.
    """

    total: Int32
    in_order: Boolean  # No share is longer than the one before.
    pv_tiles: Divisor
    tiles_m: Int32
    section: Divisor  # its M tiles, over all its walks
    whole_sections: Int32
    walks: tuple[Divisor, Divisor]  # in a whole section, and in the last
    splits: Divisor
    matrices: Divisor
    group: Divisor  # matrices for each KV head

    @classmethod
    def of(cls, counts: Share, equal: Boolean, kv_bytes: Int64) -> "Shares":
        """`counts` says how many there are of each, and `kv_bytes` is the size of a sequence's KV head.

        If the shares are `equal` in length, each walk is a section.
        """
        pv_tiles, tiles_m, splits, matrices, kv_heads, batch = map(Int32, counts)
        walks, group = splits * matrices * batch, matrices // kv_heads
        fitting = cutlass.max(_L2_BYTES // cutlass.max(kv_bytes, Int64(1)), Int64(1)) * Int64(group * splits)
        whole = cutlass.max(Int32(cutlass.select_(equal, Int64(1), cutlass.min(fitting, Int64(walks)))), 1)
        sizes = (divisor(whole), divisor(walks - walks // whole * whole))
        sections = (divisor(whole * tiles_m), walks // whole, sizes)
        return cls(
            pv_tiles * tiles_m * walks,
            (whole == walks) | equal,
            divisor(pv_tiles),
            tiles_m,
            *sections,
            *map(divisor, (splits, matrices, group)),
        )

    def ctas(self, most: int) -> Int32:
        """Shares in order go round CTAs that stay, and load ahead. The GPU deals out others more evenly."""
        return Int32(cutlass.select_(self.in_order, cutlass.min(self.total, most), self.total))

    def _index(self, turn: Int32) -> Int32:
        """The CTAs take every other round backwards, so that long and short shares even out."""
        cta, ctas = cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
        return turn * ctas + Int32(cutlass.select_(turn & 1 == 0, cta, ctas - 1 - cta))

    def turns(self) -> Int32:
        """How many this CTA takes."""
        whole = Int32(Uint32(self.total) // Uint32(cute.arch.grid_dim()[0]))
        return whole + Int32(self._index(whole) < self.total)

    def mine(self, turn: Int32) -> Share:
        return self.at(self._index(turn))

    def at(self, index: Int32) -> Share:
        index, tile_pv = divide(index, self.pv_tiles)
        section, index = divide(index, self.section)
        from_last, walk = (
            Int32(cutlass.select_(section < self.whole_sections, *both))
            for both in zip(*(divide(index, walks) for walks in self.walks), strict=True)
        )
        walk, split = divide(section * self.walks[0].divisor + walk, self.splits)
        batch, matrix = divide(walk, self.matrices)
        return Share(
            tile_pv, self.tiles_m - 1 - from_last, split, matrix, divide(matrix, self.group)[0], batch
        )


def split_tiles(tiles: Int32, split: Int32, splits: Int32) -> tuple[Int32, Int32]:
    """The first of an even part of these KV tiles, and one past its last."""
    start, stop = (Int32(Uint32(tiles) * Uint32(i) // Uint32(splits)) for i in (split, split + 1))
    return start, stop


def dense_shares(tensors: Operands, rows: Rows, output: Output, tile_m: int, pv_n_tile: int) -> Shares:
    size, width, matrices, batch = tensors.o.shape
    tiles = (cute.ceil_div(width, pv_n_tile), cute.ceil_div(size, tile_m))
    equal = (rows.visible(rows.tokens - 1)[0] == 0) & (rows.visible(Int32(0))[1] == rows.keys)
    kv_bytes = Int64(rows.keys) * Int64(2 * (tensors.k.shape[1] + width))
    counts = Share(*tiles, output.splits, matrices, tensors.k.shape[2], batch)
    return Shares.of(counts, equal, kv_bytes)


class Place(NamedTuple):
    """The rows and the KV tiles of a dense kernel's share."""

    share: Share
    top: Int32
    bottom: Int32  # one past the last row that it writes
    first_tile: Int32
    tiles: Int32

    @classmethod
    def of(cls, share: Share, top: Int32, bottom: Int32, rows: Rows, output: Output, width: int) -> "Place":
        """A split with no KV tile gets the one past the keys, which no row sees."""
        first, tiles = rows.kv_tiles(top, bottom, width)
        if output.partials is not None:
            start, stop = split_tiles(tiles, share.split, output.splits)
            first = Int32(cutlass.select_(start < stop, first + start, (rows.keys + width - 1) // width))
            tiles = cutlass.max(stop - start, 1)
        return cls(share, top, bottom, first, tiles)

    def row(self, rows: Rows, offset: Int32) -> Row:
        (token, head), share = rows.locate(self.top + offset), self.share
        return Row(
            token, share.matrix * rows.heads + head, share.batch, share.split, self.top + offset < self.bottom
        )
