"""The sm_90a MLA kernel. O takes 128 registers of each thread in two warpgroups, so they split its columns.

    loader             Q and the KV tiles
    softmax warpgroup  S = Q K', the softmax, and O += P V for V's upper half
    second warpgroup   O += P V for V's lower half, with the first one's P

The second holds back its PV until the next S has been issued, so that the tensor cores have work during the
softmax.
"""

from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, cute, memory
from cutlass.cute.nvgpu import warpgroup

from .. import ptx, softmax, wgmma
from ..pipeline import arrive_once
from ..wgmma import HALVES
from ..work import Output
from . import loader
from .config import HALF, TILE, MlaConfig
from .loader import Tiles
from .problem import Item, Problem

_SENT_BARRIER, _READ_BARRIER, _ISSUED_BARRIER = 1, 2, 3
_BOTH = 2 * wgmma.THREADS
# Each thread begins with 168 registers. ptxas keeps the first 24 out of MMAs, so O and P alone need 170.
_LOADER_REGISTERS, _SOFTMAX_REGISTERS, _SECOND_REGISTERS = 120, 208, 176


def _thread() -> Int32:
    return cute.arch.thread_idx()[0] & (wgmma.THREADS - 1)


class Mailbox(NamedTuple):
    """From each thread of the softmax warpgroup to the same thread of the second: P, and its rows' factors."""

    p: cute.Tensor  # (a vector, threads, vectors)
    factors: cute.Tensor  # (2, threads)

    @classmethod
    def of(cls, dtype: type[cutlass.Numeric], smem: memory.SmemAllocator) -> "Mailbox":
        p = smem.allocate_array(dtype, TILE * TILE, byte_alignment=16)
        factors = smem.allocate_array(Float32, _BOTH, byte_alignment=16)
        return cls(cute.make_tensor(p, (8, wgmma.THREADS, 4)), cute.make_tensor(factors, (2, wgmma.THREADS)))

    def send(self, factors: cute.Tensor, p: cute.Tensor | None = None) -> None:
        cute.arch.barrier(barrier_id=_READ_BARRIER, number_of_threads=_BOTH)
        cute.autovec_copy(factors, self.factors[None, _thread()])
        if p is not None:
            cute.autovec_copy(cute.make_tensor(p.iterator, (8, 4)), self.p[None, _thread(), None])
        cute.arch.barrier_arrive(barrier_id=_SENT_BARRIER, number_of_threads=_BOTH)

    def receive(self, factors: cute.Tensor, p: cute.Tensor | None = None) -> None:
        cute.arch.barrier(barrier_id=_SENT_BARRIER, number_of_threads=_BOTH)
        cute.autovec_copy(self.factors[None, _thread()], factors)
        if p is not None:
            cute.autovec_copy(self.p[None, _thread(), None], cute.make_tensor(p.iterator, (8, 4)))
        self.open()

    @staticmethod
    def open() -> None:
        cute.arch.barrier_arrive(barrier_id=_READ_BARRIER, number_of_threads=_BOTH)


