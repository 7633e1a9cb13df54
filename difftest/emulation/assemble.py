"""From Blackwell PTX to a lowered cubin, through NVIDIA's pip packages: no CUDA toolkit is needed."""

import bisect
import functools
import hashlib
import json
import re
from importlib import metadata
from pathlib import Path
from typing import Any

from cuda.bindings import nvjitlink, nvrtc

from .. import cache
from .constants import Uses, header
from .hazards import NAMES
from .ptx import read_instruction, statements
from .rewrite import Lowered, LoweredModule, function_name, lower

_HERE = Path(__file__).parent
_LACKING = re.compile(
    r"line (\d+); error\s*: .*(?:not supported on \.target|requires (\.target|PTX ISA)|Unknown modifier)"
)


class AssemblerError(RuntimeError):
    def __init__(self, log: str) -> None:
        self.log = log
        super().__init__(f"the lowered PTX does not assemble:\n{log[:2000]}")


def lowered_module(ptx: str, arch: str = "sm_90a") -> LoweredModule:
    """Lower and assemble Blackwell PTX, through the cache."""

    def build() -> cache.Entry:
        module = _build(ptx, arch)
        return {"cubin": module.cubin, "refusals": json.dumps(module.refusals).encode()}

    entry = cache.fetch(cache.key(ptx, arch, identity()), build)
    return LoweredModule(entry["cubin"], json.loads(entry["refusals"]))


def _build(ptx: str, arch: str) -> LoweredModule:
    lowered = lower(ptx)
    try:
        cubin = assemble(lowered, arch)
    except AssemblerError as error:
        if not _note_lacking(lowered, arch, error.log):
            raise
    if lowered.refused:
        emptied = {*lowered.refused, *filter(lowered.refusals, lowered.kernels)}
        cubin = assemble(lower(ptx, emptied), arch)
    return LoweredModule(cubin, {kernel: lowered.refusals(kernel) for kernel in lowered.kernels})


def _note_lacking(lowered: Lowered, arch: str, log: str) -> bool:
    """Add what the assembler refused to `lowered.refused`. Returns whether there was any."""
    offset = runtime_ptx(lowered.uses, arch).count("\n")
    lines = sorted({int(line) - offset for line, *_ in map(re.Match.groups, _LACKING.finditer(log))})
    found, name = False, ""
    for statement in statements(lowered.body):
        if statement.kind == "function":
            name = function_name(statement.text)
        last = statement.line + statement.text.count("\n")
        if statement.kind == "instruction" and bisect.bisect_left(lines, statement.line) < bisect.bisect(
            lines, last
        ):
            lowered.refused.setdefault(name, []).append(read_instruction(statement).opcode)
            found = True
    return found


@functools.cache
def identity() -> str:
    """Return a digest of the lowering's sources and of its tools' versions."""
    sources = sorted(path for suffix in ("py", "cu", "cuh") for path in _HERE.rglob(f"*.{suffix}"))
    versions = [_checked(*nvrtc.nvrtcVersion()), nvjitlink.version()]
    for package in ("nvidia-cuda-nvrtc", "nvidia-nvjitlink"):
        versions += [found.version for found in metadata.distributions(name=package)]
    return hashlib.sha256(repr(versions).encode() + b"".join(map(Path.read_bytes, sources))).hexdigest()


def _checked(status: Any, *values: Any) -> Any:
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(f"NVRTC failed with {status!r}")
    return values[0] if len(values) == 1 else values


@functools.cache
def runtime_ptx(uses: Uses, arch: str) -> str:
    key = cache.key("runtime", str(uses.value), arch, identity())
    return cache.fetch(key, lambda: {"runtime": _compile_runtime(uses, arch)})["runtime"].decode()


def _compile_runtime(uses: Uses, arch: str) -> bytes:
    headers = {path.name.encode(): path.read_bytes() for path in _HERE.glob("runtime/*.cuh")}
    headers[b"constants.h"] = header(NAMES, uses).encode()
    source = (_HERE / "runtime/runtime.cu").read_bytes()
    program = _checked(
        *nvrtc.nvrtcCreateProgram(source, b"runtime.cu", len(headers), list(headers.values()), list(headers))
    )
    options = [f"-arch={arch.replace('sm', 'compute')}".encode(), b"-rdc=true", b"-std=c++17"]
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = b" " * _checked(*nvrtc.nvrtcGetProgramLogSize(program))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"the emulation's runtime does not compile:\n{log.decode()}")
        ptx = b" " * _checked(*nvrtc.nvrtcGetPTXSize(program))
        _checked(*nvrtc.nvrtcGetPTX(program, ptx))
        return ptx.rstrip(b"\0")
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def assemble(lowered: Lowered, arch: str = "sm_90a") -> bytes:
    # The runtime's header names a PTX version that this assembler knows, which the kernel's may not.
    ptx = (runtime_ptx(lowered.uses, arch) + lowered.body).encode() + b"\0"
    options = [f"-arch={arch}", f"-maxrregcount={lowered.registers}"]
    linker = nvjitlink.create(len(options), options)
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, ptx, len(ptx), "lowered.ptx")
        nvjitlink.complete(linker)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
        return bytes(cubin)
    except nvjitlink.nvJitLinkError:
        log = bytearray(nvjitlink.get_error_log_size(linker))
        nvjitlink.get_error_log(linker, log)
        raise AssemblerError(log.decode(errors="replace").strip("\0\n")) from None
    finally:
        nvjitlink.destroy(linker)
