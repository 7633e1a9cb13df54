"""While a session is active, every front end compiles and launches its kernels through it.

Under emulation it also wraps two methods of torch's `CUDAGraph`, since a replay launches kernels
without calling them.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch

from .. import cache
from ..emulation.emit import Refusal
from ..emulation.hazards import Hazard, KernelFault, Module, distinct
from ..emulation.lines import SourceLines
from ..emulation.rewrite import LoweredModule, target_of
from .frontend import frontends
from .modes import COMPILED, EMULATED, NATIVE

if TYPE_CHECKING:
    from ..emulation.state import DeviceState

lowered_kernels: set[str] = set()  # the names of those that this process has prepared


@functools.cache
def _device_state() -> "DeviceState":
    from ..emulation.state import DeviceState

    return DeviceState()


class Session:
    # The innermost active one. A kernel may be built in one session and launched in another.
    current: "Session | None" = None

    def __init__(
        self, mode: str, arch: str, delay_seed: int = 0, lowered_for: str | None = "sm_90a", owner: str = ""
    ) -> None:
        """`lowered_for` is the GPU that runs lowered kernels, or None if they are to run natively.

        `owner` names the function under test, and is the same for its variants.
        """
        self.mode, self.arch, self.delay_seed, self.lowered_for = mode, arch, delay_seed, lowered_for
        self.owner = owner
        self.hazards: list[Hazard] = []  # These stay until their reader clears them.
        self.refusals: list[str] = []  # of kernels that were only built; likewise
        self.notes: list[str] = []  # on what a build does not show; likewise
        self._built = False  # by a compiler's front end, which may then skip the launch
        self._reset()
        self.frontends = [frontend(self) for frontend in frontends(mode == NATIVE)]

    def _reset(self) -> None:
        self.launches = 0
        self.fault: Exception | None = None  # kept, in case the caller swallows it
        self.native: list[str] = []  # kernels of the code under test that were launched as Hopper code
        self.blind = ""  # why some launches could not be seen

    @contextmanager
    def active(self) -> Iterator[None]:
        self._reset()
        with patch.object(Session, "current", self), ExitStack() as stack:
            if self.mode == EMULATED:
                stack.enter_context(self._checking())
            for frontend in self.frontends:
                stack.enter_context(frontend.hooks())
            yield

    @contextmanager
    def _checking(self) -> Iterator[None]:
        """Check torch's replays as they happen, and on leaving, any launch that has not been checked."""
        if not torch.cuda.is_current_stream_capturing():
            with suppress(KernelFault, Refusal):  # It comes from before this session.
                _device_state().finish()
            # The seed cannot be set during a capture. A replay reads it from memory, as any launch does.
            _device_state().set_seed(self.delay_seed)
        graph = torch.cuda.CUDAGraph
        tagging: dict[str, Any] = {
            "capture_begin": _marked(graph.capture_begin),
            "capture_end": _tagged(graph.capture_end),
        }
        try:
            with patch.multiple(graph, **tagging, replay=_checked(graph.replay)):
                yield
        finally:
            with suppress(Exception):  # It is kept in `fault`, and must not hide the caller's own error.
                self.check()

    def count_launch(self) -> None:
        self.launches += 1

    def note_native(self, kernel: str) -> None:
        if kernel not in self.native:
            self.native.append(kernel)

    def keep_fault(self, fault: Exception) -> None:
        if isinstance(fault, Refusal) and isinstance(self.fault, Refusal):
            self.fault = Refusal(*self.fault.what, *fault.what)
        self.fault = self.fault or fault

    def check(self) -> None:
        """Wait for the GPU and collect hazards, unless a graph is being captured. Raises what ends a call."""
        try:
            if not torch.cuda.is_current_stream_capturing():
                self.hazards = distinct([*self.hazards, *_device_state().finish()])
        except Exception as fault:
            self.keep_fault(fault)
            raise

    @property
    def reached_a_kernel(self) -> bool:
        """Whether a kernel was launched, or with fake tensors, where a library may skip that, built."""
        return self.launches > 0 or (self.mode == COMPILED and self._built)

    def lower(self, ptx: str) -> LoweredModule:
        if not self.lowered_for or target_of(ptx) < 100:
            return LoweredModule(b"", {})
        from ..emulation.assemble import lowered_module

        module = lowered_module(ptx, self.lowered_for)
        if self.mode == COMPILED:
            self.refusals += module.all_refusals
        return module

    def prepare(self, ptx: str, errors: tuple[str, ...] = ()) -> LoweredModule:
        """Lower a module, in which the warnings named in `errors` are errors.

        Its cubin is empty if the compiler's own is to run, or if nothing is.
        """
        module = self.lower(ptx := self.edit(ptx))
        if self.mode == COMPILED:
            self._built = True
            return module._replace(cubin=b"")
        lowered_kernels.update(module.refusals)
        lines = SourceLines(ptx, cache.keep_text(f"{cache.key(ptx)}.ptx", ptx))
        return module._replace(
            cubin=module.cubin and _device_state().bind(module.cubin, Module(lines, errors))
        )

    def prepare_whole(self, ptx: str, errors: tuple[str, ...] = ()) -> bytes:
        """The cubin of a module whose every kernel may be launched. Raises Refusal if one cannot be."""
        module = self.prepare(ptx, errors)
        if module.all_refusals and self.mode != COMPILED:
            self.keep_fault(refusal := Refusal(*module.all_refusals))
            raise refusal
        return module.cubin

    def edit(self, ptx: str) -> str:
        """Return the PTX unchanged. Tests replace this to plant faults."""
        return ptx


def _marked(capture_begin: Callable[..., None]) -> Callable[..., None]:
    def begin(graph: Any, *args: Any, **kwargs: Any) -> None:
        capture_begin(graph, *args, **kwargs)
        graph._difftest_before = Session.current.launches if Session.current else 0

    return begin


def _tagged(capture_end: Callable[[Any], None]) -> Callable[[Any], None]:
    """Wrap `capture_end`, so that the graph knows its emulated launches. They count once it is replayed."""

    def end(graph: Any) -> None:
        if session := Session.current:
            before = getattr(graph, "_difftest_before", 0)
            graph._difftest_launches, session.launches = session.launches - before, before
        capture_end(graph)

    return end


def _checked(replay: Callable[[Any], None]) -> Callable[[Any], None]:
    """Wrap `replay`, so that it counts and checks the graph's emulated launches."""

    def checked(graph: Any) -> None:
        replay(graph)
        if (session := Session.current) and (launches := getattr(graph, "_difftest_launches", 0)):
            session.launches += launches
            session.check()

    return checked


def launch(function: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    """Call a prepared kernel in the current session, and check it. Without `function`, only count it."""
    session = Session.current
    if session is None or session.mode == NATIVE:
        raise RuntimeError("an emulated kernel was called by an implementation that is not emulated")
    session.count_launch()
    if function is None:
        return None
    returned = function(*args, **kwargs)
    session.check()
    return returned
