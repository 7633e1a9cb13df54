"""Hypotheses about which keys count: masks, padding, and tiles that are dropped or doubled."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..oracle.logits import OPEN
from .evidence import Evidence, Hypothesis
from .model import Model, Rows

_DIRECTIONS = 8
_WITH_OWN_HYPOTHESES = ("causal", "window", "indices", "sequences", "mask")


def masks_ignored(probe: Model, text: str) -> Iterator[Hypothesis]:
    """One for each mask of oracle/logits.py that has no hypotheses of its own."""
    for name in (name for name in probe.modifiers.masks if name not in _WITH_OWN_HYPOTHESES):
        yield Hypothesis("mask_ignored", text.format(name), Model.as_if, **{name: None})


def _shift_negated(rows: Rows) -> Rows:
    return rows.with_band(shift=-rows.band.shift)


def masks(evidence: Evidence) -> Iterator[Hypothesis]:
    problem = evidence.problem
    yield from masks_ignored(evidence.probe, "{} is ignored") if evidence.probe else ()
    for top_left in () if problem.causal else (True, False):
        text = "a causal mask is applied, though none was asked for"
        yield Hypothesis("mask_unasked", text, Rows.as_if, causal=True, top_left=top_left)
    if problem.causal or problem.window or problem.mask is not None:
        yield from _finite_masks()
    if not (problem.causal or problem.window):
        return
    edge = "the causal mask" if problem.causal else "the window's right edge"
    edges = {"right": edge} | ({"left": "the window's left edge"} if problem.window else {})
    for step, words in ((1, "one key too many"), (-1, "one key too few")):
        for side, name in edges.items():
            text = f"{name} is off by one: a row sees {words}"
            yield Hypothesis("mask_off_by_one", text, Rows.band_moved, **{side: step})
    for step in (1, -1) if problem.window else ():
        text = f"the whole mask is off by one, by {step:+} keys"
        yield Hypothesis("mask_off_by_one", text, Rows.band_moved, shift=step)
        text = "both edges of the window are off by one"
        yield Hypothesis("mask_off_by_one", text, Rows.band_moved, left=step, right=step)
    names = ("top-left", "bottom-right")[:: -1 if problem.top_left else 1]
    text = "the mask is aligned {}, and should be {}".format(*names)
    yield Hypothesis("mask_alignment", text, Rows.as_if, top_left=not problem.top_left)
    if problem.indices is None:  # Beside listed keys, this would be no more than a lost window.
        text = "the mask's diagonal is offset by Sq - Sk, not by Sk - Sq"
        yield Hypothesis("mask_alignment", text, _shift_negated)
    name = "the mask" if problem.mask is None else "the causal mask" if problem.causal else "the window"
    yield Hypothesis("mask_ignored", f"{name} is ignored", Rows.with_band, left=OPEN, right=OPEN)
    if problem.window:
        left, right = problem.window
        yield Hypothesis("mask_ignored", "the window's left edge is ignored", Rows.with_band, left=OPEN)
        other = right if problem.causal else OPEN
        yield Hypothesis("mask_ignored", f"{edge} is ignored", Rows.with_band, right=other)
        text = "the window's two sides are swapped"
        yield Hypothesis("mask_alignment", text, Rows.with_band, left=right, right=left)


def _finite_masks() -> Iterator[Hypothesis]:
    text = "the mask adds a finite value, and not -inf, so a hidden key can still win"
    for value in (-1e3, -1e4, -5e4, -65504.0):
        yield Hypothesis("mask_finite", text, _softly_masked, factor=1, value=value)
    text = "hidden keys get a logit of 0, and not -inf"
    yield Hypothesis("mask_finite", text, _softly_masked, factor=0, value=0)
    text = "hidden keys get one very low logit, and not -inf, so a row with no key gives the mean of V"
    yield Hypothesis("mask_finite", text, _softly_masked, factor=0, value=-1e9)


def _softly_masked(rows: Rows, factor: int, value: float) -> Rows:
    absent = rows.absent
    hidden = rows.hidden & ~absent
    return rows.but(hidden=absent, reweigh=lambda s: (torch.where(hidden, s * factor + value, s),) * 2)


def _edge_tile(rows: Rows, tile: int, last: bool) -> Tensor:
    """(rows, keys) flags of the first or last tile in which each row sees a key."""
    tiles = (rows.keys // tile).expand_as(rows.hidden)
    seen = tiles.masked_fill(rows.hidden, -1 if last else OPEN)
    return tiles == (seen.amax(-1, keepdim=True) if last else seen.amin(-1, keepdim=True))


def _edge_dropped(rows: Rows, tile: int, last: bool) -> Rows:
    return rows.but(hidden=rows.hidden | _edge_tile(rows, tile, last))


def _unmasked(rows: Rows, where: Tensor) -> Rows:
    """Without the causal mask and the window there. Lengths and a mask tensor still apply."""
    others = rows.as_if(causal=False, window=None, indices=None)
    return rows.but(hidden=torch.where(where, others.hidden, rows.hidden))


def _edges_unmasked(rows: Rows, tile: int, sides: tuple[bool, ...]) -> Rows:
    return _unmasked(rows, torch.stack([_edge_tile(rows, tile, last) for last in sides]).any(0))


def _start_rounded_down(rows: Rows, page: int) -> Rows:
    before = rows.keys < rows.modifiers.diagonal - rows.band.left
    return _unmasked(rows, before & _edge_tile(rows, page, last=False))


def _visited_unmasked(rows: Rows, tile_m: int, tile: int) -> Rows:
    top = rows.positions // tile_m * tile_m
    bottom = (top + tile_m).clamp(max=max(1, rows.band.seqlen_q)) - 1
    at = rows.modifiers.as_if(mask=None)
    start, stop = (~rows.but(modifiers=replace(at, rows=i)).hidden for i in (top, bottom))
    first = start.int().argmax(-1, keepdim=True) // tile
    last = torch.where(stop.any(-1), len(rows.k) - 1 - stop.flip(-1).int().argmax(-1), -1)[:, None] // tile
    return _unmasked(rows, (rows.keys // tile >= first) & (rows.keys // tile <= last))


def _tile_unmasked(rows: Rows, tile: int, index: int) -> Rows:
    return _unmasked(rows, rows.keys // tile == index)


def _padded(rows: Rows, tile: int, repeat_last: bool) -> Rows:
    if not (length := rows.band.seqlen_k):
        return rows
    gap = -length % tile
    k, v = (torch.cat([x[:length], x[length - 1].expand(gap, -1) * repeat_last]) for x in (rows.k, rows.v))
    mask = None if rows.problem.mask is None else rows.problem.mask[..., :length]
    at = replace(rows.modifiers.as_if(mask=mask), keys=torch.arange(len(k), device=k.device))
    return rows.but(k=k, v=v, biases=at.biases, hidden=pad(rows.hidden[:, :length], (0, gap)))


def _last_dropped(rows: Rows, tile: int) -> Rows:
    return rows.but(hidden=rows.hidden | (rows.keys >= max(1, rows.band.seqlen_k // tile) * tile))


def edges(evidence: Evidence) -> Iterator[Hypothesis]:
    problem = evidence.problem
    keys = problem.k.shape[2]
    for tile in (*evidence.tiles, 8):
        for repeat_last in (False, True) if keys % tile or problem.sequences else ():
            words = f"its padded keys count, as {'copies of the last key' if repeat_last else 'zeros'}"
            text = f"the last tile is unmasked: {words} (assuming tiles of {tile} keys)"
            yield Hypothesis("tile_unmasked", text, _padded, tile=tile, repeat_last=repeat_last)
        if problem.sequences and tile < keys:
            text = f"each sequence's last, partial tile is dropped (assuming tiles of {tile} keys)"
            yield Hypothesis("tile_dropped", text, _last_dropped, tile=tile)
    if not (problem.causal or problem.window):
        return
    case = evidence.context.case
    if problem.window and case and (page := case.page_size or 1) > 1:
        text = f"the window's left edge is rounded down to the start of a page (of {page} keys)"
        yield Hypothesis("tile_unmasked", text, _start_rounded_down, page=page)
    for tile in (tile for tile in evidence.tiles if tile <= evidence.tile_n):
        for tile_m in dict.fromkeys((evidence.tile_m, 64, tile)):
            text = f"every tile that an M tile visits is unmasked (assuming tiles of {tile_m} x {tile})"
            yield Hypothesis("tile_unmasked", text, _visited_unmasked, tile_m=tile_m, tile=tile)
        for words, sides in (("last", (True,)), ("first", (False,)), ("first and last", (False, True))):
            text = f"the {words} tile that a row sees is unmasked (assuming tiles of {tile} keys)"
            yield Hypothesis("tile_unmasked", text, _edges_unmasked, tile=tile, sides=sides)
            if len(sides) == 1 and tile < keys:
                text = f"the {words} tile that a row sees is dropped (assuming tiles of {tile} keys)"
                yield Hypothesis("tile_dropped", text, _edge_dropped, tile=tile, last=sides[0])
    tile, count = evidence.tile_n, -(-keys // evidence.tile_n)
    for index in sorted({*range(min(count, 4)), count - 1}):
        text = f"{_name(index * tile, min(keys, (index + 1) * tile), keys, tile)} is unmasked"
        yield Hypothesis("tile_unmasked", text, _tile_unmasked, tile=tile, index=index)


def _name(start: int, stop: int, keys: int, tile: int) -> str:
    span = f"keys {start}-{stop - 1}" if stop - start > 1 else f"key {start}"
    if start % tile or (stop % tile and stop < keys):
        return f"the range of {span}" if stop - start > 1 else span
    if stop - start > tile:
        return f"every KV tile from {start // tile} to {(stop - 1) // tile} ({span})"
    return f"the last KV tile ({span})" if stop == keys else f"KV tile {start // tile} ({span})"


def _counted(rows: Rows, start: int, stop: int, times: int, in_o: bool, in_sum: bool) -> Rows:
    inside = (rows.keys >= start) & (rows.keys < stop)
    if times == 0 and in_o and in_sum:
        return rows.but(hidden=rows.hidden | inside)

    def reweigh(s: Tensor) -> tuple[Tensor, Tensor]:
        moved = torch.where(inside, s + (math.log(times) if times else -math.inf), s)
        return moved if in_o else s, moved if in_sum else s

    return rows.but(reweigh=reweigh)


def _ranges(keys: int, tiles: list[int], device: torch.device) -> tuple[Tensor, Tensor]:
    """Starts and stops, the likeliest first: a tile, all up to or from one, and the same for keys."""
    parts = []
    for size in (*tiles, 16, 8, 1):
        starts = torch.arange(0, keys, size, device=device)
        stops = (starts + size).clamp(max=keys)
        parts += [(starts, stops), (starts, stops * 0 + keys), (starts * 0, stops)]
    starts, stops = (torch.cat(side) for side in zip(*parts, strict=True))
    proper = stops - starts < keys
    return starts[proper], stops[proper]


def ranges(evidence: Evidence) -> Iterator[Hypothesis]:
    """Ranges of keys that count 0 or 2 times. The residual is linear in that, so prefix sums find them."""
    if (probe := evidence.probe) is None or (keys := len(probe.k)) < 2:
        return
    s, lse = probe.logits.values, probe.predict("lse") if evidence.of == "lse" else probe.total
    p = (s - (lse if evidence.normalized or evidence.of == "lse" else s.amax(-1, True))).exp().nan_to_num(0.0)
    if evidence.of == "lse":
        residual = (evidence.at(probe, evidence.got) - lse).expm1().nan_to_num(0.0)
        effects = {(True, True): p[..., None]}
    else:
        # A few random directions stand for the columns.
        generator = torch.Generator().manual_seed(0)
        mix = torch.randn(probe.v.shape[1], _DIRECTIONS, generator=generator).to(probe.v)
        mix *= evidence.columns[:, None] / probe.v.abs().amax(0).clamp(min=1e-300)[:, None]
        got = evidence.at(probe, evidence.got).double() @ mix
        residual = got - evidence.at(probe, evidence.right) @ mix
        in_o, in_sum = p[..., None] * (probe.v @ mix), -p[..., None] * got[:, None] * evidence.normalized
        effects = {(True, True): in_o + in_sum, (True, False): in_o, (False, True): in_sum}
    starts, stops = _ranges(keys, evidence.tiles, s.device)
    for (o, total), effect in effects.items():
        sums = pad(effect.transpose(0, 1).flatten(1).cumsum(0), (0, 0, 1, 0))
        for times, cause, words in ((0, "tile_dropped", "dropped"), (2, "tile_doubled", "counted twice")):
            pieces = zip(starts.split(2**16), stops.split(2**16), strict=True)
            misfit = torch.cat(
                [((sums[b] - sums[a]) * (times - 1) - residual.flatten()).norm(dim=1) for a, b in pieces]
            )
            # Keys with no weight make many ranges fit alike. The likeliest of them is tried before the best.
            near = (misfit <= 1.2 * misfit.min() + 1e-3 * residual.norm()).nonzero()[:3, 0].tolist()
            for index in dict.fromkeys([*near, int(misfit.argmin())]):
                start, stop = int(starts[index]), int(stops[index])
                # With all the weight in the range, this would only be a factor on the output.
                if (times or not o) and (p[:, start:stop].sum(-1) > 0.9 * p.sum(-1)).all():
                    continue
                alone = " in P V, though not in the row sum" if o else " in the row sum alone"
                place = "" if o and total else alone
                text = f"{_name(start, stop, keys, evidence.tile_n)} is {words}{place}"
                yield Hypothesis(
                    cause, text, _counted, start=start, stop=stop, times=times, in_o=o, in_sum=total
                )
