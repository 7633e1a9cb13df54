"""The pass rule as one assertion, for people who keep their own tests."""

from __future__ import annotations

import math
from collections.abc import Iterable
from contextlib import nullcontext
from typing import TYPE_CHECKING

from ..adapter.declaration import Declaration, checked_numerics
from ..errors import shown
from ..oracle.numerics import PRECISIONS
from ..spec import values
from ..spec.case import MAX_WINDOW, TILE

if TYPE_CHECKING:
    from torch import Tensor


def assert_attention_close(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    lse: Tensor | None = None,
    scale: float | None = None,
    causal: bool = False,
    top_left: bool = False,
    window: tuple[int, int] | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    mask: Tensor | None = None,
    normalized: bool = True,
    numerics: Iterable[str] = (),
) -> None:
    """Assert that rounding alone explains how `out` (and `lse`) differ from attention over q, k and v.

    Tensors are (batch, heads, length, head dim), and `causal` aligns bottom-right. Raises
    AssertionError for a wrong output, and also when the inputs prove nothing because zeros would
    pass. Raises ValueError for arguments that describe no attention problem.
    """
    __tracebackhide__ = True
    import torch

    from ..diagnosis.diagnose import diagnose
    from ..inputs.problem import Problem
    from ..oracle.checks import form_fault
    from ..oracle.fused.checker import Checker

    check_problem(q, k, v, sinks)
    declared, normalized = checked_numerics(numerics), values.truth("normalized", normalized)
    scale, causal, top_left, window, softcap = checked_options(scale, causal, top_left, window, softcap)
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
    problem = Problem(q, k, v, scale, causal, window, top_left, sinks, softcap, mask=checked_mask(mask, q, k))
    casting = torch.is_autocast_enabled(q.device.type)
    with torch.no_grad(), torch.autocast(q.device.type, enabled=False) if casting else nullcontext():
        outputs = {"out": out} if lse is None else {"out": out, "lse": lse}
        fault = form_fault("out", out, (*q.shape[:3], v.shape[3]), q.dtype, q)
        if lse is not None:
            fault = fault or form_fault("lse", lse, q.shape[:3], torch.float32, q)
        if fault:
            raise AssertionError(str(fault))
        checker = Checker(problem, declared, normalized, TILE)
        if not (verdict := checker.clear_pass(outputs)):
            check_finite(q, k, v)
            verdict = checker.exact(outputs)
        if verdict.failures:
            kernel = Declaration(normalized=normalized, numerics=declared)
            lines = diagnose(problem, checker.exact, verdict, outputs, kernel, (q, k, v)).lines
            raise AssertionError("\n".join([*lines, *map(str, verdict.failures.values())]))
        if "zeros" in checker.blind_spots(list(outputs)):
            raise AssertionError(
                "inconclusive: an output of zeros would pass too. Use fewer keys, smaller logits, "
                "or a few keys that dominate."
            )


def checked_options(
    scale: object, causal: object, top_left: object, window: object, softcap: object
) -> tuple[float | None, bool, bool, tuple[int, int] | None, float | None]:
    """The same, as plain values."""
    sides = None if window is None else values.pair("window", window)
    if sides and min(sides) < 0:
        raise ValueError(
            f"window must be two integers of 0 or more (large for an open side), not {shown(window)}"
        )
    return (
        None if scale is None else values.real("scale", scale),
        values.truth("causal", causal),
        values.truth("top_left", top_left),
        sides and (min(sides[0], MAX_WINDOW), min(sides[1], MAX_WINDOW)),
        None if softcap is None or softcap is False else values.real("softcap", softcap) or None,
    )


def _check_tensor(name: str, x: object) -> None:
    import torch

    if not isinstance(x, torch.Tensor):
        raise ValueError(f"{name} must be a torch tensor, not {type(x).__name__}")
    if x.layout != torch.strided or x.is_nested or x.is_meta:
        raise ValueError(f"{name} must be a dense tensor with values, not a sparse, nested or meta one")


def check_problem(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> None:
    for name, x in zip(("q", "k", "v", "sinks"), (q, k, v, q if sinks is None else sinks), strict=True):
        _check_tensor(name, x)
    shapes = f"q is {tuple(q.shape)}, k is {tuple(k.shape)} and v is {tuple(v.shape)}"
    if any(x.dim() != 4 or x.numel() == 0 for x in (q, k, v)):
        raise ValueError(f"q, k and v must be non-empty and (batch, heads, length, head dim), but {shapes}")
    if k.shape[:3] != v.shape[:3] or q.shape[::3] != k.shape[::3] or q.shape[1] % k.shape[1]:
        raise ValueError(f"expected (B, Hq, Sq, D), (B, Hkv, Sk, D) and (B, Hkv, Sk, Dv), but {shapes}")
    if not q.dtype == k.dtype == v.dtype or str(q.dtype) not in PRECISIONS or q.element_size() == 1:
        raise ValueError(f"q, k and v must share bf16, fp16 or fp32, not {q.dtype}, {k.dtype} and {v.dtype}")
    if any(x.device != q.device for x in (k, v, sinks) if x is not None):
        raise ValueError("q, k, v and sinks must be on one device")
    if sinks is not None and sinks.shape != q.shape[1:2]:
        raise ValueError(f"sinks must have shape ({q.shape[1]},), not {tuple(sinks.shape)}")


def check_finite(*tensors: Tensor) -> None:
    if not all(x.isfinite().all() for x in tensors):
        raise ValueError("q, k and v must be finite")


def checked_mask(mask: Tensor | None, q: Tensor, k: Tensor) -> Tensor | None:
    """With four axes, and a whole one for the keys."""
    import torch

    if mask is None:
        return None
    _check_tensor("mask", mask)
    whole = (*q.shape[:3], k.shape[2])
    if mask.dim() > 4 or any(
        n not in (1, size) for n, size in zip(mask.shape[::-1], whole[::-1], strict=False)
    ):
        raise ValueError(f"mask must broadcast to {whole}, but it is {tuple(mask.shape)}")
    if mask.device != q.device or not (mask.dtype == torch.bool or mask.is_floating_point()):
        raise ValueError(
            f"mask must be boolean or additive, and on {q.device}, not {mask.dtype} on {mask.device}"
        )
    if mask.is_floating_point() and not (mask < math.inf).all():
        raise ValueError("mask must hold no NaN or +inf")
    return mask.detach()[(None,) * (4 - mask.dim())].expand(-1, -1, -1, k.shape[2])
