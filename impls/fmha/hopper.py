"""The sm_90a kernel. A CTA takes tiles of Q in turn, each with one PV tile of V, and walks the KV tiles.

    load warp     Q through one ring, and slices of K and V through another
    warpgroups    64 rows each: S = Q K', the softmax and O += P V, all in registers

The softmax is hidden behind MMAs in one of two ways. Up to head dim 128, a warpgroup starts the next S and
the last PV together, and does the softmax while the PV runs; the warpgroups take turns to start theirs. Above
that, O leaves no registers for both S and P, so one warpgroup runs ahead, and each hides the other's softmax.
"""

from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, cute, memory
from cutlass.cute.nvgpu import cpasync, warpgroup

from . import softmax, wgmma
from .config import HopperConfig
from .ring import Ring, make_ring
from .rows import Rows, remainder
from .work import Operands, Options, Partials, Place, columns, finish_row, leave_row

_TURN_BARRIER = 1  # and one more for each further warpgroup
# Below this, a logit that is scaled and shifted in one rounding is within 2^-13 of 0 at the row's maximum.
_MODEST = 2.0**12


class Shared(NamedTuple):
    """The last mode of each tensor counts slices. K and V are two views of one ring."""

    q: cute.Tensor
    k: cute.Tensor
    v: cute.Tensor
    q_ring: Ring
    kv_ring: Ring


class Registers(NamedTuple):
    """A thread's part of its two rows. It sums only its own columns, until the end."""

    p: cute.Tensor
    o: cute.Tensor
    maxima: cute.Tensor
    sums: cute.Tensor
    factors: cute.Tensor


