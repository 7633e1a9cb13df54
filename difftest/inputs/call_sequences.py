"""The sequences of a user's call: their lengths, and where they lie in q and in k."""

from typing import Any

from torch import Tensor

from ..spec import values
from .storage import PaddedCache, PagedCache, Storage, Varlen, slots_in_use


def read_queries(q: Tensor, given: dict[str, Any]) -> tuple[list[int], Storage]:
    """Returns the number of queries in each sequence, and q's storage."""
    if "cu_seqlens_q" in given and "mask" in given:
        raise ValueError("cu_seqlens_q does not go with mask")
    queries, of_q = _lengths("q", q, given)
    _check_longest("max_seqlen_q", queries, given)
    return queries, of_q


def read_keys(
    k: Tensor, queries: list[int], left_reach: int | None, given: dict[str, Any]
) -> tuple[list[int], Storage]:
    """Returns the number of keys in each sequence, and the storage of k and v."""
    if "cu_seqlens_k" in given and given.keys() & {"seqlens_k", "page_table"}:
        raise ValueError("cu_seqlens_k does not go with a KV cache")
    (keys, of_k), table = _lengths("k", k, given), given.get("page_table")
    batches = {"q": len(queries)} | ({"k": len(keys)} if table is None else {"page_table": len(table)})
    if "seqlens_k" in given:
        keys, slots = given["seqlens_k"].tolist(), k.shape[2] * (1 if table is None else table.shape[1])
        batches["seqlens_k"] = len(keys)
        if not 0 <= min(keys) <= max(keys) <= slots:
            raise values.invalid("seqlens_k", keys, f"lengths from 0 to the {slots} slots of a sequence")
        of_k = PaddedCache([(0, n) for n in keys], slots)
    elif table is not None:
        raise ValueError("page_table needs seqlens_k")
    if len(set(batches.values())) > 1:
        raise ValueError(f"the number of sequences differs between the arguments: {batches}")
    _check_longest("max_seqlen_k", keys, given)
    if table is not None:
        size, masked = k.shape[2], given["mask"].shape[-1:] if "mask" in given else ()
        used = slots_in_use(list(zip(queries, keys, strict=True)), size, left_reach)
        for pages, (start, stop) in zip(table.tolist(), used, strict=True):
            if not all(0 <= page < len(k) for page in pages[start // size : -(-stop // size)]):
                raise ValueError(f"page_table must name pages from 0 to {len(k) - 1} wherever they are used")
        of_k = PagedCache(used, max(1, *keys, *masked), table=table, page_size=size)
    return keys, of_k


def _lengths(side: str, x: Tensor, given: dict[str, Any]) -> tuple[list[int], Storage]:
    """The lengths of q's or k's sequences, and its storage, unless it is in a cache."""
    if (offsets := given.get(name := f"cu_seqlens_{side}")) is None:
        return [x.shape[2]] * len(x), Storage()
    lengths = offsets.diff().tolist()
    if offsets[0] != 0 or offsets[-1] != x.shape[1] or min(lengths, default=-1) < 0:
        raise values.invalid(name, offsets.tolist(), f"offsets that rise from 0 to the {x.shape[1]} rows")
    return lengths, Varlen(name, lengths, max(1, *lengths))


def _check_longest(name: str, lengths: list[int], given: dict[str, Any]) -> None:
    if given.get(name, longest := max(lengths)) < longest:
        raise values.invalid(name, given[name], f"at least the longest length, {longest}")
