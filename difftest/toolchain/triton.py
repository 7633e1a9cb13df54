"""The front end for Triton and Gluon.

Triton compiles for a B200 as it would on one, so its own cache on disk holds only native kernels. The
cubin is replaced as it is loaded.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaDriver
from triton.compiler import CompiledKernel
from triton.runtime import Autotuner, JITFunction, driver

from .modes import COMPILED, NATIVE
from .session import Session, launch


class Triton:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._target = GPUTarget("cuda", int("".join(filter(str.isdigit, session.arch)) or 0), 32)

    def hooks(self) -> AbstractContextManager[object]:
        return nullcontext() if self._session.mode == NATIVE else self._cross_compiling()

    @staticmethod
    def without_gpu(sms: int) -> AbstractContextManager[object]:
        return nullcontext()

    @contextmanager
    def _cross_compiling(self) -> Iterator[None]:
        with ExitStack() as stack:
            for owner, name, value in (
                (CudaDriver, "get_current_target", lambda _: self._target),
                (JITFunction, "run", self._with_own_kernels(JITFunction.run)),
                (Autotuner, "run", self._untimed(Autotuner.run)),
                (CompiledKernel, "_init_handles", self._lowering(CompiledKernel._init_handles)),
                (CompiledKernel, "run", property(_counted(CompiledKernel.run.fget))),
            ):
                stack.enter_context(patch.object(owner, name, value))
            if self._session.mode == COMPILED:
                stack.enter_context(patch.object(driver, "_active", self._absent_driver()))
            yield

    def _absent_driver(self) -> object:
        import torch

        return SimpleNamespace(
            get_current_target=lambda: self._target,
            get_current_device=lambda: 0,
            get_current_stream=lambda device=None: 0,
            get_active_torch_device=lambda: torch.device("cuda", 0),
        )

    def _with_own_kernels(self, real: Callable[..., Any]) -> Callable[..., Any]:
        """A function keeps its kernels for each device, so those for this target are kept apart."""

        def run(function: Any, *args: Any, **kwargs: Any) -> Any:
            caches = vars(function).setdefault("_difftest_caches", {})
            own = caches.setdefault((self._session.mode, self._target), defaultdict(function.create_binder))
            with patch.object(function, "device_caches", own):
                if self._session.mode != COMPILED:
                    return real(function, *args, **kwargs)
                kernel = real(function, *args, **kwargs | {"warmup": True})
            self._session.prepare(kernel.asm["ptx"])
            return kernel

        return run

    def _untimed(self, real: Callable[..., Any]) -> Callable[..., Any]:
        """Emulated timings mean nothing, so an autotuner takes the first of its configurations that runs."""

        def run(tuner: Any, *args: Any, **kwargs: Any) -> Any:
            ran: list[object] = []

            def first_wins(call: Callable[[], None], quantiles: object = None) -> list[float]:
                if not ran:
                    call()
                ran.append(call)
                return [float(len(ran))] * 3

            own = {"cache": vars(tuner).setdefault("_difftest_cache", {}), "cache_results": False}
            with patch.dict(vars(tuner), own, do_bench=first_wins):
                return real(tuner, *args, **kwargs)

        return run

    def _lowering(self, real: Callable[[Any], None]) -> Callable[[Any], None]:
        def init_handles(kernel: Any) -> None:
            if kernel.module is None and kernel.metadata.target == self._target:
                kernel.kernel = self._session.prepare_whole(kernel.asm["ptx"]) or kernel.kernel
                kernel._difftest_lowered = True
            real(kernel)

        return init_handles


def _counted(launcher: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def run(kernel: Any) -> Any:
        real = launcher(kernel)
        return functools.partial(launch, real) if hasattr(kernel, "_difftest_lowered") else real

    return run
