"""Builds the kernels with NVRTC, which comes with torch, and launches them on torch's stream."""

import ctypes
import functools
import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ... import cache
from . import structures

# The files are built in parallel.
_FILES = {
    "noise": ("normal",),
    "compare": ("check", "apart", "checksum", "differs", "holds", "mark"),
    "direct": ("direct",),
    "operands": ("copy_lines",),
    "weights": ("weigh", "weigh_split"),
    "bounds": ("bound",),
    "gradients": ("differentiate",),
}
SOURCES = {name: f'#include "{file}.cu"\n' for file, names in _FILES.items() for name in names}
MOST_SHARED = 2**16  # bytes, which every GPU since Ampere gives a block
_MOST_BLOCKS, _THREADS, _FOR_A_THREAD = 528, 256, 8
_MOST_ROW_THREADS = 768  # as in common.cuh


@functools.cache
def headers() -> dict[str, bytes]:
    files = {path.name: path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.cu*"))}
    return files | {"structures.h": structures.header().encode()}


def checked(status: Any, *values: Any) -> Any:
    if status:
        raise RuntimeError(f"CUDA error: {status!r}")
    return values[0] if len(values) == 1 else values


def build(arch: str, source: str) -> bytes:
    """Returns the cubin of a source, which may include the files of this folder."""
    from cuda.bindings import nvrtc

    files = headers()
    names, texts = [name.encode() for name in files], list(files.values())

    def compile_source() -> cache.Entry:
        program = checked(*nvrtc.nvrtcCreateProgram(source.encode(), b"fused.cu", len(files), texts, names))
        try:
            if nvrtc.nvrtcCompileProgram(program, 2, [f"-arch={arch}".encode(), b"-std=c++17"])[0]:
                log = b" " * checked(*nvrtc.nvrtcGetProgramLogSize(program))
                nvrtc.nvrtcGetProgramLog(program, log)
                raise RuntimeError(log.decode())
            cubin = b" " * checked(*nvrtc.nvrtcGetCUBINSize(program))
            checked(*nvrtc.nvrtcGetCUBIN(program, cubin))
            return {"cubin": cubin}
        finally:
            nvrtc.nvrtcDestroyProgram(program)

    version = str(checked(*nvrtc.nvrtcVersion()))
    return cache.fetch(cache.key(arch, version, source, *texts), compile_source)["cubin"]


def to_c(value: Any) -> Any:
    """Every parameter of a kernel is a pointer, a 64-bit number or a structure."""
    if isinstance(value, Tensor):
        return ctypes.c_void_p(value.data_ptr())
    if isinstance(value, int):
        return ctypes.c_int64(value)
    if isinstance(value, float):
        return ctypes.c_double(value)
    return ctypes.c_void_p() if value is None else value


def grid(count: int) -> tuple[int, int]:
    """The blocks and threads for a pass over this many elements."""
    return min(_MOST_BLOCKS, -(-count // (_THREADS * _FOR_A_THREAD))), _THREADS


def threads_for(wanted: int) -> int:
    """The threads of a block that takes one row."""
    return _MOST_ROW_THREADS if wanted > _THREADS else 32 * max(1, -(-wanted // 32))


class Kernels:
    """The kernels of one GPU, which must be the current one when they are called.

    They are those of this folder, or else of `source`.
    """

    def __init__(self, device: torch.device, source: str | None = None) -> None:
        from cuda.bindings import driver

        self.device, self._driver = device, driver
        torch.cuda.synchronize(device)
        arch, sources = (
            "sm_{}{}".format(*torch.cuda.get_device_capability(device)),
            {source} if source else {*SOURCES.values()},
        )
        with ThreadPoolExecutor() as pool:
            cubins = dict(zip(sources, pool.map(functools.partial(build, arch), sources), strict=True))
        self._modules = {text: checked(*driver.cuModuleLoadData(cubin)) for text, cubin in cubins.items()}
        self._source, self._functions = source, dict[str, Any]()
        self.memory = torch.cuda.get_device_properties(device).total_memory

    def _function(self, name: str) -> Any:
        if name not in self._functions:
            self._functions[name] = checked(
                *self._driver.cuModuleGetFunction(self._modules[self._source or SOURCES[name]], name.encode())
            )
            self.set_attribute(name, "MAX_DYNAMIC_SHARED_SIZE_BYTES", MOST_SHARED)
        return self._functions[name]

    def set_attribute(self, name: str, attribute: str, value: int) -> None:
        key = getattr(self._driver.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{attribute}")
        checked(*self._driver.cuFuncSetAttribute(self._function(name), key, value))

    def device_attribute(self, attribute: str) -> int:
        key = getattr(self._driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{attribute}")
        return checked(*self._driver.cuDeviceGetAttribute(key, checked(*self._driver.cuCtxGetDevice())))

    def __call__(self, name: str, blocks: int, threads: int, *arguments: Any, shared: int = 0) -> None:
        values = [to_c(value) for value in arguments]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        stream = torch._C._cuda_getCurrentRawStream(self.device.index)
        shape = (blocks, 1, 1, threads, 1, 1)
        checked(
            *self._driver.cuLaunchKernel(
                self._function(name), *shape, shared, stream, ctypes.addressof(pointers), 0
            )
        )

    def product(self, a: Tensor, b: Tensor) -> Tensor:
        """The product of bf16 matrices, in float32."""
        return torch.bmm(a, b, torch.float32)


@functools.cache
def _loaded(index: int) -> Kernels | None:
    if torch.cuda.get_device_capability(index) < (8, 0) or torch.version.hip:
        return None
    try:
        return Kernels(torch.device("cuda", index))
    except (ImportError, OSError, RuntimeError) as error:
        warnings.warn(f"difftest checks more slowly, as its own kernels did not load: {error}", stacklevel=1)
        return None


def kernels_for(device: torch.device) -> Kernels | None:
    """The kernels for this device, or None if torch has to do the work."""
    if device.type != "cuda" or os.environ.get("DIFFTEST_FUSED") == "0":
        return None
    current = torch.cuda.current_device()
    return _loaded(current) if device.index in (None, current) else None
