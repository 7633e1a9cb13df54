"""Timing calls of a kernel, in the worker."""

import functools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..adapter import facts
from ..adapter.call import Call
from ..check.monitor import Monitor

_ROUND_SECONDS, _MOST_CALLS = 0.02, 9
_CYCLES_IN_A_SECOND = 2e9  # about; it only has to be enough
_LONGEST_HEAD_START = 0.02


@functools.cache
def _larger_than_l2(device: torch.device) -> Tensor:
    return torch.zeros(torch.cuda.get_device_properties(device).L2_cache_size, device=device)


class _HostEvent:
    def record(self) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end: "_HostEvent") -> float:
        return (end._time - self._time) * 1000


class Stopwatch:
    def __init__(self, call: Call, device: torch.device, monitor: Monitor) -> None:
        self._call, self._device, self._monitor = call, device, monitor
        self._host_seconds = 0.0  # that a call spends before it returns
        self._spans: list[tuple[Any, Any]] = []

    def round(self) -> list[float]:
        """Milliseconds for each of a few calls. One more comes first, to warm up all but the L2."""
        started = time.perf_counter()
        self._once()
        count = int(_ROUND_SECONDS / (time.perf_counter() - started))
        return [self._once() for _ in range(max(1, min(_MOST_CALLS, count)))]

    @contextmanager
    def _span(self) -> Iterator[None]:
        on_gpu = self._device.type == "cuda"
        start, end = (torch.cuda.Event(enable_timing=True) if on_gpu else _HostEvent() for _ in range(2))
        if on_gpu:
            # The GPU waits while Python queues the kernel, so that no launch gap is timed.
            head_start = min(2 * self._host_seconds + 2e-4, _LONGEST_HEAD_START)
            torch.cuda._sleep(int(head_start * _CYCLES_IN_A_SECOND))
            # Reading, unlike writing, leaves no dirty lines for the kernel to write back.
            _larger_than_l2(self._device).sum()
        start.record()
        yield
        end.record()
        self._spans.append((start, end))

    def _once(self) -> float:
        self._monitor.enter("kernel")
        self._spans, facts.current.span = [], self._span
        started = time.perf_counter()
        try:
            with self._span():
                self._call()
        finally:
            facts.current.span = None
        # If the call itself waits for the GPU, a longer head start would only make it longer still.
        spent = time.perf_counter() - started
        self._host_seconds = min(spent, self._host_seconds or spent)
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        *marked, whole = self._spans
        return float(sum(start.elapsed_time(end) for start, end in marked or [whole]))
