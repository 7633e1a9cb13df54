"""Zeros, NaNs and infinities. Such values say little, so a cause must predict exactly where they are."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from .evidence import Evidence, Finding
from .model import Rows
from .slots import SlotEvidence
from .softmax import empty_lse_hint
from .splits import split_size

# Below the first, fp32's exp loses precision or gives 0. Above the second, it overflows.
_UNDERFLOW, _OVERFLOW, _MARGIN = -87.3, 88.7, 17.0
STARTS_AT_MINUS_INF = "the row maximum starts at -inf and nothing is visible yet, so exp gets -inf - -inf"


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

    def exactly_but_for_empty(flags: Tensor) -> bool:
        """A kernel may give a row with no key its zeros at the end, whatever it has computed."""
        return exactly(flags) or (exactly(flags & ~empty) and not (wrong_rows | empty).all())

    if evidence.of != "output" and len(got[wrong].nan_to_num().unique()) == 1:
        value = float(got[wrong][0])
        # The value may be right for some heads, by their sinks.
        if torch.equal(
            empty & over(lambda rows: evidence.at(rows, evidence.right)[:, 0] != value), wrong_rows
        ):
            yield _of_empty_rows(evidence, value)
            return
    if evidence.of == "max_logits":
        return
    if only_special and (finding := _infinite_sinks(evidence, empty, wrong_rows)):
        yield finding
        return
    if only_special and exactly(empty):
        yield Finding("empty_rows", "a row that sees no key gives NaN, and should give 0")
        return
    count, in_slots = (
        evidence.context.case and evidence.context.case.splits,
        isinstance(evidence, SlotEvidence),
    )
    for tile in evidence.tiles if only_special else ():
        if count and not in_slots and exactly(over(partial(_has_hidden_split, count=count, tile=tile))):
            text = f"a row gives NaN if it sees no key in a split (tiles of {tile} keys)"
            yield Finding("empty_rows", text)
            return
    for tile in evidence.tiles if only_special and in_slots else ():
        for words, tiles, why in (
            ("its first tile", slice(1), f": {STARTS_AT_MINUS_INF}"),
            ("any tile", slice(None), ""),
        ):
            if exactly_but_for_empty(over(partial(_has_unused_tile, tile=tile, tiles=tiles))):
                text = f"a row gives NaN if {words} of {tile} top-k slots is unused{why}"
                yield Finding("empty_rows", text)
                return
    hides_the_start = evidence.problem.window or evidence.problem.mask is not None
    for tile in evidence.tiles if only_special and hides_the_start else ():
        # The walk may start at key 0, or at the first tile that the row's M tile needs.
        for skips in (False, True):
            if exactly_but_for_empty(over(lambda rows: _starts_hidden(rows, evidence, tile, skips))):  # noqa: B023
                text = f"a row gives NaN if it sees no key in its first tile ({tile} keys)"
                yield Finding("empty_rows", f"{text}: {STARTS_AT_MINUS_INF}")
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


def _of_empty_rows(evidence: Evidence, value: float) -> Finding:
    problem = evidence.problem
    if evidence.of == "max_logits":
        return Finding("max_logits", f"a row that sees no key has a max logit of {value:g}, and not -inf")
    has_sink = problem.sinks is not None and problem.lse_sink
    right = "the sink's logit" if has_sink else f"{problem.empty_lse:g}"
    hint = f"; {empty_lse_hint(value)}" * (value == -problem.empty_lse and not has_sink)
    return Finding("empty_rows", f"a row that sees no key has an LSE of {value:g}, and not {right}{hint}")


def _infinite_sinks(evidence: Evidence, empty: Tensor, wrong_rows: Tensor) -> Finding | None:
    """A finding if the wrong rows, which are flags for the sample, are just those with such a sink."""
    if (sinks := evidence.problem.sinks) is None or wrong_rows.all():
        return None
    sink = torch.cat(
        [
            sinks[rows.head].expand(int((rows.positions < rows.band.seqlen_q).sum()))
            for rows in evidence.sample
        ]
    )
    high, low = sink == math.inf, sink == -math.inf
    for text, flags in (
        ("a sink of +inf gives NaN, and should give an output of 0", high),
        ("a sink of +inf gives NaN, and should give an output of 0", high & ~empty),
        ("a sink of -inf gives NaN in a row that sees no key, and should have no effect", low & empty),
        ("a sink of -inf gives NaN, and should have no effect", low),
        ("a sink of -inf gives NaN, and should have no effect", low & ~empty),
        ("an infinite sink gives NaN: +inf should give an output of 0, and -inf have no effect", high | low),
        ("a sink of +inf gives NaN, as does one of -inf in a row that sees no key", high | low & empty),
    ):
        if torch.equal(flags, wrong_rows):
            return Finding("sink", text)
    return None


def _has_unused_tile(rows: Rows, tile: int, tiles: slice) -> Tensor:
    return torch.stack([part.all(-1) for part in rows.hidden.split(tile, -1)[tiles]]).any(0)


def _has_hidden_split(rows: Rows, count: int, tile: int) -> Tensor:
    parts = rows.hidden[:, : max(1, rows.band.seqlen_k)].split(split_size(rows, count, tile), -1)
    return torch.stack([part.all(-1) for part in parts]).any(0)


def _starts_hidden(rows: Rows, evidence: Evidence, tile: int, skips: bool) -> Tensor:
    first_key = (~rows.hidden).int().argmax(-1)
    start = (first_key - rows.positions % evidence.tile_m).clamp(min=0) // tile if skips else 0
    return rows.hidden.all(-1) | (first_key // tile > start)
