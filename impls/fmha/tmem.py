"""Moving a row between registers and TMEM. Thread t of the first four warps owns lane t."""

from cutlass import Float32, cute
from cutlass._mlir.dialects import llvm
from cutlass.cute.nvgpu import tcgen05

COLUMNS = 32  # in one instruction
_LANES, _LANE_STRIDE = 128, 1 << 16


def _partition(operation: type, start: cute.Pointer, columns: int) -> tuple[cute.TiledCopy, cute.Tensor]:
    cells = cute.make_tensor(start, cute.make_layout((_LANES, columns), stride=(_LANE_STRIDE, 1)))
    tiled = tcgen05.make_tmem_copy(
        cute.make_copy_atom(operation(tcgen05.Repetition(COLUMNS)), Float32), cells
    )
    mine = tiled.get_slice(cute.arch.thread_idx()[0])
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
    llvm.inline_asm(None, [], "tcgen05.fence::before_thread_sync;", "~{memory}", has_side_effects=True)


def observe() -> None:
    """After waiting for a barrier: the other half of `publish`, or of an MMA's commit."""
    llvm.inline_asm(None, [], "tcgen05.fence::after_thread_sync;", "~{memory}", has_side_effects=True)


def scale(start: cute.Pointer, columns: int, factor: Float32) -> None:
    """Multiply this thread's row in place."""
    for column in range(0, columns, COLUMNS):
        row = load(start + column, COLUMNS)
        row.store(row.load() * factor)
        store(start + column, row)
