"""The warpgroup that gathers Q and the KV tiles into shared memory, on Hopper and on Blackwell.

It copies row by row, so pages may have any size, and a slot that is unused is never read. Such a slot gets
zeros, and a bias of -inf for its logits. On Hopper, TMA takes the tiles that need none of that.
"""

from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, cute, memory

from ..pipeline import Pipeline, make_pipeline
from ..work import Output
from . import copies
from .config import SLICE_BYTES, TILE, V4_ROW_BYTES, V4_SCALE_BYTES, MlaConfig
from .copies import PlainRows, V4Rows
from .problem import Item, Key, Problem
from .tma import TmaCache

THREADS = 128


class Tiles(NamedTuple):
    """What the loader fills."""

    q: cute.Pointer
    kv: cute.Pointer
    bias: cute.Tensor  # (keys, stages), which comes with V's upper half
    q_pipe: Pipeline
    parts: tuple[Pipeline, ...]

    @classmethod
    def of(
        cls,
        config: MlaConfig,
        dtype: type[cutlass.Numeric],
        smem: memory.SmemAllocator,
        q_consumers: int,
        consumers: int,
    ) -> "Tiles":
        q, kv = (
            smem.allocate_array(dtype, slices * TILE * TILE, byte_alignment=1024)
            for slices in (config.k_slices, config.stages * config.stage_slices)
        )
        bias = smem.allocate_array(Float32, TILE * config.stages, byte_alignment=16)
        q_pipe = make_pipeline(smem, 1, THREADS, q_consumers)
        parts = tuple(make_pipeline(smem, config.stages, THREADS, consumers) for _ in config.parts)
        return cls(q, kv, cute.make_tensor(bias, (TILE, config.stages)), q_pipe, parts)

    def stage_start(self, config: MlaConfig, step: Int32) -> Int32:
        return Int32(self.kv.toint()) + self.parts[0].stage(step) * (config.stage_slices * SLICE_BYTES)

    def wait_for_q(self, turn: Int32) -> None:
        self.q_pipe.wait_full(turn)
        cute.arch.fence_view_async_shared()

    def wait_for_part(self, config: MlaConfig, index: int, step: Int32) -> None:
        """After this, an MMA may read the part."""
        self.parts[index].wait_full(step)
        if not config.fp8:
            cute.arch.fence_view_async_shared()


def _fill(config: MlaConfig, tiles: Tiles, step: Int32, key: Key, rows: PlainRows | V4Rows) -> None:
    start = tiles.stage_start(config, step)
    values = None if config.v_in_k else PlainRows.at(key.other)
    for part, pipe in zip(config.parts, tiles.parts, strict=True):
        pipe.wait_empty(step)
        if values is None or part.is_k:
            rows.write(start, part.slices)
        else:
            k = config.k_slices
            values.write(start + k * SLICE_BYTES, range(part.slices.start - k, part.slices.stop - k))
        if config.v_in_k and part.v_half == 1:
            bias = Float32(cutlass.select_(key.address == 0, Float32(-Float32.inf), Float32(0)))
            tiles.bias[copies.own_row(), pipe.stage(step)] = bias
        rows.arrive(pipe.full(step))


@cute.jit
def _fill_by_tma(config: cutlass.Constexpr, tiles: Tiles, step: Int32, tma: TmaCache, place: tuple) -> None:
    leads = cute.arch.make_warp_uniform(cute.arch.warp_idx()) & 3 == 0
    size = config.stage_slices * TILE * TILE
    stage = tiles.kv + cute.assume(tiles.parts[0].stage(step) * size, divby=size)
    for index in cutlass.range_constexpr(len(tiles.parts)):
        pipe = tiles.parts[index]
        pipe.wait_empty(step)
        if leads:
            tma.copy(config, place, stage, config.parts[index].slices, pipe.full(step))
        if cutlass.const_expr(index == config.part_with(1)):
            tiles.bias[copies.own_row(), pipe.stage(step)] = Float32(0)
        cute.arch.mbarrier_arrive(pipe.full(step))


@cute.jit
def _fill_16_bits(
    config: cutlass.Constexpr,
    problem: Problem,
    tiles: Tiles,
    step: Int32,
    item: Item,
    tile: Int32,
    entry: Int32,
    key: Key,
) -> None:
    if cutlass.const_expr(problem.tma is None):
        _fill(config, tiles, step, key, PlainRows.at(key.address))
    else:
        whole, row = problem.whole_tile(item, tile, key)
        if cute.arch.vote_all_sync(whole):
            place = (cute.arch.make_warp_uniform(entry), item.share.kv_head, row)
            _fill_by_tma(config, tiles, step, problem.tma, place)
        else:
            _fill(config, tiles, step, key, PlainRows.at(key.address))


@cute.jit
def load(config: cutlass.Constexpr, problem: Problem, output: Output, tiles: Tiles) -> None:
    """It reads indices two tiles ahead, and prefetches the next share's Q into L2."""
    step, offset, turns = Int32(0), copies.own_row(), problem.shares.turns()
    for turn in cutlass.range(turns, unroll=1):
        item = problem.item(config, output, problem.shares.mine(turn))
        entry = problem.entry(config, item, item.first_tile, offset)
        next_entry = problem.entry(config, item, item.first_tile + 1, offset)
        tiles.q_pipe.wait_empty(turn)
        PlainRows.at(problem.query(item.share, offset)).write(Int32(tiles.q.toint()), range(config.k_slices))
        PlainRows.arrive(tiles.q_pipe.full(turn))
        key = problem.key(config, item, item.first_tile, offset, entry)
        for tile in cutlass.range(item.first_tile, item.past_last_tile, unroll=1):
            if cutlass.const_expr(config.fp8):
                later = problem.entry(config, item, tile + 2, offset)  # First, which gains 2% only here.
                rows = V4Rows.load(key.address, key.other)
            else:
                _fill_16_bits(config, problem, tiles, step, item, tile, entry, key)
                later = problem.entry(config, item, tile + 2, offset)
            following = problem.key(config, item, tile + 1, offset, next_entry)
            entry, next_entry = next_entry, later
            if (tile == cutlass.max(item.past_last_tile - 2, item.first_tile)) & (turn + 1 < turns):
                copies.prefetch(problem.query(problem.shares.mine(turn + 1), offset), 2 * config.head_dim)
            if cutlass.const_expr(config.fp8):
                # Only one tile fits in registers, so the next waits in L2. For 16 bits, that was slower.
                copies.prefetch(following.address, V4_ROW_BYTES)
                copies.prefetch(following.other, V4_SCALE_BYTES)
                _fill(config, tiles, step, key, rows)
            key, step = following, step + 1
    for index in cutlass.range_constexpr(len(tiles.parts)):
        tiles.parts[index].drain(step)
