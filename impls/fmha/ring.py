"""A ring of stages in shared memory, which TMA fills and warps read, on Hopper.

The DSL's pipelines wait for ever. Here a wait that cannot end traps, so a broken protocol costs one launch
and not the GPU.
"""

from typing import NamedTuple

import cutlass
from cutlass import Int32, cute, memory
from cutlass._mlir.dialects import llvm

_FULL, _EMPTY = 0, 1
_NEXT, _PHASE, _OLDEST = 0, 1, 2
# A sound wait takes a few tries. It counts them and not time, which goes on while a process is swapped out.
_WAIT = """{
.reg .pred ready, more; .reg .u32 tries;
mbarrier.try_wait.parity.shared::cta.b64 ready, [$0], $1;
@ready bra READY;
mov.u32 tries, 0;
AGAIN:
mbarrier.try_wait.parity.shared::cta.b64 ready, [$0], $1;
@ready bra READY;
add.u32 tries, tries, 1;
setp.lt.u32 more, tries, 1 << 22;
@more bra AGAIN;
trap;
READY:
}"""


def wait_for(barrier: cute.Pointer, phase: Int32) -> None:
    operands = [Int32(barrier.toint()).ir_value(), Int32(phase).ir_value()]
    llvm.inline_asm(None, operands, _WAIT, "r,r,~{memory}", has_side_effects=True)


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
        wait_for(self._barrier(stage, _EMPTY), phase ^ 1)  # A new barrier counts as having passed phase 1.
        return stage

    def acquire(self, size: int) -> tuple[Int32, cute.Pointer]:
        """A free stage, and the barrier for the copies of `size` bytes into it."""
        stage = self._free()
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(self._barrier(stage, _FULL), size)
        return stage, self._barrier(stage, _FULL)

    def drain(self) -> None:
        """The producer's last wait, which also bounds the consumers' waits for each other."""
        for _ in range(self.barriers.shape[0]):
            self._free()

    def wait(self) -> Int32:
        """The next full stage."""
        stage, phase = self._advance(_NEXT)
        wait_for(self._barrier(stage, _FULL), phase)
        return stage

    def peek(self) -> None:
        """Wait for the next stage, and leave it the next."""
        wait_for(self._barrier(self.cursor[_NEXT], _FULL), self.cursor[_PHASE])

    def release(self, count: int = 1) -> None:
        """Give back the oldest stages, which this warp's MMAs have finished reading."""
        for _ in range(count):
            stage, _ = self._advance(_OLDEST)
            with cute.arch.elect_one():
                cute.arch.mbarrier_arrive(self._barrier(stage, _EMPTY))


@cute.jit
def make_ring(smem: memory.SmemAllocator, stages: cutlass.Constexpr, warps: cutlass.Constexpr) -> Ring:
    """For this many consumer warps. The CTA must fence and synchronise before it is used."""
    barriers = cute.make_tensor(smem.allocate_array(cutlass.Int64, 2 * stages), (stages, 2))
    ring = Ring(barriers, cute.make_rmem_tensor(3, Int32))
    ring.cursor.fill(0)
    if cute.arch.thread_idx()[0] == 0:
        for stage in cutlass.range_constexpr(stages):
            cute.arch.mbarrier_init(ring._barrier(stage, _FULL), 1)
            cute.arch.mbarrier_init(ring._barrier(stage, _EMPTY), warps)
    return ring
