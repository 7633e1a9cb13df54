"""The sm_100a kernel. A CTA takes 128 rows of Q and one PV tile of V, and walks the KV tiles.

    load warp     Q once, then slices of K and V through one ring: K0, K1, V0, K2, V1, ...
    MMA warp      S = Q K' one tile ahead of O += P V
    softmax warps one row for each thread: S to P, the rescale of O, and the epilogue

S and P have one buffer each. S is free again once it is in registers. P is free once the MMA that read
it has finished, which is also when O may be rescaled.

The DSL's lint (CUTE_DSL_COMPILER_OPT='warnings{nvvm},remarks{nvvm}') gives two harmless warnings, as it does
for CUTLASS's example. C3 takes a test of the warp's index to select one warp, but four arrive, as the count
of 128 says. W0014 points at the load warp, which never touches TMEM; `tmem.load` always waits at once.
"""

from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, cute, memory, pipeline
from cutlass.cute.nvgpu import OperandMajorMode, cpasync, tcgen05
from cutlass.utils import blackwell_helpers

from . import softmax, tmem
from .config import STAGE, TILE_M, TILE_N, Config
from .rows import Rows, remainder
from .work import Operands, Options, Partials, Place, columns, finish_row, leave_row

MMA_WARP, LOAD_WARP, THREADS = 4, 5, 6 * 32
_ALLOCATED_BARRIER, _STAGED_BARRIER = 1, 2


