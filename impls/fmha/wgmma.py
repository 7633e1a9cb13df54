"""Hopper's MMAs, and the rows that their accumulators give a thread.

A warpgroup holds 64 rows. A thread has two of them, 8 apart, and of each it has two neighbours in every
eight columns. So the four threads of a quad share a row.
"""

import operator
from collections.abc import Callable

import cutlass
from cutlass import Boolean, Float32, Int32, cute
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


def narrow(weights: cute.Tensor, p: cute.Tensor) -> None:
    """An accumulator's elements lie in the order in which the next MMA reads its A."""
    weights = cute.make_tensor(weights.iterator, p.layout)
    for k in range(cute.size(p, mode=[2])):
        p[None, None, k].store(weights[None, None, k].load().to(p.element_type))


def rescale(accumulator: cute.Tensor, factors: cute.Tensor) -> None:
    for half in HALVES:
        row(accumulator, half).store(row(accumulator, half).load() * factors[half])


@cute.jit
def rescale_if_needed(accumulator: cute.Tensor, factors: cute.Tensor) -> None:
    if cute.arch.vote_any_sync((factors[0] != 1) | (factors[1] != 1)):
        rescale(accumulator, factors)


def _transpose_in_quad(words: cute.Tensor) -> None:
    """Thread c of a quad swaps its word i for word c of thread i."""
    for bit in (1, 2):
        upper = cute.arch.lane_idx() & bit != 0
        for i in (i for i in range(4) if not i & bit):
            low, high = words[i], words[i + bit]
            other = cute.arch.shuffle_sync_bfly(Int32(cutlass.select_(upper, low, high)), bit)
            words[i] = Int32(cutlass.select_(upper, other, low))
            words[i + bit] = Int32(cutlass.select_(upper, high, other))


@cute.jit
def store_row(values: cute.TensorSSA, whole_row: cute.Tensor, wanted: Boolean) -> None:
    """Write a thread's `row`. 16-bit elements are regrouped first, so that each store fills whole sectors."""
    staged, thread = cute.make_rmem_tensor(values.shape, whole_row.element_type), cute.arch.lane_idx()
    staged.store(values.to(whole_row.element_type))
    if cutlass.const_expr(whole_row.element_type.width == 32):
        target = part(whole_row, thread)
    else:
        runs = cute.size(whole_row) // 32
        for i in cutlass.range_constexpr(runs):
            _transpose_in_quad(cute.make_tensor(cute.recast_ptr(staged.iterator, dtype=Int32) + 4 * i, 4))
        staged = cute.make_tensor(staged.iterator, (8, runs))
        target = cute.make_tensor(whole_row.iterator, (8, 4, runs))[None, remainder(thread, 4), None]
    if wanted:
        cute.autovec_copy(staged, target)


def _across_quad(combine: Callable[[Float32, Float32], Float32]) -> Callable[[Float32], Float32]:
    return lambda x: cute.arch.warp_reduction(x, combine, threads_in_group=4)


quad_max, quad_sum = _across_quad(cute.arch.fmax), _across_quad(operator.add)
