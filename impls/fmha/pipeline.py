"""Stages of a buffer that pass from a producer to a consumer, by a pair of mbarriers each.

The DSL's pipelines wait for ever. Here a wait that cannot end traps, so a broken protocol costs one launch
and not the GPU.
"""

from typing import NamedTuple

import cutlass
from cutlass import Int32, Uint32, cute, memory

from . import ptx
from .rows import remainder

FULL, EMPTY = 0, 1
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

_ARRIVE_IN_CTA = """{
.reg .b32 there;
mapa.shared::cluster.u32 there, $0, $1;
@$2 mbarrier.arrive.shared::cluster.b64 _, [there];
}"""


def wait_for(barrier: cute.Pointer, phase: Int32) -> None:
    ptx.run(_WAIT, Int32(barrier.toint()), Int32(phase))


def arrive_once(barrier: cute.Pointer) -> None:
    """Arrive once for the whole warp."""
    with cute.arch.elect_one():
        cute.arch.mbarrier_arrive(barrier)


def arrive_in_pair(barrier: cute.Pointer) -> None:
    """Arrive once for the whole warp, at this barrier of each CTA in a cluster of two."""
    lane = cute.arch.lane_idx()
    ptx.run(_ARRIVE_IN_CTA, Int32(barrier.toint()), lane & 1, lane < 2)


class Pipeline(NamedTuple):
    """Each method takes `n`, the number of stages that were filled before the one that is meant."""

    barriers: cute.Tensor  # (stages, 2)

    def stage(self, n: Int32) -> Int32:
        return remainder(n, self.barriers.shape[0])

    def _phase(self, n: Int32) -> Int32:
        return Int32(Uint32(n) // self.barriers.shape[0]) & 1

    def full(self, n: Int32) -> cute.Pointer:
        return self.barriers.iterator + self.barriers.layout((self.stage(n), FULL))

    def empty(self, n: Int32) -> cute.Pointer:
        return self.barriers.iterator + self.barriers.layout((self.stage(n), EMPTY))

    def wait_full(self, n: Int32) -> None:
        wait_for(self.full(n), self._phase(n))

    def wait_empty(self, n: Int32) -> None:
        wait_for(self.empty(n), self._phase(n) ^ 1)  # A new barrier counts as having passed phase 1.

    def drain(self, n: Int32) -> None:
        """Wait until every stage is empty. It also bounds the consumers' waits for each other."""
        for i in range(self.barriers.shape[0]):
            self.wait_empty(n + i)


@cute.jit
def make_pipeline(
    smem: memory.SmemAllocator,
    stages: cutlass.Constexpr,
    producers: cutlass.Constexpr,
    consumers: cutlass.Constexpr,
) -> Pipeline:
    """The counts are of arrivals. The CTA must fence and synchronise before it is used."""
    barriers = cute.make_tensor(smem.allocate_array(cutlass.Int64, 2 * stages), (stages, 2))
    if cute.arch.thread_idx()[0] == 0:
        for stage in cutlass.range_constexpr(stages):
            cute.arch.mbarrier_init(barriers.iterator + barriers.layout((stage, FULL)), producers)
            cute.arch.mbarrier_init(barriers.iterator + barriers.layout((stage, EMPTY)), consumers)
    return Pipeline(barriers)
