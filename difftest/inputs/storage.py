"""The ways in which a kernel's tensors are stored: quantised, varlen, in a padded cache, or in pages.

Every tensor here has the axes (batch or page, heads, rows, columns). A varlen one has a batch of 1.
"""

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from . import noise

# The keywords that say where each sequence lies.
SEQUENCE_KEYWORDS = ("seqlens_k", "cu_seqlens_q", "cu_seqlens_k", "page_table")
_UNUSED_PAGES = 3


class Storage:
    """One step between a dense tensor and the kernel's form of it. This base class changes nothing."""

    def store(self, x: Tensor) -> Tensor:
        """Returns the kernel's form of a tensor."""
        return x

    def load(self, x: Tensor) -> Tensor:
        """The inverse of `store`. Rows outside every sequence come back as zeros."""
        return x

    def keywords(self) -> dict[str, Tensor | list[int]]:
        """The integer tensors that a kernel needs to find the rows."""
        return {}

    def physical(self, indices: Tensor, rows: int) -> Tensor:
        """Where the keys (B, ...) lie among all the stored rows. `rows` is the dense tensor's."""
        return indices + torch.arange(len(indices), device=indices.device)[:, None, None] * rows

    def slots(self, batch: int, rows: int) -> int:
        """How many rows are stored."""
        return batch * rows


@dataclass
class Quantized(Storage):
    """Divided by a scale for each (batch entry, KV head). Cast it last: few torch operations take FP8."""

    scales: Tensor

    def _per_head(self, x: Tensor) -> Tensor:
        return self.scales.repeat_interleave(x.shape[1] // self.scales.shape[1], 1)[..., None, None]

    def store(self, x: Tensor) -> Tensor:
        return x.float() / self._per_head(x)

    def load(self, x: Tensor) -> Tensor:
        return x.float() * self._per_head(x)


@dataclass
class Varlen(Storage):
    """The sequences end to end."""

    keyword: str
    lengths: list[int]
    rows: int  # of the dense tensor

    def store(self, x: Tensor) -> Tensor:
        return packed(x, self.lengths)

    def load(self, x: Tensor, padding: Tensor | float = 0) -> Tensor:
        dense = x.new_empty(len(self.lengths), x.shape[1], self.rows, *x.shape[3:])
        dense[:] = padding
        return unpacked(x, self.lengths, dense)

    def keywords(self) -> dict[str, Tensor | list[int]]:
        return {self.keyword: [0, *itertools.accumulate(self.lengths)]}

    def physical(self, indices: Tensor, rows: int) -> Tensor:
        return indices + indices.new_tensor([0, *itertools.accumulate(self.lengths[:-1])])[:, None, None]

    def slots(self, batch: int, rows: int) -> int:
        return sum(self.lengths)


@dataclass
class PaddedCache(Storage):
    """The same number of slots for each sequence."""

    used: list[tuple[int, int]]  # the range of slots that each sequence uses
    rows: int  # of the dense tensor
    filler: float = 0  # in the unused slots

    def _resized(self, x: Tensor, rows: int, filler: float) -> Tensor:
        start, stop = torch.tensor(self.used, device=x.device).view(-1, 1, 1, 1, 2).unbind(-1)
        row = torch.arange(rows, device=x.device)[:, None]
        resized = torch.nn.functional.pad(x, (0, 0, 0, rows - x.shape[2]))
        return resized.masked_fill((row < start) | (row >= stop), filler)

    def store(self, x: Tensor) -> Tensor:
        return self._resized(x, self.rows, self.filler)

    def load(self, x: Tensor) -> Tensor:
        return self._resized(x, self.rows, 0)

    def keywords(self) -> dict[str, Tensor | list[int]]:
        return {"seqlens_k": [stop for _, stop in self.used]}


@dataclass(kw_only=True)
class PagedCache(PaddedCache):
    """A pool of pages, and a page table (block table) with a row for each sequence."""

    table: Tensor
    page_size: int

    def store(self, x: Tensor) -> Tensor:
        cache = self._resized(x, self.table.shape[1] * self.page_size, self.filler)
        pages = cache.unflatten(2, (-1, self.page_size)).transpose(1, 2).flatten(0, 1)
        pool = pages.new_full((len(pages) + _UNUSED_PAGES, *pages.shape[1:]), self.filler)
        pool[self.table.flatten()] = pages
        return pool

    def load(self, x: Tensor) -> Tensor:
        # The table may hold anything for a page that is not used.
        table = self.table[:, : -(-self.rows // self.page_size)].clamp(0, len(x) - 1)
        return super().load(x[table].transpose(1, 2).flatten(2, 3))

    def keywords(self) -> dict[str, Tensor | list[int]]:
        return super().keywords() | {"page_table": self.table}

    def physical(self, indices: Tensor, rows: int) -> Tensor:
        pages = self.table.gather(1, indices.flatten(1) // self.page_size).view(indices.shape)
        return pages * self.page_size + indices % self.page_size

    def slots(self, batch: int, rows: int) -> int:
        return (self.table.numel() + _UNUSED_PAGES) * self.page_size


@dataclass
class KernelAxes(Storage):
    """A view with the kernel's axes: in the order of its layout, and with no batch axis if varlen."""

    layout: str
    varlen: bool

    def _swapped(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2) if self.layout == "bshd" and x.dim() == 4 else x

    def store(self, x: Tensor) -> Tensor:
        return self._swapped(x)[0] if self.varlen else self._swapped(x)

    def load(self, x: Tensor) -> Tensor:
        return self._swapped(x[None] if self.varlen else x)


def filler(kind: str, name: str, dtype: torch.dtype) -> float:
    """The value in unused cache slots. Junk is finite, and so large that one slot makes an output wrong."""
    large = torch.finfo(dtype).max if dtype.itemsize == 1 else 448.0
    return {"junk": large if name == "v" else large / 7, "zeros": 0.0, "nan": math.nan}[kind]


def shuffled_pages(batch: int, width: int, seed: int, device: torch.device) -> Tensor:
    """A page table in which no page appears twice. Page 0 and two more belong to no sequence."""
    draws = noise.integers(seed, "pages", (1, 1, 1, batch * width + _UNUSED_PAGES - 1), device, 2**62)
    return (draws.flatten().argsort(stable=True)[: batch * width] + 1).view(batch, width)


def slots_in_use(sequences: list[tuple[int, int]], page_size: int, left: int | None) -> list[tuple[int, int]]:
    """Each sequence's range of slots. A server reuses whole pages that lie before every query's window.

    `left` is how far a query sees to the left of its bottom-right diagonal, if that has a limit.
    """
    first = [0 if left is None else max(0, keys - queries - left) for queries, keys in sequences]
    return [(n - n % page_size, keys) for n, (_, keys) in zip(first, sequences, strict=True)]


def _places(lengths: list[int], device: torch.device) -> tuple[Tensor, Tensor]:
    """The batch entry and the position of each varlen row."""
    total, counts = sum(lengths), torch.tensor(lengths, device=device)
    entries = torch.repeat_interleave(counts, output_size=total)
    return entries, torch.arange(total, device=device) - (counts.cumsum(0) - counts)[entries]


def packed(x: Tensor, lengths: list[int]) -> Tensor:
    """Returns the sequences end to end."""
    entries, positions = _places(lengths, x.device)
    return x[entries, :, positions].transpose(0, 1)[None]


def unpacked(x: Tensor, lengths: list[int], padding: Tensor) -> Tensor:
    """Writes the rows of `x` into their places in `padding`."""
    entries, positions = _places(lengths, x.device)
    padding[entries, :, positions] = x[0].transpose(0, 1)
    return padding
