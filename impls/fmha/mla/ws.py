"""`tcgen05.mma.ws` with 64 rows, which the DSL does not wrap. PTX ISA 9.7.16.4 has the descriptors."""

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from .. import ptx
from .config import HALF, SLICE_BYTES, TILE

_K = 16  # elements along K in one MMA
_EIGHT_ROWS = 8 * 2 * TILE  # bytes


def _instruction(dtype: type[cutlass.Numeric], width: int, b_is_mn_major: bool) -> Int32:
    operands = int(dtype is cutlass.BFloat16)
    return Int32(
        1 << 4 | operands << 7 | operands << 10 | b_is_mn_major << 16 | width >> 3 << 17 | TILE >> 4 << 24
    )


def _matrix(start: Int32, offset: int) -> Int64:
    """Slices in shared memory, with the 128-byte swizzle. Only V is wider than one of them."""
    fixed = SLICE_BYTES >> 4 << 16 | _EIGHT_ROWS >> 4 << 32 | 1 << 46 | 2 << 61
    return Int64(cutlass.Uint32((start >> 4 & 0x3FFF) + (offset >> 4))) | fixed


def _issue(d: cute.Pointer, a: Int32 | Int64, b: Int64, instruction: Int32, add: Boolean) -> None:
    """`a` is a descriptor, or an address in TMEM."""
    operand = "$1" if isinstance(a, Int64) else "[$1]"
    text = f"tcgen05.mma.ws.cta_group::1.kind::f16 [$0], {operand}, $2, $3, $4, 0;"
    ptx.run(text, Int32(d.toint()), a, b, instruction, Boolean(add))


def multiply_qk(
    dtype: type[cutlass.Numeric], s: cute.Pointer, q: Int32, k: Int32, slices: int, add: bool
) -> None:
    """S = Q K', or S += Q K', over some slices of each."""
    offsets = [i * SLICE_BYTES + 2 * column for i in range(slices) for column in range(0, TILE, _K)]
    with cute.arch.elect_one():
        for offset in offsets:
            _issue(
                s, _matrix(q, offset), _matrix(k, offset), _instruction(dtype, TILE, False), add or offset > 0
            )


def multiply_pv(
    dtype: type[cutlass.Numeric], o: cute.Pointer, p: cute.Pointer, v: Int32, add: Boolean
) -> None:
    """O = P V, or O += P V, for a half of V. P is in shared memory or in TMEM."""
    start, in_tmem = Int32(p.toint()), p.memspace == cutlass.AddressSpace.tmem
    with cute.arch.elect_one():
        for key in range(0, TILE, _K):
            a = start + key // 2 if in_tmem else _matrix(start, 2 * key)
            _issue(o, a, _matrix(v, key * 2 * TILE), _instruction(dtype, HALF, True), True if key else add)
