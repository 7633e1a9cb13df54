"""What the driver says of this machine's GPUs. It answers without torch, and long before torch is imported.

It is asked by a script in a process of its own, because asking opens a context on each GPU. NVML
would not do: it ignores CUDA_VISIBLE_DEVICES, numbers GPUs differently, and cannot tell if `cuInit` fails.
"""

import ctypes
import glob
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence

_TIMEOUT_SECONDS = 60
_NO_GPU = (34, 100)  # CUDA_ERROR_STUB_LIBRARY and CUDA_ERROR_NO_DEVICE


def free_bytes() -> list[int]:
    """Return the free memory of each visible GPU. Empty if there is none, or no driver answers."""
    return _driver()[1]


def why_unusable(built_for: str | None, warnings: Sequence[str]) -> str | None:
    """Why torch sees no GPU, given its CUDA version and its warnings. None if there is none to see."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and visible.strip() in ("", "-1"):
        return None
    (status, free), listing = _driver(), _output(["nvidia-smi", "-L"]).strip()
    complaint = listing.partition("\n")[0] if "version mismatch" in listing else ""
    broken = status not in _NO_GPU and (status or warnings)
    if not (free or broken or complaint or listing.startswith("GPU ") or glob.glob("/dev/nvidia[0-9]*")):
        return None
    if warnings:
        return warnings[0].partition(" (Triggered internally")[0].strip().rstrip(".")
    if not built_for:
        return "it is a build without CUDA"
    if visible is not None and not free:
        return f"CUDA_VISIBLE_DEVICES={visible} leaves it none"
    if status is None:
        return complaint or "the driver's libcuda.so.1 does not load"
    if status:
        return complaint or f"the driver fails to start, with CUDA error {status}"
    return f"it is built for CUDA {built_for}, which may be newer than the driver"


def _output(command: list[str]) -> str:
    try:
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
        ).stdout
    except (subprocess.SubprocessError, OSError):
        return ""


def _driver() -> tuple[int | None, list[int]]:
    """The status of `cuInit`, or None without a driver, and the free bytes of each GPU."""
    words = _output([sys.executable, "-I", "-S", __file__]).split()
    numbers = [int(word) for word in words if word.isdecimal()]
    return (numbers[0], numbers[1:]) if numbers else (None, [])


def _ask_the_driver() -> Iterator[int]:
    driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    yield (status := driver.cuInit(0))
    if status or driver.cuDeviceGetCount(ctypes.byref(count)):
        return
    for ordinal in range(count.value):
        device, context = ctypes.c_int(), ctypes.c_void_p()
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        failed = (
            driver.cuDeviceGet(ctypes.byref(device), ordinal)
            or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
            or driver.cuCtxSetCurrent(context)
            or driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
        )
        yield 0 if failed else free.value


if __name__ == "__main__":
    print(*_ask_the_driver())
