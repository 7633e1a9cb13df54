"""Which token and head a row of Q is, and which keys it sees. All of it is decided at run time."""

from typing import NamedTuple, TypeAlias

import cutlass
from cutlass import Boolean, Int32, cute

Divisor: TypeAlias = cute.FastDivmodDivisorV2
MOST_ROWS = 2**29  # so that a position plus a window's side fits in 32 bits


def divisor(n: Int32) -> Divisor:
    """Made on the host, so that the GPU divides with one multiplication."""
    return Divisor(cutlass.max(Int32(n), 1))


def divide(a: Int32, b: Divisor) -> tuple[Int32, Int32]:
    quotient, rest = divmod(Int32(a), b)
    return Int32(quotient), Int32(rest)


def remainder(a: Int32, b: Int32 | int) -> Int32:
    """Of numbers that are not negative. The DSL warns of a signed `%`, whose meaning is to change."""
    return Int32(cutlass.Uint32(a) % cutlass.Uint32(b))


class Rows(NamedTuple):
    """One matrix of Q holds `tokens` rows of each of `heads` heads, in either order."""

    tokens: Int32
    heads: Int32
    by_token: Boolean  # a token's heads are neighbours
    keys: Int32
    first: Int32  # token t sees the keys from t + first to t + last
    last: Int32
    run: Divisor  # the rows of one token or one head, whichever are neighbours

    @classmethod
    def of(cls, tokens: Int32, heads: Int32, by_token: Boolean, *keys: Int32) -> "Rows":
        run = divisor(cutlass.select_(by_token, heads, tokens))
        return cls._make((tokens, heads, by_token, *keys, run))

    def locate(self, row: Int32) -> tuple[Int32, Int32]:
        """The token and the head. A row past the end counts as the last."""
        outer, inner = divide(cutlass.min(row, self.size - 1), self.run)
        token = Int32(cutlass.select_(self.by_token, outer, inner))
        return token, outer + inner - token

    def visible(self, token: Int32) -> tuple[Int32, Int32]:
        """The first key, and one past the last."""
        return cutlass.max(token + self.first, 0), cutlass.min(token + self.last + 1, self.keys)

    @property
    def size(self) -> Int32:
        return self.tokens * self.heads

    def kv_tiles(self, first_row: Int32, past_last_row: Int32, width: int) -> tuple[Int32, Int32]:
        """The first KV tile that these rows need, and how many. If they need none, they get a hidden one."""
        (top, top_head), (bottom, bottom_head) = self.locate(first_row), self.locate(past_last_row - 1)
        in_order = self.by_token | (top_head == bottom_head)
        start = self.visible(Int32(cutlass.select_(in_order, top, 0)))[0]
        stop = self.visible(Int32(cutlass.select_(in_order, bottom, self.tokens - 1)))[1]
        first = cutlass.min(start, self.keys - 1) // width
        return first, cutlass.max((stop + width - 1) // width - first, 1)
