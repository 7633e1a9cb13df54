"""While a session is active, everything that CuTe DSL compiles goes through it.

It wraps two of the DSL's methods, in this process only. Every compile passes through both, whether
it comes from `cute.compile` or from a direct call of a `@cute.jit` function. Under emulation it also
wraps two of torch's `CUDAGraph`, since a replay launches kernels without calling them.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch
from cutlass.base_dsl.compiler import Compiler
from cutlass.base_dsl.dsl import BaseDSL
from cutlass.cutlass_dsl import CuTeDSL

from ... import cache
from ...emulation.emit import Refusal
from ...emulation.faults import KernelFault
from ..modes import COMPILED, EMULATED, NATIVE
from . import build, export

if TYPE_CHECKING:
    from ...emulation.machine import Machine

_NO_PASSES = "builtin.module()"
# The PTX files of the emulated kernels that this process has captured into any CUDA graph.
_in_graphs: set[str] = set()


@functools.cache
def _machine() -> "Machine":
    from ...emulation.machine import Machine

    return Machine()


class Session:
    # The innermost active one. A kernel may be built in one session and launched in another.
    current: "Session | None" = None

    def __init__(self, mode: str, arch: str, delay_seed: int = 0, lowers: bool = True) -> None:
        """`lowers` is False for a session that only builds, for a GPU that needs no emulation."""
        self.mode, self.arch, self.delay_seed, self.lowers = mode, arch, delay_seed, lowers
        self.captured: list[str] = []  # the PTX file of each launch in the capture under way
        self.launches = 0
        self.fault: Exception | None = None  # kept, in case the caller swallows it
        self._ptx, self._built = "", False
        self._direct_calls: dict[str, Kernel] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        self.launches, self.fault, self.captured = 0, None, []
        with ExitStack() as stack:
            stack.enter_context(patch.object(Session, "current", self))
            stack.enter_context(patch.object(Compiler, "compile", self._cached(Compiler.compile)))
            if self.mode != NATIVE:
                stack.enter_context(patch.object(CuTeDSL._get_dsl().envar, "_arch", self.arch))
                stack.enter_context(
                    patch.object(BaseDSL, "compile_and_cache", self._crossed(BaseDSL.compile_and_cache))
                )
            if self.mode == EMULATED:
                stack.enter_context(self._checking_graphs())
            yield

    @contextmanager
    def _checking_graphs(self) -> Iterator[None]:
        """Check torch's replays as they happen, and those of any other graph on leaving."""
        if _in_graphs and not torch.cuda.is_current_stream_capturing():
            with suppress(KernelFault, Refusal):  # It comes from before this session.
                _machine().finish("")
        # The seed cannot be set during a capture. A replay reads it from memory, as any launch does.
        if _machine.cache_info().currsize and not torch.cuda.is_current_stream_capturing():
            _machine().set_seed(self.delay_seed)
        graph = torch.cuda.CUDAGraph
        try:
            with patch.multiple(graph, capture_end=_noting(graph.capture_end), replay=_checked(graph.replay)):
                yield
        finally:
            with suppress(Exception):  # It is kept in `fault`, and must not hide the caller's own error.
                if _in_graphs and not self.fault and not torch.cuda.is_current_stream_capturing():
                    self._check(_in_graphs)

    def launched(self, ptx_files: list[str]) -> None:
        """Count these launches, and check them unless a graph has only captured them."""
        self.launches += len(ptx_files)
        if torch.cuda.is_current_stream_capturing():
            self.captured += ptx_files
            _in_graphs.update(ptx_files)
        else:
            self._check(ptx_files)

    def _check(self, ptx_files: Iterable[str]) -> None:
        """Wait for the GPU, and raise the first fault that a kernel of these files reported."""
        try:
            _machine().finish(" or ".join(sorted(set(ptx_files))))
        except Exception as fault:
            self.fault = self.fault or fault
            raise

    @property
    def reached_a_kernel(self) -> bool:
        """With fake tensors a library may skip the launch, so there it is enough to have built one."""
        return self.launches > 0 or (self.mode == COMPILED and self._built)

    def _cached(self, real: Callable[..., Any]) -> Callable[..., Any]:
        def compile(compiler: Any, module: Any, pipeline: str, *args: Any, **kwargs: Any) -> Any:
            def run(module: Any, pipeline: str) -> Any:
                with patch.object(compiler, "_post_compile_hook", None):
                    return real(compiler, module, pipeline, *args, **kwargs)

            compiled, self._ptx = build.run_pipeline(module, pipeline, run)
            # The DSL's hook adds a TVM-FFI entry that depends on more than the module, so it is never cached.
            return real(compiler, compiled, _NO_PASSES)

        return compile

    def _crossed(self, real: Callable[..., Any]) -> Callable[..., Any]:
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
            kernel = self._finish(dsl, real(*call.args, **call.kwargs), call.arguments)
            if reusable:
                self._direct_calls[identity] = kernel
            return kernel

        return compile_and_cache

    def _finish(self, dsl: Any, compiled: Any, arguments: dict[str, Any]) -> "Kernel":
        from ...emulation.rewrite import target_of

        if not self._ptx:
            raise RuntimeError(
                "CuTe DSL gave no PTX for this kernel. docs/emulation.md lists the releases that work."
            )
        ptx = self.edit(self._ptx)
        try:
            cubin = build.hopper_cubin(ptx) if self.lowers and target_of(ptx) >= 100 else None
        except Refusal as refusal:
            if self.mode != COMPILED:
                self.fault = refusal
                raise
        if self.mode == COMPILED:
            self._built = True
            return Kernel(compiled, None, "")
        if cubin is not None:
            export.replace_binary(compiled, _machine().bind(cubin))
            _machine().set_seed(self.delay_seed)  # Its first launch may be captured.
        if dsl.compile_options.enable_tvm_ffi:
            names = ("function_name", "sig", "full_args", "full_kwargs")
            calls = export.load_tvm_ffi(
                compiled, *dsl._tvm_ffi_args_spec_converter(*map(arguments.get, names))[1:]
            )
        else:
            calls = export.load_plain(compiled)
        return Kernel(compiled, calls, str(cache.keep_text(f"{cache.key(ptx)}.ptx", ptx)))

    def edit(self, ptx: str) -> str:
        """The place where tests plant faults."""
        return ptx


