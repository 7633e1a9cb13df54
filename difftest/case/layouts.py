"""Where the elements of q, k and v lie in memory. The last stride is always 1."""

from collections.abc import Callable
from typing import NamedTuple

Shape = tuple[int, int, int, int]

# Every offset and padding is a multiple of this, which keeps the 16-byte alignment that TMA needs.
ALIGN = 8


class Placement(NamedTuple):
    strides: Shape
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
    extra = "qkv".index(name) + 1
    return bhsd(name, (batch, heads + 1, length + 3 * extra, dim + ALIGN * extra))


def offset(name: str, shape: Shape) -> Placement:
    """Dense, but starting 8 elements past an aligned address."""
    return Placement(bhsd(name, shape).strides, ALIGN)


def mixed(name: str, shape: Shape) -> Placement:
    """A different order for each tensor: q is (S, B, H, D), k is BSHD and v is BHSD."""
    batch, heads, _, dim = shape
    if name == "q":
        return Placement((heads * dim, dim, batch * heads * dim, 1))
    return bshd(name, shape) if name == "k" else bhsd(name, shape)


def stride0(name: str, shape: Shape) -> Placement:
    """One head of K and V, expanded to all KV heads with a head stride of 0."""
    _, _, length, dim = shape
    return bhsd(name, shape) if name == "q" else Placement((length * dim, 0, dim, 1))


LAYOUTS: dict[str, Callable[[str, Shape], Placement]] = {
    layout.__name__: layout for layout in (bhsd, bshd, padded, offset, mixed, stride0)
}
