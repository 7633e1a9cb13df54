"""Checks by the fused kernels where that gives a clear pass, and otherwise by the torch oracle.

So every failure, and every pass that comes near a bound, has the torch oracle's verdict.
"""

import math
from functools import cached_property

from torch import Tensor

from ...inputs.problem import Problem
from ..checks import Verdict, bias_bound
from ..exact import ExactOracle
from .launch import DTYPES, Kernels, grid, kernels_for
from .reference import compute_bounds, covers
from .structures import CHECKED, CLEAR, FLAGS


class FusedOracle:
    def __init__(self, kernels: Kernels, problem: Problem, normalized: bool, tile_n: int) -> None:
        self._kernels, self._dtype = kernels, DTYPES[problem.q.dtype]
        self.bounds = compute_bounds(kernels, problem, normalized, tile_n)
        self._flags: int | None = None

    def has(self, *names: str) -> bool:
        """Whether some row has each of these flags."""
        self._flags = flags = int(self.bounds.tally[0]) if self._flags is None else self._flags
        return all(flags & FLAGS[name] for name in names)

    def ratios(self, out: Tensor | None, lse: Tensor | None = None, gain: float = 1.0) -> dict[str, float]:
        """The worst error/bound of each check, for `out`, or if it is None the reference times `gain`."""
        b = self.bounds
        blocks, threads = grid(b.out.numel())
        results = b.out.new_empty(blocks, len(CHECKED))
        out, lse = (None if x is None else x.contiguous() for x in (out, lse))
        sizes = (self._dtype, b.rows.shape[0], b.out.shape[3])
        expected = (b.out, b.bound, b.deviation, b.rows, b.tally)
        self._kernels("check", blocks, threads, out, gain, lse, *sizes, *expected, results)
        parts = results.cpu().numpy()
        most, total = (dict(zip(CHECKED, x.tolist(), strict=True)) for x in (parts.max(0), parts.sum(0)))
        self._flags = int(most["flags"])
        ratios = {"element": math.inf if most["malformed"] else most["element"]}
        if most["distinct"]:
            ratios["bias"] = abs(total["bias"] / total["averaged"]) / bias_bound(int(most["distinct"]))
        return ratios | ({} if lse is None else {"lse": most["lse"]})

    @cached_property
    def blind_spots(self) -> list[str] | None:
        """As `ExactOracle.blind_spots`, or None if it is too close to say whether zeros would pass."""
        if not self.has("NONZERO"):
            return []
        scaled = [("zeros", "ZEROS_FAIL", None, 0.0), ("10% too large", "GAIN_FAILS", None, 1.1)]
        cut = self.has("HAS_CUT", "CUT_DIFFERS")
        last = [("last tile dropped", "CUT_FAILS", self.bounds.truncated, 1.0)] if cut else []
        worst = {
            name: max(self.ratios(out, gain=gain).values())
            for name, flag, out, gain in (*scaled, *last)
            if not self.has(flag)
        }
        if CLEAR < worst.get("zeros", 0) < 1 / CLEAR:
            return None
        return [name for name, ratio in worst.items() if ratio <= 1]


class Oracle:
    """An `ExactOracle` with a fast path for outputs that clearly pass."""

    def __init__(self, problem: Problem, numerics: frozenset[str], normalized: bool, tile_n: int) -> None:
        self._arguments = (problem, numerics, normalized, tile_n)
        self._exact: ExactOracle | None = None
        self._fused = None
        if covers(problem, numerics) and (kernels := kernels_for(problem.q.device)):
            self._fused = FusedOracle(kernels, problem, normalized, tile_n)

    @property
    def fused(self) -> FusedOracle | None:
        """The fast path, unless it does not cover the problem or the inputs are too large or not finite."""
        return self._fused if self._fused and not self._fused.has("OVERFLOWED") else None

    @property
    def exact(self) -> ExactOracle:
        self._exact = self._exact or ExactOracle(*self._arguments)
        return self._exact

    @property
    def right(self) -> Tensor:
        return self.fused.bounds.out if self.fused else self.exact.reference.out

    def clear_pass(self, outputs: dict[str, Tensor]) -> Verdict | None:
        if "max_logits" in outputs:
            return None
        ratios = self._fused.ratios(outputs["out"], outputs.get("lse")) if self._fused else {}
        return Verdict(ratios=ratios) if self.fused and all(x <= CLEAR for x in ratios.values()) else None

    def __call__(self, outputs: dict[str, Tensor]) -> Verdict:
        return self.clear_pass(outputs) or self.exact(outputs)

    def without_nan_spread(self, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return outputs if self.fused else self.exact.without_nan_spread(outputs)

    def blind_spots(self, names: list[str]) -> list[str]:
        spots = self.fused.blind_spots if self.fused else None
        return self.exact.blind_spots(names) if spots is None else spots
