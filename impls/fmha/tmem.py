"""Allocating TMEM, and moving a row between it and registers. Thread t of a warpgroup owns lane t."""

import cutlass
from cutlass import Float32, Int32, cute, memory, pipeline
from cutlass.cute.nvgpu import tcgen05

from . import ptx, softmax
from .work import Output, Row

COLUMNS = 32  # in one instruction
_LANES, _LANE_STRIDE = 128, 1 << 16
ALLOCATED_BARRIER = 1  # Kernels number their own named barriers from the next.


def allocate(
    smem: memory.SmemAllocator, columns: int, threads: int
) -> tuple[memory.TmemAllocator, cute.Pointer]:
    """Every thread calls this. It also shows them all the mbarriers that were initialised before."""
    barrier = pipeline.NamedBarrier(ALLOCATED_BARRIER, threads)
    allocator = memory.TmemAllocator(smem.allocate_array(Int32, 1), barrier_for_retrieve=barrier)
    allocator.allocate(columns)
    allocator.relinquish_alloc_permit()
    cute.arch.mbarrier_init_fence()
    publish()
    allocator.wait_for_alloc()
    observe()
    return allocator, allocator.retrieve_ptr(Float32)


def free(allocator: memory.TmemAllocator, base: cute.Pointer) -> None:
    """Every thread calls this, last."""
    publish()
    cute.arch.sync_threads()
    observe()
    allocator.free(base)


def commit(barrier: cute.Pointer) -> None:
    """Arrive once all the MMAs that this warp has issued are done."""
    with cute.arch.elect_one():
        tcgen05.commit(barrier)


def _partition(operation: type, start: cute.Pointer, columns: int) -> tuple[cute.TiledCopy, cute.Tensor]:
    cells = cute.make_tensor(start, cute.make_layout((_LANES, columns), stride=(_LANE_STRIDE, 1)))
    tiled = tcgen05.make_tmem_copy(
        cute.make_copy_atom(operation(tcgen05.Repetition(COLUMNS)), Float32), cells
    )
    mine = tiled.get_slice(cute.arch.thread_idx()[0] & (_LANES - 1))
    return tiled, (mine.partition_S if operation is tcgen05.Ld32x32bOp else mine.partition_D)(cells)


def _in_moves(words: cute.Tensor) -> cute.Tensor:
    return cute.make_tensor(words.iterator, ((COLUMNS, 1), 1, cute.size(words) // COLUMNS))


def load(start: cute.Pointer, columns: int) -> cute.Tensor:
    row = cute.make_rmem_tensor(columns, Float32)
    tiled, cells = _partition(tcgen05.Ld32x32bOp, start, columns)
    cute.copy(tiled, cells, _in_moves(row))
    cute.arch.fence_view_async_tmem_load()
    return row


def store(start: cute.Pointer, row: cute.Tensor) -> None:
    """16-bit elements go two to a column. Call `publish` before another thread uses them."""
    words = cute.recast_tensor(row, Float32)
    tiled, cells = _partition(tcgen05.St32x32bOp, start, cute.size(words))
    cute.copy(tiled, _in_moves(words), cells)


def publish() -> None:
    """Before signalling a barrier: this thread's accesses come before those of whoever waits for it."""
    cute.arch.fence_view_async_tmem_store()
    ptx.run("tcgen05.fence::before_thread_sync;")


def observe() -> None:
    """After waiting for a barrier: the other half of `publish`, or of an MMA's commit."""
    ptx.run("tcgen05.fence::after_thread_sync;")


def scale(start: cute.Pointer, columns: int, factor: Float32) -> None:
    """Multiply this thread's row in place."""
    for column in range(0, columns, COLUMNS):
        row = load(start + column, COLUMNS)
        row.store(row.load() * factor)
        store(start + column, row)


@cute.jit
def write_out(
    start: cute.Pointer, columns: cutlass.Constexpr, output: Output, row: Row, first: Int32, factor: Float32
) -> None:
    """Write this thread's row, times `factor`, to the output's columns from `first` on."""
    for column in cutlass.range(0, columns, COLUMNS, unroll=1):
        target = output.columns(row, first + column, COLUMNS)
        values = softmax.narrowed(load(start + column, COLUMNS).load() * factor, target.element_type)
        if row.real:
            cute.autovec_copy(values, target)
        cute.arch.sync_warp()  # The next load needs the whole warp.
