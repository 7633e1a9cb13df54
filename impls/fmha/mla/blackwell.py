"""The sm_100a MLA kernel. With 64 rows, `tcgen05.mma.ws` spreads each row over two lanes of TMEM. So all 512
columns of O fit beside S, and no logit is computed twice.

    loader             Q and the KV tiles
    QK warp            S = Q K', into two buffers in turn
    softmax warpgroup  two threads for each row: S to P, the rescale of O, and the epilogue
    PV warp            O += P V, a half of V at a time

Each kind of MMA has its own warp, so that neither waits for the other's operands.
"""

from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, cute, memory

from .. import softmax, tmem
from ..pipeline import Pipeline, make_pipeline
from ..work import Output
from . import loader, ws
from .config import HALF, SLICE_BYTES, TILE, MlaConfig
from .copies import swizzled
from .loader import Tiles
from .problem import Problem

_SOFTMAX_THREADS, _QK_WARP, _PV_WARP, _THREADS = 128, 8, 9, 10 * 32
_SOFTMAX_BARRIER = tmem.ALLOCATED_BARRIER + 1
# A lane has half of each MMA's columns: lanes 0 to 63 the first half, and the rest the second.
_KEYS, _COLUMNS = TILE // 2, HALF // 2
_O_COLUMN, _S_COLUMN, _P_COLUMN, _TMEM_COLUMNS = 0, 2 * _COLUMNS, 2 * _COLUMNS + 2 * _KEYS, 512
_SUMS = 2  # The maxima take the two places of `Shared.rows` before this, in turn.


class Shared(NamedTuple):
    p: cute.Pointer  # one slice
    tiles: Tiles
    rows: cute.Tensor  # (threads, 3), through which the two threads of a row talk
    s_pipe: Pipeline
    p_pipe: Pipeline


