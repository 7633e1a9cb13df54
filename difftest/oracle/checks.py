"""The parts of a check: the error of each element, the form of an output, and the result."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..results.failures import OUTPUT_NAMES, Code, Failure
from .locate import count


@dataclass
class Verdict:
    failures: dict[str, Failure] = field(default_factory=dict)  # by the name of the check
    ratios: dict[str, float] = field(default_factory=dict)  # the worst error/bound
    malformed: bool = False  # the shape, dtype or device is wrong, so no number was compared


def as_bits(x: Tensor) -> Tensor:
    return x.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.element_size()])


def any_set(flags: Iterable[Tensor]) -> bool:
    """Whether any flag is set. It waits for the GPU once, since on a shared one a wait is very slow."""
    found = [x.any() for x in flags]
    return bool(found) and bool(torch.stack(found).any())


def excess_error(out: Tensor, exact: Tensor) -> Tensor:
    """The error, less half the gap from `out` to its neighbour on the side of `exact`."""
    wide, size = out.double(), out.abs()
    outward = ((exact - wide) * wide > 0) & (size < torch.finfo(out.dtype).max) | (size == 0)
    bits = as_bits(size)
    neighbour = torch.where(outward, bits + 1, bits - 1).view(out.dtype)
    return ((wide - exact).abs_() - (neighbour.double() - size.double()).abs_() * 0.5).clamp_(min=0)


def bias_bound(distinct_rows: int) -> float:
    return 0.1 + 3 / math.sqrt(distinct_rows)


def lse_dtype(lse: object, output: torch.dtype, numerics: frozenset[str]) -> torch.dtype:
    """The dtype that this LSE must have. One that is declared to be rounded may stay in the output's."""
    rounded = "round_lse" in numerics and isinstance(lse, Tensor) and lse.dtype == output
    return output if rounded else torch.float32


def noise_bound(distinct_rows: int) -> float:
    return 1 + 1 / math.sqrt(distinct_rows)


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


def record(verdict: Verdict, name: str, ratios: Tensor, got: Tensor, exact: Tensor) -> None:
    """Add the worst error/bound of the output that has this name, and a failure if that is above 1."""
    ratios, check = ratios.nan_to_num(nan=math.inf, posinf=math.inf), "element" if name == "out" else name
    verdict.ratios[check] = worst = float(ratios.max())
    if worst > 1:
        index = tuple((ratios == worst).nonzero()[0].tolist())
        nouns = {"out": "output elements", "lse": "LSE values", "max_logits": "max logits"}
        noun = nouns.get(name, f"elements of {OUTPUT_NAMES[name]}")
        data = {"elements": noun, "count": count(ratios > 1), "index": list(index), "got": float(got[index])}
        values = {"expected": float(exact[index]), "times": worst if math.isfinite(worst) else None}
        verdict.failures[check] = Failure(Code.BEYOND_BOUND, name, data | values)


def distance(out: Tensor, exact: Tensor) -> dict[str, float]:
    """The largest error, the RMS error and the cosine. They are only reported: no check uses them."""
    a, b = out.double().flatten(), exact.double().flatten()
    error = a - b
    figures = torch.stack([error.abs().max(), error.square().mean().sqrt(), a @ b / (a.norm() * b.norm())])
    return dict(zip(("max_error", "rms_error", "cosine"), figures.tolist(), strict=True))
