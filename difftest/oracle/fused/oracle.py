"""Checks by the quickest reference that gives a clear pass, and otherwise by the torch oracle.

So every failure, and every pass that comes near a bound, has the torch oracle's verdict.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ...inputs.problem import Problem
from ...transfer import Reads
from ..checks import Verdict
from ..exact import ExactOracle
from ..nan_spread import nan_spread
from .check import FusedCheck
from .launch import kernels_for
from .reference import covers
from .structures import CLEAR

# With fewer logits, float64 is quicker, since it takes fewer launches.
_SPLIT_LOGITS = 2**22


class Oracle:
    """An `ExactOracle` with fast paths for outputs that clearly pass."""

    def __init__(self, problem: Problem, numerics: frozenset[str], normalized: bool, tile_n: int) -> None:
        self._problem, self._arguments = problem, (problem, numerics, normalized, tile_n)
        self._exact: ExactOracle | None = None
        self._kernels = kernels_for(problem.q.device) if covers(problem, numerics) else None
        self._nan = nan_spread(problem, *problem.nan) if self._kernels and problem.nan else None
        large = problem.q.shape[:3].numel() * problem.k.shape[2] >= _SPLIT_LOGITS
        # The gradients' kernel makes the LSE and delta exact, if it has the forward pass's logits.
        refined = problem.dout is None or (normalized and "backward_prescale_k" not in numerics)
        # fp32's bounds leave no room for an error in the reference.
        self.fused = self._new_fused(large and refined and problem.q.dtype != torch.float32)

    def _new_fused(self, split: bool) -> FusedCheck | None:
        return FusedCheck(self._kernels, *self._arguments, split) if self._kernels else None

    @property
    def exact(self) -> ExactOracle:
        self._exact = self._exact or ExactOracle(*self._arguments)
        return self._exact

    def right(self, name: str = "out") -> Tensor:
        """The right values of an output. They are the fast path's, unless a verdict has found it unfit."""
        return self.fused.right(name) if self.fused else self.exact.expected(name).exact

    def confirm(self) -> None:
        """Drop the fast path if the inputs are too large for it, or not finite."""
        if self.fused and self.fused.has("OVERFLOWED"):
            self.fused = None

    def queue_clear_pass(self, reads: Reads, outputs: dict[str, Tensor]) -> Callable[[], Verdict | None]:
        """Queues the fast check. Returns a function that waits, and gives None unless it passed."""
        if not (fused := self.fused):
            return lambda: None
        later = fused.queue(reads, self.without_nan_spread(outputs))
        nan_lost = (
            reads.later((self._nan.required & ~outputs["out"].isnan()).any()) if self._nan else lambda: False
        )

        def read() -> Verdict | None:
            ratios = later()
            self.confirm()
            if not self.fused or ratios.worst > CLEAR or nan_lost():
                return None
            if ratios.worst_possible <= CLEAR:
                return Verdict(ratios=ratios.reported)
            if fused.bounds.own_error is None:
                return None
            self.fused = self._new_fused(split=False)
            return self.queue_clear_pass(Reads(), outputs)()

        return read

    def queue(self, reads: Reads, outputs: dict[str, Tensor]) -> Callable[[], Verdict]:
        clear_pass = self.queue_clear_pass(reads, outputs)
        return lambda: clear_pass() or self.exact(outputs)

    def __call__(self, outputs: dict[str, Tensor]) -> Verdict:
        return self.queue(Reads(), outputs)()

    def without_nan_spread(self, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        if not self.fused:
            return self.exact.without_nan_spread(outputs)
        return self._nan.replaced(outputs, self.right) if self._nan else outputs

    def blind_spots(self, names: list[str]) -> list[str]:
        spots = self.fused.blind_spots(names) if self.fused else None
        if spots is None and self.fused and self.fused.bounds.own_error is not None:
            self.fused = self._new_fused(split=False)
            return self.blind_spots(names)
        return self.exact.blind_spots(names) if spots is None else spots
