"""Faults that an extreme input causes. The kernel is called again without it, and the output must mend."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..inputs.problem import Problem
from .evidence import Evidence, Finding

_FP16_MAX = torch.finfo(torch.float16).max
_SHIFT = 2**10
_NEAR = 0.05  # Rounding the mask changes the output a little.


class _Control(NamedTuple):
    finding: Finding
    problem: Problem
    changes: dict[str, Any]  # of the case


def _without_an_extreme(evidence: Evidence) -> Iterator[_Control]:
    problem = evidence.problem
    if problem.scale <= 0:
        why = "the mask's -inf is scaled" if not problem.scale else "the mask or the maximum is scaled"
        text = f"a scale of {problem.scale:g} gives NaN, and a positive one does not, as when {why}"
        usual = replace(problem, scale=problem.q.shape[3] ** -0.5)
        yield _Control(Finding("wrong_scale", text), usual, {"scale": None})
    if problem.sinks is not None and problem.sinks.isinf().any():
        kinds = " or ".join(f"{x:+g}" for x in (math.inf, -math.inf) if (problem.sinks == x).any())
        finite = replace(problem, sinks=problem.sinks.nan_to_num(posinf=0.0, neginf=0.0))
        yield _Control(Finding("sink", f"a sink of {kinds} gives NaN, and a finite one does not"), finite, {})
    if problem.dtype_of("q") == torch.float16 and any(
        (rows.q.double().abs() @ rows.k.abs().mT).max() > _FP16_MAX for rows in evidence.sample
    ):
        text = "q.k overflows fp16 before it is scaled: the same logits from a smaller q give no NaN"
        smaller = replace(problem, q=problem.q / _SHIFT, scale=problem.scale * _SHIFT)
        yield _Control(Finding("overflow", text), smaller, {"scale": smaller.scale})


def nan_from_an_extreme(evidence: Evidence) -> Iterator[Finding]:
    if not (rerun := evidence.context.rerun) or evidence.of != "output" or evidence.got.isfinite().all():
        return

    def is_finite(problem: Problem, **changes: Any) -> bool:
        out = rerun(problem, **changes).get("out")
        return out is not None and bool(out.isfinite().all())

    for finding, problem, changes in _without_an_extreme(evidence):
        # A fault that comes and goes would seem to be mended by any change.
        if is_finite(problem, **changes) and not is_finite(evidence.problem):
            yield finding
            return


def fp32_mask(evidence: Evidence) -> Iterator[Finding]:
    problem, rerun, dtype = evidence.problem, evidence.context.rerun, evidence.problem.q.dtype
    if not rerun or evidence.of != "output" or problem.mask is None:
        return
    if problem.mask.dtype != torch.float32 or dtype == torch.float32:
        return

    def is_near(out: torch.Tensor | None, most: float) -> bool:
        right = evidence.right
        return out is not None and bool((out.to(right.device) - right).norm() <= most * right.norm())

    mask = problem.mask.clamp(min=torch.finfo(dtype).min).where(problem.mask.isfinite(), problem.mask)
    if not is_near(evidence.got, 4 * _NEAR) and is_near(
        rerun(replace(problem, mask=mask.to(dtype)), mask_dtype="same").get("out"), _NEAR
    ):
        yield Finding("mask_misread", "the mask tensor is misread in float32, and right in the dtype of q")
