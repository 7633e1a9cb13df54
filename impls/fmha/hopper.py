"""The sm_90a kernel. A CTA takes tiles of Q in turn, each with one PV tile of V, and walks the KV tiles.

    load warp     Q through one ring, and slices of K and V through another
    warpgroups    64 rows each: S = Q K', the softmax and O += P V, all in registers

A warpgroup starts the next S and the last PV together, and begins the softmax while the PV runs. Where the
ring holds enough, the warpgroups take turns to start theirs.

At head dim 512 a CTA has registers for only half of O, so two form a cluster. Each makes S for half of a KV
tile's keys. They agree on the rows' maxima, and send each other their halves of P.
"""

import operator
from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, cute, memory
from cutlass.cute.nvgpu import cpasync, warpgroup

from . import wgmma
from .config import HopperConfig
from .hopper_softmax import Registers, Visible, peaks_of, try_lazy_step, weigh
from .pair import Pair
from .ring import Ring, make_ring
from .rows import Rows
from .shares import Place, Shares, dense_shares
from .work import Operands, Output

_TURN_BARRIER = 1  # and one more for each further warpgroup


class Shared(NamedTuple):
    """The last mode of each tensor counts slices. K and V are two views of one ring."""

    q: cute.Tensor
    k: cute.Tensor
    v: cute.Tensor
    q_ring: Ring
    kv_ring: Ring
    pair: Pair | None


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
        output: Output,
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
        shares = dense_shares(tensors, rows, output, config.tile_m, config.pv_n_tile)
        self.kernel(atoms, Operands._make((*coordinates, o)), rows, output, shares).launch(
            grid=(shares.ctas(config.ctas) * Int32(valid), 1, 1),
            block=((1 + config.groups) * wgmma.THREADS, 1, 1),
            cluster=(config.cluster, 1, 1) if config.paired else None,
            min_blocks_per_mp=1,
            stream=stream,
        )

    def _shared(self) -> Shared:
        def view(start: cute.Pointer, layout: cute.ComposedLayout) -> cute.Tensor:
            return cute.make_tensor(cute.recast_ptr(start, layout.inner), layout.outer)

        config, smem, (q, k, v) = self.config, memory.SmemAllocator(), self._layouts()
        q_start, ring = (
            smem.allocate_array(self.dtype, cute.cosize(x.outer), byte_alignment=1024) for x in (q, k)
        )
        rings = (make_ring(smem, stages, 4 * config.groups) for stages in (config.q_stages, config.stages))
        pair = Pair.of(smem, 4 * config.groups, config.tile_n) if config.paired else None
        return Shared._make((view(q_start, q), view(ring, k), view(ring, v), *rings, pair))

    @cute.kernel
    def kernel(
        self,
        atoms: tuple[cute.CopyAtom, ...],
        tensors: Operands,
        rows: Rows,
        output: Output,
        shares: Shares,
    ) -> None:
        config, shared = self.config, self._shared()
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        if cutlass.const_expr(output.partials is not None):
            cute.arch.griddepcontrol_launch_dependents()
        cute.arch.mbarrier_init_fence()
        if cutlass.const_expr(config.paired):
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()
        else:
            cute.arch.sync_threads()

        if warp < 4:
            cute.arch.setmaxregister_decrease(config.load_registers)
            if warp == 0:
                for turn in cutlass.range(shares.turns(), unroll=1):
                    self._load(atoms, tensors, self._place(shares, turn, rows, output), shared)
                shared.kv_ring.drain()
        else:
            cute.arch.setmaxregister_increase(config.mma_registers)
            group = warp // 4 - 1
            if group == config.groups - 1:
                self._pass_turn(group)
            for turn in cutlass.range(shares.turns(), unroll=1):
                place = self._place(shares, turn, rows, output)
                self._store(
                    rows, output, place, self._attend(rows, output, place, shared, group), shared.pair
                )

    def _place(self, shares: Shares, turn: Int32, rows: Rows, output: Output) -> Place:
        """M tiles end at the last row, so that a partial one has the fewest keys under a causal mask."""
        share, height = shares.mine(turn), self.config.tile_m
        bottom = rows.size - (shares.tiles_m - 1 - share.tile_m) * height
        return Place.of(share, cutlass.max(bottom - height, 0), bottom, rows, output, self.config.span)

    @cute.jit
    def _load(
        self, atoms: tuple[cute.CopyAtom, ...], tensors: Operands, place: Place, shared: Shared
    ) -> None:
        config, share, own = self.config, place.share, self._own_part(place)
        mQ = cute.domain_offset((place.top, 0), tensors.q[None, None, share.matrix, share.batch])
        gQ = cute.local_tile(mQ, self.q_slice, (0, None))
        gK = cute.local_tile(tensors.k[None, None, share.kv_head, share.batch], self.k_slice, (None, None))
        gV = cute.local_tile(
            tensors.v[None, None, share.kv_head, share.batch], self.v_slice, (share.tile_pv, None)
        )
        tQsQ, tQgQ = _for_tma(atoms[0], shared.q, gQ)
        tKsK, tKgK = _for_tma(atoms[1], shared.k, gK)
        tVsV, tVgV = _for_tma(atoms[2], shared.v, gV)

        q_stage, q_barrier = shared.q_ring.acquire(config.q_bytes)
        for i in cutlass.range_constexpr(config.k_slices):
            cute.copy(
                atoms[0], tQgQ[None, i], tQsQ[None, q_stage * config.k_slices + i], tma_bar_ptr=q_barrier
            )
        for step in cutlass.range(place.tiles + 1, unroll=1):
            tile = (place.first_tile + step) * config.cluster
            for i in cutlass.range(config.k_slices * Int32(step < place.tiles), unroll=1):
                k_stage, k_barrier = shared.kv_ring.acquire(config.stage_bytes)
                cute.copy(atoms[1], tKgK[None, tile + own, i], tKsK[None, k_stage], tma_bar_ptr=k_barrier)
            # V comes a tile behind K, and in a pair the CTA's own keys come first.
            for i in cutlass.range(config.cluster * config.v_slices * Int32(step > 0), unroll=1):
                v_stage, v_barrier = shared.kv_ring.acquire(config.stage_bytes)
                keys = (tile - config.cluster) * config.v_slices + (i ^ own * config.v_slices)
                cute.copy(atoms[2], tVgV[None, keys], tVsV[None, v_stage], tma_bar_ptr=v_barrier)

    def _own_part(self, place: Place) -> Int32:
        """Of each KV tile, for S."""
        return place.share.tile_pv if self.config.paired else Int32(0)

    def _take_turn(self, group: Int32) -> None:
        if self.config.turns:
            cute.arch.barrier(barrier_id=_TURN_BARRIER + group, number_of_threads=2 * wgmma.THREADS)

    def _pass_turn(self, group: Int32) -> None:
        if self.config.turns:
            after = Int32(cutlass.select_(group == self.config.groups - 1, 0, group + 1))
            cute.arch.barrier_arrive(barrier_id=_TURN_BARRIER + after, number_of_threads=2 * wgmma.THREADS)

    def _start_s(self, shared: Shared, q_stage: Int32, group: Int32, in_turn: bool) -> cute.Tensor:
        """The last slice of K is still held when this returns."""
        config, (qk, _) = self.config, self._mmas()
        mine = qk.get_slice(group * wgmma.THREADS)
        s = cute.make_rmem_tensor(qk.partition_shape_C((config.tile_m, config.tile_n)), Float32)
        tQ, tK = (
            qk.make_fragment_A(mine.partition_A(shared.q)),
            qk.make_fragment_B(mine.partition_B(shared.k)),
        )
        for i in range(config.k_slices):
            stage = shared.kv_ring.wait()
            if in_turn and not i:
                self._take_turn(group)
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

    def _start_pv(self, o: cute.Tensor, p: cute.Tensor, shared: Shared, earlier: int = 0) -> None:
        """Every slice of V is still held when this returns. The `earlier` slices are released."""
        config, (_, pv) = self.config, self._mmas()
        tV = pv.make_fragment_B(pv.get_slice(0).partition_B(shared.v))
        for i in range(config.v_slices):
            wgmma.issue(pv, o, p, i, tV[None, None, None, shared.kv_ring.wait()], True)
            if earlier and not i:
                _finish(shared, leave=1, release=earlier)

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
    def _attend(self, rows: Rows, output: Output, place: Place, shared: Shared, group: Int32) -> Registers:
        config, registers, scale = self.config, self._registers(), output.scale_log2
        q_stage, stop = shared.q_ring.wait(), place.first_tile + place.tiles
        first = self._start_s(shared, q_stage, group, in_turn=False)
        own, visible = (
            self._own_part(place) * config.tile_n,
            Visible.of(rows, place.top, scale),
        )
        _finish_s(shared, place.tiles == 1)
        lazy = _first_step(
            first, visible, place.first_tile * config.span + own, scale, registers, shared.pair
        )
        lazy &= output.normalize  # Unnormalised output is relative to the true maximum.
        for tile in cutlass.range(place.first_tile + 1, stop, unroll=1):
            s = self._start_s(shared, q_stage, group, in_turn=True)
            self._start_pv(registers.o, registers.p, shared)
            self._pass_turn(group)
            _finish_s(shared, tile == stop - 1, config.v_slices)
            if cutlass.const_expr(config.paired):
                self._paired_step(s, visible, tile * config.span + own, scale, registers, shared)
            else:
                lazy = self._step(s, visible, tile * config.span, scale, registers, shared, lazy)
                lazy &= output.normalize
        self._last_pv(registers, shared)
        return registers

    @cute.jit
    def _step(
        self,
        s: cute.Tensor,
        visible: Visible,
        first_key: Int32,
        scale: Float32,
        registers: Registers,
        shared: Shared,
        lazy: Boolean,
    ) -> Boolean:
        """From S to P, and O rescaled to match. The last PV is running, and reads the last P."""
        config, done = self.config, Boolean(False)
        p = cute.make_fragment_like(registers.p) if cutlass.const_expr(config.second_p) else registers.p
        if cutlass.const_expr(not config.second_p):
            _finish(shared, release=config.v_slices)
        if lazy & visible.covers(s, first_key):
            done = try_lazy_step(s, scale, registers, p)
        if cutlass.const_expr(config.second_p):
            _finish(shared, release=config.v_slices)
            if done:
                cute.recast_tensor(registers.p, Int32).store(cute.recast_tensor(p, Int32).load())
        if not done:
            peaks, left = peaks_of(s, visible, first_key, scale)
            lazy = weigh(s, peaks, left, registers)
            wgmma.narrow(s, registers.p)
            wgmma.rescale(registers.o, registers.factors)
        return lazy

    def _paired_step(
        self,
        s: cute.Tensor,
        visible: Visible,
        first_key: Int32,
        scale: Float32,
        registers: Registers,
        shared: Shared,
    ) -> None:
        """`_step`, with the PV of the other CTA's last P started while the maxima are on their way."""
        pair, slices = shared.pair, self.config.v_slices
        assert pair is not None
        other_p = pair.p.receive(registers.p)
        peaks, scale = peaks_of(s, visible, first_key, scale)
        pair.peaks.send_rows(peaks)
        self._start_pv(registers.o, other_p, shared, earlier=slices)
        weigh(s, pair.peaks.fold_rows(cute.arch.fmax, peaks), scale, registers)
        shared.kv_ring.peek()  # Without a branch here, ptxas waits for the PV before the exponentials.
        _finish(shared, release=slices)
        wgmma.narrow(s, registers.p)
        pair.p.send(registers.p)
        wgmma.rescale_if_needed(registers.o, registers.factors)

    def _last_pv(self, registers: Registers, shared: Shared) -> None:
        self._start_pv(registers.o, registers.p, shared)
        if shared.pair:
            self._start_pv(registers.o, shared.pair.p.receive(registers.p), shared, self.config.v_slices)
        _finish(shared, release=self.config.v_slices)

    def _store(
        self, rows: Rows, output: Output, place: Place, registers: Registers, pair: Pair | None
    ) -> None:
        """Straight from registers, which leaves all shared memory to the loads for the next share."""
        width, thread, sums = self.config.pv_n_tile, wgmma.thread(), _whole_sums(registers, pair)
        leads = (place.share.tile_pv == 0) & (wgmma.first_column(thread) == 0)
        for half in wgmma.HALVES:
            row = place.row(rows, wgmma.row_of(thread, half))
            factor = output.finish(row, registers.maxima[half], sums[half], output.sink(row), leads)
            target = output.columns(row, place.share.tile_pv * width, width)
            wgmma.store_row(wgmma.row(registers.o, half).load() * factor, target, row.real)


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


def _first_step(
    s: cute.Tensor,
    visible: Visible,
    first_key: Int32,
    scale: Float32,
    registers: Registers,
    pair: Pair | None,
) -> Boolean:
    peaks, scale = peaks_of(s, visible, first_key, scale)
    if pair:
        pair.peaks.send_rows(peaks)
        peaks = pair.peaks.fold_rows(cute.arch.fmax, peaks)
    lazy = weigh(s, peaks, scale, registers)
    wgmma.narrow(s, registers.p)
    if pair:
        pair.p.send(registers.p)
    return lazy


def _whole_sums(registers: Registers, pair: Pair | None) -> list[Float32]:
    sums = [wgmma.quad_sum(registers.sums[half]) for half in wgmma.HALVES]
    if pair:
        pair.sums.send_rows(sums)
        sums = pair.sums.fold_rows(operator.add, sums)
    return sums