class Blackwell:
    def __init__(self, config: Config, dtype: type[cutlass.Numeric]) -> None:
        self.config, self.dtype = config, dtype
        # (M, N, K) of the MMAs on one stage.
        self.qk_tile = (TILE_M, TILE_N, STAGE // TILE_N)
        self.pv_tile = (TILE_M, config.pv_n_tile, STAGE // config.pv_n_tile)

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
            blackwell_helpers.make_smem_layout_a(qk, self.qk_tile, dtype, config.k_slices),
            blackwell_helpers.make_smem_layout_b(qk, self.qk_tile, dtype, config.stages),
            blackwell_helpers.make_smem_layout_b(pv, self.pv_tile, dtype, config.stages),
            blackwell_helpers.make_smem_layout_a(pv, (*self.pv_tile[:2], TILE_N), dtype, 1),
            cute.tile_to_shape(rows_of_64, (TILE_M, 64, config.v_slices), order=(0, 1, 2)),
        ]

    def launch(
        self,
        tensors: Operands,
        rows: Rows,
        options: Options,
        partials: Partials | None,
        stream: CUstream,
        valid: Boolean,
    ) -> None:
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
        tiles = cute.ceil_div(o.shape[0], TILE_M) * cute.ceil_div(o.shape[1], self.config.pv_n_tile)
        tiles = tiles if partials is None else tiles * partials.splits
        self.kernel(atoms, Operands(*coordinates), rows, options, partials).launch(
            grid=(tiles * Int32(valid), q.shape[2], q.shape[3]), block=(THREADS, 1, 1), stream=stream
        )

    def _place(self, tensors: Operands, rows: Rows, partials: Partials | None) -> Place:
        tile, matrix, batch = cute.arch.block_idx()
        if partials is not None:
            tile, split = tile // partials.splits, remainder(tile, partials.splits)
        pv_tiles = cute.ceil_div(tensors.o.shape[1], self.config.pv_n_tile)
        kv_head = matrix // (tensors.q.shape[2] // tensors.k.shape[2])
        place = Place(
            tile // pv_tiles,
            remainder(tile, pv_tiles),
            matrix,
            kv_head,
            batch,
            *rows.kv_tiles(tile // pv_tiles, TILE_M, TILE_N),
            batch,
        )
        return place if partials is None else place.split(split, partials.splits, rows, TILE_N)

    def _shared(self, smem: memory.SmemAllocator) -> list[cute.Tensor]:
        """sQ, sK, sV, sP (None if P is in TMEM) and sO. K, V and O are three views of the ring."""

        def view(start: cute.Pointer, layout: cute.ComposedLayout) -> cute.Tensor:
            return cute.make_tensor(cute.recast_ptr(start, layout.inner), layout.outer)

        def allocate(layout: cute.ComposedLayout) -> cute.Pointer:
            return smem.allocate_array(self.dtype, cute.cosize(layout.outer), byte_alignment=1024)

        q, k, v, p, o = self._layouts()
        ring = allocate(k)
        sP = view(allocate(p), p) if self.config.use_smem_p else None
        return [view(allocate(q), q), view(ring, k), view(ring, v), sP, view(ring, o)]

    def _pipelines(self, smem: memory.SmemAllocator) -> list[tuple[Any, Any]]:
        """The producer and the consumer of Q, of the ring, of S and of P."""

        def make(kind: Any, stages: int, producers: int, consumers: int, **more: int) -> tuple[Any, Any]:
            return kind.create(
                num_stages=stages,
                producer_group=pipeline.CooperativeGroup(pipeline.Agent.Thread, producers),
                consumer_group=pipeline.CooperativeGroup(pipeline.Agent.Thread, consumers),
                barrier_storage=smem.allocate_array(cutlass.Int64, 2 * stages),
                defer_sync=True,
                **more,
            ).make_participants()

        return [
            make(pipeline.PipelineTmaUmma, 1, 1, 1, tx_count=2 * TILE_M * self.config.head_dim),
            make(pipeline.PipelineTmaUmma, self.config.stages, 1, 1, tx_count=2 * STAGE),
            make(pipeline.PipelineUmmaAsync, 1, 1, TILE_M),
            make(pipeline.PipelineAsyncUmma, 1, TILE_M, 1),
        ]

    @cute.kernel
    def kernel(
        self,
        atoms: tuple[cute.CopyAtom, ...],
        tensors: Operands,
        rows: Rows,
        options: Options,
        partials: Partials | None,
    ) -> None:
        warp, smem = cute.arch.make_warp_uniform(cute.arch.warp_idx()), memory.SmemAllocator()
        sQ, sK, sV, sP, sO = self._shared(smem)
        (q_out, q_in), (kv_out, kv_in), (s_out, s_in), (p_out, p_in) = self._pipelines(smem)
        allocator = memory.TmemAllocator(
            smem.allocate_array(Int32, 1),
            barrier_for_retrieve=pipeline.NamedBarrier(_ALLOCATED_BARRIER, THREADS),
        )
        allocator.allocate(self.config.tmem_columns)
        allocator.relinquish_alloc_permit()
        cute.arch.mbarrier_init_fence()
        tmem.publish()
        allocator.wait_for_alloc()  # which also shows every thread the initialised barriers
        tmem.observe()
        base, place = allocator.retrieve_ptr(Float32), self._place(tensors, rows, partials)

        if warp == LOAD_WARP:
            self._load(atoms, tensors, place, sQ, sK, sV, q_out, kv_out)
        elif warp == MMA_WARP:
            self._multiply(place, base, sQ, sK, sV, sP, q_in, kv_in, s_out, p_in)
        else:
            row_max, row_sum = self._softmax(rows, options, place, base, sP, s_in, p_out)
            row, leads = place.tile_m * TILE_M + cute.arch.thread_idx()[0], place.tile_pv == 0
            if cutlass.const_expr(partials is None):
                factor = finish_row(rows, options, row, place.matrix, place.batch, row_max, row_sum, leads)
                self._store(atoms[3], tensors.o, place, base, sO, factor)
            else:
                assert partials is not None
                leave_row(rows, partials, row, place, row_max, row_sum, leads)
                self._store_partial(partials.o, row, place, base)

        tmem.publish()
        cute.arch.sync_threads()
        tmem.observe()
        allocator.free(base)

    @cute.jit
    def _load(
        self,
        atoms: tuple[cute.CopyAtom, ...],
        tensors: Operands,
        place: Place,
        sQ: cute.Tensor,
        sK: cute.Tensor,
        sV: cute.Tensor,
        q_out: pipeline.PipelineProducer,
        kv_out: pipeline.PipelineProducer,
    ) -> None:
        config, (qk, pv) = self.config, (mma.get_slice(0) for mma in self._mmas())
        (m, n, k), (_, pv_n, pv_k) = self.qk_tile, self.pv_tile
        gQ = cute.local_tile(tensors.q[None, None, place.matrix, place.batch], (m, k), (place.tile_m, None))
        gK = cute.local_tile(tensors.k[None, None, place.kv_head, place.batch], (n, k), (None, None))
        gV = cute.local_tile(
            tensors.v[None, None, place.kv_head, place.batch], (pv_n, pv_k), (place.tile_pv, None)
        )
        tQsQ, tQgQ = _for_tma(atoms[0], sQ, qk.partition_A(gQ))
        tKsK, tKgK = _for_tma(atoms[1], sK, qk.partition_B(gK))
        tVsV, tVgV = _for_tma(atoms[2], sV, pv.partition_B(gV))

        q = q_out.acquire()
        for i in cutlass.range_constexpr(config.k_slices):
            cute.copy(atoms[0], tQgQ[None, i], tQsQ[None, i], tma_bar_ptr=q.barrier)
        for step in cutlass.range(place.tiles + 1, unroll=1):
            tile = place.first_tile + step
            for i in cutlass.range(config.k_slices * Int32(step < place.tiles), unroll=1):
                k_stage = kv_out.acquire_and_advance()
                cute.copy(
                    atoms[1], tKgK[None, tile, i], tKsK[None, k_stage.index], tma_bar_ptr=k_stage.barrier
                )
            for i in cutlass.range(config.v_slices * Int32(step > 0), unroll=1):
                v_stage = kv_out.acquire_and_advance()
                keys = tVgV[None, (tile - 1) * config.v_slices + i]
                cute.copy(atoms[2], keys, tVsV[None, v_stage.index], tma_bar_ptr=v_stage.barrier)
        kv_out.tail()

    @cute.jit
    def _multiply(
        self,
        place: Place,
        base: cute.Pointer,
        sQ: cute.Tensor,
        sK: cute.Tensor,
        sV: cute.Tensor,
        sP: cute.Tensor,
        q_in: pipeline.PipelineConsumer,
        kv_in: pipeline.PipelineConsumer,
        s_out: pipeline.PipelineProducer,
        p_in: pipeline.PipelineConsumer,
    ) -> None:
        config, (qk, pv) = self.config, self._mmas()
        tS, tO = _accumulator(qk, base, self.qk_tile), _accumulator(pv, base + config.o_column, self.pv_tile)
        tQ, tK, tV = qk.make_fragment_A(sQ), qk.make_fragment_B(sK), pv.make_fragment_B(sV)
        if cutlass.const_expr(not config.use_smem_p):
            layout = pv.make_fragment_A(cute.append(pv.partition_shape_A((TILE_M, TILE_N)), 1)).layout
            tP = cute.make_tensor(cute.recast_ptr(base + config.p_column, dtype=self.dtype), layout)
        else:
            tP = pv.make_fragment_A(sP)

        q_in.wait()
        for step in cutlass.range(place.tiles + 1, unroll=1):
            if step < place.tiles:
                s = s_out.acquire_and_advance()
                for i in cutlass.range(config.k_slices, unroll=1):
                    k_stage = kv_in.wait_and_advance()
                    tmem.observe()
                    _gemm(qk, tS, tQ[None, None, None, i], 0, tK[None, None, None, k_stage.index], i > 0)
                    k_stage.release()
                s.commit()
            if step > 0:
                p = p_in.wait_and_advance()
                for j in cutlass.range_constexpr(config.v_slices):
                    v_stage = kv_in.wait_and_advance()
                    tmem.observe()
                    v = tV[None, None, None, v_stage.index]
                    _gemm(pv, tO, tP[None, None, None, 0], j, v, (step > 1) | (j > 0))
                    v_stage.release()
                p.release()

    @cute.jit
    def _softmax(
        self,
        rows: Rows,
        options: Options,
        place: Place,
        base: cute.Pointer,
        sP: cute.Tensor,
        s_in: pipeline.PipelineConsumer,
        p_out: pipeline.PipelineProducer,
    ) -> tuple[Float32, Float32]:
        """Returns the row's maximum and sum, once O is complete."""
        config, thread = self.config, cute.arch.thread_idx()[0]
        start, stop = rows.visible(rows.locate(place.tile_m * TILE_M + thread)[0])
        row_max, row_sum = Float32(-Float32.inf), Float32(0)
        for step in cutlass.range(place.tiles, unroll=1):
            s = s_in.wait_and_advance()
            tmem.observe()
            logits = tmem.load(base, TILE_N)
            tmem.publish()
            s.release()

            logits.store(logits.load() * options.scale_log2)
            first_key = (place.first_tile + step) * TILE_N
            softmax.hide(logits, start - first_key, stop - first_key)
            row_max, row_sum, factor = softmax.step(logits, row_max, row_sum)
            weights = _narrowed(logits.load(), self.dtype)

            p = p_out.acquire_and_advance()
            tmem.observe()
            if cutlass.const_expr(not config.use_smem_p):
                tmem.store(base + config.p_column, weights)
            else:
                _write_row(weights, sP[(thread, None), 0, None, 0])
                cute.arch.fence_view_async_shared()
            # A warp moves TMEM as one, so it skips the rescale only if none of its rows has a new maximum.
            if (step > 0) & cute.arch.vote_any_sync(factor != 1):
                tmem.scale(base + config.o_column, config.pv_n_tile, factor)
            tmem.publish()
            p.commit()
        p_out.acquire()
        tmem.observe()
        return row_max, row_sum

    @cute.jit
    def _store_partial(self, mO: cute.Tensor, row: Int32, place: Place, base: cute.Pointer) -> None:
        config = self.config
        for column in cutlass.range(0, config.pv_n_tile, tmem.COLUMNS, unroll=1):
            values = tmem.load(base + config.o_column + column, tmem.COLUMNS)
            if row < mO.shape[0]:
                first = place.tile_pv * config.pv_n_tile + column
                cute.autovec_copy(values, columns(mO, row, place.matrix, place.slot, first, tmem.COLUMNS))
            cute.arch.sync_warp()  # The next load needs the whole warp.

    @cute.jit
    def _store(
        self,
        atom: cute.CopyAtom,
        mO: cute.Tensor,
        place: Place,
        base: cute.Pointer,
        sO: cute.Tensor,
        factor: Float32,
    ) -> None:
        """O leaves through the ring, which the last MMA has finished reading. TMA drops the spare rows."""
        config, thread = self.config, cute.arch.thread_idx()[0]
        for i in cutlass.range_constexpr(config.v_slices):
            values = tmem.load(base + config.o_column + 64 * i, 64).load() * factor
            _write_row(_narrowed(values, self.dtype), sO[thread, None, i])
        cute.arch.fence_view_async_shared()
        cute.arch.barrier(barrier_id=_STAGED_BARRIER, number_of_threads=TILE_M)
        gO = cute.local_tile(mO[None, None, place.matrix, place.batch], (TILE_M, 64), (place.tile_m, None))
        tOsO, tOgO = _for_tma(atom, sO, gO)
        if cute.arch.make_warp_uniform(cute.arch.warp_idx()) == 0:
            for i in cutlass.range_constexpr(config.v_slices):
                cute.copy(atom, tOsO[None, i], tOgO[None, place.tile_pv * config.v_slices + i])
            cute.arch.cp_async_bulk_commit_group()
            cute.arch.cp_async_bulk_wait_group(0, read=True)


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


def _narrowed(values: cute.TensorSSA, dtype: type[cutlass.Numeric]) -> cute.Tensor:
    row = cute.make_rmem_tensor(values.shape, dtype)
    row.store(values.to(dtype))
    return row


def _write_row(row: cute.Tensor, shared: cute.Tensor) -> None:
    cute.autovec_copy(cute.make_tensor(row.iterator, shared.shape), shared)
