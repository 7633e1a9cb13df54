"""Which rows and keys a share of an MLA kernel has, and where each lies in global memory."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, Uint32, cute

from ..rows import MOST_ROWS, Divisor, divide, divisor
from ..shares import Share, Shares, split_tiles
from ..views import View, as_tensor, is_given, pointer
from ..work import Output, Row
from .config import TILE, V4_ROW_BYTES, V4_SCALE_BYTES, MlaConfig
from .tma import TmaCache


class Matrices(NamedTuple):
    """The rows of a tensor of (batch or pages, heads, rows, columns). Strides are in bytes."""

    start: Int64
    strides: tuple[Int64, ...]

    @classmethod
    def of(cls, view: View, fp8: bool = False) -> "Matrices":
        strides = (
            (view.strides[0], Int64(0), Int64(V4_ROW_BYTES)) if fp8 else (2 * x for x in view.strides[:3])
        )
        return cls(view.address, tuple(strides))

    def address(self, *place: Int32) -> Int64:
        return sum(
            (Int64(Uint32(i)) * stride for i, stride in zip(place, self.strides, strict=True)), self.start
        )


class Key(NamedTuple):
    """Where a key lies. An unused slot has the address 0."""

    address: Int64
    other: Int64  # of its scales in V4's format, or of its value if V is not in K


class Pool(NamedTuple):
    """A cache, and the table by which a sequence's slots name its rows."""

    rows: Matrices
    pages: Int32
    page_size: Divisor
    table: cute.Tensor  # (batch, tokens, slots) of top-k indices, or a block table; a null pointer if dense
    lengths: cute.Tensor  # (batch, tokens); a null pointer if every slot counts
    slots: Int32

    @classmethod
    def of(cls, config: MlaConfig, cache: View, table: View, lengths: View) -> "Pool":
        pages, _, page_size, _ = cache.shape
        if config.sparse:
            slots = table.shape[2]
        else:
            own_pages = Int32(cutlass.select_(table.address != 0, table.shape[1], Int32(1)))
            slots = Int32(cutlass.min(Int64(own_pages) * Int64(page_size), Int64(MOST_ROWS)))
            table, lengths = (
                View(x.address, (x.shape[0], 1, *x.shape[1:]), (x.strides[0], 0, *x.strides[1:]))
                for x in (table, lengths)
            )
        pages = pages * Int32(page_size > 0)
        tables = (as_tensor(Int32, x) for x in (table, lengths))
        return cls._make((Matrices.of(cache, config.fp8), pages, divisor(page_size), *tables, slots))

    def length(self, batch: Int32, token: Int32) -> Int32:
        given = _read(_address(self.lengths, batch, token), is_given(self.lengths), self.slots)
        return cutlass.min(cutlass.max(given, 0), MOST_ROWS)


def _address(table: cute.Tensor, *place: Int32 | int) -> Int64:
    return (table.iterator + table.layout(place)).toint()


@cute.jit
def _read(address: Int64, wanted: Boolean, default: Int32) -> Int32:
    value = Int32(default)
    if wanted:
        value = cute.make_tensor(pointer(Int32, address, 4), 1)[0]
    return value


class Item(NamedTuple):
    """A share's rows and KV tiles. The first pool's tiles start at slot `start`, and the second's follow."""

    share: Share
    token: Int32  # of its first row
    diagonal: Int32  # the key on token 0's
    start: Int32
    stop: Int32
    extra_stop: Int32
    own_tiles: Int32  # of the first pool
    first_tile: Int32
    past_last_tile: Int32


