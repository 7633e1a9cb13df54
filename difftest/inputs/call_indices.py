"""The top-k indices of a user's call, as a `Problem` has them: (B, Sq, slots), with -1 in unused slots."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .problem import Problem
from .storage import Storage, Varlen

# Each keyword that lists keys, and the one that says how many of a row's slots count.
LENGTH_OF = {
    "indices": "topk_length",
    "physical_indices": "topk_length",
    "extra_indices": "extra_topk_length",
}


class Listed(NamedTuple):
    indices: Tensor
    lengths: Tensor | None  # (B, Sq)
    out_of_range: bool  # whether a slot that counts held an index past the last key

    @property
    def counted(self) -> Tensor:
        return _within(self.indices, self.lengths)


@dataclass
class ListedSlots(Storage):
    """A pool of which each sequence has only the slots that it lists, so that the rest is never copied."""

    numbers: Tensor  # (B, keys): ascending, and then -1

    def load(self, x: Tensor) -> Tensor:
        if not (size := x.shape[2]):
            return x.new_zeros(len(self.numbers), x.shape[1], self.numbers.shape[1], x.shape[3])
        slot = self.numbers.clamp(min=0)
        found = x[slot // size, :, slot % size].masked_fill_(self.numbers[..., None, None] < 0, 0)
        return found.transpose(1, 2)


def read_listed(name: str, given: dict[str, Any], q: Tensor, of_q: Storage, limit: Tensor | int) -> Listed:
    """Reads one keyword of `LENGTH_OF`. `q` is dense, and an index from `limit` on marks an unused slot."""
    batch, rows = len(q), q.shape[2]
    each = (sum(of_q.lengths),) if isinstance(of_q, Varlen) else (batch, rows)
    indices, lengths = given[name], given.get(length_name := LENGTH_OF[name])
    if indices.shape[:-1] != each or not indices.shape[-1]:
        raise ValueError(f"{name} must have shape {(*each, 'topk')}, not {tuple(indices.shape)}")

    def dense(x: Tensor, padding: int) -> Tensor:
        return of_q.load(x[None, None], padding)[:, 0] if isinstance(of_q, Varlen) else x

    indices = dense(indices.long(), -1)
    if lengths is not None:
        if lengths.shape not in (each, (batch,)):
            raise ValueError(
                f"{length_name} must have shape {each} or {(batch,)}, not {tuple(lengths.shape)}"
            )
        if not ((lengths >= 0) & (lengths <= indices.shape[-1])).all():
            raise ValueError(f"{length_name} must be from 0 to the {indices.shape[-1]} slots of {name}")
        lengths = (dense(lengths, 0) if lengths.shape == each else lengths[:, None].expand(-1, rows)).int()
    beyond = bool((_within(indices, lengths) >= limit).any())
    listed = Listed(indices.where((indices >= 0) & (indices < limit), -1), lengths, beyond)
    ordered = listed.counted.sort().values
    if ((ordered.diff() == 0) & (ordered[..., 1:] >= 0)).any():
        raise ValueError(f"{name} must have no key twice in a row")
    return listed


def compacted(physical: Listed) -> tuple[Listed, ListedSlots]:
    """Numbers the distinct slots that each sequence lists. Returns indices into those, and their storage."""
    slots, order = physical.indices.flatten(1).sort()
    first = (slots >= 0) & (slots.diff(prepend=slots[:, :1] - 1) != 0)
    rank = first.cumsum(1) - 1
    numbers = slots.new_full((len(slots), max(1, int(rank.max()) + 1)), -1)
    numbers.scatter_reduce_(1, rank.clamp(min=0), slots, "amax")
    indices = torch.empty_like(rank).scatter_(1, order, rank).view(physical.indices.shape)
    return physical._replace(indices=indices), ListedSlots(numbers)


def logical(physical: Listed, of_k: Storage, keys: Tensor, rows: int) -> Listed:
    """Returns each slot's position in its sequence. `keys` is (B, 1, 1), and `rows` the stored tensor's."""
    position = torch.arange(max(1, int(keys.max())), device=keys.device).expand(len(keys), 1, -1)
    slots = of_k.physical(position.where(position < keys, 0), rows).where(position < keys, -1)
    slots, order = slots[:, 0].sort()
    wanted = physical.indices.flatten(1).contiguous()
    place = torch.searchsorted(slots, wanted).clamp(max=slots.shape[1] - 1)
    indices = order.gather(1, place).where((slots.gather(1, place) == wanted) & (wanted >= 0), -1)
    found = physical._replace(indices=indices.view(physical.indices.shape))
    if not torch.equal(found.counted < 0, physical.counted < 0):
        raise ValueError("here physical_indices must list only slots that hold the row's own sequence")
    return found


def without_unread_nans(problem: Problem) -> Problem:
    """Returns it with 0 for each NaN or infinity in a key that no row lists, outside any window."""
    stored = {"k": problem.k} | ({} if problem.v is problem.k else {"v": problem.v})
    if all(x.isfinite().all() for x in stored.values()):
        return problem
    (batch, _, count, _), device = problem.k.shape, problem.k.device
    read = torch.zeros(batch, 1 + count, dtype=torch.bool, device=device)  # Column 0 takes the unused slots.
    for pool, first in (("extra_", 0), ("", problem.extra_keys)):
        if (indices := getattr(problem, f"{pool}indices")) is not None:
            indices = _within(indices, getattr(problem, f"{pool}topk_length")).flatten(1).long()
            read.scatter_(1, (indices + first + 1).where(indices >= 0, 0), True)
    read = read[:, 1:]
    if problem.window:
        queries, keys = torch.tensor(problem.lengths, device=device)[..., None].unbind(1)
        ahead = torch.arange(count, device=device) - (0 if problem.top_left else keys - queries)
        left, right = problem.window[0], 0 if problem.causal else problem.window[1]
        read |= (queries > 0) & (ahead >= -left) & (ahead < queries + right)
    clean = {name: x.where(x.isfinite() | read[:, None, :, None], 0) for name, x in stored.items()}
    return replace(problem, k=clean["k"], v=clean.get("v", clean["k"]))


def _within(indices: Tensor, lengths: Tensor | None) -> Tensor:
    """Returns the indices with -1 from each row's length on."""
    slot = torch.arange(indices.shape[-1], device=indices.device)
    return indices if lengths is None else indices.where(slot < lengths[..., None], -1)
