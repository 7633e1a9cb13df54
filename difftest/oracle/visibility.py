"""Which keys a query sees, and what a mask adds to their logits.

No adapter or kernel may share this module: a shared mistake would pass.
"""

import math

import torch
from torch import Tensor

from ..inputs.problem import Problem

Index = Tensor | int  # a batch entry or a query head, or a tensor of them that broadcasts with the positions


def lengths_of(problem: Problem, batch: Index) -> tuple[Index, Index]:
    """The queries and the keys that these batch entries have."""
    if problem.sequences is None:
        return problem.q.shape[2], problem.k.shape[2]
    if isinstance(batch, int):
        return problem.sequences[batch]
    first, last = int(batch.min()), int(batch.max())
    queries, keys = torch.tensor(problem.sequences[first : last + 1], device=batch.device)[
        batch - first
    ].unbind(-1)
    return queries, keys


def _mask_rows(mask: Tensor, positions: Tensor, batch: Index, head: Index) -> Tensor:
    return mask[batch % mask.shape[0], head % mask.shape[1], positions % mask.shape[2]]


def added_bias(problem: Problem, positions: Tensor, batch: Index = 0, head: Index = 0) -> Tensor | None:
    """(..., rows, keys) in float64, and 0 where the mask hides a key."""
    if problem.mask is None or problem.mask.dtype == torch.bool:
        return None
    return _mask_rows(problem.mask, positions, batch, head).double().nan_to_num_(neginf=0.0)


def listed_keys(indices: Tensor, seqlen_k: int) -> Tensor:
    """(..., keys) flags, from (..., topk) indices."""
    flags = indices.new_zeros(*indices.shape[:-1], seqlen_k + 1, dtype=torch.bool)
    return flags.scatter_(-1, indices.long() + 1, True)[..., 1:]


def hidden_keys(problem: Problem, positions: Tensor, batch: Index = 0, head: Index = 0) -> Tensor | None:
    """For the queries at these positions, (..., rows, keys) flags of the keys that they must not see."""
    seqlen_k = problem.k.shape[2]
    queries, keys = lengths_of(problem, batch)
    key, parts = torch.arange(seqlen_k, device=positions.device), []
    diagonal = (positions if problem.top_left else positions + (keys - queries))[..., None]
    if problem.window is not None:
        parts.append((key < diagonal - problem.window[0]) | (key > diagonal + problem.window[1]))
    if problem.indices is not None:
        # Listed keys are seen beside those of the window.
        unlisted = ~listed_keys(problem.indices[batch, positions], seqlen_k)
        parts = [unlisted & parts[0] if parts else unlisted]
    if problem.causal:
        parts.append(key > diagonal)
    if problem.sequences is not None:
        parts.append(key >= ((positions < queries) * keys)[..., None])
    if problem.mask is not None:
        rows = _mask_rows(problem.mask, positions, batch, head)
        parts.append(~rows if rows.dtype == torch.bool else rows == -math.inf)
    hidden = None
    for part in parts:
        hidden = part if hidden is None else hidden | part
    return hidden
