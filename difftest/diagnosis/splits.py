"""Hypotheses about split-KV: how the keys are divided, and how the partial results are combined."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from ..oracle.logits import LOG2E
from .evidence import Evidence, Hypothesis
from .model import Rows

# From the splits' LSEs, which are (rows, splits), to the logarithms of their weights.
Weigh = Callable[[Tensor], Tensor]


def split_size(rows: Rows, count: int, tile: int) -> int:
    """The keys in each split: an equal number of whole tiles, so the last splits may have none."""
    return max(1, -(-rows.band.seqlen_k // (tile * count))) * tile


def _reweighed(rows: Rows, count: int, tile: int, weigh: Weigh, divided: bool = True) -> Rows:
    size = split_size(rows, count, tile)

    def reweigh(s: Tensor) -> tuple[Tensor, Tensor]:
        padded = torch.nn.functional.pad(s, (0, -s.shape[1] % size), value=-math.inf)
        lses = padded.unflatten(1, (-1, size)).logsumexp(-1)
        moved = s + (weigh(lses) - lses).nan_to_num(0.0, 0.0, -math.inf)[:, rows.keys // size]
        return moved, moved

    return rows.but(reweigh=reweigh, divisor=None if divided else lambda x: 0 * x.peak.nan_to_num())


def _in_base(lses: Tensor, factor: float) -> Tensor:
    top = lses.amax(-1, keepdim=True)
    return top + (lses - top) * factor


def _first_alone(lses: Tensor) -> Tensor:
    return torch.nn.functional.pad(lses[:, :1], (0, lses.shape[1] - 1), value=-math.inf)


def _remainder_dropped(rows: Rows, count: int, tile: int) -> Rows:
    kept = max(1, -(-rows.band.seqlen_k // tile) // count) * count * tile
    return rows.but(hidden=rows.hidden | (rows.keys >= kept))


def _overlapping(rows: Rows, count: int, tile: int) -> Rows:
    size = split_size(rows, count, tile)
    twice = (rows.keys >= size) & (rows.keys % size < tile)
    return rows.but(reweigh=lambda s: (s + twice * math.log(2),) * 2)


def _empty_splits_count(rows: Rows, count: int, tile: int) -> Rows:
    empty = count + -rows.band.seqlen_k // split_size(rows, count, tile)
    return rows.but(zero_keys=rows.k.new_tensor(empty))


def splits(evidence: Evidence) -> Iterator[Hypothesis]:
    case, dtype = evidence.context.case, evidence.problem.q.dtype
    if not case or (count := case.splits or 1) < 2:
        return
    if case.sinks:
        text = "the sink is counted in every split"
        yield Hypothesis("sink", text, lambda rows: rows.but(sink=rows.sink + math.log(count)))
    weights: list[tuple[str, str, Weigh]] = [
        ("split_combine", "the splits are averaged, and not weighed by their LSEs", torch.zeros_like),
        ("split_combine", "the splits' LSEs enter exp2 without log2(e)", partial(_in_base, factor=1 / LOG2E)),
        ("split_combine", "the splits' LSEs are in base 2, and enter exp", partial(_in_base, factor=LOG2E)),
        ("precision", "precision is lost: the splits' LSEs are rounded", lambda x: x.to(dtype).double()),
    ]
    if evidence.of == "lse":
        text = "the LSE is that of the first split alone"
        weights.append(("split_combine", text, _first_alone))
    mistakes: list[tuple[str, str, Callable[..., Rows]]] = [
        *((cause, text, partial(_reweighed, weigh=weigh)) for cause, text, weigh in weights),
        (
            "split_combine",
            "the splits' outputs are added up with no weights",
            partial(_reweighed, weigh=torch.zeros_like, divided=False),
        ),
        ("split_combine", "a split with no keys has an LSE of 0, and not -inf", _empty_splits_count),
        ("tile_dropped", "the tiles that do not divide among the splits are dropped", _remainder_dropped),
        ("tile_doubled", "the splits overlap by one tile", _overlapping),
    ]
    for tile in evidence.tiles:
        for cause, text, apply in mistakes:
            words = f"{text} (assuming tiles of {tile} keys)"
            yield Hypothesis(cause, words, apply, count=count, tile=tile)
