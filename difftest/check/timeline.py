"""Orders a kernel's calls among the checks on a GPU, with no wait on the host."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..adapter.call import Call
from ..oracle.fused.launch import Kernels, checked, kernels_for
from ..spec.case import Case
from .monitor import Monitor

MOST_CALLS = 2


class Timeline:
    """A kernel may use any stream, so its calls are fenced by events of the whole context."""

    def __init__(self, kernels: Kernels) -> None:
        from cuda.bindings import driver

        self.kernels, self._driver, self._calls = kernels, driver, 0
        self._context = checked(*driver.cuCtxGetCurrent())
        self._event = checked(*driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        # 1 more than the calls that have ended. It is in host memory, where it outlives a lost context.
        self._mark = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=True)
        self._marked = self._mark.numpy()
        self._fence()

    def _fence(self) -> None:
        checked(*self._driver.cuCtxRecordEvent(self._context, self._event))
        checked(*self._driver.cuCtxWaitEvent(self._context, self._event))

    def start(self) -> None:
        self._calls = self._marked[0] = 0
        self.kernels("mark", 1, 1, self._mark, 1)

    @property
    def reached_a_call(self) -> bool:
        """Whether the GPU finished all that was queued before `start`."""
        return bool(self._marked[0])

    @contextmanager
    def call(self, monitor: Monitor) -> Iterator[None]:
        self._fence()
        monitor.enter("kernel")
        yield
        self._fence()
        self._calls += 1
        self.kernels("mark", 1, 1, self._mark, 1 + self._calls)
        monitor.judge_while_running(lambda: self._marked[0] > self._calls)

    def fault(self) -> RuntimeError | None:
        """Returns the error that lost the context, if one did."""
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            return error
        return None


@functools.cache
def _timeline(kernels: Kernels) -> Timeline | None:
    try:
        return Timeline(kernels)
    except (AttributeError, RuntimeError):  # Events of a context need CUDA 12.5.
        return None


def timeline_for(call: Call, case: Case) -> Timeline | None:
    """Returns None if the calls must be waited for. Emulated calls and a server's have waits of their own."""
    if type(call) is not Call or not call.is_native or case.repeats > MOST_CALLS:
        return None
    if any(buffer.sparse for buffer in call.buffers.values()):  # These can be checked only with waits.
        return None
    kernels = kernels_for(call.arguments[0].device)
    return _timeline(kernels) if kernels else None
