"""Which token and head a row of Q is, and which keys it sees. All of it is decided at run time."""

from typing import NamedTuple

import cutlass
from cutlass import Int32


def remainder(a: Int32, b: Int32 | int) -> Int32:
    """Of numbers that are not negative. The DSL warns of a signed `%`, whose meaning is to change."""
    return Int32(cutlass.Uint32(a) % cutlass.Uint32(b))


class Rows(NamedTuple):
    """One matrix of Q holds `tokens` rows of each of `heads` heads, in either order."""

    tokens: Int32
    heads: Int32
    token_step: Int32  # rows from one token to the next
    head_step: Int32
    keys: Int32
    first: Int32  # token t sees the keys from t + first to t + last
    last: Int32

    def token(self, row: Int32) -> Int32:
        return remainder(row // self.token_step, self.tokens)

    def head(self, row: Int32) -> Int32:
        return remainder(row // self.head_step, self.heads)

    def visible(self, token: Int32) -> tuple[Int32, Int32]:
        """The first key, and one past the last."""
        return cutlass.max(token + self.first, 0), cutlass.min(token + self.last + 1, self.keys)

    def kv_tiles(self, tile_m: Int32, height: int, width: int) -> tuple[Int32, Int32]:
        """The first KV tile that this M tile needs, and how many. If it needs none, it gets a hidden one."""
        top = tile_m * height
        bottom = cutlass.min(top + height, self.tokens * self.heads) - 1
        lap = self.token_step * self.tokens
        wraps = top // lap != bottom // lap
        start = self.visible(Int32(cutlass.select_(wraps, 0, self.token(top))))[0]
        stop = self.visible(Int32(cutlass.select_(wraps, self.tokens - 1, self.token(bottom))))[1]
        first = cutlass.min(start, self.keys - 1) // width
        return first, cutlass.max((stop + width - 1) // width - first, 1)
