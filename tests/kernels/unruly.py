"""Kernels that misbehave when they see 13 keys, and are right otherwise."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
from tiled import kernel

import difftest

good = kernel()


def _when_13(act):
    def attention(q, k, v, *, scale, causal):
        if k.shape[2] == 13:
            act()
        return good(q, k, v, scale=scale, causal=causal)

    return attention


def _raise(error):
    raise error


def _first_time(marker):
    new = not Path(marker).exists()
    Path(marker).touch()
    return new


def _print_noise():
    os.write(1, b'{"reply": {}}\n\xff\xfe' + b"x" * 200_000)
    print('{"stage": "idle"}', file=sys.stderr)


def _compile_slowly():
    if _first_time("compiled"):
        with difftest.compiling():
            time.sleep(4)


def _wait_for_zero():
    semaphore, end = torch.empty(1, dtype=torch.int32), time.monotonic() + 60
    while semaphore and time.monotonic() < end:
        time.sleep(0.01)


def _stall_with_a_child():
    """Until the test removes the file `stall`, or a minute has passed."""
    if Path("stall").exists():
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
        Path("pids.tmp").write_text(f"{os.getpid()} {os.getppid()} {child.pid}")
        Path("pids.tmp").rename("pids")
        ctypes.PyDLL(None).sleep(60)


segfault = _when_13(lambda: ctypes.string_at(0))
killed = _when_13(lambda: os.kill(os.getpid(), signal.SIGKILL))
exits = _when_13(lambda: os._exit(0))
sys_exits = _when_13(lambda: sys.exit(0))
raises = _when_13(lambda: _raise(RuntimeError("<script>alert(1)</script> \x1b[31m")))
declines = _when_13(lambda: _raise(NotImplementedError("no thirteens")))
out_of_memory = _when_13(lambda: torch.empty(2**50, dtype=torch.uint8))
hangs = _when_13(lambda: time.sleep(60))
hangs_holding_the_gil = _when_13(lambda: ctypes.PyDLL(None).sleep(60))
hangs_once = _when_13(lambda: _first_time("hung") and time.sleep(60))
waits_on_a_new_semaphore = _when_13(_wait_for_zero)
noisy = _when_13(_print_noise)
compiles_slowly = _when_13(_compile_slowly)
stalls = _when_13(_stall_with_a_child)
