"""K and V as they lie in the kernel's buffers, for hypotheses that read them at another address."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..inputs.format_values import block_width
from ..inputs.formats import KVFormat, parts_of
from ..inputs.problem import Problem
from ..oracle.checks import as_bits
from .context import Context

# From a batch entry and its keys to the first and the third axis of the buffer that the kernel got.
Address = Callable[[int, Tensor], tuple[Tensor, Tensor]]
# A format unpacks only whole pools, so a few float32 copies of one are held.
_MOST_UNPACKED = {"cpu": 2**27, "cuda": 2**30}
_E4M3_MAX = 448.0


@dataclass
class Cache:
    """K or V of one pool, with its unused slots."""

    values: Tensor  # (pages, heads, page size, D). Without pages, a page is a sequence or all varlen keys.
    format: KVFormat | None = None
    packed: Any = None
    dtype: torch.dtype | None = None  # of what was packed

    @property
    def page_size(self) -> int:
        return self.values.shape[2]

    @property
    def slots(self) -> int:
        return len(self.values) * self.page_size

    def read(self, head: int, slots: Tensor) -> Tensor:
        """One head's tokens in float64, with zeros from outside the buffer."""
        return _tokens(self.values, head, slots)

    def read_scales(self, head: int, slots: Tensor) -> Tensor:
        """(slots, blocks): the scales of one head's tokens."""
        return _tokens(self._scales, head, slots)

    @cached_property
    def _scales(self) -> Tensor:
        """Finds the scales of any format, as if its largest code were e4m3's.

        The elements that differ between a packed constant and its negative are the codes. With the constant's
        codes and this cache's other elements, each column unpacks to its scale times the largest code.
        """
        assert self.format
        pages, heads, size, dim = self.values.shape
        mixed, negative = (
            self.format.pack(self.values.new_full((pages, size, heads, dim), x, dtype=self.dtype))
            for x in (_E4M3_MAX, -_E4M3_MAX)
        )
        for part, other, own in zip(*map(parts_of, (mixed, negative, self.packed)), strict=True):
            bits = as_bits(part)
            bits.copy_(bits.where(bits != as_bits(other), as_bits(own)))
        found = self.format.unpack(mixed).reshape(pages, size, heads, dim).transpose(1, 2)
        return found[..., : dim - self.format.rope : block_width(self.format, dim)].double() / _E4M3_MAX


def _tokens(x: Tensor, head: int, slots: Tensor) -> Tensor:
    at, size = slots.to(x.device), x.shape[2]
    inside = (at >= 0) & (at < len(x) * size)
    read = as_bits(x)[:, head][at * inside // size, at * inside % size]  # FP8 cannot be indexed.
    return read.view(x.dtype).double().masked_fill(~inside[:, None], 0).to(slots.device)


@dataclass
class Caches:
    """The caches of one call, each unpacked at most once."""

    problem: Problem
    context: Context
    _found: dict[int, Cache] = field(default_factory=dict)

    @property
    def too_large(self) -> bool:
        """Whether they are quantised, and too large to unpack."""
        device = self.context.buffers.get("k", self.problem.k).device.type
        limit = _MOST_UNPACKED.get(device, _MOST_UNPACKED["cpu"])
        return bool(self.problem.kv_format) and self.problem.k.numel() > limit

    @property
    def readable(self) -> bool:
        if self.problem.kv_format:
            return "k" in self.context.packed and self.context.case is not None and not self.too_large
        return "k" in self.context.buffers and self.context.buffers["k"].numel() > 0

    def __getitem__(self, name: str) -> Cache:
        """The cache behind k, v, extra_k or extra_v. If V lies in K, it has all of K's columns."""
        problem, context, of_k = self.problem, self.context, f"{name[:-1]}k"
        if not (format := problem.kv_format):
            return Cache(context.buffers.get(name, context.buffers[of_k]))
        packed, case = context.packed[name], context.case
        if id(packed) not in self._found:
            assert case
            size = (case.extra_page_size if name.startswith("extra_") else None) or case.page_size
            pages = (-1, size) if size else (1 if case.packed else case.batch, -1)
            dim = case.head_dim if packed is context.packed[of_k] else case.head_dim_v
            values = format.unpack(packed).reshape(*pages, case.heads_kv, dim).transpose(1, 2)
            self._found[id(packed)] = Cache(values, format, packed, problem.q.dtype)
        return self._found[id(packed)]

    def read(self, name: str, batch: int, head: int, slots: Tensor) -> Tensor:
        """The values that the kernel multiplies, if it reads these slots of k, v, extra_k or extra_v."""
        read = self[name].read(head, slots)[:, : getattr(self.problem, name[-1]).shape[3]]
        scale = getattr(self.problem, f"{name[-1]}_scale")
        return read if scale is None else read * scale[batch, head]

    @property
    def right_address(self) -> Address:
        """Where the keys of the first pool lie."""
        buffers = self.context.buffers
        if "page_table" in buffers:
            table, size = buffers["page_table"][0, 0].long().to(self.problem.q.device), self["k"].page_size
            return lambda batch, key: (table[batch, (key // size).clamp(max=table.shape[1] - 1)], key % size)
        if "cu_seqlens_k" in buffers:
            return lambda batch, key: (0 * key, int(buffers["cu_seqlens_k"].flatten()[batch]) + key)
        return lambda batch, key: (0 * key + batch, key)

    def slots_at(self, address: Address, batch: int, keys: Tensor) -> Tensor:
        """The first pool's slots at this address, with -1 where it is outside a page."""
        (outer, row), size = address(batch, keys), self["k"].page_size
        return (outer * size + row).where((row >= 0) & (row < size), -1)
