"""The shared libraries of this process: which hold Blackwell code, and which one is calling CUDA."""

import ctypes
import functools
import mmap
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib.machinery import ExtensionFileLoader
from pathlib import Path
from typing import Any, TypeVar
from unittest.mock import patch

from .fatbin import Entry, blackwell_ptx, fatbins, memory_at

# These always run natively, and are never told of a Blackwell GPU.
_VENDOR = re.compile(
    r"lib(torch(_cuda|_cuda_linalg|_cpu|_python|_nvshmem)?|c10(_cuda)?|nccl|nvshmem_host|cudnn\w*"
    r"|cu(blas|fft|file|rand|solver|sparse|tensor)(Lt|Mg|LT)?)[-.]"
)
# A call to CUDA passes through these, and does not begin in them.
_ON_THE_WAY = re.compile(r"lib(cuda|cudart|cupti|c|pthread)[-.]")
_FRAMES = 64
ADD_PTX = "build it with `-gencode arch=compute_100a,code=compute_100a` too, or give the driver NVRTC's PTX"
_T = TypeVar("_T")

_libc = ctypes.PyDLL(
    None, use_errno=True
)  # It keeps the GIL, which a callback needs under the loader's lock.


class _Info(ctypes.Structure):
    """The start of `dl_phdr_info`."""

    _fields_ = (
        ("base", ctypes.c_size_t),
        ("name", ctypes.c_char_p),
        ("headers", ctypes.c_void_p * 2),
        ("changes", ctypes.c_uint64 * 2),  # how many libraries have been loaded, and unloaded
    )


_VISITOR = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(_Info), ctypes.c_size_t, ctypes.c_void_p)


@dataclass(frozen=True)
class Library:
    path: Path
    base: int

    @property
    def is_vendor(self) -> bool:
        return bool(_VENDOR.match(self.path.name))

    @contextmanager
    def _elf(self) -> Iterator[Any]:
        from elftools.elf.elffile import ELFFile

        with self.path.open("rb") as file:
            yield ELFFile(file)

    @cached_property
    def fatbins(self) -> list[list[Entry]]:
        if self.is_vendor or not self.path.is_file():
            return []
        with self._elf() as elf:
            # Parsing every section of every library would be slow.
            if b".nv_fatbin\0" not in elf.get_section(elf.get_shstrndx()).data():
                return []
            section = elf.get_section_by_name(".nv_fatbin")
            return list(fatbins(memory_at(self.base + section["sh_addr"], section["sh_size"])))

    @cached_property
    def blackwell_ptx(self) -> list[Entry]:
        """A library that has any is under test."""
        return list(filter(None, map(blackwell_ptx, self.fatbins)))

    @property
    def has_blackwell_code(self) -> bool:
        return any(entry.is_blackwell for entries in self.fatbins for entry in entries)

    def redirect(self, functions: dict[str, int]) -> None:
        """Make this library alone call these addresses in place of the functions that it imports."""
        with self._elf() as elf:
            symbols = elf.get_section_by_name(".dynsym")
            wanted = {
                i: functions[s.name] for i, s in enumerate(symbols.iter_symbols()) if s.name in functions
            }
            for section in elf.iter_sections("SHT_RELA") if wanted else ():
                for relocation in section.iter_relocations():
                    if address := wanted.get(relocation["r_info_sym"]):
                        _write_pointer(self.base + relocation["r_offset"], address)


def _write_pointer(place: int, value: int) -> None:
    page = ctypes.c_void_p(place - place % mmap.PAGESIZE)
    if _libc.mprotect(page, ctypes.c_size_t(mmap.PAGESIZE), mmap.PROT_READ | mmap.PROT_WRITE):
        raise OSError(ctypes.get_errno(), "a library's table of imports cannot be made writable")
    ctypes.c_void_p.from_address(place).value = value


@functools.cache
def _library(name: bytes, base: int) -> Library:
    return Library(Path(name.decode(errors="surrogateescape")).absolute(), base)


def _visit(read: Callable[[_Info], _T], only_first: bool = False) -> list[_T]:
    found = []

    def note(info: Any, size: int, data: object) -> bool:
        found.append(read(info[0]))
        return only_first

    _libc.dl_iterate_phdr(_VISITOR(note), None)
    return found


def loaded() -> list[Library]:
    return _loaded(*_visit(lambda info: tuple(info.changes), only_first=True))


@functools.lru_cache(1)
def _loaded(changes: object) -> list[Library]:
    return _visit(lambda info: _library(info.name, info.base))


def without_ptx() -> list[Library]:
    """Those that have code for Blackwell, and no PTX of it."""
    return [library for library in loaded() if library.has_blackwell_code and not library.blackwell_ptx]


def under_test() -> list[Library]:
    return [library for library in loaded() if library.blackwell_ptx]


@contextmanager
def after_each_load(action: Callable[[Library | None], object]) -> Iterator[None]:
    """Call `action` now, after Python loads an extension, and with each library that ctypes opens."""
    acting = False

    def act(handle: int = 0) -> None:
        nonlocal acting
        if not acting:  # It may load a library itself.
            acting = True
            try:
                # A handle points to a `link_map`, which starts as a `dl_phdr_info` does.
                info = _Info.from_address(handle) if handle else None
                action(_library(info.name, info.base) if info else None)
            finally:
                acting = False

    def then_act(load: Callable[..., Any]) -> Callable[..., Any]:
        def load_and_act(*args: Any, **kwargs: Any) -> Any:
            result = load(*args, **kwargs)
            act(getattr(args[0], "_handle", 0))
            return result

        return load_and_act

    with (
        patch.object(ExtensionFileLoader, "create_module", then_act(ExtensionFileLoader.create_module)),
        patch.object(ctypes.CDLL, "__init__", then_act(ctypes.CDLL.__init__)),
    ):
        act()
        yield


@functools.cache
def _holding(address: int) -> Library | None:
    info = (ctypes.c_void_p * 4)()  # a `Dl_info`
    return (
        _library(ctypes.string_at(info[0] or 0), info[1])
        if _libc.dladdr(ctypes.c_void_p(address), info)
        else None
    )


def caller() -> Library | None:
    """From within a callback of CUPTI, the library that called CUDA. None for code that is in no file."""
    frames, in_cuda = (ctypes.c_size_t * _FRAMES)(), False
    for address in frames[: _libc.backtrace(frames, _FRAMES)]:
        library = _holding(address)
        name = library.path.name if library else ""
        if in_cuda and not _ON_THE_WAY.match(name):
            return library
        in_cuda |= name.startswith("libcupti")
    return None
