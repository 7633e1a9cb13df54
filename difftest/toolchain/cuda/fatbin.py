"""Reads the images that CUDA's driver loads: a fatbin, a cubin, or the text of PTX."""

import ctypes
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass

_WRAPPER_MAGIC, _FATBIN_MAGIC = b"\xb1\x43\x62\x46", b"\x50\xed\x55\xba"
_HEADER = struct.Struct("<4sHHQ")  # magic, version, its own size, the size of its entries
_ENTRY = struct.Struct("<HHIQI8xI8xQ8xQ")
_PTX, _LZ4, _ZSTD, _SPECIFIC = 1, 0x2000, 0x8000, 0x300000
_TARGET = re.compile(rb"^\s*\.target\s+sm_(\d+)([af]?)", re.MULTILINE)


@dataclass(frozen=True)
class Entry:
    is_ptx: bool
    arch: int  # 100 for sm_100a
    specific: bool  # built for sm_100a or sm_100f, and not for plain sm_100
    payload: memoryview
    flags: int = 0
    size: int = 0  # when decompressed

    @property
    def is_blackwell(self) -> bool:
        return self.arch // 10 == 10

    def text(self) -> str:
        import cramjam

        data = bytes(self.payload)
        if self.flags & _ZSTD:
            data = bytes(cramjam.zstd.decompress(data))
        elif self.flags & _LZ4:
            data = bytes(cramjam.lz4.decompress_block(data, output_len=self.size))
        return data.rstrip(b"\0").decode(errors="replace")


def fatbins(section: memoryview) -> Iterator[list[Entry]]:
    """The entries of each fatbin in a library's `.nv_fatbin` section."""
    start = 0
    while start + _HEADER.size <= len(section):
        magic, _, header, size = _HEADER.unpack_from(section, start)
        if magic == _FATBIN_MAGIC:
            yield list(_entries(section[start + header : start + header + size]))
        start += max(8, header + size) if magic == _FATBIN_MAGIC else 8


def _entries(data: memoryview) -> Iterator[Entry]:
    while len(data) >= _ENTRY.size:
        kind, _, header, size, packed, arch, flags, unpacked = _ENTRY.unpack_from(data)
        payload = data[header : header + (packed if flags & (_LZ4 | _ZSTD) else size)]
        yield Entry(kind == _PTX, arch, bool(flags & _SPECIFIC), payload, flags, unpacked)
        data = data[max(_ENTRY.size, header + size) :]


def entries_of(image: memoryview) -> list[Entry]:
    """A cubin has none, since it holds no PTX."""
    if image[:4] == _FATBIN_MAGIC:
        return next(fatbins(image), [])
    target = None if image[:4] == b"\x7fELF" else _TARGET.search(image)
    return [Entry(True, int(target[1]), bool(target[2]), image)] if target else []


def image_at(address: int) -> memoryview:
    """The image that the driver is given at this address. Of a cubin, only the start."""
    magic = ctypes.string_at(address, 4)
    if magic == _WRAPPER_MAGIC:
        return image_at(ctypes.c_void_p.from_address(address + 8).value or 0)
    if magic != _FATBIN_MAGIC:
        return memoryview(ctypes.string_at(address))
    _, _, header, size = _HEADER.unpack(ctypes.string_at(address, _HEADER.size))
    return memory_at(address, header + size)


def memory_at(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_ubyte * size).from_address(address)).cast("B")


def blackwell_ptx(entries: list[Entry]) -> Entry | None:
    """The PTX of the code that a B200 would run."""
    found = [entry for entry in entries if entry.is_ptx and entry.is_blackwell]
    return min(found, key=lambda entry: (not entry.specific, entry.arch), default=None)
