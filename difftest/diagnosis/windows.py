"""Hypotheses about a window or a causal diagonal with any other edges, or one that is applied by tiles."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..inputs.problem import Problem
from ..oracle.logits import OPEN, Band
from .evidence import Evidence, Hypothesis, best_few, evenly_spaced
from .model import Rows
from .storage import read_at

Tiling = tuple[str, int, int, bool]  # the last arguments of `_tiled_edges`
_DIRECTIONS, _ROWS = 8, 8
_TILES = (256, 128, 64, 32, 16)


def _as_stored(rows: Rows, evidence: Evidence) -> Rows:
    """With what the cache holds in the pages before the window, which belong to no sequence."""
    if rows.problem.left_reach is None or not (
        evidence.caches.readable and evidence.context.gets("page_table")
    ):
        return rows
    return read_at(rows, evidence, "kv", evidence.caches.right_address)


def _seeing(rows: Rows, evidence: Evidence, first: Tensor, last: Tensor) -> Rows:
    """With each row's window from key `first` to key `last`. Any other mask still applies."""
    hidden = rows.as_if(causal=False, window=None).hidden | (rows.keys < first) | (rows.keys > last)
    return _as_stored(rows, evidence).but(hidden=hidden)


def _with_edges(rows: Rows, evidence: Evidence, left: int, right: int) -> Rows:
    diagonal = rows.modifiers.diagonal
    return _seeing(rows, evidence, diagonal - left, diagonal + right)


class _Misfits:
    """The error that each pair of edges leaves in some rows. Prefix sums make a pair cost O(1)."""

    def __init__(self, evidence: Evidence, rows: Rows) -> None:
        self._rows, rows = rows, _as_stored(rows, evidence).as_if(causal=False, window=None)
        s, generator = rows.logits.values, torch.Generator().manual_seed(0)
        peak = s.amax(-1, keepdim=True).nan_to_num(neginf=0.0)
        # A few random directions stand for the columns.
        mix = torch.randn(rows.v.shape[1], _DIRECTIONS, generator=generator).to(rows.v)
        terms = (s - peak).exp()[..., None] * pad(rows.v @ mix, (0, 1), value=1)
        self._sums = pad(terms.cumsum(1), (0, 0, 1, 0))
        self._sink = 0 if rows.sink is None else (rows.sink - peak).exp()[..., None]
        self._got = (evidence.at(rows, evidence.got).double() @ mix)[:, None]
        self._diagonal = rows.modifiers.diagonal

    def of_tilings(self, tilings: Iterable[Tiling]) -> Tensor:
        edges = zip(*(_tiled_edges(self._rows, *tiling) for tiling in tilings), strict=True)
        first, last = (torch.cat(side, 1) for side in edges)
        return self(self._diagonal - first, last - self._diagonal)

    def __call__(self, left: Tensor, right: Tensor) -> Tensor:
        keys, row = self._sums.shape[1] - 1, torch.arange(len(self._sums), device=left.device)[:, None]
        start = (self._diagonal - left).clamp(0, keys)
        stop = (self._diagonal + right + 1).clamp(max=keys).maximum(start)
        sums = self._sums[row, stop] - self._sums[row, start]
        out = (sums[..., :-1] / (sums[..., -1:] + self._sink)).nan_to_num(0.0)
        return (out - self._got).square().sum((0, 2))


def _spread(evidence: Evidence) -> Rows:
    """Wrong rows from all over the longest sequence, since only its late rows show a wide window's edge."""
    wrong = evidence.wrong_finite_rows
    lengths = torch.tensor([keys for _, keys in evidence.problem.lengths], device=wrong.device)
    batch = int((wrong.flatten(1).any(1) * (lengths + 1)).argmax())
    head = int(wrong[batch].sum(-1).argmax())
    return evidence.rows(batch, head, evenly_spaced(wrong[batch, head].nonzero()[:, 0], _ROWS))


