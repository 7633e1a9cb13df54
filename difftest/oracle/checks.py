"""The pass rule: an output passes when rounding alone explains its distance from the reference."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from ..results.failures import OUTPUT_NAMES, Code, Failure
from .locate import count
from .reference import Reference


@dataclass
class Verdict:
    failures: dict[str, Failure] = field(default_factory=dict)  # by the name of the check
    ratios: dict[str, float] = field(default_factory=dict)  # worst error over its limit
    malformed: bool = False  # the shape, dtype or device is wrong, so no number was compared


def as_bits(x: Tensor) -> Tensor:
    return x.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.element_size()])


def any_set(flags: Iterable[Tensor]) -> bool:
    """With one wait for the GPU. Where processes share one, a wait costs far more than a launch."""
    found = [x.any() for x in flags]
    return bool(found) and bool(torch.stack(found).any())


def excess_error(out: Tensor, exact: Tensor) -> Tensor:
    """x: the error, less half the gap from `out` to its neighbour on the side of `exact`."""
    wide, size = out.double(), out.abs()
    outward = ((exact - wide) * wide > 0) & (size < torch.finfo(out.dtype).max) | (size == 0)
    bits = as_bits(size)
    neighbour = torch.where(outward, bits + 1, bits - 1).view(out.dtype)
    return ((wide - exact).abs_() - (neighbour.double() - size.double()).abs_() * 0.5).clamp_(min=0)


def bias_limit(distinct_rows: int) -> float:
    return 0.1 + 3 / math.sqrt(distinct_rows)


def form_fault(
    name: str, x: object, shape: tuple[int, ...], dtype: torch.dtype, like: Tensor
) -> Failure | None:
    """What is wrong with the type, shape, dtype or device of the output that has this name."""
    if name == "out" and isinstance(x, tuple | list):
        return Failure(Code.WRONG_RETURN, name, {"type": type(x).__name__, "count": len(x)})
    if not isinstance(x, Tensor):
        return Failure(Code.NOT_A_TENSOR, name, {"got": "None" if x is None else f"a {type(x).__name__}"})
    for code, got, expected in (
        (Code.WRONG_SHAPE, tuple(x.shape), tuple(shape)),
        (Code.WRONG_DTYPE, x.dtype, dtype),
        (Code.WRONG_DEVICE, x.device, like.device),
    ):
        if got != expected:
            return Failure(code, name, {"got": str(got), "expected": str(expected)})
    return None


class Judge:
    """Judges outputs of one dtype against one reference. Comparisons are written so that NaN fails."""

    def __init__(self, reference: Reference, dtype: torch.dtype) -> None:
        self.reference, self._dtype = reference, dtype

    def __call__(self, out: Tensor, lse: Tensor | None = None) -> Verdict:
        verdict, ref = Verdict(), self.reference
        fault = form_fault("out", out, ref.out.shape, self._dtype, ref.out)
        if lse is not None:
            fault = fault or form_fault("lse", lse, ref.out.shape[:3], torch.float32, ref.out)
        if fault:
            return Verdict({"form": fault}, malformed=True)
        if not (finite := out.isfinite()).all():
            part = "rows that see no key" if (finite | ref.empty).all() else "the output"
            verdict.failures["form"] = Failure(
                Code.NOT_FINITE, "out", {"part": part, "count": count(~finite)}
            )
        elif (stray := ref.empty & (out != 0)).any():
            verdict.failures["form"] = Failure(Code.EMPTY_ROW_NOT_ZERO, "out", {"count": count(stray)})
        else:
            excess = excess_error(out, ref.out)
            self._element(verdict, out, excess)
            self._bias(verdict, out, excess)
        if lse is not None:
            self._lse(verdict, lse)
        return verdict

    def ratios(self, out: Tensor, excess: Tensor | None = None) -> Tensor:
        """Each element's error over its limit. It is NaN or infinite where the output is."""
        excess = excess_error(out, self.reference.out) if excess is None else excess
        return torch.where(excess == 0, 0.0, excess / self.reference.limit)

    def lse_ratios(self, lse: Tensor) -> Tensor:
        exact, limit = self.reference.lse[..., 0], self.reference.lse_limit[..., 0]
        return torch.where(lse == exact, 0.0, (lse - exact).abs() / limit)

    def _element(self, verdict: Verdict, out: Tensor, excess: Tensor) -> None:
        ratios = self.ratios(out, excess)
        record(verdict, "out", ratios, out, self.reference.out)

    def _bias(self, verdict: Verdict, out: Tensor, excess: Tensor) -> None:
        ref = self.reference
        if not self._distinct_rows:
            return
        signed = (out.double() - ref.out).sign_() * ref.out.sign() * excess / ref.deviation
        bias = float(signed[ref.averaged[..., 0]].mean())
        limit = bias_limit(self._distinct_rows)
        verdict.ratios["bias"] = abs(bias) / limit
        if not abs(bias) <= limit:
            data = {"direction": "away from" if bias > 0 else "toward", "ratio": abs(bias) / limit}
            verdict.failures["bias"] = Failure(Code.BIASED, "out", data)

    def _lse(self, verdict: Verdict, lse: Tensor) -> None:
        record(verdict, "lse", self.lse_ratios(lse), lse, self.reference.lse[..., 0])

    @cached_property
    def _distinct_rows(self) -> int:
        """Identical rows round identically, so they count as one sample of the bias."""
        ref = self.reference
        signatures = (ref.lse + ref.out.sum(-1, keepdim=True))[ref.averaged]
        return len(signatures.float().unique())

    @cached_property
    def blind_spots(self) -> list[str]:
        """The wrong outputs that would pass here too."""
        ref = self.reference
        decoys = {"zeros": torch.zeros_like(ref.out), "10% too large": ref.out * 1.1}
        if ref.truncated.any() and not torch.allclose(ref.truncated, ref.out, rtol=1e-12, atol=0):
            decoys["last tile dropped"] = ref.truncated
        if not ref.out.any():
            return []
        return [name for name, decoy in decoys.items() if self._passes(decoy.to(self._dtype))]

    def _passes(self, out: Tensor) -> bool:
        excess, verdict = excess_error(out, self.reference.out), Verdict()
        if not (excess <= self.reference.limit).all():
            return False
        self._bias(verdict, out, excess)
        return not verdict.failures


def record(verdict: Verdict, name: str, ratios: Tensor, got: Tensor, exact: Tensor) -> None:
    """Add the worst error/bound of the output that has this name, and a failure if that is above 1."""
    ratios, check = ratios.nan_to_num(nan=math.inf, posinf=math.inf), "element" if name == "out" else name
    verdict.ratios[check] = worst = float(ratios.max())
    if worst > 1:
        index = tuple((ratios == worst).nonzero()[0].tolist())
        elements = {"out": "output elements", "lse": "LSE values"}.get(
            name, f"elements of {OUTPUT_NAMES[name]}"
        )
        data = {"elements": elements, "count": count(ratios > 1), "index": list(index)}
        values = {
            "got": float(got[index]),
            "expected": float(exact[index]),
            "times": worst if math.isfinite(worst) else None,
        }
        verdict.failures[check] = Failure(Code.BEYOND_BOUND, name, data | values)


def distance(out: Tensor, exact: Tensor) -> dict[str, float]:
    """Figures for people to read. No verdict depends on them."""
    a, b = out.double().flatten(), exact.double().flatten()
    error = a - b
    figures = torch.stack([error.abs().max(), error.square().mean().sqrt(), a @ b / (a.norm() * b.norm())])
    return dict(zip(("max_error", "rms_error", "cosine"), figures.tolist(), strict=True))
