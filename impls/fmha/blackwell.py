"""The dense sm_100a kernel. A CTA takes one or two Q tiles of 128 rows and a PV tile, and walks the KV tiles.

    load warp           Q once, then slices of K and V through one ring
    MMA warp            for each Q tile in turn, S = Q K' and the step before's O += P V
    softmax warpgroups  one for each Q tile, with a row for each thread: S to P, O's rescale, and the epilogue

So with two Q tiles, one's MMAs run during the other's softmax. Each has one buffer for S and one for P. S is
free again once it is in registers. P is free once the MMA that read it has finished, which is also when O
may be rescaled. Where TMEM is too small for both, P overwrites S. Then PV is issued before the next S, and
the order of the MMAs protects P, as in FlashAttention 4.
"""

from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, cute, memory
from cutlass.cute.nvgpu import OperandMajorMode, cpasync, tcgen05
from cutlass.utils import blackwell_helpers

from . import softmax, tmem
from .config import STAGE, TILE_M, TILE_N, Config
from .pipeline import Pipeline, make_pipeline
from .rows import Rows
from .shares import Place, Shares, dense_shares
from .work import Operands, Output

_STAGED_BARRIER = tmem.ALLOCATED_BARRIER + 1  # and one more for a second Q tile
# With three warpgroups, a thread begins with 168 registers, which a row of S and its P would overflow.
_SOFTMAX_REGISTERS, _OTHER_REGISTERS = 216, 72


class Shared(NamedTuple):
    """The last mode of each tensor counts slices. K, V and O are three views of the ring."""

    q: cute.Tensor
    k: cute.Tensor
    v: cute.Tensor
    p: cute.Tensor | None  # None if P is in TMEM
    o: cute.Tensor
    q_pipe: Pipeline
    ring: Pipeline
    s_pipe: Pipeline  # These two have a stage for each Q tile.
    p_pipe: Pipeline
    done: Pipeline  # full once the last MMA has ended


