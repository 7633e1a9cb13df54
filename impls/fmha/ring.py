"""A ring of stages in shared memory, which TMA fills and warps read, on Hopper.

It is a `Pipeline` that keeps its place in registers, which saves a division at each step.
"""

from typing import NamedTuple

import cutlass
from cutlass import Int32, cute, memory

from .pipeline import EMPTY, FULL, arrive_once, make_pipeline, wait_for

_NEXT, _PHASE, _OLDEST = 0, 1, 2


class Ring(NamedTuple):
    """Whole warps call its methods. Stages are filled, read and released in one order."""

    barriers: cute.Tensor  # (stages, 2)
    cursor: cute.Tensor  # in each thread's registers

    def _barrier(self, stage: Int32, kind: int) -> cute.Pointer:
        return self.barriers.iterator + self.barriers.layout((stage, kind))

    def _advance(self, which: int) -> tuple[Int32, Int32]:
        """The stage that it leaves, and the phase of that stage."""
        stage, phase = self.cursor[which], self.cursor[_PHASE]
        wraps = stage == self.barriers.shape[0] - 1
        self.cursor[which] = Int32(cutlass.select_(wraps, 0, stage + 1))
        if which == _NEXT:
            self.cursor[_PHASE] = phase ^ Int32(wraps)
        return stage, phase

    def _free(self) -> Int32:
        stage, phase = self._advance(_NEXT)
        wait_for(self._barrier(stage, EMPTY), phase ^ 1)  # A new barrier counts as having passed phase 1.
        return stage

    def acquire(self, size: int) -> tuple[Int32, cute.Pointer]:
        """A free stage, and the barrier for the copies of `size` bytes into it."""
        stage = self._free()
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(self._barrier(stage, FULL), size)
        return stage, self._barrier(stage, FULL)

    def drain(self) -> None:
        """The producer's last wait, which also bounds the consumers' waits for each other."""
        for _ in range(self.barriers.shape[0]):
            self._free()

    def wait(self) -> Int32:
        """The next full stage."""
        stage, phase = self._advance(_NEXT)
        wait_for(self._barrier(stage, FULL), phase)
        return stage

    def peek(self) -> None:
        """Wait for the next stage, and leave it the next."""
        wait_for(self._barrier(self.cursor[_NEXT], FULL), self.cursor[_PHASE])

    def release(self, count: int = 1) -> None:
        """Give back the oldest stages, which this warp's MMAs have finished reading."""
        for _ in range(count):
            stage, _ = self._advance(_OLDEST)
            arrive_once(self._barrier(stage, EMPTY))


def make_ring(smem: memory.SmemAllocator, stages: int, warps: int) -> Ring:
    """For this many consumer warps. The CTA must fence and synchronise before it is used."""
    ring = Ring(make_pipeline(smem, stages, 1, warps).barriers, cute.make_rmem_tensor(3, Int32))
    ring.cursor.fill(0)
    return ring
