"""Zeros, NaNs and infinities. Such values say little, so a cause must predict exactly where they are."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from .evidence import Evidence, Finding
from .model import Rows
from .splits import split_size

# Below the first, fp32's exp loses precision or gives 0. Above the second, it overflows.
_UNDERFLOW, _OVERFLOW, _MARGIN = -87.3, 88.7, 17.0


def _peak(rows: Rows) -> Tensor:
    return rows.logits.values.amax(-1)


def special_values(evidence: Evidence) -> Iterator[Finding]:
    got, wrong, sample = evidence.got, evidence.wrong, evidence.sample
    only_special, zeros = not got[wrong].isfinite().any(), not got[wrong].any()

    def over(test: Callable[[Rows], Tensor]) -> Tensor:
        """The test's flags for the sample, without the rows beyond a sequence's length."""
        return torch.cat([test(rows)[rows.positions < rows.band.seqlen_q] for rows in sample])

    broken = over(lambda rows: ~evidence.at(rows, got).isfinite().all(-1))
    wrong_rows = over(lambda rows: evidence.at(rows, evidence.wrong_rows))

    def exactly(flags: Tensor) -> bool:
        return torch.equal(flags, wrong_rows) and not wrong_rows.all()

    empty, peak = over(lambda rows: rows.hidden.all(-1)), over(_peak)
    if evidence.of == "lse" and torch.equal(empty, wrong_rows) and len(got[wrong].nan_to_num().unique()) == 1:
        right = "-inf" if evidence.problem.sinks is None else "the sink's logit"
        text = f"a row that sees no key has an LSE of {float(got[wrong][0]):g}, and not {right}"
        yield Finding("empty_rows", text)
        return
    if only_special and exactly(empty):
        yield Finding("empty_rows", "a row that sees no key gives NaN, and should give 0")
        return
    count = evidence.context.case and evidence.context.case.splits
    for tile in evidence.tiles if only_special else ():
        if count and exactly(over(partial(_has_hidden_split, count=count, tile=tile))):
            text = f"a row gives NaN if it sees no key in a split (tiles of {tile} keys)"
            yield Finding("empty_rows", text)
            return
    hides_the_start = evidence.problem.window or evidence.problem.mask is not None
    for tile in evidence.tiles if only_special and hides_the_start else ():
        # The walk may start at key 0, or at the first tile that the row's M tile needs.
        for skips in (False, True):
            if exactly(over(lambda rows: _starts_hidden(rows, evidence, tile, skips))):  # noqa: B023
                text = f"a row gives NaN if it sees no key in its first tile ({tile} keys)"
                yield Finding("empty_rows", text)
                return
    if (sinks := evidence.problem.sinks) is not None and only_special and evidence.of == "lse":
        lead = over(lambda rows: sinks[rows.head] - _peak(rows).nan_to_num(neginf=0.0))
        if exactly(lead > _OVERFLOW):
            text = "the row maximum leaves the sink out, so exp overflows where it is far above"
            yield Finding("overflow", text)
    if only_special and exactly(peak > _OVERFLOW):
        yield Finding("overflow", "exp overflows: no row maximum is subtracted")
    infinite = got.isinf()
    if evidence.of == "output" and infinite.any() and torch.equal(infinite, evidence.right.abs() >= 65520):
        yield Finding("precision", "precision is lost: the output passes through fp16, and overflows it")

    lost = broken | over(lambda rows: ~evidence.at(rows, got).any(-1))
    deep, shallow = ~empty & (peak < _UNDERFLOW - _MARGIN), peak > _UNDERFLOW + _MARGIN / 2
    only_deep = (lost & wrong_rows)[deep].all() and not wrong_rows[shallow].any()
    if deep.any() and only_deep and (zeros or shallow.any()):
        yield Finding("underflow", "exp underflows in rows with very low logits: the row maximum starts at 0")
    if zeros and wrong.sum() > 1:
        yield Finding("unwritten", "the values are exactly 0 there, as if a zeroed buffer was left unwritten")


def _has_hidden_split(rows: Rows, count: int, tile: int) -> Tensor:
    parts = rows.hidden[:, : max(1, rows.band.seqlen_k)].split(split_size(rows, count, tile), -1)
    return torch.stack([part.all(-1) for part in parts]).any(0)


def _starts_hidden(rows: Rows, evidence: Evidence, tile: int, skips: bool) -> Tensor:
    first_key = (~rows.hidden).int().argmax(-1)
    start = (first_key - rows.positions % evidence.tile_m).clamp(min=0) // tile if skips else 0
    return rows.hidden.all(-1) | (first_key // tile > start)
