"""From lowered PTX to an sm_90a cubin, through NVIDIA's pip packages: no CUDA toolkit is needed."""

import functools
import hashlib
import re
from importlib import metadata
from pathlib import Path
from typing import Any

from cuda.bindings import nvjitlink, nvrtc

from .emit import Refusal
from .faults import REPORT_WORDS, enum_header
from .rewrite import Lowered

MOST_RECORDS = 1024
RECORD_BYTES = 2**18 + 2**14
ANCHORS = (0x9D1FF7E57A11C0DE, 0x7E90A7D1FF7E57ED)
_HERE = Path(__file__).parent


@functools.cache
def identity() -> str:
    """Return a digest of the lowering's sources and of its tools' versions."""
    sources = sorted(path for suffix in ("py", "cu", "cuh") for path in _HERE.glob(f"*.{suffix}"))
    versions = [_checked(*nvrtc.nvrtcVersion()), nvjitlink.version()]
    for package in ("nvidia-cuda-nvrtc", "nvidia-nvjitlink"):
        versions += [found.version for found in metadata.distributions(name=package)]
    return hashlib.sha256(repr(versions).encode() + b"".join(map(Path.read_bytes, sources))).hexdigest()


def _checked(status: Any, *values: Any) -> Any:
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(f"NVRTC failed with {status!r}")
    return values[0] if len(values) == 1 else values


@functools.cache
def runtime_ptx() -> str:
    headers = {path.name.encode(): path.read_bytes() for path in _HERE.glob("*.cuh")}
    headers[b"faults.h"] = enum_header().encode()
    source = (_HERE / "runtime.cu").read_bytes()
    program = _checked(
        *nvrtc.nvrtcCreateProgram(source, b"runtime.cu", len(headers), list(headers.values()), list(headers))
    )
    constants = {
        "MOST_RECORDS": MOST_RECORDS,
        "RECORD_BYTES": RECORD_BYTES,
        "REPORT_WORDS": REPORT_WORDS,
        "ANCHOR_MACHINE": f"{ANCHORS[0]}ull",
        "ANCHOR_REPORT": f"{ANCHORS[1]}ull",
    }
    options = ["-arch=compute_90a", "-rdc=true", "-std=c++17", *(f"-D{k}={v}" for k, v in constants.items())]
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = b" " * _checked(*nvrtc.nvrtcGetProgramLogSize(program))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"the emulation's runtime does not compile:\n{log.decode()}")
        ptx = b" " * _checked(*nvrtc.nvrtcGetPTXSize(program))
        _checked(*nvrtc.nvrtcGetPTX(program, ptx))
        return ptx.decode().rstrip("\0")
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def assemble(lowered: Lowered) -> bytes:
    # The runtime's header names a PTX version that this assembler knows, which the kernel's may not.
    ptx = (runtime_ptx() + lowered.body).encode() + b"\0"
    options = ["-arch=sm_90a", f"-maxrregcount={lowered.registers}"]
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
        text = log.decode(errors="replace").strip("\0\n")
        if lacking := re.search(r"error\s*: (.*?) (not supported on \.target|requires \.target)", text):
            raise Refusal(lacking[1]) from None
        raise RuntimeError(f"the lowered PTX does not assemble:\n{text[:2000]}") from None
    finally:
        nvjitlink.destroy(linker)
