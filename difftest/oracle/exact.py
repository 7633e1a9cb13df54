"""The pass rule: an output passes when rounding alone explains its distance from the reference."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from ..inputs.conventions import NO_KEY
from ..inputs.problem import Problem
from ..results.failures import OF_EACH_ROW, OUTPUT_NAMES, Code, Failure
from .checks import Verdict, bias_bound, excess_error, form_fault, noise_bound, record
from .gradients import Expected, Gradients, bias_lines, compute_gradients
from .locate import count, locate
from .nan_spread import nan_spread
from .numerics import precision_of
from .reference import compute_reference


def _biased(name: str, ratio: float) -> Failure:
    return Failure(
        Code.BIASED, name, {"direction": "away from" if ratio > 0 else "toward", "ratio": abs(ratio)}
    )


def gradient_names(names: Iterable[str]) -> list[str]:
    return [name for name in names if name not in ("out", *OF_EACH_ROW)]


def all_blind_spots(of_output: list[str], blind: list[str], nonzero: int) -> list[str]:
    """`blind` names those of the `nonzero` gradients for which zeros would pass."""
    spots = [*of_output, *(f"zeros in {OUTPUT_NAMES[name]}" for name in blind)]
    return ["zeros", *spots] if blind and len(blind) == nonzero and "zeros" not in spots else spots


class ExactOracle:
    """Checks one call's outputs, given by name and in the one convention. A NaN fails every comparison."""

    def __init__(self, problem: Problem, numerics: frozenset[str], normalized: bool, tile_n: int) -> None:
        self._problem, self.numerics, self._normalized = problem, numerics, normalized
        self.reference = compute_reference(problem, numerics, normalized, tile_n)
        self._nan = problem.nan and nan_spread(problem, *problem.nan)

    @cached_property
    def _gradients(self) -> Gradients:
        return compute_gradients(self._problem, self.reference, self.numerics)

    @property
    def gradients(self) -> dict[str, Expected]:
        return self._gradients.expected

    @cached_property
    def _returned_lse(self) -> Expected:
        problem, ref = self._problem, self.reference
        if problem.sinks is not None and not problem.lse_sink:
            ref = compute_reference(replace(problem, sinks=None, v=problem.v[..., :1]), self.numerics)
        return Expected(
            ref.lse.masked_fill(ref.lse == NO_KEY, problem.empty_lse)[..., 0], ref.lse_bound[..., 0]
        )

    def expected(self, name: str) -> Expected:
        """The right values and the bound for "out", "lse", "max_logits" or a gradient, in its shape."""
        ref = self.reference
        if name == "lse":
            return self._returned_lse
        if name == "max_logits":
            return Expected(ref.row_max[..., 0], ref.row_max_bound[..., 0])
        return Expected(ref.out, ref.bound) if name == "out" else self.gradients[name]

    def ratios(self, name: str, x: Tensor, excess: Tensor | None = None) -> Tensor:
        """Each element's error/bound. It is NaN or infinite where `x` is."""
        exact, bound = self.expected(name)
        if name in OF_EACH_ROW:
            return torch.where(x == exact, 0.0, (x - exact).abs() / bound)
        if excess is None:
            excess = self._excess(x) if name == "out" else excess_error(x, exact)
        free = excess == 0
        if name != "out":  # A gradient that the dtype cannot hold has no right value.
            free |= exact.abs() + bound >= torch.finfo(x.dtype).max
        return torch.where(free, 0.0, excess / bound)

    def _excess(self, out: Tensor) -> Tensor:
        """Unnormalised output may be too large for its dtype. There, an infinity of its sign has no error."""
        ref, most = self.reference, torch.finfo(out.dtype).max
        excess = excess_error(out, ref.out)
        if self._normalized:
            return excess
        return excess.masked_fill_(out.isinf() & (ref.out * out.sign() + ref.bound >= most), 0)

    def __call__(self, outputs: dict[str, Tensor]) -> Verdict:
        verdict, ref, clean = Verdict(), self.reference, self.without_nan_spread(outputs)
        out = clean["out"]
        fault = form_fault("out", out, ref.out.shape, self._problem.q.dtype, ref.out)
        for name in filter(clean.__contains__, OF_EACH_ROW):
            fault = fault or form_fault(name, clean[name], ref.out.shape[:3], torch.float32, ref.out)
        if fault:
            return Verdict({"form": fault}, malformed=True)
        excess = self._excess(out)
        if not (finite := out.isfinite() | (excess == 0)).all():
            part = "rows that see no key" if (finite | ref.empty).all() else "the output"
            fault = Failure(Code.NOT_FINITE, "out", {"part": part, "count": count(~finite)})
        elif (stray := ref.empty & (out != 0)).any():
            fault = Failure(Code.EMPTY_ROW_NOT_ZERO, "out", {"count": count(stray)})
        else:
            record(verdict, "out", self.ratios("out", out, excess), out, ref.out)
            self._check_bias(verdict, out, excess)
        if fault:
            verdict.failures["form"] = fault
        for name in sorted(clean, key=lambda name: name not in OF_EACH_ROW):
            if name in OF_EACH_ROW or (name != "out" and self._problem.dout is not None):
                record(verdict, name, self.ratios(name, clean[name]), clean[name], self.expected(name).exact)
                self._check_gradient_bias(verdict, name, clean[name])
        if lost := self.lost_nan(outputs["out"]):
            verdict.failures["form"] = lost
        return verdict

    def _check_bias(self, verdict: Verdict, out: Tensor, excess: Tensor) -> None:
        ref = self.reference
        if not self.distinct_rows:
            return
        signed = (out.double() - ref.out).sign_() * ref.out.sign() * excess / ref.deviation
        bias, bound = float(signed[ref.averaged[..., 0]].mean()), bias_bound(self.distinct_rows)
        verdict.ratios["bias"] = abs(bias) / bound
        if not abs(bias) <= bound:
            verdict.failures["bias"] = _biased("out", bias / bound)
        elif precision_of(self._problem, self.numerics).fp8_p:
            # An element's bound is nine deviations, which leaves room for a P with a bit less.
            rms = float((excess / ref.rms)[ref.averaged[..., 0]].square().mean().sqrt())
            if (ratio := rms / noise_bound(self.distinct_rows)) > 1:
                verdict.ratios["bias"] = ratio
                verdict.failures["bias"] = Failure(Code.NOISY, "out", {"ratio": ratio})

    def _check_gradient_bias(self, verdict: Verdict, name: str, x: Tensor) -> None:
        if name not in verdict.failures and abs(ratio := self.gradient_bias(name, x)) > 1:
            verdict.ratios[name], verdict.failures[name] = abs(ratio), _biased(name, ratio)

    def gradient_bias(self, name: str, x: Tensor) -> float:
        """The bias of dQ, dK or dV over its limit, or 0 if this output or problem cannot show one."""
        if name not in ("dq", "dk", "dv") or not self.distinct_rows:
            return 0.0
        ref, exact, deviation = self.reference, self.gradients[name].exact, self._gradients.deviations[name]
        lines = bias_lines(name, exact, ref.averaged, ref.empty) & (x.abs() < torch.finfo(x.dtype).max).all(
            -1
        )
        if not (count := min(self.distinct_rows, int(lines.sum())) if name == "dq" else int(lines.sum())):
            return 0.0
        signed = (x.double() - exact).sign_() * exact.sign() * excess_error(x, exact) / deviation
        return float(signed[lines].mean()) / bias_bound(count)

    @cached_property
    def distinct_rows(self) -> int:
        """The number of samples of the bias. Identical rows round identically, so they count once."""
        ref = self.reference
        return len((ref.lse + ref.out.sum(-1, keepdim=True))[ref.averaged].float().unique())

    def without_nan_spread(self, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """The outputs, with the right values wherever an input's NaN may have spread."""
        return self._nan.replaced(outputs, lambda name: self.expected(name).exact) if self._nan else outputs

    def lost_nan(self, out: Tensor) -> Failure | None:
        """A failure if the output has a number where an input's NaN must show."""
        if not (self._nan and self._problem.nan and (lost := self._nan.required & ~out.isnan()).any()):
            return None
        name, element = self._problem.nan
        data = {"input": name.upper(), "index": list(element), "got": float(out[lost][0])}
        return Failure(Code.NAN_LOST, "out", data | {"where": locate(lost)})

    def blind_spots(self, names: list[str]) -> list[str]:
        """The deliberately wrong outputs that would pass too. "zeros" means that the case proves nothing."""
        gradients = {name: self.gradients[name] for name in gradient_names(names)}
        nonzero = {name: pair for name, pair in gradients.items() if (pair.exact.abs() > 2.0**-100).any()}
        blind = [name for name, (exact, bound) in nonzero.items() if (exact.abs() <= bound).all()]
        return all_blind_spots(self._forward_blind_spots, blind, len(nonzero))

    @cached_property
    def _forward_blind_spots(self) -> list[str]:
        ref = self.reference
        wrong = {"zeros": torch.zeros_like(ref.out), "10% too large": ref.out * 1.1}
        # With large logits, float64's own rounding reaches 1e-11.
        if ref.truncated.any() and not torch.allclose(ref.truncated, ref.out, rtol=1e-9, atol=0):
            wrong["last tile dropped"] = ref.truncated
        return [name for name, out in wrong.items() if self._passes(out)] if ref.out.any() else []

    def _passes(self, out: Tensor) -> bool:
        out, verdict = out.to(self._problem.q.dtype), Verdict()
        if not ((excess := excess_error(out, self.reference.out)) <= self.reference.bound).all():
            return False
        self._check_bias(verdict, out, excess)
        return not verdict.failures
