"""From Blackwell PTX to a lowered cubin, through NVIDIA's pip packages: no CUDA toolkit is needed."""

import bisect
import functools
import hashlib
import json
import re
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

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
_EXPORTED = re.compile(
    r"^\.visible (\.func\s*(?:\([^)]*\))?\s*dt_\w+\([^)]*\)|\.global[^=;]*dt_anchors\S*)", re.MULTILINE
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
    offset = runtime(lowered.uses, lowered.registers, arch).declarations.count("\n")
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


class Runtime(NamedTuple):
    cubin: bytes  # relocatable. It takes a third of a module's time to assemble, so modules share it.
    declarations: str  # the header of a module that calls it


@functools.cache
def runtime(uses: Uses, registers: int, arch: str) -> Runtime:
    key = cache.key("runtime", str(uses.value), str(registers), arch, identity())
    entry = cache.fetch(key, lambda: _compile_runtime(uses, registers, arch))
    return Runtime(entry["runtime"], entry["declarations"].decode())


def _declarations(ptx: str) -> str:
    """The runtime's header names a PTX version that this assembler knows, which the kernel's may not."""
    header = re.findall(r"^\.(?:version|target|address_size) .*", ptx, re.MULTILINE)
    return "\n".join([*header, *(f".extern {exported};" for exported in _EXPORTED.findall(ptx)), ""])


def _compile_runtime(uses: Uses, registers: int, arch: str) -> cache.Entry:
    headers = {path.name.encode(): path.read_bytes() for path in _HERE.glob("runtime/*.cuh")}
    headers[b"constants.h"] = header(NAMES, uses).encode()
    source = (_HERE / "runtime/runtime.cu").read_bytes()
    program = _checked(
        *nvrtc.nvrtcCreateProgram(source, b"runtime.cu", len(headers), list(headers.values()), list(headers))
    )
    options = [f"-arch={arch}".encode(), f"-maxrregcount={registers}".encode(), b"-rdc=true", b"-std=c++17"]
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = b" " * _checked(*nvrtc.nvrtcGetProgramLogSize(program))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"the emulation's runtime does not compile:\n{log.decode()}")
        ptx = b" " * _checked(*nvrtc.nvrtcGetPTXSize(program))
        _checked(*nvrtc.nvrtcGetPTX(program, ptx))
        cubin = b" " * _checked(*nvrtc.nvrtcGetCUBINSize(program))
        _checked(*nvrtc.nvrtcGetCUBIN(program, cubin))
        return {"runtime": cubin, "declarations": _declarations(ptx.decode()).encode()}
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def assemble(lowered: Lowered, arch: str = "sm_90a") -> bytes:
    linked = runtime(lowered.uses, lowered.registers, arch)
    ptx = (linked.declarations + lowered.body).encode() + b"\0"
    options = [f"-arch={arch}", f"-maxrregcount={lowered.registers}"]
    linker = nvjitlink.create(len(options), options)
    try:
        nvjitlink.add_data(
            linker, nvjitlink.InputType.CUBIN, linked.cubin, len(linked.cubin), "runtime.cubin"
        )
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
