"""The one convention's mask, in the terms that libraries take. The oracle has its own."""

import torch
from torch import Tensor

Window = tuple[int, int] | None


def band(seqlen_q: int, seqlen_k: int, causal: bool, window: Window, top_left: bool) -> tuple[int, int]:
    """(low, high): query i sees keys i + low to i + high, inclusive."""
    shift = 0 if top_left else seqlen_k - seqlen_q
    left, right = window or (seqlen_q + seqlen_k,) * 2
    return shift - left, shift + (0 if causal else right)


def visible(q: Tensor, k: Tensor, causal: bool, window: Window, top_left: bool) -> Tensor | None:
    """(Sq, Sk) flags, or None if there is no mask."""
    if not causal and window is None:
        return None
    low, high = band(q.shape[2], k.shape[2], causal, window, top_left)
    return torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).triu(low).tril(high)


def empty_rows_to_minus_inf(lse: Tensor, marker: float, seqlen_k: int, low: int, high: int) -> Tensor:
    """Translate the LSE that a library gives to a row with no key. Any other value there is left to fail."""
    rows = torch.arange(lse.shape[-1], device=lse.device)
    empty = (rows + high < 0) | (rows + low >= seqlen_k)
    return lse.masked_fill(empty & (lse == marker), -torch.inf)
