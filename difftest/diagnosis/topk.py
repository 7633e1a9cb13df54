"""Hypotheses about top-k indices: unused slots, which slots are read, their lengths, and the window."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from .evidence import Evidence, Hypothesis
from .model import Rows
from .slots import SlotEvidence, SlotRows, pools

_STEPS = (16, 32, 64, 128)  # how many slots a kernel may take at once


def _unused(rows: Rows) -> Tensor:
    """How many slots of each row hold no key, before its `topk_length`."""
    given, counts = rows.modifiers.given, []
    for pool in pools(given):
        unused = given[f"{pool}indices"][rows.batch, rows.positions] < 0
        if (length := given[f"{pool}topk_length"]) is not None:
            slot = torch.arange(unused.shape[1], device=unused.device)
            unused &= slot < length[rows.batch, rows.positions, None]
        counts.append(unused)
    return torch.cat(counts, -1).sum(-1, keepdim=True).double()


def _unused_reads(rows: Rows, last: bool, masks_apply: bool, once: bool) -> Rows:
    """Each slot of -1 counts the first or the last key once more, or only makes it visible."""
    extra = _unused(rows) * (rows.keys == (rows.band.seqlen_k - 1 if last else 0))
    if masks_apply:
        extra *= ~rows.as_if(indices=None, window=None).hidden
    times = (extra + ~rows.hidden).clamp(max=1 if once else math.inf)
    return rows.but(hidden=times == 0, reweigh=lambda s: (s + times.log(),) * 2)


def _only_inside_window(rows: Rows) -> Rows:
    return rows.but(hidden=rows.as_if(indices=None).hidden | rows.as_if(window=None).hidden)


def _changed(rows: Rows, fields: list[str], change: Callable[[Tensor], Tensor]) -> Rows:
    return rows.as_if(**{name: change(getattr(rows.problem, name)) for name in fields})


def _marked(rows: Rows, fields: list[str], change: Callable[[Tensor], Tensor]) -> Rows:
    """For a kernel that makes a mask of the indices: a key counts once, even beyond the causal diagonal."""
    rows = _changed(rows if rows.problem.window else rows.as_if(causal=False), fields, change)
    if not isinstance(rows, SlotRows):
        return rows
    keys, order = rows.listed.sort()
    return rows.but(hidden=rows.hidden | (keys.diff(prepend=keys[:1] - 1) == 0)[order.argsort()])


def _before_unused_tile(indices: Tensor, tile: int) -> Tensor:
    slots = indices.shape[-1]
    used = (pad(indices, (0, -slots % tile), value=-1) >= 0).unflatten(-1, (-1, tile)).any(-1)
    return indices.where(used.int().cummin(-1).values.repeat_interleave(tile, -1)[..., :slots] > 0, -1)


def topk(evidence: Evidence) -> Iterator[Hypothesis]:
    if (indices := evidence.problem.indices) is None:
        return
    in_slots, slots = isinstance(evidence, SlotEvidence), indices.shape[-1]
    for last, words in () if in_slots else ((False, "key 0"), (True, "the last key")):
        for masks_apply, once in itertools.product((False, True), repeat=2):
            apply = partial(_unused_reads, last=last, masks_apply=masks_apply, once=once)
            yield Hypothesis("topk_unused", f"an index of -1 reads {words}, and should be skipped", apply)
    text = "an index of -1 counts as a key of zeros, and should be skipped"
    yield Hypothesis("topk_unused", text, lambda rows: rows.but(zero_keys=_unused(rows)))

    mistakes: list[tuple[str, str, Callable[[Tensor], Tensor]]] = []
    for tile in (tile for tile in reversed(_STEPS) if tile < slots):
        words = f"after a tile of unused slots are dropped (assuming tiles of {tile} slots)"
        mistakes.append(("topk_unused", words, partial(_before_unused_tile, tile=tile)))
    mistakes += [
        ("topk_unused", "after a row's first -1 are dropped", partial(_before_unused_tile, tile=1)),
        ("topk_misread", "of the first row are used for every row", lambda x: x[:, :1].expand_as(x)),
    ]
    if not evidence.context.only_physical_indices:
        mistakes += [
            ("topk_unused", "of key 0 are taken for unused slots", lambda x: x.where(x > 0, -1)),
            (
                "topk_misread",
                "of the first batch entry are used for every entry",
                lambda x: x[:1].expand_as(x),
            ),
        ]
    last_key = evidence.problem.k.shape[2] - evidence.problem.extra_keys - 1
    for step in () if evidence.context.only_physical_indices or evidence.problem.extra_keys else (1, -1):
        moved = partial(lambda x, step: (x + step).clamp(0, last_key).where(x >= 0, -1), step=step)
        mistakes.append(("topk_misread", f"are off by {step:+}", moved))
    if not in_slots:
        yield Hypothesis("topk_misread", "the indices are ignored", Rows.as_if, indices=None)
    for kept in sorted({(slots - 1) // step * step for step in (1, *_STEPS)} - {0}):
        cut = partial(lambda x, kept: x[..., :kept], kept=kept)
        mistakes.append(("topk_misread", f"from slot {kept} on are dropped", cut))
    fields = [f"{pool}indices" for pool in pools(vars(evidence.problem))]
    for cause, words, change in mistakes:
        for count in range(len(fields), 0, -1):
            yield Hypothesis(cause, f"the indices {words}", _changed, fields=fields[:count], change=change)
    if evidence.problem.window:
        text = "the window's keys are dropped, and only the listed ones count"
        yield Hypothesis("topk_window", text, Rows.as_if, window=None)
        text = "a key must be both listed and in the window, though either should do"
        yield Hypothesis("topk_window", text, _only_inside_window)


def lengths(evidence: Evidence) -> Iterator[Hypothesis]:
    problem = evidence.problem
    given = [name for name in ("topk_length", "extra_topk_length") if getattr(problem, name) is not None]
    mistakes: dict[str, Callable[[Tensor], Tensor]] = {
        "is ignored": lambda n: torch.full_like(n, 2**30),
        "is off by one: a row sees one slot too many": lambda n: n + 1,
        "is off by one: a row sees one slot too few": lambda n: n - 1,
        "is that of each sequence's first row": lambda n: n[:, :1].expand_as(n),
        "is that of the first batch entry": lambda n: n[:1].expand_as(n),
        "is that of the very first row": lambda n: n[:1, :1].expand_as(n),
        "is indexed by the batch entry, and not by the row": lambda n: n.flatten()[: len(n), None].expand_as(
            n
        ),
        "is that of the row before": lambda n: n.roll(1),
        "is that of the next row": lambda n: n.roll(-1),
    }
    for tile in (64, *_STEPS, 256, 8, 4, 2):
        mistakes[f"is rounded up to a tile of {tile}"] = partial(lambda n, t: n + -n % t, t=tile)
        mistakes[f"is rounded down to a tile of {tile}"] = partial(lambda n, t: n - n % t, t=tile)
    choices = [[name] for name in given] + [given] * (len(given) > 1)
    for (words, change), fields in itertools.product(mistakes.items(), choices):
        text = f"{fields[0]} {words}" + ", in both pools" * (len(fields) > 1)
        for apply in (_changed,) if evidence.context.only_physical_indices else (_changed, _marked):
            yield Hypothesis("topk_length", text, apply, fields=fields, change=change)
    if len(given) > 1:
        text = "the second pool takes topk_length, and not extra_topk_length"
        yield Hypothesis("topk_length", text, lambda rows: rows.as_if(extra_topk_length=problem.topk_length))
