"""The sm_90a MLA kernel. O takes 128 registers of each thread in two warpgroups, so they split its columns.

    loader            Q and the KV tiles
    first warpgroup   S and the softmax of tiles 0, 2, 4, ..., and O += P V of every tile for V's upper half
    second warpgroup  the same for tiles 1, 3, 5, ... and V's lower half

They send each other their P. For two tiles A and B, the tensor cores run S(A), S(B), PV(A) and PV(B), so each
softmax has the other tile's MMAs beside it, and each stage has time to be filled again. With V4's cache the
loader needs the registers of the second S, so there the first warpgroup makes every P.

If two CTAs are paired, TMA multicasts each tile to both, so a stage is empty only once both have released it.
"""

from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, cute, memory
from cutlass.cute.nvgpu import warpgroup

from .. import wgmma
from ..pipeline import arrive_in_pair, arrive_once
from ..wgmma import HALVES
from ..work import Output
from . import loader
from .config import HALF, TILE, MlaConfig
from .hopper_softmax import BOTH, FIRST, MAX, SECOND, SUM, Mailbox, Registers, own_thread, weigh
from .loader import Tiles
from .problem import Item, Problem

_ISSUED_BARRIER = 3  # The mailbox has 1 and 2.
_LOWER, _UPPER = 0, 1  # halves of V


class Shared(NamedTuple):
    tiles: Tiles
    mailbox: Mailbox


