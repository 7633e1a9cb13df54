"""The one convention's mask, in the terms that libraries take. The oracle has its own."""

import torch
from torch import Tensor

Window = tuple[int, int] | None


def band(seqlen_q: int, seqlen_k: int, causal: bool, window: Window, top_left: bool) -> tuple[int, int]:
    """(low, high): query i sees keys i + low to i + high, inclusive."""
    shift = 0 if top_left else seqlen_k - seqlen_q
    left, right = window or (seqlen_q + seqlen_k,) * 2
    return shift - left, shift + (0 if causal else right)


def visible(
    q: Tensor, k: Tensor, causal: bool, window: Window, top_left: bool, indices: Tensor | None = None
) -> Tensor | None:
    """(Sq, Sk) flags, or (B, 1, Sq, Sk) with `indices`. None if there is no mask."""
    seen = None
    if causal or window:
        low, high = band(q.shape[2], k.shape[2], causal, window, top_left)
        seen = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).triu(low).tril(high)
    if indices is None:
        return seen
    # An index of -1 lands in one more column, which is then cut off.
    listed = torch.zeros(*indices.shape[:2], k.shape[2] + 1, dtype=torch.bool, device=q.device)
    listed = listed.scatter(2, indices.long() % (k.shape[2] + 1), True)[:, None, :, :-1]
    return listed if seen is None or window is None else listed | seen


def merged(mask: Tensor | None, seen: Tensor | None) -> Tensor | None:
    """A boolean or additive mask that also hides what `seen` does."""
    if mask is None or seen is None:
        return seen if mask is None else mask
    return mask & seen if mask.dtype == torch.bool else mask.masked_fill(~seen, -torch.inf)


def empty_rows_to_minus_inf(lse: Tensor, marker: float, seqlen_k: int, low: int, high: int) -> Tensor:
    """Translate the LSE that a library gives to a row with no key. Any other value there is left to fail."""
    rows = torch.arange(lse.shape[-1], device=lse.device)
    empty = (rows + high < 0) | (rows + low >= seqlen_k)
    return lse.masked_fill(empty & (lse == marker), -torch.inf)
