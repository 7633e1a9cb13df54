"""Recognising a kernel that is right, but rounds in a place that it has not declared."""

from torch import Tensor

from ..inputs.problem import Problem
from .checks import Judge, Verdict
from .numerics import NUMERICS
from .reference import Reference, compute_reference

_CANDIDATES = (
    ("round_logits",),
    ("round_qk",),
    ("round_qk", "round_logits"),
    ("prescale_q",),
    ("prescale_q_log2e",),
)
# A larger relative error is not worth five more references.
_NEAR = 0.25


def explain_numerics(
    problem: Problem,
    reference: Reference,
    verdict: Verdict,
    out: Tensor,
    lse: Tensor | None,
    normalized: bool,
) -> str | None:
    """The declaration under which this failing output would pass, as advice."""
    if "form" in verdict.failures or (out - reference.out).norm() > _NEAR * reference.out.norm():
        return None
    for names in _CANDIDATES:
        other = compute_reference(problem, frozenset(names), normalized)
        # A looser bound explains nothing: the declaration must also take most of the error away.
        closer = (out - other.out).norm() < 0.8 * (out - reference.out).norm()
        if closer and not Judge(other, out.dtype)(out, lse).failures:
            return (
                f"it matches a kernel in which {', and '.join(NUMERICS[name] for name in names)}; "
                f"if that is intended, declare numerics={list(names)} in @difftest.implementation"
            )
    return None
