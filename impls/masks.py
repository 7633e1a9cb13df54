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


def compact(mask: Tensor) -> Tensor:
    """Without the copies that a stride of 0 stands for."""
    return mask[tuple(slice(1 if step == 0 else None) for step in mask.stride())]


def empty_rows(
    rows: Tensor, queries: Tensor | int, keys: Tensor | int, causal: bool, window: Window, top_left: bool
) -> Tensor:
    """Flags of the rows that see no key, given the lengths of the sequence that each belongs to."""
    diagonal = rows if top_left else rows + keys - queries
    left, right = window or (2**31, 2**31)
    return (diagonal + (0 if causal else right) < 0) | (diagonal - left >= keys) | (keys == 0)


def packed_rows(cu_seqlens: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """The batch entry of each packed row, and its position there."""
    entries = torch.repeat_interleave(cu_seqlens.diff().long(), output_size=total)
    return entries, torch.arange(total, device=entries.device) - cu_seqlens[entries]


def natural_lse(
    lse: Tensor,
    marker: float,
    keys: Tensor | int,
    causal: bool,
    window: Window,
    top_left: bool = False,
    cu_seqlens_q: Tensor | None = None,
) -> Tensor:
    """Translate the LSE that a library gives to a row with no key. Any other value there is left to fail.

    `keys` is one length, or one for each batch entry.
    """
    queries: Tensor | int = lse.shape[-1]
    if isinstance(keys, int) and keys >= lse.shape[-1]:
        return lse  # Every row sees the key on its diagonal.
    if cu_seqlens_q is None:
        rows = torch.arange(lse.shape[-1], device=lse.device)
        keys = keys.view(-1, 1, 1) if isinstance(keys, Tensor) else keys
    else:
        assert isinstance(keys, Tensor)
        entries, rows = packed_rows(cu_seqlens_q, lse.shape[-1])
        queries, keys = cu_seqlens_q.diff()[entries], keys[entries]
    return lse.masked_fill(
        empty_rows(rows, queries, keys, causal, window, top_left) & (lse == marker), -torch.inf
    )
