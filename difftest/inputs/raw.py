"""The float32 values that a pattern edits, before they are rounded to the case's dtype."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..spec.case import Case
from ..spec.dtypes import DTYPES
from . import noise

# The query's value in the channel that shifts logits. It keeps the key's value inside fp16's range.
_SHIFT_QUERY = 16

Normal = Callable[[int, str, Sequence[int], torch.device], Tensor]


def operand_dtype(case: Case, operand: str) -> torch.dtype:
    return getattr(torch, DTYPES[case.dtype].of(operand))


class RawInputs:
    mask: Tensor  # of a captured call, as logits to add

    def __init__(self, case: Case, device: torch.device, normal: Normal = noise.normal) -> None:
        self.case, self._device, self._normal = case, device, normal
        self.captured: dict[str, Tensor] = {}  # a captured call's indices, their lengths and its slopes
        heads_kv = 1 if case.layout == "stride0" else case.heads_kv
        self.q = self.normal("q", (case.batch, case.heads_q, case.seqlen_q, case.head_dim))
        self.k = self.normal("k", (case.batch, heads_kv, case.all_keys, case.head_dim))
        self.v = self.normal("v", (case.batch, heads_kv, case.all_keys, case.head_dim_v))
        # Near the LSE of a few hundred plain keys, so that a sink takes a real share of the weight.
        self.sinks = self.normal("sinks", (1, case.heads_q, 1, 1)).flatten() * 2 + 4
        self.rows = torch.arange(case.seqlen_q, device=device)
        self.keys = torch.arange(case.all_keys, device=device)

    def normal(self, name: str, shape: Sequence[int]) -> Tensor:
        return self._normal(self.case.seed, name, shape, self._device)

    def integers(self, name: str, shape: Sequence[int], below: int) -> Tensor:
        return noise.integers(self.case.seed, name, shape, self._device, below)

    def shift_logits(self, shifts: Tensor) -> None:
        """Add `shifts[j]` to every logit of key j, through channel 0 of q and k."""
        scale = self.case.softmax_scale or 1 / math.sqrt(self.case.head_dim)
        self.q[..., 0] = _SHIFT_QUERY
        self.k[..., 0] = (shifts.double() * (1 / (_SHIFT_QUERY * scale))).float()

    def shift_all(self, shift: float) -> None:
        """Move every logit by `shift`, and the sinks with them."""
        self.shift_logits(torch.full_like(self.keys, shift, dtype=torch.float32))
        cap = self.case.softcap or math.inf
        self.sinks += max(-cap, min(cap, shift))
