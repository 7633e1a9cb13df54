"""How sequences of different lengths are stored: packed end to end, in a padded cache, or in pages.

Every tensor here has the axes (batch or page, heads, rows, columns). A packed one has a batch of 1.
"""

import math

import torch
from torch import Tensor

from . import noise

# Finite, and so large that one such row spoils an output. FP8 can hold both.
_FILLERS = {
    "junk": {"k": 64.0, "v": 448.0},
    "zeros": {"k": 0.0, "v": 0.0},
    "nan": {"k": math.nan, "v": math.nan},
}
_SPARE_PAGES = 3


def filler(kind: str, name: str) -> float:
    return _FILLERS[kind][name]


def _places(lengths: list[int], device: torch.device) -> tuple[Tensor, Tensor]:
    """The batch entry and the position of each packed row."""
    total, counts = sum(lengths), torch.tensor(lengths, device=device)
    entries = torch.repeat_interleave(counts, output_size=total)
    return entries, torch.arange(total, device=device) - (counts.cumsum(0) - counts)[entries]


def packed(x: Tensor, lengths: list[int]) -> Tensor:
    entries, positions = _places(lengths, x.device)
    return x[entries, :, positions].transpose(0, 1)[None]


def unpacked(x: Tensor, lengths: list[int], padding: Tensor) -> Tensor:
    """Writes the rows of `x` into their places in `padding`."""
    entries, positions = _places(lengths, x.device)
    padding[entries, :, positions] = x[0].transpose(0, 1)
    return padding


def cached(x: Tensor, used: list[tuple[int, int]], rows: int, spare: float) -> Tensor:
    """With `rows` rows for each entry, of which only those from the first of `used` to the second count."""
    start, stop = torch.tensor(used, device=x.device).view(-1, 1, 1, 1, 2).unbind(-1)
    row = torch.arange(rows, device=x.device)[:, None]
    grown = torch.nn.functional.pad(x, (0, 0, 0, rows - x.shape[2]))
    return grown.masked_fill((row < start) | (row >= stop), spare)


def page_table(batch: int, width: int, seed: int, device: torch.device) -> Tensor:
    """A page of its own for each slot, in a shuffled order. Page 0 and two more belong to no entry."""
    draws = noise.integers(seed, "pages", (1, 1, 1, batch * width + _SPARE_PAGES - 1), device, 2**62)
    return (draws.flatten().argsort(stable=True)[: batch * width] + 1).view(batch, width)


def paged(cache: Tensor, table: Tensor, spare: float) -> Tensor:
    pages = cache.unflatten(2, (table.shape[1], -1)).transpose(1, 2).flatten(0, 1)
    pool = pages.new_full((len(pages) + _SPARE_PAGES, *pages.shape[1:]), spare)
    pool[table.flatten()] = pages
    return pool