def _noting(capture_end: Callable[[Any], None]) -> Callable[[Any], None]:
    """Wrap `capture_end`, so that the graph knows its emulated kernels. They count once it is replayed."""

    def end(graph: Any) -> None:
        if session := Session.current:
            graph._difftest_kernels, session.captured = session.captured, []
            session.launches -= len(graph._difftest_kernels)
        capture_end(graph)

    return end


def _checked(replay: Callable[[Any], None]) -> Callable[[Any], None]:
    """Wrap `replay`, so that it counts and checks the graph's emulated kernels."""

    def checked(graph: Any) -> None:
        replay(graph)
        if (session := Session.current) and (kernels := getattr(graph, "_difftest_kernels", None)):
            session.launched(kernels)

    return checked


class Kernel:
    """What `cute.compile` returns in a session that is not native. Without `calls`, a launch does nothing."""

    def __init__(
        self, compiled: Any, calls: tuple[Callable[..., Any], Callable[..., Any]] | None, ptx_file: str
    ) -> None:
        self._compiled, self._calls, self._ptx_file = compiled, calls, ptx_file

    def __getattr__(self, name: str) -> Any:
        if name in ("export_to_c", "dump_to_object"):
            raise RuntimeError("an emulated kernel works only in this process, so it cannot be exported")
        return getattr(self._compiled, name)

    def to(self, device: object = None) -> "Kernel":
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._launch(0, args, kwargs)

    def run_compiled_program(self, prepared: list[Any]) -> Any:
        return self._launch(1, (prepared,), {})

    def _launch(self, form: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        session = Session.current
        if session is None or session.mode == NATIVE:
            raise RuntimeError("an emulated kernel was called by an implementation that is not emulated")
        if self._calls is None:
            session.launches += 1
            return None
        if not torch.cuda.is_current_stream_capturing():
            _machine().set_seed(session.delay_seed)
        returned = self._calls[form](*args, **kwargs)
        session.launched([self._ptx_file])
        return returned
