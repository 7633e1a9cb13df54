"""The front end for CuTe DSL.

It wraps two of the DSL's methods, in this process only. Every compile passes through both, whether
it comes from `cute.compile` or from a direct call of a `@cute.jit` function.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from cuda.bindings import driver
from cutlass.base_dsl.compiler import Compiler
from cutlass.base_dsl.dsl import BaseDSL
from cutlass.cutlass_dsl import CuTeDSL
from cutlass.utils import HardwareInfo

from ..modes import COMPILED, NATIVE
from ..session import Session, launch
from . import build, export

_NO_PASSES = "builtin.module()"
# The DSL's copies give each warp its own lanes, so here this means a wrong partition.
ERRORS = ("FIRST_WARPS_LANES",)
_H100_MEMORY = {
    driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: 2_619_000,  # kHz
    driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: 5120,
}


class Cute:
    def __init__(self, session: Session) -> None:
        self._session, self._ptx = session, ""
        self._direct_calls: dict[str, Kernel] = {}

    @contextmanager
    def hooks(self) -> Iterator[None]:
        with patch.object(Compiler, "compile", self._cached(Compiler.compile)), ExitStack() as stack:
            if self._session.mode != NATIVE:
                stack.enter_context(patch.object(CuTeDSL._get_dsl().envar, "_arch", self._session.arch))
                stack.enter_context(self._cross_compiling())
            yield

    @staticmethod
    @contextmanager
    def without_gpu(sms: int) -> Iterator[None]:
        real = driver.cuDeviceGetAttribute

        def attribute(name: Any, device: Any) -> Any:
            known = _H100_MEMORY.get(name)
            return real(name, device) if known is None else (driver.CUresult.CUDA_SUCCESS, known)

        hardware = patch.multiple(
            HardwareInfo,
            __init__=lambda self, device_id=0: None,
            get_device_multiprocessor_count=lambda self: sms,
            get_max_active_clusters=lambda self, cluster_size, stream=None: sms // cluster_size,
        )
        with hardware, patch.object(driver, "cuDeviceGetAttribute", attribute):
            yield

    def _cached(self, real: Callable[..., Any]) -> Callable[..., Any]:
        def compile(compiler: Any, module: Any, pipeline: str, *args: Any, **kwargs: Any) -> Any:
            def run(module: Any, pipeline: str) -> Any:
                with patch.object(compiler, "_post_compile_hook", None):
                    return real(compiler, module, pipeline, *args, **kwargs)

            compiled, self._ptx = build.run_pipeline(module, pipeline, run)
            # The DSL's hook adds a TVM-FFI entry that depends on more than the module, so it is never cached.
            return real(compiler, compiled, _NO_PASSES)

        return compile

    def _cross_compiling(self) -> AbstractContextManager[object]:
        real = BaseDSL.compile_and_cache

        def compile_and_cache(*args: Any, **kwargs: Any) -> Any:
            call = inspect.signature(real).bind(*args, **kwargs)
            dsl, identity = call.arguments["self"], call.arguments["module_hash"]
            if dsl.num_kernels == 0:
                return real(*args, **kwargs)
            if identity in self._direct_calls:
                return self._direct_calls[identity]
            reusable, self._ptx = not call.arguments["no_cache"], ""
            # The DSL's own caches must never hold a lowered kernel.
            call.arguments.update(no_cache=True, no_jit_engine=True)
            compiled = real(*call.args, **call.kwargs)
            if not self._ptx:
                raise RuntimeError(
                    "CuTe DSL gave no PTX for this kernel. docs/emulation.md lists the releases that work."
                )
            kernel = self._finish(compiled, self._ptx, export.ffi_signature(dsl, call.arguments))
            if reusable:
                self._direct_calls[identity] = kernel
            return kernel

        return patch.object(BaseDSL, "compile_and_cache", compile_and_cache)

    @contextmanager
    def finishing_with(self, finish: Callable[[Any, str, export.FfiSignature | None], Any]) -> Iterator[None]:
        """Within this, each compiled function and its PTX go to `finish`, and are not loaded."""
        with patch.object(self, "_finish", finish), ExitStack() as stack:
            if self._session.mode == NATIVE:
                stack.enter_context(self._cross_compiling())
            yield

    def _finish(self, compiled: Any, ptx: str, ffi: export.FfiSignature | None) -> "Kernel":
        cubin = self._session.prepare_whole(ptx, ERRORS)
        if self._session.mode == COMPILED:
            return Kernel(compiled, (None, None))
        if cubin:
            export.replace_binary(compiled, cubin)
        code = export.object_file(compiled, bool(ffi))
        return Kernel(compiled, export.load(code, compiled.execution_args, ffi))


class Kernel:
    """What `cute.compile` returns in a session that is not native."""

    def __init__(self, compiled: Any, calls: tuple[Callable[..., Any] | None, ...]) -> None:
        self._compiled, self._calls = compiled, calls

    def __getattr__(self, name: str) -> Any:
        if name in ("export_to_c", "dump_to_object"):
            raise RuntimeError("an emulated kernel works only in this process, so it cannot be exported")
        return getattr(self._compiled, name)

    def to(self, device: object = None) -> "Kernel":
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return launch(self._calls[0], *args, **kwargs)

    def run_compiled_program(self, prepared: list[Any]) -> Any:
        return launch(self._calls[1], prepared)
