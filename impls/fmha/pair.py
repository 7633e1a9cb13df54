"""What the two CTAs of a cluster tell each other. A thread talks only to the same thread of the other.

Nothing says that a mailbox has been read. Between two uses of one, the threads exchange through another, and
each sends that message only after it has read this one.
"""

from collections.abc import Callable
from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, cute, memory

from . import wgmma
from .pipeline import wait_for


class Mailbox(NamedTuple):
    """Whole warps call its methods."""

    words: cute.Tensor  # (a vector, threads, vectors)
    barrier: cute.Pointer  # this warp's, which counts the bytes that have come
    phase: cute.Tensor  # in each thread's registers

    def send(self, message: cute.Tensor) -> None:
        width, _, vectors = self.words.shape
        words, other = cute.recast_tensor(message, Int32), cute.arch.block_idx_in_cluster() ^ 1
        for i in range(vectors):
            vector = tuple(words[i * width + j] for j in range(width))
            cute.arch.store_async_dsmem(
                self.words[None, wgmma.thread(), i].iterator, vector, self.barrier, other
            )

    def _wait(self) -> None:
        width, _, vectors = self.words.shape
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(self.barrier, 4 * 32 * width * vectors)
        wait_for(self.barrier, self.phase[0])
        self.phase[0] = self.phase[0] ^ 1

    def receive(self, like: cute.Tensor) -> cute.Tensor:
        message, mine = cute.make_fragment_like(like), self.words[None, wgmma.thread(), None]
        self._wait()
        cute.autovec_copy(mine, cute.make_tensor(cute.recast_tensor(message, Int32).iterator, mine.shape))
        return message

    # The threads of a quad agree on a value for each of their two rows, so each need send only one.
    def send_rows(self, values: list[Float32]) -> None:
        one = cute.make_rmem_tensor(1, Float32)
        one[0] = Float32(cutlass.select_(wgmma.thread() & 1 == 0, *values))
        self.send(one)

    def fold_rows(self, combine: Callable[[Float32, Float32], Float32], mine: list[Float32]) -> list[Float32]:
        """The other CTA's values, each combined with this one's."""
        self._wait()
        values, first = cute.recast_tensor(self.words, Float32), wgmma.thread() & ~1
        return [combine(mine[half], values[0, first + half, 0]) for half in wgmma.HALVES]


@cute.jit
def _mailbox(smem: memory.SmemAllocator, warps: cutlass.Constexpr, words: cutlass.Constexpr) -> Mailbox:
    width, start = min(words, 4), smem.allocate_array(Int32, 32 * warps * words, byte_alignment=16)
    barriers, phase = smem.allocate_array(cutlass.Int64, warps), cute.make_rmem_tensor(1, Int32)
    phase.fill(0)
    if cute.arch.thread_idx()[0] == 0:
        for warp in cutlass.range_constexpr(warps):
            cute.arch.mbarrier_init(barriers + warp, 1)
    # Unless ptxas can see that a warp waits as one, it builds every later MMA's descriptors in each thread.
    mine = barriers + cute.arch.make_warp_uniform(wgmma.thread() >> 5)
    return Mailbox(cute.make_tensor(start, (width, 32 * warps, words // width)), mine, phase)


class Pair(NamedTuple):
    p: Mailbox
    peaks: Mailbox
    sums: Mailbox

    @classmethod
    def of(cls, smem: memory.SmemAllocator, warps: int, tile_n: int) -> "Pair":
        """The cluster must fence and synchronise before it is used."""
        return cls(*(_mailbox(smem, warps, words) for words in (tile_n // 4, 1, 1)))
