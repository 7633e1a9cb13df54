"""The pass rules that kernel authors use today. Each sees only the output of one call."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..inputs.problem import Problem
from ..oracle.visibility import hidden_keys

Rule = Callable[[Tensor], bool]
COSINE, ALLCLOSE, FLASH = "cosine >= 0.99", "allclose 1e-2", "FlashAttention's"
_LOGITS = 2**22


def _eager(problem: Problem) -> Tensor:
    """Attention with each intermediate rounded to the input dtype, and the scale applied to K."""

    def rounded(x: Tensor) -> Tensor:
        return x.to(problem.q.dtype).float()

    (batch, heads, length, _), parts = problem.q.shape, []
    k, v = (x.float().repeat_interleave(heads // x.shape[1], 1) for x in (problem.k, problem.v))
    k = rounded(k * problem.scale)
    for rows in torch.arange(length).split(max(1, _LOGITS // (batch * heads * k.shape[2]))):
        s = rounded(problem.q[:, :, rows].float() @ k.mT)
        if problem.softcap:
            s = rounded(rounded(rounded(s / problem.softcap).tanh()) * problem.softcap)
        if (hidden := hidden_keys(problem, rows)) is not None:
            s = s.masked_fill(hidden, -math.inf)
        lse = s.logsumexp(-1, keepdim=True)
        if problem.sinks is not None:
            lse = torch.logaddexp(lse, problem.sinks[:, None, None])
        parts.append(rounded(rounded((s - lse).exp().nan_to_num()) @ v))
    return torch.cat(parts, 2)


def usual_rules(problem: Problem, exact: Tensor) -> dict[str, Rule]:
    right = exact.to(problem.q.dtype)
    # FlashAttention's tests allow a multiple of eager's worst error, and twice what any arithmetic costs.
    worst, arithmetic = (_eager(problem) - right).abs().max(), (right + 0.3 - 0.3 - right).abs().max()
    allowed = (3 if problem.softcap else 2) * worst + 2 * arithmetic

    def cosine(out: Tensor) -> bool:
        found = torch.cosine_similarity(out.double().flatten(), exact.flatten(), dim=0, eps=1e-300)
        return bool(found >= 0.99) or not (out.any() or right.any())

    return {
        COSINE: cosine,
        ALLCLOSE: lambda out: torch.allclose(out.double(), exact, rtol=1e-2, atol=1e-2),
        # Its tests have no fp32, where eager attention makes almost no error.
        FLASH: lambda out: right.dtype == torch.float32 or bool((out.float() - right).abs().max() <= allowed),
    }