class Blackwell:
    def __init__(self, config: Config, dtype: type[cutlass.Numeric]) -> None:
        self.config, self.dtype = config, dtype
        # (M, N, K) of the MMAs on one stage.
        self.qk_tile = (TILE_M, TILE_N, STAGE // TILE_N)
        self.pv_tile = (TILE_M, config.pv_n_tile, STAGE // config.pv_n_tile)
        self.mma_warp, self.load_warp = 4 * config.q_tiles, 4 * config.q_tiles + 1
        self.threads = 32 * (12 if config.q_tiles == 2 else 6)  # setmaxnreg needs whole warpgroups.

    def _mmas(self) -> tuple[cute.TiledMma, cute.TiledMma]:
        def make(tile: tuple[int, ...], b_major: OperandMajorMode, a_in_smem: bool) -> cute.TiledMma:
            source = tcgen05.OperandSource.SMEM if a_in_smem else tcgen05.OperandSource.TMEM
            return blackwell_helpers.make_trivial_tiled_mma(
                self.dtype,
                self.dtype,
                OperandMajorMode.K,
                b_major,
                Float32,
                tcgen05.CtaGroup.ONE,
                tile[:2],
                source,
            )

        return (
            make(self.qk_tile, OperandMajorMode.K, True),
            make(self.pv_tile, OperandMajorMode.MN, self.config.use_smem_p),
        )

    def _layouts(self) -> list[cute.ComposedLayout]:
        """Of Q, K, V, P and O in shared memory. The last mode counts slices."""
        config, dtype, (qk, pv) = self.config, self.dtype, self._mmas()
        rows_of_64 = tcgen05.make_smem_layout_atom(tcgen05.SmemLayoutAtomKind.K_SW128, dtype)
        return [
            blackwell_helpers.make_smem_layout_a(qk, self.qk_tile, dtype, config.q_tiles * config.k_slices),
            blackwell_helpers.make_smem_layout_b(qk, self.qk_tile, dtype, config.stages),
            blackwell_helpers.make_smem_layout_b(pv, self.pv_tile, dtype, config.stages),
            blackwell_helpers.make_smem_layout_a(pv, (*self.pv_tile[:2], TILE_N), dtype, config.q_tiles),
            cute.tile_to_shape(rows_of_64, (TILE_M, 64, config.q_tiles * config.v_slices), order=(0, 1, 2)),
        ]

    def launch(self, tensors: Operands, rows: Rows, output: Output, stream: CUstream, valid: Boolean) -> None:
        """Unless `valid`, the grid is empty, which makes the launch raise."""
        q, k, v, o = tensors
        v = cute.make_tensor(v.iterator, cute.select(v.layout, mode=[1, 0, 2, 3]))
        (qk, pv), (q_layout, k_layout, v_layout, _, o_layout) = self._mmas(), self._layouts()
        load, cluster = cpasync.CopyBulkTensorTileG2SOp(), (1, 1, 1, 1)
        copies = (
            cute.nvgpu.make_tiled_tma_atom_A(load, q, _one_slice(q_layout), self.qk_tile, qk, cluster),
            cute.nvgpu.make_tiled_tma_atom_B(load, k, _one_slice(k_layout), self.qk_tile, qk, cluster),
            cute.nvgpu.make_tiled_tma_atom_B(load, v, _one_slice(v_layout), self.pv_tile, pv, cluster),
            cpasync.make_tiled_tma_atom(
                cpasync.CopyBulkTensorTileS2GOp(), o, _one_slice(o_layout), (TILE_M, 64)
            ),
        )
        atoms, coordinates = zip(*copies, strict=True)
        shares = dense_shares(tensors, rows, output, self.config.tile_m, self.config.pv_n_tile)
        self.kernel(atoms, Operands(*coordinates), rows, output, shares).launch(
            grid=(shares.total * Int32(valid), 1, 1),
            block=(self.threads, 1, 1),
            min_blocks_per_mp=1,
            stream=stream,
        )

    def _shared(self, smem: memory.SmemAllocator) -> Shared:
        def view(start: cute.Pointer, layout: cute.ComposedLayout) -> cute.Tensor:
            return cute.make_tensor(cute.recast_ptr(start, layout.inner), layout.outer)

        def allocate(layout: cute.ComposedLayout) -> cute.Pointer:
            return smem.allocate_array(self.dtype, cute.cosize(layout.outer), byte_alignment=1024)

        config, (q, k, v, p, o) = self.config, self._layouts()
        ring = allocate(k)
        sP = view(allocate(p), p) if config.use_smem_p else None
        return Shared(
            *(view(allocate(q), q), view(ring, k), view(ring, v), sP, view(ring, o)),
            q_pipe=make_pipeline(smem, 1, 1, 1),
            ring=make_pipeline(smem, config.stages, 1, 1),
            s_pipe=make_pipeline(smem, config.q_tiles, 1, TILE_M),
            p_pipe=make_pipeline(smem, config.q_tiles, TILE_M, 1),
            done=make_pipeline(smem, 1, 1, 1),
        )

    @cute.kernel
    def kernel(
        self, atoms: tuple[cute.CopyAtom, ...], tensors: Operands, rows: Rows, output: Output, shares: Shares
    ) -> None:
        config, smem = self.config, memory.SmemAllocator()
        warp, shared = cute.arch.make_warp_uniform(cute.arch.warp_idx()), self._shared(smem)
        if cutlass.const_expr(output.partials is not None):
            cute.arch.griddepcontrol_launch_dependents()
        allocator, base = tmem.allocate(smem, config.tmem_columns, self.threads)
        share = shares.at(cute.arch.block_idx()[0])
        top = share.tile_m * config.tile_m
        place = Place.of(share, top, cutlass.min(top + config.tile_m, rows.size), rows, output, TILE_N)
        q_tiles = cute.ceil_div(place.bottom - top, TILE_M)  # A decode may fill only the first.

        if warp >= self.mma_warp:
            if cutlass.const_expr(config.q_tiles == 2):
                cute.arch.setmaxregister_decrease(_OTHER_REGISTERS)
            if warp == self.load_warp:
                self._load(atoms, tensors, place, q_tiles, shared)
            elif warp == self.mma_warp:
                self._multiply(place, q_tiles, base, shared)
        else:
            if cutlass.const_expr(config.q_tiles == 2):
                cute.arch.setmaxregister_increase(_SOFTMAX_REGISTERS)
            if warp // 4 < q_tiles:
                self._softmax(atoms[3], tensors.o, rows, output, place, warp // 4, base, shared)
        tmem.free(allocator, base)

    def _ring_places(self, step: Int32, tiles: Int32) -> tuple[Int32, Int32]:
        """How many slices enter the ring before this step's K, and before the step before's V."""
        k, v = self.config.k_slices, self.config.v_slices
        if self.config.p_overwrites_s:  # K0, V0, K1, V1, ...
            return step * (k + v), step * (k + v) - v
        # K0, K1, V0, K2, V1, ...
        return step * k + cutlass.max(step - 1, 0) * v, cutlass.min(step + 1, tiles) * k + (step - 1) * v

    @cute.jit
    def _load(
        self,
        atoms: tuple[cute.CopyAtom, ...],
        tensors: Operands,
        place: Place,
        q_tiles: Int32,
        shared: Shared,
    ) -> None:
        config, share, (qk, pv) = self.config, place.share, (mma.get_slice(0) for mma in self._mmas())
        (m, n, k), (_, pv_n, pv_k) = self.qk_tile, self.pv_tile
        gQ = cute.local_tile(tensors.q[None, None, share.matrix, share.batch], (m, k), (None, None))
        gK = cute.local_tile(tensors.k[None, None, share.kv_head, share.batch], (n, k), (None, None))
        gV = cute.local_tile(
            tensors.v[None, None, share.kv_head, share.batch], (pv_n, pv_k), (share.tile_pv, None)
        )
        tQsQ, tQgQ = _for_tma(atoms[0], shared.q, qk.partition_A(gQ))
        tKsK, tKgK = _for_tma(atoms[1], shared.k, qk.partition_B(gK))
        tVsV, tVgV = _for_tma(atoms[2], shared.v, pv.partition_B(gV))

        q_full = _expect(shared.q_pipe, Int32(0), q_tiles * (2 * TILE_M * config.head_dim))
        for q_tile in cutlass.range(q_tiles, unroll=1):
            for i in cutlass.range_constexpr(config.k_slices):
                source = tQgQ[None, share.tile_m * config.q_tiles + q_tile, i]
                cute.copy(atoms[0], source, tQsQ[None, q_tile * config.k_slices + i], tma_bar_ptr=q_full)
        for step in cutlass.range(place.tiles + 1, unroll=1):
            tile, (k_place, v_place) = place.first_tile + step, self._ring_places(step, place.tiles)
            keys = (tKgK[None, tile, None], tKsK, 0, config.k_slices * Int32(step < place.tiles), k_place)
            values = (tVgV, tVsV, (tile - 1) * config.v_slices, config.v_slices * Int32(step > 0), v_place)
            loads = ((atoms[1], *keys), (atoms[2], *values))
            for turn in cutlass.range_constexpr(2):
                _load_slices(shared.ring, *loads[turn ^ config.p_overwrites_s])
        shared.ring.drain(place.tiles * (config.k_slices + config.v_slices))

    @cute.jit
    def _multiply(self, place: Place, q_tiles: Int32, base: cute.Pointer, shared: Shared) -> None:
        config = self.config
        shared.q_pipe.wait_full(Int32(0))
        for step in cutlass.range(place.tiles + 1, unroll=1):
            k_place, v_place = self._ring_places(step, place.tiles)
            for q_tile in cutlass.range(q_tiles, unroll=1):
                start, last = _columns_of(base, q_tile, config), q_tile == q_tiles - 1
                for turn in cutlass.range_constexpr(2):
                    if cutlass.const_expr(turn == config.p_overwrites_s):
                        if step < place.tiles:
                            self._issue_s(step, q_tile, k_place, last, start, shared)
                    elif step > 0:
                        self._issue_pv(step - 1, q_tile, v_place, last, start, shared)
        tmem.commit(shared.done.full(Int32(0)))

    @cute.jit
    def _issue_s(
        self, step: Int32, q_tile: Int32, first: Int32, last: Boolean, start: cute.Pointer, shared: Shared
    ) -> None:
        """The `last` Q tile releases the slices of K."""
        config, (qk, _), n = self.config, self._mmas(), step * self.config.q_tiles + q_tile
        tS, tQ, tK = (
            _accumulator(qk, start, self.qk_tile),
            qk.make_fragment_A(shared.q),
            qk.make_fragment_B(shared.k),
        )
        shared.s_pipe.wait_empty(n)
        for i in cutlass.range(config.k_slices, unroll=1):
            shared.ring.wait_full(first + i)
            tmem.observe()
            q = tQ[None, None, None, q_tile * config.k_slices + i]
            _gemm(qk, tS, q, 0, tK[None, None, None, shared.ring.stage(first + i)], i > 0)
            if last:
                tmem.commit(shared.ring.empty(first + i))
        tmem.commit(shared.s_pipe.full(n))

    @cute.jit
    def _issue_pv(
        self, step: Int32, q_tile: Int32, first: Int32, last: Boolean, start: cute.Pointer, shared: Shared
    ) -> None:
        config, (_, pv), n = self.config, self._mmas(), step * self.config.q_tiles + q_tile
        tO, tV = _accumulator(pv, start + config.o_column, self.pv_tile), pv.make_fragment_B(shared.v)
        if cutlass.const_expr(config.use_smem_p):
            tP = pv.make_fragment_A(shared.p)[None, None, None, q_tile]
        else:
            layout = pv.make_fragment_A(cute.append(pv.partition_shape_A((TILE_M, TILE_N)), 1)).layout
            tP = cute.make_tensor(cute.recast_ptr(start + config.p_column, dtype=self.dtype), layout)[
                None, None, None, 0
            ]
        shared.p_pipe.wait_full(n)
        for i in cutlass.range_constexpr(config.v_slices):
            shared.ring.wait_full(first + i)
            tmem.observe()
            _gemm(pv, tO, tP, i, tV[None, None, None, shared.ring.stage(first + i)], (step > 0) | (i > 0))
            if last:
                tmem.commit(shared.ring.empty(first + i))
        tmem.commit(shared.p_pipe.empty(n))

    @cute.jit
    def _softmax(
        self,
        atom: cute.CopyAtom,
        mO: cute.Tensor,
        rows: Rows,
        output: Output,
        place: Place,
        q_tile: Int32,
        base: cute.Pointer,
        shared: Shared,
    ) -> None:
        config, thread = self.config, cute.arch.thread_idx()[0]
        base, row = _columns_of(base, q_tile, config), place.row(rows, thread)
        (start, stop), sink = rows.visible(row.token), output.sink(row)
        row_max, row_sum = Float32(-Float32.inf), Float32(0)
        for step in cutlass.range(place.tiles, unroll=1):
            n, first_key = step * config.q_tiles + q_tile, (place.first_tile + step) * TILE_N
            shared.s_pipe.wait_full(n)
            tmem.observe()
            logits = tmem.load(base, TILE_N)
            tmem.publish()
            cute.arch.mbarrier_arrive(shared.s_pipe.empty(n))

            logits.store(logits.load() * output.scale_log2)
            softmax.hide(logits, start - first_key, stop - first_key)
            new_max = softmax.raised_max(row_max, softmax.peak(logits), output.slack)
            row_max, row_sum, factor = softmax.step(logits, new_max, row_max, row_sum)
            weights = softmax.narrowed(logits.load(), self.dtype)

            shared.p_pipe.wait_empty(n)
            tmem.observe()
            if cutlass.const_expr(shared.p is None):
                tmem.store(base + config.p_column, weights)
            else:
                assert shared.p is not None
                _write_row(weights, shared.p[(thread & (TILE_M - 1), None), 0, None, q_tile])
                cute.arch.fence_view_async_shared()
            # A warp moves TMEM as one, so it skips the rescale only if none of its rows has a new maximum.
            if (step > 0) & cute.arch.vote_any_sync(factor != 1):
                tmem.scale(base + config.o_column, config.pv_n_tile, factor)
            tmem.publish()
            cute.arch.mbarrier_arrive(shared.p_pipe.full(n))
        factor = output.finish(row, row_max, row_sum, sink, place.share.tile_pv == 0)
        shared.done.wait_full(Int32(0))
        cute.arch.sync_warp()
        tmem.observe()
        if cutlass.const_expr(output.partials is None):
            self._store(atom, mO, place, base, shared.o, q_tile, factor)
        else:
            tmem.write_out(
                base + config.o_column,
                config.pv_n_tile,
                output,
                row,
                place.share.tile_pv * config.pv_n_tile,
                factor,
            )

    @cute.jit
    def _store(
        self,
        atom: cute.CopyAtom,
        mO: cute.Tensor,
        place: Place,
        base: cute.Pointer,
        sO: cute.Tensor,
        q_tile: Int32,
        factor: Float32,
    ) -> None:
        """O leaves through the ring, which the last MMA has finished reading. TMA drops spare rows."""
        config, share, thread = self.config, place.share, cute.arch.thread_idx()[0] & (TILE_M - 1)
        first = q_tile * config.v_slices
        for i in cutlass.range_constexpr(config.v_slices):
            values = tmem.load(base + config.o_column + 64 * i, 64).load() * factor
            _write_row(softmax.narrowed(values, self.dtype), sO[thread, None, first + i])
        cute.arch.fence_view_async_shared()
        cute.arch.barrier(barrier_id=_STAGED_BARRIER + q_tile, number_of_threads=TILE_M)
        tile_m = share.tile_m * config.q_tiles + q_tile
        gO = cute.local_tile(mO[None, None, share.matrix, share.batch], (TILE_M, 64), (tile_m, None))
        tOsO, tOgO = _for_tma(atom, sO, gO)
        if cute.arch.make_warp_uniform(cute.arch.warp_idx()) == 4 * q_tile:
            for i in cutlass.range_constexpr(config.v_slices):
                cute.copy(atom, tOsO[None, first + i], tOgO[None, share.tile_pv * config.v_slices + i])
            cute.arch.cp_async_bulk_commit_group()
            cute.arch.cp_async_bulk_wait_group(0, read=True)


def _columns_of(base: cute.Pointer, q_tile: Int32, config: Config) -> cute.Pointer:
    return base + cute.assume(q_tile * config.tile_columns, divby=config.tile_columns)


def _expect(pipe: Pipeline, n: Int32, size: Int32) -> cute.Pointer:
    """Wait for a stage to be empty, and return the barrier for the copies of `size` bytes into it."""
    pipe.wait_empty(n)
    with cute.arch.elect_one():
        cute.arch.mbarrier_arrive_and_expect_tx(pipe.full(n), size)
    return pipe.full(n)


@cute.jit
def _load_slices(
    ring: Pipeline,
    atom: cute.CopyAtom,
    source: cute.Tensor,
    stages: cute.Tensor,
    first: Int32,
    count: Int32,
    n: Int32,
) -> None:
    for i in cutlass.range(count, unroll=1):
        full = _expect(ring, n + i, Int32(2 * STAGE))
        cute.copy(atom, source[None, first + i], stages[None, ring.stage(n + i)], tma_bar_ptr=full)


def _one_slice(layout: cute.ComposedLayout) -> cute.ComposedLayout:
    return cute.select(layout, mode=list(range(cute.rank(layout) - 1)))


def _for_tma(atom: cute.CopyAtom, shared: cute.Tensor, tiles: cute.Tensor) -> tuple[cute.Tensor, cute.Tensor]:
    modes = cute.rank(shared) - 1
    return cpasync.tma_partition(
        atom, 0, cute.make_layout(1), cute.group_modes(shared, 0, modes), cute.group_modes(tiles, 0, modes)
    )


def _accumulator(mma: cute.TiledMma, start: cute.Pointer, tile: tuple[int, ...]) -> cute.Tensor:
    return cute.make_tensor(start, mma.make_fragment_C(mma.partition_shape_C(tile[:2])).layout)


def _gemm(
    mma: cute.TiledMma, d: cute.Tensor, a: cute.Tensor, part: int, b: cute.Tensor, add: Boolean
) -> None:
    """d = A b, or d += A b if `add`. A is that part of `a` along K which is as long as `b`."""
    atom, steps = cute.make_mma_atom(mma.op), cute.size(b, mode=[2])
    for k in range(steps):
        atom.set(tcgen05.Field.ACCUMULATE, True if k else add)
        cute.gemm(atom, d, a[None, None, part * steps + k], b[None, None, k], d)


def _write_row(row: cute.Tensor, shared: cute.Tensor) -> None:
    cute.autovec_copy(cute.make_tensor(row.iterator, shared.shape), shared)
