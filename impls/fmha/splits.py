"""Split-KV: how many splits to use, and the kernel that combines them. Both paths share it."""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, cute

from . import softmax
from .rows import Rows, remainder
from .work import Options, Partials, columns, finish_row

MOST = 256
LEAST_KEYS = 1024  # in a split that `choose` makes. With fewer, the partials cost more than they save.
_THREADS, _COLUMNS = 128, 4  # A thread takes 16 bytes of each split.


def choose(ctas: int, keys: int, sms: int) -> int:
    """As many splits as run at once. `ctas` is their number with no split, and `keys` what each walks."""
    return max(1, min(sms // ctas, keys // LEAST_KEYS, MOST))


def launch(partials: Partials, mO: cute.Tensor, rows: Rows, options: Options, stream: CUstream) -> None:
    size, width, matrices, batch = mO.shape
    blocks = (cutlass.Int64(size) * (width // _COLUMNS) + _THREADS - 1) // _THREADS
    _combine(partials, mO, rows, options).launch(
        grid=(Int32(blocks), matrices, batch), block=(_THREADS, 1, 1), stream=stream
    )


@cute.kernel
def _combine(partials: Partials, mO: cute.Tensor, rows: Rows, options: Options) -> None:
    """The splits are added in order, so the bits do not depend on which of them finished first."""
    (block, matrix, batch), thread = cute.arch.block_idx(), cute.arch.thread_idx()[0]
    in_a_row = mO.shape[1] // _COLUMNS
    row = block * (_THREADS // in_a_row) + thread // in_a_row
    column = remainder(thread, in_a_row) * _COLUMNS
    if row < mO.shape[0]:
        first, row_max, row_sum = batch * partials.splits, Float32(-Float32.inf), Float32(0)
        for slot in cutlass.range(first, first + partials.splits, unroll=4):
            row_max = cute.arch.fmax(row_max, partials.statistics[0, row, matrix, slot])
        total = cute.make_rmem_tensor(_COLUMNS, Float32)
        total.fill(0)
        for slot in cutlass.range(first, first + partials.splits, unroll=4):
            weight = softmax.weight(partials.statistics[0, row, matrix, slot], row_max)
            row_sum += weight * partials.statistics[1, row, matrix, slot]
            total.store(
                total.load() + columns(partials.o, row, matrix, slot, column, _COLUMNS).load() * weight
            )
        factor = finish_row(rows, options, row, matrix, batch, row_max, row_sum, column == 0)
        columns(mO, row, matrix, batch, column, _COLUMNS).store((total.load() * factor).to(mO.element_type))
