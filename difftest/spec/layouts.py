"""Where the elements of q, k, v, dO and a mask lie in memory."""

from collections.abc import Callable
from typing import NamedTuple

Shape = tuple[int, int, int, int]

# Every offset and padding is a multiple of this, which keeps the 16-byte alignment that TMA needs.
ALIGN = 8


class Placement(NamedTuple):
    strides: tuple[int, ...]
    offset: int = 0


def bhsd(name: str, shape: Shape) -> Placement:
    """Dense, heads outside the sequence."""
    _, heads, length, dim = shape
    return Placement((heads * length * dim, length * dim, dim, 1))


def bshd(name: str, shape: Shape) -> Placement:
    """Dense, heads inside the sequence."""
    _, heads, length, dim = shape
    return Placement((length * heads * dim, dim, heads * dim, 1))


def padded(name: str, shape: Shape) -> Placement:
    """A corner of a larger buffer, with different padding for each tensor."""
    batch, heads, length, dim = shape
    extra = ("q", "k", "v", "dout").index(name) + 1
    return bhsd(name, (batch, heads + 1, length + 3 * extra, dim + ALIGN * extra))


def offset(name: str, shape: Shape) -> Placement:
    """Dense, but starting 8 elements past an aligned address."""
    return Placement(bhsd(name, shape).strides, ALIGN)


def mixed(name: str, shape: Shape) -> Placement:
    """A different order for each tensor: q is (S, B, H, D), k is BSHD, and v and dO are BHSD."""
    batch, heads, _, dim = shape
    if name == "q":
        return Placement((heads * dim, dim, batch * heads * dim, 1))
    return bshd(name, shape) if name == "k" else bhsd(name, shape)


def stride0(name: str, shape: Shape) -> Placement:
    """One head of K and V, expanded to all KV heads with a head stride of 0."""
    _, _, length, dim = shape
    return Placement((length * dim, 0, dim, 1)) if name in ("k", "v") else bhsd(name, shape)


def bhds(name: str, shape: Shape) -> Placement:
    """Each head is transposed, so the last stride is not 1. Its columns are padded to keep the alignment."""
    _, heads, length, dim = shape
    column = (length // 16 + 1) * 16
    return Placement((heads * dim * column, dim * column, 1, column))


def far_stride(size: int) -> int:
    """The least stride that puts the last eighth of an axis past 2^32 elements."""
    return 2**32 * 8 // 7 // max(1, size - 1)


def far(shape: Shape, axis: int) -> Placement:
    """Dense but for one axis, whose last eighth lies past 2^32 elements."""
    inner = list(shape)
    inner[axis] = 1
    _, heads, length, dim = inner
    dim = -(-dim // 16) * 16
    strides = [heads * length * dim, length * dim, dim, 1]
    needed = max(far_stride(shape[axis]), inner[0] * strides[0])
    strides[axis] = -(-needed // 128) * 128
    return Placement((strides[0], strides[1], strides[2], 1))


def of_mask(layout: str, shape: Shape) -> Placement:
    """Axes of size 1 are expanded afterwards."""
    _, heads, rows, keys = shape
    if layout == "transposed":
        return Placement((heads * rows * keys, rows * keys, 1, rows))
    return bhsd("mask", (1, heads, rows + 1, keys // 16 * 16 + 32) if layout == "padded" else shape)


LAYOUTS: dict[str, Callable[[str, Shape], Placement]] = {
    layout.__name__: layout for layout in (bhsd, bshd, padded, offset, mixed, stride0, bhds)
}