class Problem(NamedTuple):
    """A matrix has a run of rows for each token, with a row for each of its packed heads.

    Under top-k, each token has its own keys, so a run is padded to whole tiles.
    """

    shares: Shares
    q: Matrices
    v: Matrices
    pool: Pool
    extra: Pool
    tokens: Int32
    heads: Int32
    run: Divisor
    left: Int32  # keys that a token sees on each side of its diagonal
    right: Int32
    top_left: Int32
    tma: TmaCache | None

    @classmethod
    def of(
        cls,
        config: MlaConfig,
        x: Any,
        heads: Int32,
        left: Int32,
        right: Int32,
        top_left: Int32,
        splits: Int32,
    ) -> "Problem":
        """`x` has a `View` of each tensor, and `heads` counts those in a matrix."""
        batch, all_heads, tokens, _ = x.q.shape
        tables = (x.indices, x.topk_length) if config.sparse else (x.page_table, x.seqlens_k)
        pool = Pool.of(config, x.k, *tables)
        extra = Pool.of(config, x.extra_k, x.extra_indices, x.extra_topk_length) if config.sparse else pool
        run = cute.ceil_div(heads, TILE) * TILE if config.sparse else heads
        counts = Share(1, cute.ceil_div(tokens * run, TILE), splits, all_heads // heads, x.k.shape[1], batch)
        kv_bytes = Int64(pool.slots) * (2 * TILE * config.stage_slices)
        shares = Shares.of(counts, (right == MOST_ROWS) | (tokens <= TILE), kv_bytes)
        matrices = (Matrices.of(x.q), Matrices.of(x.v))
        return cls(shares, *matrices, pool, extra, tokens, heads, divisor(run), left, right, top_left, None)

    def ctas(self, config: MlaConfig) -> Int32:
        """Under top-k, shares are short and alike, so CTAs stay and load ahead. The GPU deals out others."""
        return self.shares.ctas(config.sms) if config.sparse else self.shares.total

    def row(self, share: Share, offset: Int32) -> Row:
        token, head = divide(share.tile_m * TILE + offset, self.run)
        real = (token < self.tokens) & (head < self.heads)
        head = share.matrix * self.heads + cutlass.min(head, self.heads - 1)
        return Row(cutlass.min(token, self.tokens - 1), head, share.batch, share.split, real)

    def query(self, share: Share, offset: Int32) -> Int64:
        """The address of a row of Q, or 0 for one that pads the tile."""
        row = self.row(share, offset)
        return Int64(cutlass.select_(row.real, self.q.address(row.batch, row.head, row.token), Int64(0)))

    def visible(self, diagonal: Int32, token: Int32) -> tuple[Int32, Int32]:
        """The first key that the masks leave to a token, and one past the last."""
        return diagonal + token - self.left, diagonal + token + self.right + 1

    def item(self, config: MlaConfig, output: Output, share: Share) -> Item:
        """It has at least one tile, whose slots may all be unused."""
        token = self.row(share, Int32(0)).token
        length, start, diagonal, extra_stop = (
            self.pool.length(share.batch, token),
            Int32(0),
            Int32(0),
            Int32(0),
        )
        stop = cutlass.min(length, self.pool.slots)
        if config.sparse:
            extra_stop = cutlass.min(self.extra.length(share.batch, token), self.extra.slots)
        else:
            diagonal = (length - self.tokens) * (1 - self.top_left)
            start = cutlass.max(self.visible(diagonal, token)[0], 0)
            stop = cutlass.min(self.visible(diagonal, self.row(share, Int32(TILE - 1)).token)[1], stop)
        own_tiles = _tiles(cutlass.max(stop - start, 0))
        first, past_last = Int32(0), own_tiles + _tiles(extra_stop)
        if output.partials is not None:
            tiles, (first, past_last) = past_last, split_tiles(past_last, share.split, output.splits)
            first = Int32(cutlass.select_(first < past_last, first, tiles))
        return Item(
            share,
            token,
            diagonal,
            start,
            stop,
            extra_stop,
            own_tiles,
            first,
            cutlass.max(past_last, first + 1),
        )

    def entry(self, config: MlaConfig, item: Item, tile: Int32, offset: Int32) -> Int32:
        """Read a slot's top-k index or its page, which is -1 if it is unused. `key` takes it further."""
        batch, slot = item.share.batch, item.start + tile * TILE + offset
        wanted = (tile < item.past_last_tile) & (slot < item.stop)
        if not config.sparse:
            default = Int32(cutlass.select_(wanted, batch, Int32(-1)))
            address = _address(self.pool.table, batch, 0, divide(slot, self.pool.page_size)[0])
            return _read(address, wanted & is_given(self.pool.table), default)
        # One load serves both pools, since a second would wait for the first.
        extra_slot = slot - item.own_tiles * TILE
        addresses = (
            _address(self.pool.table, batch, item.token, slot),
            _address(self.extra.table, batch, item.token, extra_slot),
        )
        wanted |= (tile < item.past_last_tile) & (extra_slot >= 0) & (extra_slot < item.extra_stop)
        return _read(Int64(cutlass.select_(extra_slot < 0, *addresses)), wanted, Int32(-1))

    def whole_tile(self, item: Item, tile: Int32, key: Key) -> tuple[Boolean, Int32]:
        """Whether the dense tile of this key is 64 used rows of one page, and its first row there."""
        first = item.start + tile * TILE
        row, size = divide(first, self.pool.page_size)[1], self.pool.page_size.divisor
        return (key.address != 0) & (row + TILE <= size) & (first + TILE <= item.stop), row

    def key(self, config: MlaConfig, item: Item, tile: Int32, offset: Int32, entry: Int32) -> Key:
        """Whatever `entry` holds, the key lies inside its pool or is unused."""

        def in_pool(pool: Pool) -> Key:
            if config.sparse:
                page, row = divide(cutlass.max(entry, 0), pool.page_size)
            else:
                page, row = entry, divide(item.start + tile * TILE + offset, pool.page_size)[1]
            address = pool.rows.address(page, item.share.kv_head, row)
            if config.fp8:
                other = (
                    address + Int64(pool.page_size.divisor - row) * V4_ROW_BYTES + Int64(row) * V4_SCALE_BYTES
                )
            else:
                other = Int64(0) if config.v_in_k else self.v.address(page, item.share.kv_head, row)
            return _either((entry >= 0) & (page < pool.pages), Key(address, other), Key(Int64(0), Int64(0)))

        own = in_pool(self.pool)
        return _either(tile < item.own_tiles, own, in_pool(self.extra)) if config.sparse else own


def _tiles(slots: Int32) -> Int32:
    return Int32(Uint32(slots + TILE - 1) // TILE)


def _either(first: Boolean, a: Key, b: Key) -> Key:
    return Key._make(Int64(cutlass.select_(first, x, y)) for x, y in zip(a, b, strict=True))
