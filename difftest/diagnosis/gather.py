"""Hypotheses about a gather: from an index to its slot in the cache, and how two pools are joined."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from .evidence import Hypothesis
from .slots import PHYSICAL, SlotEvidence, SlotRows, pools

# From a row and a pool's prefix to the slots that are read there. One outside the pool is skipped.
Lookup = Callable[[SlotRows, str], Tensor]


def _reading(rows: SlotRows, evidence: SlotEvidence, lookup: Lookup, second_from: str = "extra_") -> SlotRows:
    """With the keys of those slots. `second_from` is the pool that the second indices are applied to."""
    caches, given = evidence.caches, rows.modifiers.given
    parts: dict[str, list[Tensor]] = {"k": [], "v": [], "hidden": []}
    for pool in pools(given):
        slots, source = lookup(rows, pool), pool and second_from
        used = (slots >= 0) & (slots < caches[f"{source}k"].slots) & (rows.positions < rows.band.seqlen_q)
        if (length := given[f"{pool}topk_length"]) is not None:
            used &= torch.arange(len(slots), device=slots.device) < length[rows.batch, rows.positions]
        parts["hidden"].append(~used)
        for name in "kv":
            parts[name].append(caches.read(source + name, rows.batch, rows.kv_head, slots.where(used, -1)))
    k, v, hidden = map(torch.cat, parts.values())
    return rows.but(k=k, v=v, hidden=hidden[None])


def addresses(evidence: SlotEvidence) -> Iterator[Hypothesis]:
    caches, context = evidence.caches, evidence.context
    if not (
        caches.readable and all(PHYSICAL[pool] in context.buffers for pool in pools(vars(evidence.problem)))
    ):
        return

    def given(rows: SlotRows, keyword: str) -> Tensor:
        return evidence.given(keyword, rows.batch, int(rows.positions))

    def physical(rows: SlotRows, pool: str) -> Tensor:
        return given(rows, PHYSICAL[pool])

    def translated(rows: SlotRows, keys: Tensor) -> Tensor:
        return caches.slots_at(caches.right_address, rows.batch, keys.clamp(min=0)).where(keys >= 0, -1)

    def first_pool(lookup: Callable[[SlotRows], Tensor]) -> Lookup:
        return lambda rows, pool: physical(rows, pool) if pool else lookup(rows)

    def untranslated(rows: SlotRows) -> Tensor:
        keys = given(rows, "indices")
        return keys.where(keys < rows.band.seqlen_k - rows.problem.extra_keys, -1)

    def again(rows: SlotRows, wraps: bool) -> Tensor:
        slots, size = physical(rows, ""), caches["k"].page_size
        reach = size * context.buffers["page_table"].shape[-1]
        return translated(rows, slots % reach if wraps else slots).where(slots >= 0, -1)

    def unused(rows: SlotRows, pool: str, change: Callable[[Tensor, int], Tensor], logical: bool) -> Tensor:
        if pool or not logical:
            return change(physical(rows, pool), caches[f"{pool}k"].slots)
        return translated(
            rows, change(given(rows, "indices"), max(1, rows.band.seqlen_k - rows.problem.extra_keys))
        )

    mistakes: list[tuple[str, str, Lookup]] = []
    if context.gets("indices"):
        text = "a logical index is used as a physical one: it counts from the start of the whole cache"
        mistakes.append(("topk_address", text, first_pool(untranslated)))
    if context.gets("physical_indices"):
        text = "the indices of the first batch entry are used for every entry"
        mistakes.append(
            ("topk_misread", text, lambda x, pool: evidence.given(PHYSICAL[pool], 0, int(x.positions)))
        )
    if context.gets("physical_indices") and context.gets("page_table"):
        text = "a physical index is translated again, through the page table"
        mistakes += [("topk_address", text, first_pool(partial(again, wraps=x))) for x in (False, True)]
    changes: dict[str, Callable[[Tensor, int], Tensor]] = {
        "an index past the end is clamped to the last {}": lambda x, n: x.clamp(max=n - 1),
        "an index past the end wraps around": lambda x, n: x.where(x < 0, x % n),
        "an index of -1 reads {} 0": lambda x, n: x.clamp(min=0).where(x < n, -1),
        "an index of -1 reads the last {}": lambda x, n: x.where(x >= 0, n - 1).where(x < n, -1),
        "an index of -1 or past the end is clamped": lambda x, n: x.clamp(0, n - 1),
        "an index of -1 or past the end wraps around": lambda x, n: x % n,
        "an index of -1 or past the end reads {} 0": lambda x, n: x.where((x >= 0) & (x < n), 0),
    }
    for keyword, noun in (("physical_indices", "slot"), ("indices", "key")):
        for words, change in changes.items() if context.gets(keyword) else ():
            lookup = partial(unused, change=change, logical=keyword == "indices")
            mistakes.append(("topk_unused", f"{words.format(noun)}, and should be skipped", lookup))
    for cause, text, mistake in mistakes:
        yield Hypothesis(cause, text, _reading, evidence=evidence, lookup=mistake)
    if evidence.problem.extra_keys:
        text = "the second pool's indices are applied to the first pool"
        yield Hypothesis("second_pool", text, _reading, evidence=evidence, lookup=physical, second_from="")


def _without(rows: SlotRows, pool: str) -> SlotRows:
    hidden = rows.hidden.clone()
    hidden[:, rows.span(pool)] = True
    return rows.but(hidden=hidden)


def _two_softmaxes(rows: SlotRows, sinks_in: tuple[str, ...], divisor: float) -> SlotRows:
    def reweigh(s: Tensor) -> tuple[Tensor, Tensor]:
        parts = []
        for pool in PHYSICAL:
            part = s[:, rows.span(pool)]
            lse = part.logsumexp(-1, keepdim=True)
            lse = torch.logaddexp(lse, rows.sink) if pool in sinks_in and rows.sink is not None else lse
            parts.append(part - lse.nan_to_num(neginf=0.0, posinf=math.inf))
        return torch.cat(parts, -1), s

    return rows.but(reweigh=reweigh, divisor=lambda x: torch.full_like(x.peak, math.log(divisor)))


def second_pool(evidence: SlotEvidence) -> Iterator[Hypothesis]:
    if not evidence.problem.extra_keys:
        return
    yield Hypothesis("second_pool", "the second pool is missed", _without, pool="extra_")
    yield Hypothesis("second_pool", "the first pool is missed: only the second counts", _without, pool="")
    for divisor, words in ((1, "added"), (2, "averaged")):
        for sinks_in in (("", "extra_"), ("",), ("extra_",), ()):
            text = (
                f"the second pool has its own softmax, and the two outputs are {words}: they should share one"
            )
            yield Hypothesis("second_pool", text, _two_softmaxes, sinks_in=sinks_in, divisor=divisor)
