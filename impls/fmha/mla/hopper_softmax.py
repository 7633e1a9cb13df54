"""The online softmax that the two warpgroups of the sm_90a MLA kernel keep between them.

The rows' maxima and sums travel with each P, so whichever makes the next P has them.
"""

from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, cute, memory

from .. import softmax, wgmma
from ..wgmma import HALVES
from ..work import Output
from .config import HALF, TILE, MlaConfig
from .problem import Item, Problem

FIRST, SECOND = 0, 1
MAX, SUM = 0, 1
BOTH = 2 * wgmma.THREADS


def own_thread() -> Int32:
    """Within its warpgroup."""
    return cute.arch.thread_idx()[0] & (wgmma.THREADS - 1)


class Registers(NamedTuple):
    o: cute.Tensor
    p: cute.Tensor
    rows: cute.Tensor  # (2, 2): each row's maximum, and the sum of this thread's columns
    factors: cute.Tensor  # by which `weigh` leaves O to be rescaled

    @classmethod
    def of(cls, dtype: type[cutlass.Numeric]) -> "Registers":
        pv = wgmma.make(dtype, HALF, 1, for_pv=True)
        mine = cls(
            cute.make_rmem_tensor(pv.partition_shape_C((TILE, HALF)), Float32),
            cute.make_rmem_tensor(pv.partition_shape_A((TILE, TILE)), dtype),
            cute.make_rmem_tensor((2, 2), Float32),
            cute.make_rmem_tensor(2, Float32),
        )
        mine.o.fill(0)
        mine.rows[None, MAX].fill(-Float32.inf)
        mine.rows[None, SUM].fill(0)
        return mine


class Mailbox(NamedTuple):
    """Between the same thread of each warpgroup: P, and its rows' maxima and sums.

    The warpgroups must signal strictly in turn, since nothing else says that a message has been read.
    """

    p: cute.Tensor  # (a vector, threads, vectors)
    rows: cute.Tensor  # (2, 2, threads)

    @classmethod
    def of(cls, dtype: type[cutlass.Numeric], smem: memory.SmemAllocator) -> "Mailbox":
        p = smem.allocate_array(dtype, TILE * TILE, byte_alignment=16)
        rows = smem.allocate_array(Float32, 4 * wgmma.THREADS, byte_alignment=16)
        return cls(cute.make_tensor(p, (8, wgmma.THREADS, 4)), cute.make_tensor(rows, (2, 2, wgmma.THREADS)))

    def send(self, receiver: int, mine: Registers) -> None:
        cute.autovec_copy(mine.rows, self.rows[None, None, own_thread()])
        cute.autovec_copy(cute.make_tensor(mine.p.iterator, (8, 4)), self.p[None, own_thread(), None])
        self.signal(receiver)

    @staticmethod
    def signal(receiver: int) -> None:
        cute.arch.barrier_arrive(barrier_id=1 + receiver, number_of_threads=BOTH)

    @staticmethod
    def wait(receiver: int) -> None:
        cute.arch.barrier(barrier_id=1 + receiver, number_of_threads=BOTH)

    def read(self, mine: Registers) -> None:
        """Take the other warpgroup's P and rows, and rescale O to their maxima."""
        before = [mine.rows[half, MAX] for half in HALVES]
        cute.autovec_copy(self.rows[None, None, own_thread()], mine.rows)
        cute.autovec_copy(self.p[None, own_thread(), None], cute.make_tensor(mine.p.iterator, (8, 4)))
        for half in HALVES:
            mine.factors[half] = softmax.rescale_factor(before[half], mine.rows[half, MAX])
        wgmma.rescale_if_needed(mine.o, mine.factors)


def weigh(
    config: MlaConfig,
    s: cute.Tensor,
    bias: cute.TensorSSA,
    problem: Problem,
    output: Output,
    item: Item,
    tile: Int32,
    mine: Registers,
) -> None:
    """Turn S into weights, and raise the maxima. It touches neither O nor P, which a PV may be using."""
    for half in HALVES:
        wgmma.row(s, half).store(wgmma.row(s, half).load() * output.scale_log2 + bias)
    if not config.sparse:
        _mask(s, problem, item, item.start + tile * TILE)
    for half in HALVES:
        logits, old_max = wgmma.row(s, half), mine.rows[half, MAX]
        new_max = softmax.raised_max(old_max, wgmma.quad_max(softmax.peak(logits)), output.slack)
        mine.rows[half, MAX], mine.rows[half, SUM], mine.factors[half] = softmax.step(
            logits, new_max, old_max, mine.rows[half, SUM]
        )


@cute.jit
def _mask(s: cute.Tensor, problem: Problem, item: Item, first_key: Int32) -> None:
    """Hide the keys that only some of the tile's tokens see. The bias hides those that none sees."""
    last_token = problem.row(item.share, Int32(TILE - 1)).token
    start, stop = problem.visible(item.diagonal, last_token)[0], problem.visible(item.diagonal, item.token)[1]
    if (start > first_key) | (stop < first_key + TILE):
        mine = first_key + wgmma.first_column(own_thread())
        for half in cutlass.range_constexpr(2):
            keys = problem.visible(
                item.diagonal, problem.row(item.share, wgmma.row_of(own_thread(), half)).token
            )
            softmax.keep(wgmma.row(s, half), *[wgmma.elements_before(key - mine) for key in keys])
