"""How the serving kernel finds each sequence: dense, varlen, in a cache, or in pages."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .tiled import On


@dataclass(frozen=True)
class Options:
    """The kernel's switches and tile, and the keywords of one call."""

    on: On
    tile: int
    scale: float
    given: dict[str, Any]  # the keywords about logits and FP8's scales, by the names of `Problem`'s fields
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    page_table: Tensor | None
    seqlens_k: Tensor | None
    num_splits: int | None


class Sequence(NamedTuple):
    """Each tensor is (query heads, rows, columns), in float32."""

    number: int
    q: Tensor
    k: Tensor
    v: Tensor
    length: int  # the keys that count; k and v may hold more
    shift: int  # row i lies on the diagonal at key i + shift


def part(x: Tensor, offsets: Tensor | None, number: int) -> Tensor:
    """A view of one sequence."""
    return x[number] if offsets is None else x[:, int(offsets[number]) : int(offsets[number + 1])]


def sequences(options: Options, q: Tensor, k: Tensor, v: Tensor) -> Iterator[Sequence]:
    on, q, k, v = options.on, q.float(), k.float(), v.float()
    group = q.shape[-3] // k.shape[-3]
    queries = [q.shape[2]] * len(q) if options.cu_seqlens_q is None else options.cu_seqlens_q.diff().tolist()
    stored = options.seqlens_k if options.cu_seqlens_k is None else options.cu_seqlens_k.diff()
    lengths = [k.shape[2]] * len(q) if stored is None else stored.tolist()
    for number, (count, length) in enumerate(zip(queries, lengths, strict=True)):
        if on("stops_at_empty_sequence") and not count:
            return
        if on("keyless_sequence_unwritten") and not length:
            continue
        if on("length_of_first_entry"):
            length = lengths[0]
        shift = max(lengths) - max(queries) if on("diagonal_from_longest") else length - count
        shift = 0 if options.given["top_left"] else shift
        length = _counted(options, length, k.shape[-2])
        if options.cu_seqlens_k is not None:
            keys, values = (_packed(options, x, number, length) for x in (k, v))
        elif options.seqlens_k is not None:
            keys, values = (_cached(options, *pair, number, length, shift) for pair in (("k", k), ("v", v)))
        else:
            keys, values = k[number], v[number, :, :length]
        keys, values = (x.repeat_interleave(group, 0) for x in (keys, values))
        yield Sequence(number, part(q, options.cu_seqlens_q, number), keys, values, length, shift)


def _counted(options: Options, length: int, page_size: int) -> int:
    if options.on("length_is_last_index"):
        return max(0, length - 1)
    if options.on("next_sequence_leaks"):
        return length + -length % options.tile
    if options.on("page_tail_counts"):
        return length + -length % page_size
    if options.on("partial_page_dropped") and length > page_size:
        return length - length % page_size
    return length


def _packed(options: Options, x: Tensor, number: int, length: int) -> Tensor:
    offsets = options.cu_seqlens_q if options.on("k_starts_at_q_offset") else options.cu_seqlens_k
    assert offsets is not None
    found = x[:, int(offsets[number]) :][:, :length]
    # TMA reads zeros beyond a tensor's end.
    return pad(found, (0, 0, 0, length - found.shape[1]))


def _cached(options: Options, name: str, x: Tensor, number: int, length: int, shift: int) -> Tensor:
    """Whole pages, or a whole cache, with the rows that hold no key of this sequence cleared."""
    on, size = options.on, x.shape[2]
    key = torch.arange(length + -length % size, device=x.device)
    if options.page_table is None:
        found = x[number, :, : len(key)]
    else:
        pages, rows = _addresses(options, options.page_table, name, number, key, size)
        found = x[pages % len(x), :, rows].transpose(0, 1).masked_fill(pages[:, None] >= len(x), 0)
    unused = (key >= length) & (not on(f"{name}_tail_not_cleared"))
    if (
        (window := options.given["window"])
        and options.given["indices"] is None
        and not on("evicted_pages_read")
    ):
        unused |= key < shift - window[0]
    return found.masked_fill(unused[:, None], 0)


def _addresses(
    options: Options, table: Tensor, name: str, number: int, key: Tensor, size: int
) -> tuple[Tensor, Tensor]:
    on, slot, row = options.on, (key // size).clamp(max=table.shape[1] - 1), key % size
    if on("page_table_ignored"):
        return number * table.shape[1] + slot, row
    pages = table[0 if on("pages_of_first_entry") else number].long()
    if on("one_lookup_for_each_tile"):
        first = key // options.tile * options.tile // size
        return pages[first] + slot - first, row
    if on("v_page_lags") and name == "v":
        slot = (slot - 1).clamp(min=0)
    return pages[slot], row % options.tile if on("offset_in_page_lost") else row
