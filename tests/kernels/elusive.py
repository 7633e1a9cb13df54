"""Kernels whose failures are hard to pin down: two in one, by chance, or after an earlier call."""

import ctypes
import os
import tempfile
import time
from pathlib import Path

import torch
from tiled import kernel

good, not_rescaled = kernel(), kernel("o_not_rescaled")
memory = {}
# A byte for each process that has called `flaky`.
_PROCESSES = Path(tempfile.gettempdir(), f"elusive-processes-{os.getuid()}")


def _wrong_when(condition):
    def attention(q, k, v, *, scale, causal):
        out = good(q, k, v, scale=scale, causal=causal)
        return out + 1 if condition(q, k) else out

    return attention


def three_faults(q, k, v, *, scale, causal):
    """A lost rescale, with other failures in wait for whoever makes the case smaller."""
    if q.shape[3] < 32:
        raise ValueError("head dim too small")
    if q.shape[3] < 48:
        raise NotImplementedError
    if q.shape[2] < 20:
        return torch.full_like(q, torch.nan)
    return not_rescaled(q, k, v, scale=scale, causal=causal)


def symmetric(q, k, v, *, scale, causal, window):
    """It takes only a window that is the same on both sides."""
    if window and window[0] != window[1]:
        raise NotImplementedError
    return kernel("window_left_exclusive")(q, k, v, scale=scale, causal=causal, window=window)


def two_errors(q, k, v, *, scale, causal):
    limit = "too many" if k.shape[2] > 40 else "too few"
    if not 10 <= k.shape[2] <= 40:
        raise RuntimeError(f'{limit} keys in {tuple(k.shape)} of {k.dtype}\x1b[31m """\nimport os')
    return good(q, k, v, scale=scale, causal=causal)


def _beyond_a_tile(act):
    return _wrong_when(lambda q, k: k.shape[2] > 128 and act())


def _stall():
    Path("stalled").touch()
    time.sleep(60)


def _every_third_process():
    """Steady within a process, and by chance from one to the next as far as a caller can tell."""
    if "unlucky" not in memory:
        with open(_PROCESSES, "ab") as log:
            log.write(b".")
            memory["unlucky"] = log.tell() % 3 == 0
    return memory["unlucky"]


crashes = _beyond_a_tile(lambda: ctypes.string_at(0))
hangs = _beyond_a_tile(lambda: time.sleep(60))
flaky = _wrong_when(lambda q, k: _every_third_process() and k.shape[2] > 128)
# Wrong from 100 keys, and from 2 once it has been wrong: a trap for a search that reuses its process.
sticky = _wrong_when(
    lambda q, k: k.shape[2] >= 2 and (k.shape[2] >= 100 or "hit" in memory) and memory.setdefault("hit", True)
)
stalls_when_small = _wrong_when(lambda q, k: k.shape[2] > 2 or _stall())
victim = _wrong_when(lambda q, k: "spoilt" in memory)
spoiler = _wrong_when(lambda q, k: k.shape[2] >= 13 and not memory.setdefault("spoilt", True))
