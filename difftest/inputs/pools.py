"""Where a case keeps its keys and values: in one pool, or with `extra_topk` in two."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..spec.case import Case
from ..spec.features import SPARES
from . import storage
from .problem import Problem
from .storage import PaddedCache, PagedCache, Storage, Varlen


class Pool(NamedTuple):
    prefix: str  # of its keywords: "" or "extra_"
    keys: slice  # of the problem's
    lengths: list[int]
    rows: Storage

    def store(self, x: Tensor, name: str, spare: str, dtype: torch.dtype) -> Tensor:
        """This pool's part of a problem's k or v, with `spare` in its unused slots."""
        rows = self.rows
        if isinstance(rows, PaddedCache):
            rows = replace(rows, filler=storage.filler(SPARES[spare][name == "v"], name, dtype))
        return rows.store(x[:, :, self.keys])


def shared_keys(case: Case) -> int:
    """How many of their first keys the sequences have in common: whole pages, up to half the longest."""
    size = case.page_size or 0
    return max(1, case.seqlen_k // 2 // size) * size if case.shared_prefix else 0


def pools_of(case: Case, problem: Problem) -> list[Pool]:
    """The first pool, and then any second one."""
    extra, batch, device = problem.extra_keys, len(problem.q), problem.q.device
    sequences = [(queries, keys - extra) for queries, keys in problem.lengths]
    keys, rows = [keys for _, keys in sequences], Storage()
    if size := case.page_size:
        table = storage.shuffled_pages(batch, -(-case.seqlen_k // size), case.seed, device)
        if case.shared_prefix:
            whole = table.new_tensor([min(n, shared_keys(case)) // size for n in keys])
            own = torch.arange(table.shape[1], device=device) >= whole[:, None]
            table = table.where(own, table[keys.index(max(keys))])
        used = storage.slots_in_use(sequences, size, None if case.shared_prefix else problem.left_reach)
        rows = PagedCache(used, case.seqlen_k, table=table, page_size=size)
    elif case.cached:
        rows = PaddedCache([(0, n) for n in keys], case.seqlen_k)
    elif case.packed:
        rows = Varlen("cu_seqlens_k", keys, case.seqlen_k)
    pools = [Pool("", slice(extra, None), keys, rows)]
    if extra and (size := case.extra_page_size or size):
        table = storage.shuffled_pages(batch, -(-extra // size), case.seed + 1, device)
        rows = PagedCache([(0, extra)] * batch, extra, table=table, page_size=size)
        pools.append(Pool("extra_", slice(extra), [extra] * batch, rows))
    return pools