class Hopper:
    def __init__(self, config: HopperConfig, dtype: type[cutlass.Numeric]) -> None:
        self.config, self.dtype = config, dtype
        self.q_slice = (config.tile_m, config.slice_width)
        self.k_slice = (config.tile_n, config.slice_width)
        self.v_slice = (config.pv_n_tile, config.tile_n // config.v_slices)

    def _mmas(self) -> tuple[cute.TiledMma, cute.TiledMma]:
        config = self.config
        return (
            wgmma.make(self.dtype, config.tile_n, config.groups, for_pv=False),
            wgmma.make(self.dtype, config.pv_n_tile, config.groups, for_pv=True),
        )

    def _layouts(self) -> list[cute.ComposedLayout]:
        config, kinds = self.config, warpgroup.SmemLayoutAtomKind
        by_k, by_n = (
            warpgroup.make_smem_layout_atom(kind, self.dtype) for kind in (kinds.K_SW128, kinds.MN_SW128)
        )
        return [
            cute.tile_to_shape(by_k, (*self.q_slice, config.k_slices * config.q_stages), order=(0, 1, 2)),
            cute.tile_to_shape(by_k, (*self.k_slice, config.stages), order=(0, 1, 2)),
            cute.tile_to_shape(by_n, (*self.v_slice, config.stages), order=(1, 0, 2)),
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
        config, (q, k, v, o) = self.config, tensors
        v = cute.make_tensor(v.iterator, cute.select(v.layout, mode=[1, 0, 2, 3]))
        copies = [
            cpasync.make_tiled_tma_atom(
                cpasync.CopyBulkTensorTileG2SOp(), x, cute.select(layout, mode=[0, 1]), box
            )
            for x, layout, box in zip(
                (q, k, v), self._layouts(), (self.q_slice, self.k_slice, self.v_slice), strict=True
            )
        ]
        atoms, coordinates = zip(*copies, strict=True)
        counts = (
            cute.ceil_div(o.shape[1], config.pv_n_tile),
            cute.ceil_div(o.shape[0], config.tile_m),
            Int32(1) if partials is None else partials.splits,
            *o.shape[2:],
        )
        # Equal shares go round CTAs that stay, and load ahead for the next. The GPU deals out unequal ones.
        equal = (rows.visible(rows.tokens - 1)[0] == 0) & (rows.visible(Int32(0))[1] == rows.keys)
        blocks = Int32(cutlass.select_(equal, cutlass.min(cute.size(counts), config.ctas), cute.size(counts)))
        self.kernel(atoms, Operands._make((*coordinates, o)), rows, options, partials, counts).launch(
            grid=(blocks * Int32(valid), 1, 1),
            block=((1 + config.groups) * wgmma.THREADS, 1, 1),
            min_blocks_per_mp=1,
            stream=stream,
        )

    def _place(
        self,
        share: Int32,
        counts: tuple[Int32, ...],
        tensors: Operands,
        rows: Rows,
        partials: Partials | None,
    ) -> Place:
        """Neighbours read the same keys. The last rows come first, as a causal mask gives them most."""
        digits = []
        for count in counts[:-1]:
            digits.append(remainder(share, count))
            share = Int32(cutlass.Uint32(share) // cutlass.Uint32(count))
        (tile_pv, from_last, split, matrix), batch, config = digits, share, self.config
        tile_m, kv_head = counts[1] - 1 - from_last, matrix // (tensors.q.shape[2] // tensors.k.shape[2])
        tiles = rows.kv_tiles(tile_m, config.tile_m, config.tile_n)
        place = Place(tile_m, tile_pv, matrix, kv_head, batch, *tiles, batch)
        return place if partials is None else place.split(split, partials.splits, rows, config.tile_n)

    def _shared(self) -> Shared:
        def view(start: cute.Pointer, layout: cute.ComposedLayout) -> cute.Tensor:
            return cute.make_tensor(cute.recast_ptr(start, layout.inner), layout.outer)

        config, smem, (q, k, v) = self.config, memory.SmemAllocator(), self._layouts()
        q_start, ring = (
            smem.allocate_array(self.dtype, cute.cosize(x.outer), byte_alignment=1024) for x in (q, k)
        )
        rings = (make_ring(smem, stages, 4 * config.groups) for stages in (config.q_stages, config.stages))
        return Shared(view(q_start, q), view(ring, k), view(ring, v), *rings)

    @cute.kernel
    def kernel(
        self,
        atoms: tuple[cute.CopyAtom, ...],
        tensors: Operands,
        rows: Rows,
        options: Options,
        partials: Partials | None,
        counts: tuple[Int32, ...],
    ) -> None:
        config, shared = self.config, self._shared()
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        first, stop, step = cute.arch.block_idx()[0], cute.size(counts), cute.arch.grid_dim()[0]
        cute.arch.mbarrier_init_fence()
        cute.arch.sync_threads()

        if warp < 4:
            cute.arch.setmaxregister_decrease(config.load_registers)
            if warp == 0:
                for share in cutlass.range(first, stop, step, unroll=1):
                    self._load(atoms, tensors, self._place(share, counts, tensors, rows, partials), shared)
                shared.kv_ring.drain()
        else:
            cute.arch.setmaxregister_increase(config.mma_registers)
            group = warp // 4 - 1
            if group == config.groups - 1:
                self._pass_turn(group)
            for share in cutlass.range(first, stop, step, unroll=1):
                place = self._place(share, counts, tensors, rows, partials)
                registers = self._attend(rows, options.scale_log2, place, shared, group)
                self._store(tensors.o, rows, options, partials, place, registers)

    @cute.jit
    def _load(
        self, atoms: tuple[cute.CopyAtom, ...], tensors: Operands, place: Place, shared: Shared
    ) -> None:
        config, ahead = self.config, int(self.config.overlap)
        gQ = cute.local_tile(
            tensors.q[None, None, place.matrix, place.batch], self.q_slice, (place.tile_m, None)
        )
        gK = cute.local_tile(tensors.k[None, None, place.kv_head, place.batch], self.k_slice, (None, None))
        gV = cute.local_tile(
            tensors.v[None, None, place.kv_head, place.batch], self.v_slice, (place.tile_pv, None)
        )
        tQsQ, tQgQ = _for_tma(atoms[0], shared.q, gQ)
        tKsK, tKgK = _for_tma(atoms[1], shared.k, gK)
        tVsV, tVgV = _for_tma(atoms[2], shared.v, gV)

        q_stage, q_barrier = shared.q_ring.acquire(config.q_bytes)
        for i in cutlass.range_constexpr(config.k_slices):
            cute.copy(
                atoms[0], tQgQ[None, i], tQsQ[None, q_stage * config.k_slices + i], tma_bar_ptr=q_barrier
            )
        for step in cutlass.range(place.tiles + ahead, unroll=1):
            tile = place.first_tile + step
            for i in cutlass.range(config.k_slices * Int32(step < place.tiles), unroll=1):
                k_stage, k_barrier = shared.kv_ring.acquire(config.stage_bytes)
                cute.copy(atoms[1], tKgK[None, tile, i], tKsK[None, k_stage], tma_bar_ptr=k_barrier)
                if config.prefetch & (step + 1 < place.tiles):
                    cute.prefetch(atoms[1], tKgK[None, tile + 1, i])
            for i in cutlass.range(config.v_slices * Int32(step >= ahead), unroll=1):
                v_stage, v_barrier = shared.kv_ring.acquire(config.stage_bytes)
                keys = (tile - ahead) * config.v_slices + i
                cute.copy(atoms[2], tVgV[None, keys], tVsV[None, v_stage], tma_bar_ptr=v_barrier)
                if config.prefetch & (step + 1 < place.tiles + ahead):
                    cute.prefetch(atoms[2], tVgV[None, keys + config.v_slices])

    def _take_turn(self, group: Int32) -> None:
        if self.config.turns:
            cute.arch.barrier(barrier_id=_TURN_BARRIER + group, number_of_threads=2 * wgmma.THREADS)

    def _pass_turn(self, group: Int32) -> None:
        if self.config.turns:
            after = Int32(cutlass.select_(group == self.config.groups - 1, 0, group + 1))
            cute.arch.barrier_arrive(barrier_id=_TURN_BARRIER + after, number_of_threads=2 * wgmma.THREADS)

    @cute.jit
    def _meet(self, here: Boolean) -> None:
        if here:
            cute.arch.barrier(barrier_id=_TURN_BARRIER, number_of_threads=2 * wgmma.THREADS)

    def _start_s(self, shared: Shared, q_stage: Int32, group: Int32) -> cute.Tensor:
        """The last slice of K is still held when this returns."""
        config, (qk, _) = self.config, self._mmas()
        mine = qk.get_slice(group * wgmma.THREADS)
        s = cute.make_rmem_tensor(qk.partition_shape_C((config.tile_m, config.tile_n)), Float32)
        tQ, tK = (
            qk.make_fragment_A(mine.partition_A(shared.q)),
            qk.make_fragment_B(mine.partition_B(shared.k)),
        )
        for i in range(config.k_slices):
            if config.lead and i in (0, config.lead):
                self._meet(group == int(i == 0))
            stage = shared.kv_ring.wait()
            wgmma.issue(
                qk,
                s,
                tQ[None, None, None, q_stage * config.k_slices + i],
                0,
                tK[None, None, None, stage],
                i > 0,
            )
            if i:
                _finish(shared, leave=1)
        return s

    def _start_pv(self, registers: Registers, shared: Shared) -> None:
        """With overlap, every slice of V is still held when this returns. Without it, only the last."""
        config, (_, pv) = self.config, self._mmas()
        tV = pv.make_fragment_B(pv.get_slice(0).partition_B(shared.v))
        for i in range(config.v_slices):
            wgmma.issue(pv, registers.o, registers.p, i, tV[None, None, None, shared.kv_ring.wait()], True)
            if i and not config.overlap:
                _finish(shared, leave=1)

    def _registers(self) -> Registers:
        config, (_, pv) = self.config, self._mmas()
        registers = Registers(
            cute.make_rmem_tensor(pv.partition_shape_A((config.tile_m, config.tile_n)), self.dtype),
            cute.make_rmem_tensor(pv.partition_shape_C((config.tile_m, config.pv_n_tile)), Float32),
            *(cute.make_rmem_tensor(2, Float32) for _ in range(3)),
        )
        registers.o.fill(0)
        registers.maxima.fill(-Float32.inf)
        registers.sums.fill(0)
        return registers

    @cute.jit
    def _attend(self, rows: Rows, scale: Float32, place: Place, shared: Shared, group: Int32) -> Registers:
        config, registers = self.config, self._registers()
        thread = cute.arch.thread_idx()[0] - wgmma.THREADS
        tokens = [
            rows.token(place.tile_m * config.tile_m + wgmma.row_of(thread, half)) for half in wgmma.HALVES
        ]
        stop = place.first_tile + place.tiles
        q_stage = shared.q_ring.wait()
        if cutlass.const_expr(config.overlap):
            first = self._start_s(shared, q_stage, group)
            _finish_s(shared, place.tiles == 1)
            self._softmax(first, registers, rows, tokens, place.first_tile, scale)
            _narrow(first, registers.p)
            for tile in cutlass.range(place.first_tile + 1, stop, unroll=1):
                self._take_turn(group)
                s = self._start_s(shared, q_stage, group)
                self._start_pv(registers, shared)
                self._pass_turn(group)
                _finish_s(shared, tile == stop - 1, config.v_slices)
                self._softmax(s, registers, rows, tokens, tile, scale)
                if cutlass.const_expr(config.peek):
                    # Without a branch here, ptxas waits for the PV before the exponentials.
                    shared.kv_ring.peek()
                _finish(shared, release=config.v_slices)
                _narrow(s, registers.p)
                _rescale(registers)
            self._start_pv(registers, shared)
            _finish(shared, release=config.v_slices)
        else:
            for tile in cutlass.range(place.first_tile, stop, unroll=1):
                s = self._start_s(shared, q_stage, group)
                _finish_s(shared, tile == stop - 1)
                self._softmax(s, registers, rows, tokens, tile, scale)
                _narrow(s, registers.p)
                _rescale(registers)
                self._start_pv(registers, shared)
                _finish(shared)
        return registers

    @cute.jit
    def _softmax(
        self,
        s: cute.Tensor,
        registers: Registers,
        rows: Rows,
        tokens: list[Int32],
        tile: Int32,
        scale: Float32,
    ) -> None:
        """Most tiles are scaled and shifted in one instruction, which needs a scale above 0 and no mask."""
        width, first_key = self.config.tile_n, tile * self.config.tile_n
        peaks, plain = cute.make_rmem_tensor(2, Float32), scale > 0
        for half in cutlass.range_constexpr(2):
            start, stop = rows.visible(tokens[half])
            peaks[half] = softmax.peak(wgmma.row(s, half)) * scale
            plain &= (start <= first_key) & (stop >= first_key + width) & (abs(peaks[half]) < _MODEST)
        if not cute.arch.vote_all_sync(plain):
            mine = first_key + wgmma.first_column(cute.arch.thread_idx()[0])
            for half in cutlass.range_constexpr(2):
                logits, (start, stop) = wgmma.row(s, half), rows.visible(tokens[half])
                logits.store(logits.load() * scale)
                softmax.keep(logits, start - mine, stop - mine, wgmma.column_of)
                peaks[half] = softmax.peak(logits)
            scale = Float32(1)
        for half in cutlass.range_constexpr(2):
            logits, old_max = wgmma.row(s, half), registers.maxima[half]
            new_max = cute.arch.fmax(wgmma.quad_max(peaks[half]), old_max)
            registers.maxima[half] = new_max
            registers.sums[half], registers.factors[half] = softmax.weigh(
                logits, logits.load() * scale, old_max, new_max, registers.sums[half]
            )

    @cute.jit
    def _store(
        self,
        mO: cute.Tensor,
        rows: Rows,
        options: Options,
        partials: Partials | None,
        place: Place,
        registers: Registers,
    ) -> None:
        """Straight from registers, which leaves all shared memory to the loads for the next share."""
        config, thread = self.config, cute.arch.thread_idx()[0] - wgmma.THREADS
        leads = (place.tile_pv == 0) & (wgmma.first_column(thread) == 0)
        for half in cutlass.range_constexpr(2):
            row = place.tile_m * config.tile_m + wgmma.row_of(thread, half)
            row_max, row_sum = registers.maxima[half], wgmma.quad_sum(registers.sums[half])
            values = wgmma.row(registers.o, half).load()
            if cutlass.const_expr(partials is None):
                target = mO
                values *= finish_row(rows, options, row, place.matrix, place.batch, row_max, row_sum, leads)
            else:
                assert partials is not None
                target = partials.o
                leave_row(rows, partials, row, place, row_max, row_sum, leads)
            if row < mO.shape[0]:
                first = place.tile_pv * config.pv_n_tile
                whole = columns(target, row, place.matrix, place.slot, first, config.pv_n_tile)
                staged = cute.make_rmem_tensor(values.shape, target.element_type)
                staged.store(values.to(target.element_type))
                cute.autovec_copy(staged, wgmma.part(whole, thread))


def _for_tma(atom: cute.CopyAtom, shared: cute.Tensor, tiles: cute.Tensor) -> tuple[cute.Tensor, cute.Tensor]:
    return cpasync.tma_partition(
        atom, 0, cute.make_layout(1), cute.group_modes(shared, 0, 2), cute.group_modes(tiles, 0, 2)
    )


def _finish(shared: Shared, leave: int = 0, release: int = 1) -> None:
    """Wait for all but the last `leave` groups of MMAs, and release the slices of those that have ended."""
    warpgroup.wait_group(leave)
    shared.kv_ring.release(release)


@cute.jit
def _finish_s(shared: Shared, last: Boolean, leave: cutlass.Constexpr = 0) -> None:
    _finish(shared, leave)
    if last:
        shared.q_ring.release()


def _narrow(s: cute.Tensor, p: cute.Tensor) -> None:
    """An accumulator's elements lie in the order in which the next MMA reads its A."""
    weights = cute.make_tensor(s.iterator, p.layout)
    for k in range(cute.size(p, mode=[2])):
        p[None, None, k].store(weights[None, None, k].load().to(p.element_type))


@cute.jit
def _rescale(registers: Registers) -> None:
    if cute.arch.vote_any_sync((registers.factors[0] != 1) | (registers.factors[1] != 1)):
        for half in cutlass.range_constexpr(2):
            row = wgmma.row(registers.o, half)
            row.store(row.load() * registers.factors[half])
