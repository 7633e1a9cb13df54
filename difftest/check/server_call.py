"""Calls as a server makes them: in buffers that held other values, from a CUDA graph, or on a side stream."""

from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..adapter.call import Call
from ..adapter.function import Implementation
from ..inputs.arguments import Arguments
from ..inputs.problem import Problem
from ..oracle.fused.passes import normal
from ..spec.case import Case

# About 25 ms: far longer than a launch takes, and short enough for a sweep.
_DELAY_CYCLES = 50_000_000


def make_call(impl: Implementation, case: Case, problem: Problem) -> Call:
    """The call that the case asks for."""
    if case.side_stream:
        return SideStreamCall(impl, case, problem)
    return ReplayedCall(impl, case, problem) if case.replay else Call(impl, case, problem)


def earlier_step(case: Case) -> Case:
    """A case with the same shapes, and other values, lengths, indices and page tables."""
    # The lowest bit of the seed picks shapes.
    other = replace(case, seed=case.seed ^ 2, nan=None)
    if case.packed:  # The total lengths are shapes, so the sequences only change places.
        vars(other)["sequences"] = [*case.sequences[1:], case.sequences[0]]
    return other


@cache
def _side_stream() -> torch.cuda.Stream:
    """One for the process, since torch keeps memory and a cuBLAS workspace for each."""
    return torch.cuda.Stream()


class _AfterAnotherStep(Call):
    def __init__(self, impl: Implementation, case: Case, problem: Problem) -> None:
        super().__init__(impl, case, problem)
        other, declared = earlier_step(case), impl.declared
        values = impl.problem(other, self.given.q.device, normal)
        self._earlier = Arguments(other, values, declared.layout, declared.contiguous).buffers

    def _hold_earlier_step(self) -> None:
        for name, buffer in self.buffers.items():
            buffer.hold(self._earlier[name])

    def _restore(self) -> None:
        for buffer in self.buffers.values():
            buffer.restore()

    def _plan_again(self) -> None:
        with self._impl.running(expects_a_kernel=False):
            self.plan()


class ReplayedCall(_AfterAnotherStep):
    """The kernel first runs, and is perhaps captured, with an earlier step in the same buffers."""

    def __init__(self, impl: Implementation, case: Case, problem: Problem) -> None:
        super().__init__(impl, case, problem)
        self._graph = torch.cuda.CUDAGraph() if case.replay == "graph" else None
        self._captured: dict[str, Any] | None = None

    def __call__(self) -> dict[str, Any]:
        if self._captured is None:
            self._hold_earlier_step()
            self._captured = super().__call__()
            if self._graph:
                self._plan_again()
                with self._impl.running(expects_a_kernel=False), torch.cuda.graph(self._graph):
                    self._captured = self._run()
            self._restore()
            self._plan_again()
        if not self._graph:
            return super().__call__()
        with self._impl.running():
            self._graph.replay()
        return self._captured


class SideStreamCall(_AfterAnotherStep):
    """Calls take turns to delay the side stream and the default one.

    Work on the default stream then reads the earlier step's inputs, or ends after the outputs are read.
    """

    _calls = 0

    def __call__(self) -> dict[str, Any]:
        default, side = torch.cuda.current_stream(), _side_stream()
        self._hold_earlier_step()
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            # This compiles and allocates, which would outlast the delay, and leaves wrong outputs in memory.
            self._plan_again()
            super().__call__()
            torch.cuda.synchronize()
            with torch.cuda.stream(default if self._calls % 2 else side):
                torch.cuda._sleep(_DELAY_CYCLES)
            self._restore()
            self._plan_again()
            returned = super().__call__()
            copies = {name: x.clone() if isinstance(x, Tensor) else x for name, x in returned.items()}
        torch.cuda.synchronize()
        self._calls += 1
        return copies
