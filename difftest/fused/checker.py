"""Judges by the fused kernels where that gives a clear pass, and otherwise by the torch oracle.

So every failure, and every pass that comes near a limit, has the torch oracle's verdict.
"""

import math
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..inputs.problem import Problem
from ..oracle.checks import Verdict, bias_limit
from ..oracle.examiner import Examiner
from .launch import DTYPES, Kernels, grid, kernels_for
from .reference import compute_bounds, covers
from .structures import FLAGS, JUDGED, ROW

# The fused limits differ from torch's by less than this factor; tests/test_fused.py holds them to it.
CLEAR = 0.8


class Screen:
    def __init__(self, kernels: Kernels, problem: Problem, normalized: bool, tile_n: int) -> None:
        self._kernels, self._dtype = kernels, DTYPES[problem.q.dtype]
        self.bounds = compute_bounds(kernels, problem, normalized, tile_n)

    @cached_property
    def _summary(self) -> tuple[set[str], int]:
        """The flags that some row has, and how many distinct rows the bias check averages."""
        signatures, flags = (self.bounds.rows[:, ROW.index(name)] for name in ("signature", "flags"))
        if len(flags) > 2**12:
            signatures, flags = signatures.unique(), flags.unique()
        seen = np.bitwise_or.reduce(flags.cpu().numpy().astype(np.int64))
        distinct = np.unique(signatures.cpu().numpy())
        return {name for name, bit in FLAGS.items() if seen & bit}, int(np.isfinite(distinct).sum())

    @property
    def trusted(self) -> bool:
        return "OVERFLOWED" not in self._summary[0]

    def _judged(self, *candidates: tuple[Tensor | None, float, Tensor | None]) -> list[dict[str, float]]:
        """The ratios of each output, or multiple of the right one, with its LSE."""
        b = self.bounds
        blocks, threads = grid(b.out.numel())
        results = b.out.new_empty(len(candidates), blocks, len(JUDGED))
        shared = (self._dtype, len(b.rows), b.out.shape[3], b.out, b.limit, b.deviation, b.rows)
        for index, candidate in enumerate(candidates):
            self._kernels("judge", blocks, threads, *candidate, *shared, results[index])
        return [
            self._ratios(dict(zip(JUDGED, parts.T, strict=True)), lse is not None)
            for parts, (_, _, lse) in zip(results.cpu().numpy(), candidates, strict=True)
        ]

    def _ratios(self, parts: dict[str, NDArray[np.float64]], has_lse: bool) -> dict[str, float]:
        ratios = {"element": math.inf if parts["malformed"].any() else float(parts["element"].max())}
        if rows := self._summary[1]:
            ratios["bias"] = abs(float(parts["bias"].sum() / parts["averaged"].sum())) / bias_limit(rows)
        return ratios | ({"lse": float(parts["lse"].max())} if has_lse else {})

    def ratios(self, out: Tensor, lse: Tensor | None) -> dict[str, float]:
        return self._judged((out.contiguous(), 1.0, None if lse is None else lse.contiguous()))[0]

    @cached_property
    def blind_spots(self) -> list[str] | None:
        """None if it is too close to say whether zeros would pass."""
        flags = self._summary[0]
        if "NONZERO" not in flags:
            return []
        decoys: dict[str, tuple[Tensor | None, float, None]] = {
            "zeros": (None, 0.0, None),
            "10% too large": (None, 1.1, None),
        }
        if flags >= {"HAS_DECOY", "DECOY_DIFFERS"}:
            decoys["last tile dropped"] = (self.bounds.truncated, 1.0, None)
        worst = [max(ratios.values()) for ratios in self._judged(*decoys.values())]
        if CLEAR < worst[0] < 1 / CLEAR:
            return None
        return [name for name, ratio in zip(decoys, worst, strict=True) if ratio <= 1]


class Checker:
    """Outputs are given as to an `Examiner`."""

    def __init__(self, problem: Problem, numerics: frozenset[str], normalized: bool, tile_n: int) -> None:
        self._arguments = (problem, numerics, normalized, tile_n)
        self._exact: Examiner | None = None
        self.screen = None
        if covers(problem, numerics) and (kernels := kernels_for(problem.q.device)):
            screen = Screen(kernels, problem, normalized, tile_n)
            self.screen = screen if screen.trusted else None

    @property
    def exact(self) -> Examiner:
        self._exact = self._exact or Examiner(*self._arguments)
        return self._exact

    @property
    def right(self) -> Tensor:
        return self.screen.bounds.out if self.screen else self.exact.judge.reference.out

    def __call__(self, outputs: dict[str, Tensor]) -> Verdict:
        if self.screen:
            ratios = self.screen.ratios(outputs["out"], outputs.get("lse"))
            if all(ratio <= CLEAR for ratio in ratios.values()):
                return Verdict(ratios=ratios)
        return self.exact(outputs)

    def unspoiled(self, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return outputs if self.screen else self.exact.unspoiled(outputs)

    def blind_spots(self, names: list[str]) -> list[str]:
        spots = self.screen.blind_spots if self.screen else None
        return self.exact.blind_spots(names) if spots is None else spots