class BlackwellMla:
    def __init__(self, config: MlaConfig, dtype: type[cutlass.Numeric]) -> None:
        self.config, self.dtype = config, dtype

    def launch(self, problem: Problem, output: Output, stream: CUstream) -> None:
        self.kernel(problem, output).launch(
            grid=(problem.ctas(self.config), 1, 1), block=(_THREADS, 1, 1), min_blocks_per_mp=1, stream=stream
        )

    def _shared(self, smem: memory.SmemAllocator) -> Shared:
        return Shared(
            smem.allocate_array(self.dtype, TILE * TILE, byte_alignment=1024),
            Tiles.of(self.config, self.dtype, smem, q_consumers=1, consumers=1),
            cute.make_tensor(smem.allocate_array(Float32, 3 * _SOFTMAX_THREADS), (_SOFTMAX_THREADS, 3)),
            make_pipeline(smem, 2, 1, _SOFTMAX_THREADS),
            make_pipeline(smem, 1, _SOFTMAX_THREADS, 1),
        )

    @cute.kernel
    def kernel(self, problem: Problem, output: Output) -> None:
        smem, warp = memory.SmemAllocator(), cute.arch.make_warp_uniform(cute.arch.warp_idx())
        shared = self._shared(smem)
        if cutlass.const_expr(output.partials is not None):
            cute.arch.griddepcontrol_launch_dependents()
        allocator, base = tmem.allocate(smem, _TMEM_COLUMNS, _THREADS)
        if warp == _QK_WARP:
            self._multiply_qk(problem, output, base, shared)
        elif warp == _PV_WARP:
            self._multiply_pv(problem, output, base, shared)
        elif warp < 4:
            self._softmax(problem, output, base, shared)
        else:
            loader.load(self.config, problem, output, shared.tiles)
        tmem.free(allocator, base)

    @cute.jit
    def _multiply_qk(self, problem: Problem, output: Output, base: cute.Pointer, shared: Shared) -> None:
        config, tiles, step = self.config, shared.tiles, Int32(0)
        for turn in cutlass.range(problem.shares.turns(), unroll=1):
            item = problem.item(config, output, problem.shares.mine(turn))
            tiles.wait_for_q(turn)
            for _ in cutlass.range(item.first_tile, item.past_last_tile, unroll=1):
                shared.s_pipe.wait_empty(step)
                self._issue_s(base + _S_COLUMN + shared.s_pipe.stage(step) * _KEYS, tiles, step)
                tmem.commit(shared.s_pipe.full(step))
                step += 1
            tmem.commit(tiles.q_pipe.empty(turn))
        tiles.q_pipe.drain(problem.shares.turns())

    def _issue_s(self, s: cute.Pointer, tiles: Tiles, step: Int32) -> None:
        """A part that is also V is left for the PV warp to release."""
        config, q, k = self.config, Int32(tiles.q.toint()), tiles.stage_start(self.config, step)
        for index, part in enumerate(config.parts):
            if part.is_k:
                tiles.wait_for_part(config, index, step)
                tmem.observe()
                offset = part.slices.start * SLICE_BYTES
                ws.multiply_qk(self.dtype, s, q + offset, k + offset, len(part.slices), add=index > 0)
                if part.v_half is None:
                    tmem.commit(tiles.parts[index].empty(step))

    @cute.jit
    def _multiply_pv(self, problem: Problem, output: Output, base: cute.Pointer, shared: Shared) -> None:
        step = Int32(0)
        for turn in cutlass.range(problem.shares.turns(), unroll=1):
            item = problem.item(self.config, output, problem.shares.mine(turn))
            for tile in cutlass.range(item.first_tile, item.past_last_tile, unroll=1):
                shared.p_pipe.wait_full(step)
                self._issue_pv(base, shared, step, tile > item.first_tile)
                tmem.commit(shared.p_pipe.empty(step))
                step += 1

    def _issue_pv(self, base: cute.Pointer, shared: Shared, step: Int32, add: cutlass.Boolean) -> None:
        config, tiles = self.config, shared.tiles
        p = shared.p if config.use_smem_p else base + _P_COLUMN
        for index, part in enumerate(config.parts):
            if part.v_half is not None:
                tiles.wait_for_part(config, index, step)
                tmem.observe()
                v = tiles.stage_start(config, step) + part.slices.start * SLICE_BYTES
                ws.multiply_pv(self.dtype, base + _O_COLUMN + part.v_half * _COLUMNS, p, v, add)
                tmem.commit(tiles.parts[index].empty(step))

    @cute.jit
    def _softmax(self, problem: Problem, output: Output, base: cute.Pointer, shared: Shared) -> None:
        config, step, thread = self.config, Int32(0), cute.arch.thread_idx()[0]
        offset, half = thread & (TILE - 1), thread // TILE
        for turn in cutlass.range(problem.shares.turns(), unroll=1):
            item = problem.item(config, output, problem.shares.mine(turn))
            row, row_max, row_sum = problem.row(item.share, offset), Float32(-Float32.inf), Float32(0)
            (start, stop), sink = problem.visible(item.diagonal, row.token), output.sink(row)
            for tile in cutlass.range(item.first_tile, item.past_last_tile, unroll=1):
                logits = self._logits(output, base, shared, step, half)
                if cutlass.const_expr(not config.sparse):
                    first_key = item.start + tile * TILE + half * _KEYS
                    softmax.hide(logits, start - first_key, cutlass.min(stop, item.stop) - first_key)
                peak = softmax.peak(logits)
                peak = cute.arch.fmax(peak, _exchange(shared, step & 1, peak))
                new_max = softmax.raised_max(row_max, peak, output.slack)
                row_max, row_sum, factor = softmax.step(logits, new_max, row_max, row_sum)

                shared.p_pipe.wait_empty(step)
                tmem.observe()
                self._write_p(softmax.narrowed(logits.load(), self.dtype), base, shared, offset, half)
                if (tile > item.first_tile) & cute.arch.vote_any_sync(factor != 1):
                    tmem.scale(base + _O_COLUMN, 2 * _COLUMNS, factor)
                tmem.publish()
                cute.arch.mbarrier_arrive(shared.p_pipe.full(step))
                step += 1
            factor = output.finish(row, row_max, row_sum + _exchange(shared, _SUMS, row_sum), sink, half == 0)
            shared.p_pipe.wait_empty(step)
            cute.arch.sync_warp()
            tmem.observe()
            for v_half in cutlass.range_constexpr(2):
                first = v_half * HALF + half * _COLUMNS
                tmem.write_out(base + _O_COLUMN + v_half * _COLUMNS, _COLUMNS, output, row, first, factor)

    def _logits(
        self, output: Output, base: cute.Pointer, shared: Shared, step: Int32, half: Int32
    ) -> cute.Tensor:
        """This thread's half of its row of S, scaled, and with -inf for unused slots."""
        shared.s_pipe.wait_full(step)
        tmem.observe()
        logits = tmem.load(base + _S_COLUMN + shared.s_pipe.stage(step) * _KEYS, _KEYS)
        tmem.publish()
        cute.arch.mbarrier_arrive(shared.s_pipe.empty(step))
        scaled, upper = logits.load() * output.scale_log2, shared.tiles.parts[self.config.part_with(1)]
        if self.config.v_in_k:
            upper.wait_full(step)
            scaled += cute.local_tile(shared.tiles.bias[None, upper.stage(step)], (_KEYS,), (half,)).load()
        logits.store(scaled)
        return logits

    def _write_p(
        self, weights: cute.Tensor, base: cute.Pointer, shared: Shared, row: Int32, half: Int32
    ) -> None:
        """In TMEM, both lanes of a row need all of it. So the halves meet in shared memory in any case."""

        def chunk(index: Int32) -> cute.Tensor:
            return cute.make_tensor(shared.p + cute.assume(swizzled(row, index) >> 1, divby=8), 8)

        for i in range(_KEYS // 8):
            cute.autovec_copy(cute.make_tensor(weights.iterator + 8 * i, 8), chunk(half * (_KEYS // 8) + i))
        if self.config.use_smem_p:
            cute.arch.fence_view_async_shared()
            return
        cute.arch.barrier(barrier_id=_SOFTMAX_BARRIER, number_of_threads=_SOFTMAX_THREADS)
        whole = cute.make_rmem_tensor(TILE, self.dtype)
        for i in range(TILE // 8):
            cute.autovec_copy(chunk(Int32(i)), cute.make_tensor(whole.iterator + 8 * i, 8))
        tmem.store(base + _P_COLUMN, whole)


def _exchange(shared: Shared, place: Int32, value: Float32) -> Float32:
    """Return the value of the row's other thread. Two exchanges in a row must use different places."""
    thread = cute.arch.thread_idx()[0]
    shared.rows[thread, place] = value
    cute.arch.barrier(barrier_id=_SOFTMAX_BARRIER, number_of_threads=_SOFTMAX_THREADS)
    return shared.rows[thread ^ TILE, place]
