"""Hypotheses about where a sequence's keys lie: its length, its offset in a varlen batch, and its pages."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from .cache import Address
from .evidence import Evidence, Hypothesis
from .model import Rows


def read_at(rows: Rows, evidence: Evidence, names: str, address: Address, count: int = 0) -> Rows:
    """Returns the rows with K, V or both read from that address, and zeros from outside the buffer."""
    caches, keys = evidence.caches, torch.arange(max(count, len(rows.k)), device=rows.k.device)
    slots = caches.slots_at(address, rows.batch, keys).where(keys < (count or rows.band.seqlen_k), -1)
    return rows.but(**{name: caches.read(name, rows.batch, rows.kv_head, slots) for name in names})


def _with_length(rows: Rows, evidence: Evidence, mistake: Callable[[int, int], int], moves: bool) -> Rows:
    step = max(0, mistake(rows.band.seqlen_k, rows.batch)) - rows.band.seqlen_k
    if step > 0:
        rows = read_at(rows, evidence, "kv", evidence.caches.right_address, rows.band.seqlen_k + step)
        rows = rows.but(modifiers=replace(rows.modifiers, keys=rows.keys))
    return rows.band_moved(seqlen_k=step, shift=moves * step)


def lengths(evidence: Evidence) -> Iterator[Hypothesis]:
    problem, buffers = evidence.problem, evidence.context.buffers
    if not (problem.sequences and evidence.caches.readable):
        return
    cached, seqlen_q, seqlen_k = "seqlens_k" in buffers, problem.q.shape[2], problem.k.shape[2]
    queries, keys = zip(*problem.sequences, strict=True)
    aligned = (problem.causal or problem.window is not None) and not problem.top_left
    for shift in {max(keys) - max(queries), seqlen_k - seqlen_q} if aligned else ():
        text = "the mask's diagonal comes from the longest lengths, and not from the entry's own"
        yield Hypothesis("mask_alignment", text, Rows.with_band, shift=shift)
    mistakes: dict[str, Callable[[int, int], int]] = {
        "is that of the first entry": lambda n, batch: keys[0],
        "is that of the entry before": lambda n, batch: keys[max(0, batch - 1)],
        "is ignored: the longest is used": lambda n, batch: max(keys),
        "is one too short": lambda n, batch: n - 1,
        "is one too long": lambda n, batch: n + 1,
    }
    if cached:
        mistakes["is ignored: the whole cache counts"] = lambda n, batch: seqlen_k
    if "page_table" in buffers:
        page = evidence.caches["k"].page_size
        mistakes["is rounded up to whole pages"] = lambda n, batch: n + -n % page
        mistakes["is rounded down to whole pages"] = lambda n, batch: n - n % page * (n > page)
    for tile in () if cached else evidence.tiles:
        words = f"is rounded up to a tile of {tile}, so the next sequence leaks in"
        mistakes[words] = partial(lambda n, batch, tile: n + -n % tile, tile=tile)
    for words, mistake in mistakes.items():
        for moves in {False, aligned}:
            apply = partial(_with_length, evidence=evidence, mistake=mistake, moves=moves)
            yield Hypothesis("wrong_length", f"a sequence's length {words}", apply)


def _wrong_offsets(evidence: Evidence) -> dict[str, Address]:
    buffers = evidence.context.buffers
    offsets = (buffers.get(f"cu_seqlens_{side}", buffers["cu_seqlens_k"]) for side in "qk")
    of_q, of_k = (x.flatten().to(evidence.problem.q.device) for x in offsets)
    starts = {
        "its offset in Q": of_q,
        "the entry's number times the longest length": torch.arange(len(of_k)).to(of_k) * of_k.diff().max(),
        "the start of the next sequence": of_k[1:],
        "row 0": 0 * of_k,
    }
    return {
        f"a packed sequence is read from {words}": partial(
            lambda batch, key, at: (0 * key, at[batch] + key), at=at
        )
        for words, at in starts.items()
    }


def _wrong_pages(evidence: Evidence) -> dict[str, Address]:
    right, size = evidence.caches.right_address, evidence.caches["k"].page_size
    width = evidence.context.buffers["page_table"].shape[-1]

    def one_lookup(batch: int, key: Tensor, tile: int) -> tuple[Tensor, Tensor]:
        first = key // tile * tile
        return right(batch, first)[0] + key // size - first // size, key % size

    def offset_lost(batch: int, key: Tensor, tile: int) -> tuple[Tensor, Tensor]:
        return right(batch, key)[0], key % size % tile

    mistakes: dict[str, Address] = {
        "the page table is ignored": lambda batch, key: (batch * width + key // size, key % size),
        "the first entry's pages are read": lambda batch, key: right(0, key),
        "the page before is read": lambda batch, key: right(batch, key.where(key < size, key - size)),
        "the next page is read": lambda batch, key: right(batch, key + size),
        "only an entry's first page is looked up": partial(one_lookup, tile=width * size),
    }
    for tile in evidence.tiles:
        if tile > size:
            mistakes[f"only the first page of each tile of {tile} is looked up"] = partial(
                one_lookup, tile=tile
            )
        elif tile < size:
            mistakes[f"each tile of {tile} is read from the start of its page"] = partial(
                offset_lost, tile=tile
            )
    return mistakes


def for_k_and_v(evidence: Evidence, cause: str, mistakes: dict[str, Address]) -> Iterator[Hypothesis]:
    """For each wrong address, the hypotheses that K, V or both are read there."""
    for words, address in mistakes.items():
        for names in ("kv", "k", "v"):
            apply = partial(read_at, evidence=evidence, names=names, address=address)
            yield Hypothesis(cause, f"{words}, for {' and '.join(names.upper())}", apply)


def addresses(evidence: Evidence) -> Iterator[Hypothesis]:
    gets = evidence.context.gets
    for table, cause, mistakes in (
        ("cu_seqlens_k", "wrong_offset", _wrong_offsets),
        ("page_table", "wrong_page", _wrong_pages),
    ):
        if gets(table) and evidence.caches.readable:
            yield from for_k_and_v(evidence, cause, mistakes(evidence))