class HopperMla:
    def __init__(self, config: MlaConfig, dtype: type[cutlass.Numeric]) -> None:
        self.config, self.dtype, self.alternate = config, dtype, not config.fp8
        # Of the loader and the two others. ptxas keeps 24 out of MMAs, so O and P alone need 170.
        self.registers = (88, 208, 208) if self.alternate else (120, 208, 176)

    def launch(self, problem: Problem, output: Output, stream: CUstream) -> None:
        self.kernel(problem, output).launch(
            grid=(problem.ctas(self.config), 1, 1),
            block=(3 * wgmma.THREADS, 1, 1),
            cluster=(self.config.cluster, 1, 1) if self.config.paired else None,
            min_blocks_per_mp=1,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, problem: Problem, output: Output) -> None:
        smem, group = memory.SmemAllocator(), cute.arch.make_warp_uniform(cute.arch.warp_idx()) // 4
        tiles = Tiles.of(self.config, self.dtype, smem, q_consumers=8, consumers=4 * self.config.cluster)
        shared = Shared(tiles, Mailbox.of(self.dtype, smem))
        if cutlass.const_expr(output.partials is not None):
            cute.arch.griddepcontrol_launch_dependents()
        cute.arch.mbarrier_init_fence()
        cute.arch.sync_threads()
        if cutlass.const_expr(self.config.paired):
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()
        if group == 0:
            cute.arch.setmaxregister_decrease(self.registers[0])
            loader.load(self.config, problem, output, tiles)
        elif group == 1:
            cute.arch.setmaxregister_increase(self.registers[1])
            self._first(problem, output, shared)
        else:
            cute.arch.setmaxregister_increase(self.registers[2])
            self._second(problem, output, shared)

    @cute.jit
    def _first(self, problem: Problem, output: Output, shared: Shared) -> None:
        """Every P that it sends gets a reply: the next tile's P, or a signal that frees the mailbox."""
        config, (tiles, mailbox), step, stride = self.config, shared, Int32(0), 1 + self.alternate
        for turn in cutlass.range(problem.shares.turns(), unroll=1):
            item, mine = problem.item(config, output, problem.shares.mine(turn)), Registers.of(self.dtype)
            sinks = _sinks(problem, output, item)
            tiles.wait_for_q(turn)
            for tile in cutlass.range(item.first_tile, item.past_last_tile, stride, unroll=1):
                s, bias = self._start_s(tiles, step), _bias(tiles, step)
                warpgroup.wait_group(0)
                if tile + stride >= item.past_last_tile:
                    arrive_once(tiles.q_pipe.empty(turn))
                weigh(config, s, bias, problem, output, item, tile, mine)
                _send_p(s, mine, mailbox, SECOND)
                self._add_pv(mine, tiles, _UPPER, step)
                mailbox.wait(FIRST)
                step += 1
                if self.alternate & (tile + 1 < item.past_last_tile):
                    mailbox.read(mine)
                    self._start_pv(mine, tiles, _UPPER, step)
                    cute.arch.barrier_arrive(barrier_id=_ISSUED_BARRIER, number_of_threads=BOTH)
                    self._finish_pv(tiles, _UPPER, step)
                    step += 1
            _store(mine, sinks, problem, output, item, _UPPER)

    @cute.jit
    def _second(self, problem: Problem, output: Output, shared: Shared) -> None:
        config, (tiles, mailbox), step = self.config, shared, Int32(0)
        for turn in cutlass.range(problem.shares.turns(), unroll=1):
            item, mine = problem.item(config, output, problem.shares.mine(turn)), Registers.of(self.dtype)
            sinks, count = _sinks(problem, output, item), item.past_last_tile - item.first_tile
            pairs = (count >> 1) * self.alternate
            tiles.wait_for_q(turn)
            if pairs == 0:
                arrive_once(tiles.q_pipe.empty(turn))
            if cutlass.const_expr(self.alternate):
                for pair in cutlass.range(pairs, unroll=1):
                    s = self._start_s(tiles, step + 1)
                    warpgroup.wait_group(0)
                    if pair == pairs - 1:
                        arrive_once(tiles.q_pipe.empty(turn))
                    mailbox.wait(SECOND)
                    mailbox.read(mine)
                    self._start_pv(mine, tiles, _LOWER, step)
                    tile = item.first_tile + 2 * pair + 1
                    weigh(config, s, _bias(tiles, step + 1), problem, output, item, tile, mine)
                    # It is full, but without a branch here ptxas waits for the PV before the exponentials.
                    tiles.parts[-1].wait_full(step + 1)
                    self._finish_pv(tiles, _LOWER, step)
                    _send_p(s, mine, mailbox, FIRST)
                    # The upper half goes first, as it is loaded first. This one then runs beside the next S.
                    cute.arch.barrier(barrier_id=_ISSUED_BARRIER, number_of_threads=BOTH)
                    self._add_pv(mine, tiles, _LOWER, step + 1)
                    step += 2
            for _ in cutlass.range(count - 2 * pairs, unroll=1):
                mailbox.wait(SECOND)
                mailbox.read(mine)
                mailbox.signal(FIRST)
                self._add_pv(mine, tiles, _LOWER, step)
                step += 1
            _store(mine, sinks, problem, output, item, _LOWER)

    def _slices(self, start: cute.Pointer, first: Int32, count: int, for_pv: bool = False) -> cute.Tensor:
        """As an MMA's operand: (rows, columns), or for V (columns, keys)."""
        kinds = warpgroup.SmemLayoutAtomKind
        atom = warpgroup.make_smem_layout_atom(kinds.MN_SW128 if for_pv else kinds.K_SW128, self.dtype)
        shape, order = ((count * TILE, TILE), (1, 0)) if for_pv else ((TILE, count * TILE), (0, 1))
        layout = cute.tile_to_shape(atom, shape, order=order)
        start += cute.assume(Int32(first) * TILE * TILE, divby=TILE * TILE)
        return cute.make_tensor(cute.recast_ptr(start, layout.inner), layout.outer)

    def _first_slice(self, tiles: Tiles, index: int, step: Int32) -> Int32:
        return (
            tiles.parts[index].stage(step) * self.config.stage_slices + self.config.parts[index].slices.start
        )

    def _start_s(self, tiles: Tiles, step: Int32) -> cute.Tensor:
        qk = wgmma.make(self.dtype, TILE, 1, for_pv=False)
        s, mine = cute.make_rmem_tensor(qk.partition_shape_C((TILE, TILE)), Float32), qk.get_slice(0)
        for index, part in enumerate(self.config.parts):
            q = self._slices(tiles.q, part.slices.start, len(part.slices))
            k = self._slices(tiles.kv, self._first_slice(tiles, index, step), len(part.slices))
            tiles.wait_for_part(self.config, index, step)
            tQ, tK = qk.make_fragment_A(mine.partition_A(q)), qk.make_fragment_B(mine.partition_B(k))
            wgmma.issue(qk, s, tQ, 0, tK, index > 0)
        return s

    def _start_pv(self, mine: Registers, tiles: Tiles, v_half: int, step: Int32) -> None:
        """Whichever warpgroup made P has waited for every part."""
        pv, first = (
            wgmma.make(self.dtype, HALF, 1, for_pv=True),
            self._first_slice(tiles, self.config.part_with(v_half), step),
        )
        v = self._slices(tiles.kv, first, HALF // TILE, for_pv=True)
        wgmma.issue(pv, mine.o, mine.p, 0, pv.make_fragment_B(pv.get_slice(0).partition_B(v)), True)

    def _finish_pv(self, tiles: Tiles, v_half: int, step: Int32) -> None:
        warpgroup.wait_group(0)
        arrive = arrive_in_pair if self.config.paired else arrive_once
        arrive(tiles.parts[self.config.part_with(v_half)].empty(step))

    def _add_pv(self, mine: Registers, tiles: Tiles, v_half: int, step: Int32) -> None:
        self._start_pv(mine, tiles, v_half, step)
        self._finish_pv(tiles, v_half, step)


def _send_p(s: cute.Tensor, mine: Registers, mailbox: Mailbox, receiver: int) -> None:
    wgmma.narrow(s, mine.p)
    mailbox.send(receiver, mine)
    wgmma.rescale_if_needed(mine.o, mine.factors)


def _bias(tiles: Tiles, step: Int32) -> cute.TensorSSA:
    return wgmma.part(tiles.bias[None, tiles.parts[0].stage(step)], own_thread()).load()


def _sinks(problem: Problem, output: Output, item: Item) -> list[Float32]:
    return [output.sink(problem.row(item.share, wgmma.row_of(own_thread(), half))) for half in HALVES]


def _store(
    mine: Registers, sinks: list[Float32], problem: Problem, output: Output, item: Item, v_half: int
) -> None:
    leads = (wgmma.first_column(own_thread()) == 0) & (v_half == _UPPER)
    for half in HALVES:
        row, row_sum = (
            problem.row(item.share, wgmma.row_of(own_thread(), half)),
            wgmma.quad_sum(mine.rows[half, SUM]),
        )
        values = wgmma.row(mine.o, half).load() * output.finish(
            row, mine.rows[half, MAX], row_sum, sinks[half], leads
        )
        wgmma.store_row(values, output.columns(row, v_half * HALF, HALF), row.real)
