"""A case with its tensors."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..case.model import DTYPES, Case
from ..case.patterns import PATTERNS
from . import captured
from .draft import Draft

# Correct fp16 kernels may overflow from 2^15 on.
_FP16_LARGEST = 2.0**15 - 16


@dataclass(frozen=True)
class Problem:
    """The arguments of one attention call: q is (B, Hq, Sq, D), k (B, Hkv, Sk, D), v (B, Hkv, Sk, Dv)."""

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float
    causal: bool = False
    window: tuple[int, int] | None = None
    top_left: bool = False
    sinks: Tensor | None = None
    softcap: float | None = None


def generate(case: Case, device: torch.device) -> Problem:
    draft = Draft(case, device)
    if case.capture:
        captured.fill(draft, case.capture)
    PATTERNS[case.pattern](draft)

    def finish(values: Tensor, heads: int) -> Tensor:
        if case.dtype == "fp16":
            values = values.clamp(-_FP16_LARGEST, _FP16_LARGEST)
        return values.to(getattr(torch, DTYPES[case.dtype])).expand(-1, heads, -1, -1)

    q, k = finish(draft.q, case.heads_q), finish(draft.k, case.heads_kv)
    v = k if case.k_is_v else finish(draft.v, case.heads_kv)
    # Sinks are float32, with values that survive a kernel's conversion to the input dtype.
    sinks = draft.sinks.to(q.dtype).float() if case.sinks else None
    return Problem(q, k, v, case.softmax_scale, case.causal, case.window, case.top_left, sinks, case.softcap)
