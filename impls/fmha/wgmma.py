"""Hopper's MMAs, and the rows that their accumulators give a thread.

A warpgroup holds 64 rows. A thread has two of them, 8 apart, and of each it has two neighbours in every
eight columns. So the four threads of a quad share a row.
"""

import operator
from collections.abc import Callable

import cutlass
from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from .rows import remainder

ROWS, THREADS = 64, 128
HALVES = (0, 1)  # a thread's rows


def make(dtype: type[cutlass.Numeric], width: int, groups: int, for_pv: bool) -> cute.TiledMma:
    """P is read from registers, and V has its columns contiguous."""
    source = warpgroup.OperandSource.RMEM if for_pv else warpgroup.OperandSource.SMEM
    b_major = OperandMajorMode.MN if for_pv else OperandMajorMode.K
    operation = warpgroup.MmaF16BF16Op(dtype, Float32, (ROWS, width, 16), source, OperandMajorMode.K, b_major)
    return cute.make_tiled_mma(cute.make_mma_atom(operation), (groups, 1, 1))


def issue(mma: cute.TiledMma, d: cute.Tensor, a: cute.Tensor, part: int, b: cute.Tensor, add: bool) -> None:
    """Starts d = A b, or d += A b, as one group. A is that part of `a` along K which is as long as `b`."""
    atom, steps = cute.make_mma_atom(mma.op), cute.size(b, mode=[2])
    warpgroup.fence()
    for k in range(steps):
        atom.set(warpgroup.Field.ACCUMULATE, add or k > 0)
        cute.gemm(atom, d, a[None, None, part * steps + k], b[None, None, k], d)
    warpgroup.commit_group()


def thread() -> Int32:
    """It counts from the first of the warpgroups that do the MMAs."""
    return cute.arch.thread_idx()[0] - THREADS


def row_of(thread: Int32, half: int) -> Int32:
    return (thread >> 5) * 16 + (remainder(thread, 32) >> 2) + 8 * half


def first_column(thread: Int32) -> Int32:
    return remainder(thread, 4) * 2


def elements_before(column: Int32) -> Int32:
    """How many of a thread's part of a row lie before this column, which counts from its first."""
    return (column >> 3) * 2 + cutlass.min(column & 7, 2)


def row(accumulator: cute.Tensor, half: int) -> cute.Tensor:
    layout = cute.make_layout((2, cute.size(accumulator) // 4), stride=(1, 4))
    return cute.make_tensor(accumulator.iterator + 2 * half, layout)


def part(whole_row: cute.Tensor, thread: Int32) -> cute.Tensor:
    """The elements of a row in memory that match `row`."""
    return cute.make_tensor(whole_row.iterator, (2, 4, cute.size(whole_row) // 8))[
        None, remainder(thread, 4), None
    ]


def _across_quad(combine: Callable[[Float32, Float32], Float32]) -> Callable[[Float32], Float32]:
    return lambda x: cute.arch.warp_reduction(x, combine, threads_in_group=4)


quad_max, quad_sum = _across_quad(cute.arch.fmax), _across_quad(operator.add)
