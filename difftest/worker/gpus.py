"""The free memory of each GPU, from the driver alone: it answers long before torch has been imported.

It runs as a script in a process of its own, because asking opens a context on each GPU.
"""

import ctypes
import subprocess
import sys
from collections.abc import Iterator

_PATIENCE_SECONDS = 60


def free_bytes() -> list[int]:
    """For each visible GPU. Empty if there is none, or if the driver does not answer."""
    try:
        said = subprocess.run(
            [sys.executable, "-I", "-S", __file__],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PATIENCE_SECONDS,
            check=True,
        )
        return list(map(int, said.stdout.split()))
    except (subprocess.SubprocessError, ValueError):
        return []


def _ask_the_driver() -> Iterator[int]:
    driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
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
