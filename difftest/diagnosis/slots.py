"""Top-k attention as a kernel that gathers computes it: one row, with a key for each slot, in their order.

Its cost does not grow with the cache, and its tiles are tiles of slots.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from ..inputs.problem import Problem
from ..oracle.logits import listed_keys, modifiers_of, precision_of
from .evidence import Evidence, worst_rows, wrong_and_right
from .model import Rows

_LEAST_ROWS, _MOST_ROWS, _MOST_ELEMENTS = 8, 32, 2**24
# The keyword that has each pool's physical indices, by the prefix of its other keywords.
PHYSICAL = {"": "physical_indices", "extra_": "extra_indices"}


def pools(given: Mapping[str, Any]) -> list[str]:
    """The prefixes of the keywords of the pools that have indices."""
    return [pool for pool in PHYSICAL if given[f"{pool}indices"] is not None]


def has_slots(problem: Problem) -> bool:
    """Whether a row's keys are just those that it lists, and their logits need no position."""
    at = modifiers_of(problem, 0, 0, *[torch.arange(1, device=problem.q.device)] * 2)
    return (
        problem.indices is not None
        and not at.biases
        and at.masks.keys() <= {"indices", "sequences", "causal"}
    )


@dataclass(frozen=True, kw_only=True)
class SlotRows(Rows):
    listed: Tensor  # the key in each slot, or -1: the first pool's slots, and then the second's

    @property
    def absent(self) -> Tensor:
        return self.hidden

    def select(self, x: Tensor) -> Tensor:
        return x[self.listed].double().masked_fill(self.listed[:, None] < 0, 0)

    def span(self, pool: str) -> slice:
        """The slots of one pool."""
        first = 0 if (indices := self.modifiers.given["indices"]) is None else indices.shape[-1]
        return slice(first, None) if pool else slice(first)

    def as_if(self, **changes: Any) -> Self:
        """With the keys that a problem with these fields lists. One that is listed twice counts twice."""
        at, problem = self.modifiers.as_if(**changes), self.problem
        parts = [
            listed_keys(
                {**at.given, "indices" if pool else "extra_indices": None}, self.batch, self.positions
            )
            for pool in pools(at.given)
        ]
        listed = torch.cat(parts, -1)[0]
        ends = (at.band.seqlen_k, int(at.diagonal) + at.band.right + 1)
        listed = listed.where((listed < min(ends)) & (self.positions < at.band.seqlen_q), -1)
        new = self.but(modifiers=at, listed=listed, hidden=listed[None] < 0, biases={})
        k = new.select(problem.k[self.batch, self.kv_head])
        return new.but(
            k=k, v=k if problem.v is problem.k else new.select(problem.v[self.batch, self.kv_head])
        )


class SlotEvidence(Evidence):
    @property
    def keys(self) -> int:
        return sum(x.shape[-1] for x in (self.problem.indices, self.problem.extra_indices) if x is not None)

    @property
    def tiles(self) -> list[int]:
        return list(dict.fromkeys((self.tile_n, 128, 64, 32)))

    def rows(self, batch: int, head: int, positions: Tensor) -> SlotRows:
        """The first of these rows."""
        problem, positions, none = self.problem, positions[:1], positions[:0]
        at = modifiers_of(problem, batch, head, positions, none)
        place = (
            problem,
            batch,
            positions,
            at,
            head,
            self.numerics,
            precision_of(problem, self.numerics),
            self.normalized,
        )
        q, scale, softcap = problem.multiplied_q[batch, head, positions], problem.scale, problem.softcap
        keyless = SlotRows(*place, q, none, none, scale, softcap, at.sink, none, {}, listed=none)
        # Physical indices leave a kernel no position to mask by.
        return keyless.as_if(causal=problem.causal and not self.context.only_physical_indices)

    def given(self, keyword: str, batch: int, position: int) -> Tensor:
        """One row of the indices, as the kernel got them."""
        buffers = self.context.buffers
        x = buffers[keyword].flatten(0, 2)
        if (starts := buffers.get("cu_seqlens_q")) is None:
            start = batch * self.problem.q.shape[2]
        else:
            start = int(starts.flatten()[batch])
        return x[min(start + position, len(x) - 1)].long().to(self.problem.q.device)

    def slots(self, rows: Rows) -> dict[str, Tensor]:
        at = rows.batch, int(rows.positions)
        return {pool: self.given(PHYSICAL[pool], *at) for pool in pools(vars(self.problem))}

    @cached_property
    def probe(self) -> Rows | None:
        if not self.severity.any():
            return None
        return self.rows(*worst_rows(self.severity, 1.0))

    @cached_property
    def sample(self) -> list[Rows]:
        """A spread of wrong and of right rows."""
        count = min(max(_MOST_ELEMENTS // (self.keys * self.problem.k.shape[3]), _LEAST_ROWS), _MOST_ROWS)
        wrong, positions = self.wrong_rows, torch.arange(self.got.shape[2], device=self.got.device)
        queries = positions.new_tensor([queries for queries, _ in self.problem.lengths])
        real = (positions < queries[:, None, None]).expand_as(wrong).flatten().nonzero()[:, 0]
        chosen = real[wrong_and_right(wrong.flatten()[real], count)]
        places = zip(*(x.tolist() for x in torch.unravel_index(chosen, wrong.shape)), strict=True)
        return [self.rows(batch, head, positions[row : row + 1]) for batch, head, row in places]

    @property
    def small_sample(self) -> list[Rows]:
        return self.sample[:: -(-len(self.sample) // _LEAST_ROWS)]
