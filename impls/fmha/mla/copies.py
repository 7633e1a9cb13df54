"""A warpgroup's copies of 64 scattered rows into slices of shared memory, with the MMAs' 128-byte swizzle.

Each warp takes 16 rows, and lanes r and r + 16 hold the address of row r. An address of 0 gives zeros, and
reads nothing.
"""

from typing import NamedTuple

from cutlass import Boolean, Int32, Int64, cute

from .. import ptx
from .config import SLICE_BYTES, TILE, V4_FP8_SLICES

_ROW_BYTES, _WARP_ROWS = 2 * TILE, 16
# Each e4m3 is exact in float16, float32 and bfloat16, so the upper half of the float32 is the bfloat16.
_PAIR = """cvt.rn.f16x2.e4m3x2 both, {source}; mov.b32 {{x, y}}, both;
cvt.f32.f16 wide_x, x; cvt.f32.f16 wide_y, y;
prmt.b32 both, wide_x, wide_y, 0x7632; mul.rn.bf16x2 {target}, both, scale;"""
_DEQUANTISE = f"""{{ .reg .b16 low, high, x, y; .reg .b32 both, wide_x, wide_y, scale;
mov.b32 {{low, high}}, $2; mov.b32 scale, $3;
{_PAIR.format(source="low", target="$0")}
{_PAIR.format(source="high", target="$1")}
}}"""


def own_row() -> Int32:
    """The row whose address this thread holds."""
    thread = cute.arch.thread_idx()[0]
    return (thread >> 5 & 3) * _WARP_ROWS + (thread & (_WARP_ROWS - 1))


def swizzled(row: Int32, chunk: Int32) -> Int32:
    """The offset in a slice of a row's 16-byte chunk."""
    return row * _ROW_BYTES + ((chunk ^ row & 7) << 4)


def _spread(address: Int64, lanes: int) -> list[tuple[Int32, Int64]]:
    """With this many lanes to a row, the rows that this thread helps to copy, and their addresses."""
    thread = cute.arch.thread_idx()[0]
    rows = [first + (thread & 31) // lanes for first in range(0, _WARP_ROWS, 32 // lanes)]
    return [
        ((thread >> 5 & 3) * _WARP_ROWS + row, Int64(cute.arch.shuffle_sync(address, row))) for row in rows
    ]


class PlainRows(NamedTuple):
    """Rows of 16-bit elements, which cp.async copies."""

    rows: list[tuple[Int32, Int64]]

    @classmethod
    def at(cls, address: Int64) -> "PlainRows":
        return cls(_spread(address, 8))

    def write(self, start: Int32, slices: range) -> None:
        """Start to copy these slices of each row. Slice 0 is at `start`."""
        chunk = cute.arch.thread_idx()[0] & 7
        for row, address in self.rows:
            operands = (start + swizzled(row, chunk), address + Int64(16 * chunk), address == 0)
            for i in slices:
                place = f"[$0+{i * SLICE_BYTES}], [$1+{i * _ROW_BYTES}]"
                ptx.run(f"cp.async.cg.shared.global {place}, 16, $2;", *operands)

    @staticmethod
    def arrive(barrier: cute.Pointer) -> None:
        """The phase also waits for this thread's copies. Its consumer must fence for the async proxy."""
        ptx.run("cp.async.mbarrier.arrive.shared::cta.b64 [$0];", Int32(barrier.toint()))
        cute.arch.mbarrier_arrive(barrier)


def _load(count: int, address: Int64, offset: int, wanted: Boolean) -> list[Int32]:
    registers = [f"${i}" for i in range(count)]
    zeros = "".join(f"mov.b32 {x}, 0; " for x in registers)
    # The address is copied first, since a result may share its register.
    load = f"@${count + 1} ld.global.nc.v{count}.b32 {{{', '.join(registers)}}}, [place+{offset}];"
    return ptx.words(
        count,
        f"{{ .reg .b64 place; mov.b64 place, ${count}; {zeros}{load} }}",
        address,
        wanted,
        in_order=True,
    )


def _store(place: Int32, offset: int, words: list[Int32]) -> None:
    ptx.run(f"st.shared.v4.b32 [$0+{offset}], {{$1, $2, $3, $4}};", place, *words)


class V4Rows(NamedTuple):
    """Rows of V4's cache. They are loaded into registers, and dequantised once there is a place for them."""

    rows: list[Int32]
    scales: list[list[Int32]]  # 8 bytes for each row
    chunks: list[
        list[list[Int32]]
    ]  # for each row, 16 bytes of every 64: one for each e4m3 slice, and two of RoPE

    @classmethod
    def load(cls, address: Int64, scales: Int64) -> "V4Rows":
        rows, addresses = zip(*_spread(address, 4), strict=True)
        offset = Int64(16 * (cute.arch.thread_idx()[0] & 3))
        return cls(
            list(rows),
            [_load(2, x, 0, x != 0) for _, x in _spread(scales, 4)],
            [[_load(4, x + offset, 64 * i, x != 0) for i in range(V4_FP8_SLICES + 2)] for x in addresses],
        )

    def write(self, start: Int32, slices: range) -> None:
        lane = cute.arch.thread_idx()[0] & 3
        for row, scales, chunks in zip(self.rows, self.scales, self.chunks, strict=True):
            for i in slices:
                if i < V4_FP8_SLICES:
                    # A ue8m0 is the exponent of a bfloat16.
                    scale = Int32(cute.arch.prmt(scales[i // 4], 0, 0x4040 + 0x0101 * (i % 4))) << 7
                    words = [x for word in chunks[i] for x in ptx.words(2, _DEQUANTISE, word, scale)]
                    halves = [(2 * lane + half, words[4 * half : 4 * half + 4]) for half in range(2)]
                else:
                    halves = [(lane + 4 * half, chunks[i + half]) for half in range(2)]
                for chunk, words in halves:
                    _store(start + swizzled(row, chunk), i * SLICE_BYTES, words)

    @staticmethod
    def arrive(barrier: cute.Pointer) -> None:
        cute.arch.fence_view_async_shared()
        cute.arch.mbarrier_arrive(barrier)


def prefetch(address: Int64, size: int) -> None:
    """Start to bring the warp's rows into L2. The two lanes of a row take its 128-byte lines in turn."""
    for first in range(0, size, 256):
        offset = first + (cute.arch.thread_idx()[0] >> 4 & 1) * 128
        ptx.run("@$1 prefetch.global.L2 [$0];", address + Int64(offset), (address != 0) & (offset < size))
