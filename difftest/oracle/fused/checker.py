"""Judges by the fused kernels where that gives a clear pass, and otherwise by the torch oracle.

So every failure, and every pass that comes near a limit, has the torch oracle's verdict.
"""

import math
from functools import cached_property

from torch import Tensor

from ...inputs.problem import Problem
from ..checks import Verdict, bias_limit
from ..exact import ExactOracle
from .launch import DTYPES, Kernels, grid, kernels_for
from .reference import compute_bounds, covers
from .structures import CLEAR, FLAGS, JUDGED


class Screen:
    def __init__(self, kernels: Kernels, problem: Problem, normalized: bool, tile_n: int) -> None:
        self._kernels, self._dtype = kernels, DTYPES[problem.q.dtype]
        self.bounds = compute_bounds(kernels, problem, normalized, tile_n)
        self._flags: int | None = None

    def has(self, *names: str) -> bool:
        """Whether some row has each of these flags."""
        self._flags = flags = int(self.bounds.tally[0]) if self._flags is None else self._flags
        return all(flags & FLAGS[name] for name in names)

    def ratios(self, out: Tensor | None, lse: Tensor | None = None, gain: float = 1.0) -> dict[str, float]:
        """Of an output, or else of the right one times `gain`."""
        b = self.bounds
        blocks, threads = grid(b.out.numel())
        results = b.out.new_empty(blocks, len(JUDGED))
        out, lse = (None if x is None else x.contiguous() for x in (out, lse))
        sizes = (self._dtype, b.rows.shape[0], b.out.shape[3])
        self._kernels(
            "judge",
            blocks,
            threads,
            out,
            gain,
            lse,
            *sizes,
            b.out,
            b.limit,
            b.deviation,
            b.rows,
            b.tally,
            results,
        )
        parts = results.cpu().numpy()
        most, total = (dict(zip(JUDGED, x.tolist(), strict=True)) for x in (parts.max(0), parts.sum(0)))
        self._flags = int(most["flags"])
        ratios = {"element": math.inf if most["malformed"] else most["element"]}
        if most["distinct"]:
            ratios["bias"] = abs(total["bias"] / total["averaged"]) / bias_limit(int(most["distinct"]))
        return ratios | ({} if lse is None else {"lse": most["lse"]})

    @cached_property
    def blind_spots(self) -> list[str] | None:
        """None if it is too close to say whether zeros would pass."""
        if not self.has("NONZERO"):
            return []
        decoys = [("zeros", "ZEROS_FAIL", None, 0.0), ("10% too large", "GAIN_FAILS", None, 1.1)]
        last = [("last tile dropped", "DECOY_FAILS", self.bounds.truncated, 1.0)] * self.has(
            "HAS_DECOY", "DECOY_DIFFERS"
        )
        worst = {
            name: max(self.ratios(out, gain=gain).values())
            for name, flag, out, gain in (*decoys, *last)
            if not self.has(flag)
        }
        if CLEAR < worst.get("zeros", 0) < 1 / CLEAR:
            return None
        return [name for name, ratio in worst.items() if ratio <= 1]


class Checker:
    """Outputs are given as to an `ExactOracle`."""

    def __init__(self, problem: Problem, numerics: frozenset[str], normalized: bool, tile_n: int) -> None:
        self._arguments = (problem, numerics, normalized, tile_n)
        self._exact: ExactOracle | None = None
        self._screen = None
        if covers(problem, numerics) and (kernels := kernels_for(problem.q.device)):
            self._screen = Screen(kernels, problem, normalized, tile_n)

    @property
    def screen(self) -> Screen | None:
        """None if the fused kernels do not cover the problem, or its inputs are too large or not finite."""
        return self._screen if self._screen and not self._screen.has("OVERFLOWED") else None

    @property
    def exact(self) -> ExactOracle:
        self._exact = self._exact or ExactOracle(*self._arguments)
        return self._exact

    @property
    def right(self) -> Tensor:
        return self.screen.bounds.out if self.screen else self.exact.judge.reference.out

    def clear_pass(self, outputs: dict[str, Tensor]) -> Verdict | None:
        ratios = self._screen.ratios(outputs["out"], outputs.get("lse")) if self._screen else {}
        return Verdict(ratios=ratios) if self.screen and all(x <= CLEAR for x in ratios.values()) else None

    def __call__(self, outputs: dict[str, Tensor]) -> Verdict:
        return self.clear_pass(outputs) or self.exact(outputs)

    def unspoiled(self, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return outputs if self.screen else self.exact.unspoiled(outputs)

    def blind_spots(self, names: list[str]) -> list[str]:
        spots = self.screen.blind_spots if self.screen else None
        return self.exact.blind_spots(names) if spots is None else spots
