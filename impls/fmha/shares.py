"""The Hopper path's work, as a list of shares for the CTAs to take in turn."""

import math
from typing import NamedTuple

import cutlass
from cutlass import Int32, cute

from .config import HopperConfig
from .rows import Divisor, Rows, divide, divisor
from .work import Operands, Partials, Place


class Shares(NamedTuple):
    """A share's index has a digit for its PV tile, its M tile, its split, its matrix and its batch entry."""

    total: Int32
    bases: tuple[Divisor, ...]  # of all but the last digit
    group: Divisor  # matrices for each KV head

    @classmethod
    def of(cls, config: HopperConfig, tensors: Operands, partials: Partials | None) -> "Shares":
        rows, width, matrices, batch = tensors.o.shape
        splits = 1 if partials is None else partials.splits
        counts = (
            cute.ceil_div(width, config.pv_n_tile),
            cute.ceil_div(rows, config.tile_m),
            splits,
            matrices,
        )
        group = divisor(matrices // tensors.k.shape[2])
        return cls(Int32(math.prod(counts) * batch), tuple(map(divisor, counts)), group)

    def ctas(self, config: HopperConfig, rows: Rows) -> Int32:
        """Equal shares go round CTAs that stay, and load ahead. The GPU deals out unequal ones."""
        equal = (rows.visible(rows.tokens - 1)[0] == 0) & (rows.visible(Int32(0))[1] == rows.keys)
        return Int32(cutlass.select_(equal, cutlass.min(self.total, config.ctas), self.total))

    def place(self, index: Int32, config: HopperConfig, rows: Rows, partials: Partials | None) -> Place:
        """Neighbours read the same keys. The last rows come first, as a causal mask gives them most."""
        digits = []
        for base in self.bases:
            index, digit = divide(index, base)
            digits.append(digit)
        (tile_pv, from_last, split, matrix), batch = digits, index
        tile_m, kv_head = self.bases[1].divisor - 1 - from_last, divide(matrix, self.group)[0]
        tiles = rows.kv_tiles(tile_m, config.tile_m, config.span)
        place = Place(tile_m, tile_pv, matrix, kv_head, batch, *tiles, batch)
        return place if partials is None else place.split(split, partials.splits, rows, config.span)