def _fitted_edges(evidence: Evidence, band: Band, misfits: list[_Misfits]) -> tuple[int, int]:
    """The best edges. An edge that the rows do not show stays as near as it can to the right one."""

    def best(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        misfit = misfits[0](left, right) + misfits[1](left, right)
        moved = (left - band.left).abs() + (right - band.right).abs()
        index = moved.where(misfit <= misfit.min() * (1 + 1e-6), 4 * OPEN).argmin()
        return left[index], right[index]

    reach = max(evidence.keys, evidence.problem.q.shape[2])
    edge = pad(torch.arange(-reach, reach, device=evidence.got.device), (0, 1), value=OPEN)
    same_width = (band.left + band.right - edge, edge)
    lines = [(edge, 0 * edge + band.right), (0 * edge + band.left, edge), (edge, edge)]
    starts = [best(*line) for line in lines + [same_width] * (max(band.left, band.right) < OPEN)]
    ends = []
    for left, right in starts:
        left, right = best(pad(edge, (0, 1), value=int(left)), right.expand(len(edge) + 1))
        left, right = best(left.expand(len(edge) + 1), pad(edge, (0, 1), value=int(right)))
        ends.append(torch.stack([left, right]))
    left, right = best(*torch.stack(ends).T)
    return int(left), int(right)


def _described(problem: Problem, band: Band, left: int, right: int) -> tuple[str, str]:
    def shown(*edges: int) -> str:
        return "({}, {})".format(*("open" if edge >= OPEN else edge for edge in edges))

    step, found = right - band.right, shown(left, right)
    if problem.window and step and left - band.left == -step:
        return "wrong_window", f"the window is moved by {step:+} keys"
    if problem.window:
        return "wrong_window", f"the window is wrong: {found} fits, and it should be {shown(*band[3:])}"
    if problem.causal and left >= OPEN:
        return "mask_alignment", f"the causal mask's diagonal is moved by {step:+} keys"
    return "mask_unasked", f"a window is applied, though none was asked for: {found} fits"


def _tiled_edges(rows: Rows, sides: str, tile_m: int, tile: int, outward: bool) -> tuple[Tensor, Tensor]:
    """Each row's first and last key, if its edges are those of its tile of rows, rounded to tiles of keys."""
    own, band = rows.positions[:, None], rows.band
    top = own // tile_m * tile_m
    bottom = (top + tile_m).clamp(max=max(1, band.seqlen_q)) - 1
    first, stop = own + (band.shift - band.left), own + (band.shift + band.right + 1)
    if "left" in sides:
        first = first - own + (top if outward else bottom)
        first = first - first % tile if outward else first + -first % tile
    if "right" in sides:
        stop = stop - own + (bottom if outward else top)
        stop = stop + -stop % tile if outward else stop - stop % tile
    return first, stop - 1


def _by_tiles(rows: Rows, evidence: Evidence, tiling: Tiling) -> Rows:
    return _seeing(rows, evidence, *_tiled_edges(rows, *tiling))


def _tilings(evidence: Evidence) -> Iterator[tuple[str, Tiling]]:
    queries = evidence.problem.q.shape[2]
    for row, outward in (("first", True), ("last", False)) if queries > 1 else ():
        yield f"every row takes the window's left edge from the {row} row", ("left", OPEN, 1, outward)
    for sides in ("left edge", "right edge", "left and right edges"):
        for tile in (
            x for x in dict.fromkeys((evidence.tile_n, *_TILES)) if x <= max(evidence.keys, _TILES[-1])
        ):
            for words, outward in (("outward", True), ("inward", False)):
                text = f"the window is rounded {words} to tiles of {tile} keys, at its {sides}"
                yield text, (sides, 1, tile, outward)
            heights = dict.fromkeys(min(x, queries) for x in (evidence.tile_m, 128, 64, 32, 16))
            for tile_m in heights if queries > 1 else ():
                text = f"the window only skips whole tiles of {tile_m} x {tile} at its {sides}"
                yield f"{text}, and masks no key within one", (sides, tile_m, tile, True)


def windows(evidence: Evidence) -> Iterator[Hypothesis]:
    problem, probe = evidence.problem, evidence.probe
    if probe is None or evidence.of != "output" or problem.indices is not None or not evidence.normalized:
        return
    misfits, band = [_Misfits(evidence, rows) for rows in (probe, _spread(evidence))], probe.band
    if problem.window:
        texts, tilings = zip(*_tilings(evidence), strict=True)
        for i in best_few(misfits[0].of_tilings(tilings) + misfits[1].of_tilings(tilings)):
            yield Hypothesis("wrong_window", texts[i], _by_tiles, evidence=evidence, tiling=tilings[i])
    left, right = _fitted_edges(evidence, band, misfits)
    # Keys with no weight let an edge move freely, so an edge is wrong only if the right one does not fit.
    for edges in ((left, band.right), (band.left, right), (left, right)):
        cause, text = _described(problem, band, *edges)
        found = Hypothesis(cause, text, _with_edges, evidence=evidence, left=edges[0], right=edges[1])
        if evidence.test(found):
            yield found
            return


def _with_values_masked(rows: Rows, height: int, last: bool) -> Rows:
    """P V counts only the keys that the first or last row of each block sees. The row sum is right."""
    band, top = rows.band, rows.positions[:, None] // height * height
    row = (top + height).clamp(max=band.seqlen_q) - 1 if last else top
    distance = rows.keys - (row + band.shift)
    zeroed = (distance < -band.left) | (distance > band.right)
    return rows.but(reweigh=lambda s: (s.masked_fill(zeroed, -torch.inf), s))


def values_masked(evidence: Evidence) -> Iterator[Hypothesis]:
    """A kernel that zeroes V outside the window, to keep stale values out, has one V for a block of rows."""
    problem = evidence.problem
    if evidence.of != "output" or not (problem.window or problem.causal):
        return
    _, heads, queries, _ = problem.q.shape
    mask = "window" if problem.window else "causal mask"
    # A block that packs the heads of a GQA group has that many times fewer queries.
    heights = [x // n for n in (1, heads // problem.k.shape[1]) for x in (evidence.tile_m, *_TILES, 8, 4, 2)]
    for height in dict.fromkeys(min(x, queries) for x in heights if min(x, queries) > 1):
        for row in ("first", "last"):
            whose = f"the {row} row" + f" of each block of {height}" * (height < queries)
            text = f"V is masked by the {mask} of {whose}, so P V loses keys that the row sum keeps"
            yield Hypothesis("wrong_window", text, _with_values_masked, height=height, last=row == "last")
