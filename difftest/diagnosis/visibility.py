"""Which keys a kernel would see if it had the diagonal, an edge or a length wrong, and all else right."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..inputs.problem import Problem
from ..oracle.visibility import Index, hidden_keys, listed_keys

OPEN = 2**40


class Sight(NamedTuple):
    """Of one batch entry. Row i sees the keys from i + shift - left to i + shift + right."""

    queries: int
    length: int
    shift: int
    left: int
    right: int


def sight_of(problem: Problem, batch: int) -> Sight:
    queries, length = (
        problem.sequences[batch] if problem.sequences else (problem.q.shape[2], problem.k.shape[2])
    )
    left, right = problem.window or (OPEN, OPEN)
    return Sight(
        queries, length, 0 if problem.top_left else length - queries, left, 0 if problem.causal else right
    )


def hidden_by(
    sight: Sight, problem: Problem, positions: Tensor, batch: int, head: Index, keys: int
) -> Tensor:
    """(rows, keys) flags. There may be more keys than the problem has."""
    key = torch.arange(keys, device=positions.device)
    ahead = key - (positions[:, None] + sight.shift)
    hidden = (ahead < -sight.left) | (ahead > sight.right)
    if problem.indices is not None:
        unlisted = ~listed_keys(problem.indices[batch, positions], keys)
        hidden = hidden & unlisted if problem.window else hidden | unlisted
        hidden |= (ahead > sight.right) & problem.causal
    if problem.sequences:
        hidden |= (key >= sight.length) | (positions[:, None] >= sight.queries)
    if problem.mask is not None:
        only_the_mask = replace(problem, causal=False, window=None, indices=None, sequences=None)
        masked = hidden_keys(only_the_mask, positions, batch, head)
        assert masked is not None
        hidden |= pad(masked, (0, keys - masked.shape[1]))
    return hidden