class HopperMla:
    def __init__(self, config: MlaConfig, dtype: type[cutlass.Numeric]) -> None:
        self.config, self.dtype = config, dtype

    def launch(self, problem: Problem, output: Output, stream: CUstream) -> None:
        self.kernel(problem, output).launch(
            grid=(problem.ctas(self.config), 1, 1), block=(3 * wgmma.THREADS, 1, 1), min_blocks_per_mp=1, stream=stream
        )

    @cute.kernel
    def kernel(self, problem: Problem, output: Output) -> None:
        smem, group = memory.SmemAllocator(), cute.arch.make_warp_uniform(cute.arch.warp_idx()) // 4
        tiles, mailbox = Tiles.of(self.config, self.dtype, smem, consumers=4), Mailbox.of(self.dtype, smem)
        if cutlass.const_expr(output.partials is not None):
            cute.arch.griddepcontrol_launch_dependents()
        cute.arch.mbarrier_init_fence()
        cute.arch.sync_threads()
        if group == 0:
            cute.arch.setmaxregister_decrease(_LOADER_REGISTERS)
            loader.load(self.config, problem, output, tiles)
        elif group == 1:
            cute.arch.setmaxregister_increase(_SOFTMAX_REGISTERS)
            self._softmax(problem, output, tiles, mailbox)
        else:
            cute.arch.setmaxregister_increase(_SECOND_REGISTERS)
            self._second(problem, output, tiles, mailbox)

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

    def _add_pv(self, o: cute.Tensor, p: cute.Tensor, tiles: Tiles, index: int, step: Int32) -> None:
        """Multiply by one part's half of V, and release the part."""
        pv = wgmma.make(self.dtype, HALF, 1, for_pv=True)
        v = self._slices(tiles.kv, self._first_slice(tiles, index, step), HALF // TILE, for_pv=True)
        wgmma.issue(pv, o, p, 0, pv.make_fragment_B(pv.get_slice(0).partition_B(v)), True)
        warpgroup.wait_group(0)
        arrive_once(tiles.parts[index].empty(step))

    def _registers(self) -> tuple[cute.Tensor, cute.Tensor, cute.Tensor]:
        """O, which starts at 0, P, and a factor for each of the thread's rows."""
        pv = wgmma.make(self.dtype, HALF, 1, for_pv=True)
        o = cute.make_rmem_tensor(pv.partition_shape_C((TILE, HALF)), Float32)
        o.fill(0)
        return o, cute.make_rmem_tensor(pv.partition_shape_A((TILE, TILE)), self.dtype), cute.make_rmem_tensor(2, Float32)

    @cute.jit
    def _softmax(self, problem: Problem, output: Output, tiles: Tiles, mailbox: Mailbox) -> None:
        config, step, thread = self.config, Int32(0), _thread()
        for turn in cutlass.range(problem.shares.count(), unroll=1):
            item, (o, p, factors) = problem.item(config, output, problem.shares.mine(turn)), self._registers()
            maxima, sums = (cute.make_rmem_tensor(2, Float32) for _ in range(2))
            maxima.fill(-Float32.inf)
            sums.fill(0)
            sinks = [output.sink(problem.row(item.share, wgmma.row_of(thread, half))) for half in HALVES]
            tiles.wait_for_q(turn)
            for tile in cutlass.range(item.first_tile, item.past_last_tile, unroll=1):
                s = self._start_s(tiles, step)
                if cutlass.const_expr(config.stagger):
                    ptx.run(f"@$0 bar.arrive {_ISSUED_BARRIER}, {_BOTH};", Boolean(tile > item.first_tile))
                bias = wgmma.part(tiles.bias[None, tiles.parts[0].stage(step)], thread).load()
                warpgroup.wait_group(0)
                if tile == item.past_last_tile - 1:
                    arrive_once(tiles.q_pipe.empty(turn))
                for half in cutlass.range_constexpr(2):
                    wgmma.row(s, half).store(wgmma.row(s, half).load() * output.scale_log2 + bias)
                if cutlass.const_expr(not config.sparse):
                    _mask(s, problem, item, item.start + tile * TILE)
                for half in cutlass.range_constexpr(2):
                    logits = wgmma.row(s, half)
                    new_max = softmax.raised_max(maxima[half], wgmma.quad_max(softmax.peak(logits)), output.slack)
                    maxima[half], sums[half], factors[half] = softmax.step(logits, new_max, maxima[half], sums[half])
                wgmma.narrow(s, p)
                mailbox.send(factors, p)
                wgmma.rescale_if_needed(o, factors)
                self._add_pv(o, p, tiles, 0, step)
                step += 1
            for half in cutlass.range_constexpr(2):
                row, leads = problem.row(item.share, wgmma.row_of(thread, half)), wgmma.first_column(thread) == 0
                factors[half] = output.finish(row, maxima[half], wgmma.quad_sum(sums[half]), sinks[half], leads)
            mailbox.send(factors)
            _store(o, factors, problem, output, item, HALF)

    @cute.jit
    def _second(self, problem: Problem, output: Output, tiles: Tiles, mailbox: Mailbox) -> None:
        config, step = self.config, Int32(0)
        mailbox.open()
        for turn in cutlass.range(problem.shares.count(), unroll=1):
            item, (o, p, factors) = problem.item(config, output, problem.shares.mine(turn)), self._registers()
            for tile in cutlass.range(item.first_tile, item.past_last_tile, unroll=1):
                tiles.wait_for_part(config, 1, step)
                mailbox.receive(factors, p)
                wgmma.rescale_if_needed(o, factors)
                if cutlass.const_expr(config.stagger):
                    ptx.run(f"@$0 bar.sync {_ISSUED_BARRIER}, {_BOTH};", Boolean(tile < item.past_last_tile - 1))
                self._add_pv(o, p, tiles, 1, step)
                step += 1
            mailbox.receive(factors)
            _store(o, factors, problem, output, item, 0)


@cute.jit
def _mask(s: cute.Tensor, problem: Problem, item: Item, first_key: Int32) -> None:
    """Hide the keys that only some of the tile's tokens see. The bias hides those that none sees."""
    last_token = problem.row(item.share, Int32(TILE - 1)).token
    start, stop = problem.visible(item.diagonal, last_token)[0], problem.visible(item.diagonal, item.token)[1]
    if (start > first_key) | (stop < first_key + TILE):
        mine = first_key + wgmma.first_column(_thread())
        for half in cutlass.range_constexpr(2):
            keys = problem.visible(item.diagonal, problem.row(item.share, wgmma.row_of(_thread(), half)).token)
            softmax.keep(wgmma.row(s, half), *[wgmma.elements_before(key - mine) for key in keys])


def _store(o: cute.Tensor, factors: cute.Tensor, problem: Problem, output: Output, item: Item, first: int) -> None:
    for half in HALVES:
        row = problem.row(item.share, wgmma.row_of(_thread(), half))
        values = wgmma.row(o, half).load()
        values = values * factors[half] if output.partials is None else values
        wgmma.store_row(values, output.columns(row, first, HALF), row.real)
