"""The sm_90a MLA kernel. O takes 128 registers of each thread in two warpgroups, so they split its columns.

    loader            Q and the KV tiles
    first warpgroup   S and the softmax of tiles 0, 2, 4, ..., and O += P V of every tile for V's upper half
    second warpgroup  the same for tiles 1, 3, 5, ... and V's lower half

They send each other their P. For two tiles A and B, the tensor cores run S(A), S(B), PV(A) and PV(B), so each
softmax has the other tile's MMAs beside it, and each stage has time to be filled again. With V4's cache the
loader needs the registers of the second S, so there the first warpgroup makes every P.
"""

from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, cute, memory
from cutlass.cute.nvgpu import warpgroup

from .. import softmax, wgmma
from ..pipeline import arrive_once
from ..wgmma import HALVES
from ..work import Output
from . import loader
from .config import HALF, TILE, MlaConfig
from .hopper_softmax import BOTH, FIRST, SECOND, Mailbox, Registers, adopt, own_thread, weigh
from .loader import Tiles
from .problem import Item, Problem

_ISSUED_BARRIER = 3  # The mailbox has 1 and 2.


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
            grid=(problem.ctas(self.config), 1, 1), block=(3 * wgmma.THREADS, 1, 1), min_blocks_per_mp=1, stream=stream
        )

    @cute.kernel
    def kernel(self, problem: Problem, output: Output) -> None:
        smem, group = memory.SmemAllocator(), cute.arch.make_warp_uniform(cute.arch.warp_idx()) // 4
        tiles = Tiles.of(self.config, self.dtype, smem, q_consumers=8, consumers=4)
        shared = Shared(tiles, Mailbox.of(self.dtype, smem))
        if cutlass.const_expr(output.partials is not None):
            cute.arch.griddepcontrol_launch_dependents()
        cute.arch.mbarrier_init_fence()
        cute.arch.sync_threads()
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
        """Every message that it sends gets a reply, which frees the mailbox."""
        (tiles, mailbox), step, stride = shared, Int32(0), 1 + self.alternate
        for turn in cutlass.range(problem.shares.count(), unroll=1):
            item, mine = problem.item(self.config, output, problem.shares.mine(turn)), Registers.of(self.dtype)
            sinks = _sinks(problem, output, item)
            tiles.wait_for_q(turn)
            for tile in cutlass.range(item.first_tile, item.past_last_tile, stride, unroll=1):
                s, bias = self._finished_s(tiles, step)
                if tile + stride >= item.past_last_tile:
                    arrive_once(tiles.q_pipe.empty(turn))
                weigh(self.config, s, bias, problem, output, item, tile, mine)
                self._send_p(s, mine, mailbox, SECOND)
                self._add_pv(mine, tiles, FIRST, step)
                mailbox.wait(FIRST)
                step += 1
                if self.alternate & (tile + 1 < item.past_last_tile):
                    adopt(mailbox, mine)
                    self._start_pv(mine, tiles, FIRST, step)
                    if cutlass.const_expr(self.config.stagger and self.alternate):
                        cute.arch.barrier_arrive(barrier_id=_ISSUED_BARRIER, number_of_threads=BOTH)
                    _finish_pv(tiles, FIRST, step)
                    step += 1
            mailbox.send(SECOND, mine.sums)
            mailbox.wait(FIRST)
            _store(mine, mailbox.rows(), sinks, problem, output, item, FIRST)

    @cute.jit
    def _second(self, problem: Problem, output: Output, shared: Shared) -> None:
        (tiles, mailbox), step = shared, Int32(0)
        for turn in cutlass.range(problem.shares.count(), unroll=1):
            item, mine = problem.item(self.config, output, problem.shares.mine(turn)), Registers.of(self.dtype)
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
                    adopt(mailbox, mine)
                    self._start_pv(mine, tiles, SECOND, step)
                    weigh(self.config, s, _bias(tiles, step + 1), problem, output, item, item.first_tile + 2 * pair + 1, mine)
                    # It is full, but without a branch here ptxas waits for the PV before the exponentials.
                    tiles.parts[SECOND].wait_full(step + 1)
                    _finish_pv(tiles, SECOND, step)
                    self._send_p(s, mine, mailbox, FIRST)
                    if cutlass.const_expr(self.config.stagger):  # This PV then runs while the first starts its next S.
                        cute.arch.barrier(barrier_id=_ISSUED_BARRIER, number_of_threads=BOTH)
                    self._add_pv(mine, tiles, SECOND, step + 1)
                    step += 2
            for _ in cutlass.range(count - 2 * pairs, unroll=1):
                mailbox.wait(SECOND)
                adopt(mailbox, mine)
                mailbox.send(FIRST)
                self._add_pv(mine, tiles, SECOND, step)
                step += 1
            mailbox.wait(SECOND)
            others = mailbox.rows()
            mailbox.send(FIRST, mine.sums)
            _store(mine, others, sinks, problem, output, item, SECOND)

    def _slices(self, start: cute.Pointer, first: Int32, count: int, for_pv: bool = False) -> cute.Tensor:
        """As an MMA's operand: (rows, columns), or for V (columns, keys)."""
        kinds = warpgroup.SmemLayoutAtomKind
        atom = warpgroup.make_smem_layout_atom(kinds.MN_SW128 if for_pv else kinds.K_SW128, self.dtype)
        shape, order = ((count * TILE, TILE), (1, 0)) if for_pv else ((TILE, count * TILE), (0, 1))
        layout = cute.tile_to_shape(atom, shape, order=order)
        start += cute.assume(Int32(first) * TILE * TILE, divby=TILE * TILE)
        return cute.make_tensor(cute.recast_ptr(start, layout.inner), layout.outer)

    def _first_slice(self, tiles: Tiles, index: int, step: Int32) -> Int32:
        return tiles.parts[index].stage(step) * self.config.stage_slices + self.config.parts[index].slices.start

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

    def _finished_s(self, tiles: Tiles, step: Int32) -> tuple[cute.Tensor, cute.TensorSSA]:
        s, bias = self._start_s(tiles, step), _bias(tiles, step)
        warpgroup.wait_group(0)
        return s, bias

    @staticmethod
    def _send_p(s: cute.Tensor, mine: Registers, mailbox: Mailbox, receiver: int) -> None:
        wgmma.narrow(s, mine.p)
        mailbox.send(receiver, mine.maxima, mine.p)
        wgmma.rescale_if_needed(mine.o, mine.factors)

    def _start_pv(self, mine: Registers, tiles: Tiles, group: int, step: Int32) -> None:
        """Each warpgroup has one part's half of V. Whichever made P has waited for both parts."""
        pv = wgmma.make(self.dtype, HALF, 1, for_pv=True)
        v = self._slices(tiles.kv, self._first_slice(tiles, group, step), HALF // TILE, for_pv=True)
        wgmma.issue(pv, mine.o, mine.p, 0, pv.make_fragment_B(pv.get_slice(0).partition_B(v)), True)

    def _add_pv(self, mine: Registers, tiles: Tiles, group: int, step: Int32) -> None:
        self._start_pv(mine, tiles, group, step)
        _finish_pv(tiles, group, step)


def _finish_pv(tiles: Tiles, group: int, step: Int32) -> None:
    warpgroup.wait_group(0)
    arrive_once(tiles.parts[group].empty(step))


def _bias(tiles: Tiles, step: Int32) -> cute.TensorSSA:
    return wgmma.part(tiles.bias[None, tiles.parts[0].stage(step)], own_thread()).load()


def _sinks(problem: Problem, output: Output, item: Item) -> list[Float32]:
    return [output.sink(problem.row(item.share, wgmma.row_of(own_thread(), half))) for half in HALVES]


def _store(
    mine: Registers,
    other_sums: cute.Tensor,
    sinks: list[Float32],
    problem: Problem,
    output: Output,
    item: Item,
    group: int,
) -> None:
    leads = (wgmma.first_column(own_thread()) == 0) & (group == FIRST)
    for half in HALVES:
        row = problem.row(item.share, wgmma.row_of(own_thread(), half))
        row_sum = wgmma.quad_sum(mine.sums[half] + other_sums[half])
        values = wgmma.row(mine.o, half).load() * output.finish(row, mine.maxima[half], row_sum, sinks[half], leads)
        wgmma.store_row(values, output.columns(row, HALF * (group == FIRST), HALF), row.real)
