"""A problem in blocks of rows, so that memory grows with the inputs and never with Sq x Sk."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..inputs.problem import Problem
from .logits import Logits, compute_logits, modifiers_of, precision_of

BINS = 1024
_LOGITS = {"cpu": 2**18, "cuda": 2**24}


class Block(NamedTuple):
    """Some rows of some KV heads. The rows of a KV head are those of all its query heads."""

    heads: slice
    rows: slice
    q: Tensor
    k: Tensor  # in float64
    moments: tuple[Tensor, Tensor, Tensor]  # v, |v| and v^2, in float64
    sinks: Tensor | None
    logits: Logits


def by_kv_head(problem: Problem, x: Tensor) -> Tensor:
    """Reshapes (B, H, S, columns) to (B * Hkv, rows, columns)."""
    return x.reshape(problem.k.shape[0] * problem.k.shape[1], -1, x.shape[-1])


def blocks(problem: Problem, numerics: frozenset[str]) -> Iterator[Block]:
    heads_q, seqlen_q, head_dim = problem.q.shape[1:]
    heads_kv, seqlen_k, head_dim_v = problem.v.shape[1:]
    device, precision = problem.q.device, precision_of(problem, numerics)
    q, k, v = (by_kv_head(problem, x) for x in (problem.multiplied_q, problem.k, problem.v))
    heads, rows = q.shape[:2]
    owners, row = torch.arange(heads, device=device)[:, None], torch.arange(rows, device=device)
    entries, first_heads = owners // heads_kv, owners % heads_kv * (heads_q // heads_kv)
    positions, members = row % seqlen_q, row // seqlen_q

    budget, width = _LOGITS.get(device.type, _LOGITS["cpu"]), max(seqlen_k, BINS)
    row_step = min(rows, max(16, budget // width))
    head_step = max(1, budget // max(row_step * width, seqlen_k * max(head_dim, head_dim_v)))
    for h in (slice(start, start + head_step) for start in range(0, heads, head_step)):
        keys, values = k[h].double(), v[h].double()
        moments = (values, values.abs(), values.square())
        for r in (slice(start, start + row_step) for start in range(0, rows, row_step)):
            at = modifiers_of(problem, entries[h], first_heads[h] + members[r], positions[r])
            options = (problem.scale, problem.softcap, numerics, precision, at.hidden, at.biases)
            yield Block(h, r, q[h, r], keys, moments, at.sink, compute_logits(q[h, r], keys, *options))
