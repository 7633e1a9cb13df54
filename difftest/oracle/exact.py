"""All the checks on the numbers that one call returns."""

from functools import cached_property

import torch
from torch import Tensor

from ..inputs.problem import Problem
from ..results.failures import OUTPUT_NAMES, Code, Failure
from .checks import Judge, Verdict, excess_error, record
from .gradients import Gradient, compute_gradients
from .locate import locate
from .nan_spread import spoiled_by_nan
from .reference import compute_reference

NAMES = OUTPUT_NAMES


class ExactOracle:
    """Outputs are given by name, in the one convention, and with the right shapes and dtypes."""

    def __init__(self, problem: Problem, numerics: frozenset[str], normalized: bool, tile_n: int) -> None:
        self._problem, self._numerics = problem, numerics
        self.judge = Judge(compute_reference(problem, numerics, normalized, tile_n), problem.q.dtype)
        self._spoiled = problem.nan and spoiled_by_nan(problem, *problem.nan)

    @cached_property
    def gradients(self) -> dict[str, Gradient]:
        return compute_gradients(self._problem, self.judge.reference, self._numerics)

    def __call__(self, outputs: dict[str, Tensor]) -> Verdict:
        clean = self.unspoiled(outputs)
        verdict = self.judge(clean["out"], clean.get("lse"))
        if lost := self.lost_nan(outputs["out"]):
            verdict.failures["form"] = lost
        if self._problem.dout is None:
            return verdict
        for name in (name for name in outputs if name not in ("out", "lse")):
            ratios = self.gradient_ratios(name, outputs[name])
            record(verdict, name, ratios, outputs[name], self.gradients[name].exact)
        return verdict

    def unspoiled(self, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """With the right values wherever an input's NaN may have spread."""
        if not self._spoiled:
            return outputs
        reference, allowed = self.judge.reference, self._spoiled.allowed
        clean = {"out": torch.where(allowed, reference.out.to(outputs["out"].dtype), outputs["out"])}
        if "lse" in outputs:
            clean["lse"] = torch.where(allowed.any(-1), reference.lse[..., 0].float(), outputs["lse"])
        return clean

    def lost_nan(self, out: Tensor) -> Failure | None:
        if not (
            self._spoiled and self._problem.nan and (lost := self._spoiled.required & ~out.isnan()).any()
        ):
            return None
        name, element = self._problem.nan
        data = {
            "input": name.upper(),
            "index": list(element),
            "got": float(out[lost][0]),
            "where": locate(lost),
        }
        return Failure(Code.NAN_LOST, "out", data)

    def gradient_ratios(self, name: str, x: Tensor) -> Tensor:
        exact, limit = self.gradients[name]
        excess = excess_error(x, exact)
        # A gradient that the dtype cannot hold has no right value.
        free = (excess == 0) | (exact.abs() + limit >= torch.finfo(x.dtype).max)
        return torch.where(free, 0.0, excess / limit)

    def blind_spots(self, names: list[str]) -> list[str]:
        """The wrong outputs that would pass here too. "zeros" means that the case proves nothing."""
        gradients = {name: self.gradients[name] for name in names if name not in ("out", "lse")}
        telling = {name: pair for name, pair in gradients.items() if (pair.exact.abs() > 2.0**-100).any()}
        blind = [name for name, (exact, limit) in telling.items() if (exact.abs() <= limit).all()]
        spots = [*self.judge.blind_spots, *(f"zeros in {NAMES[name]}" for name in blind)]
        return ["zeros", *spots] if blind and len(blind) == len(telling) and "zeros" not in spots else spots
