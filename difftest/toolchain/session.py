"""While a session is active, every front end compiles and launches its kernels through it.

Under emulation it also wraps two methods of torch's `CUDAGraph`, since a replay launches kernels
without calling them.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch

from .. import cache
from ..emulation.emit import Refusal
from ..emulation.faults import KernelFault
from ..emulation.rewrite import lower, target_of
from .frontend import frontends
from .modes import COMPILED, EMULATED, NATIVE

if TYPE_CHECKING:
    from ..emulation.state import DeviceState

# The PTX files of the emulated kernels that this process has captured into any CUDA graph.
_in_graphs: set[str] = set()


@functools.cache
def _device_state() -> "DeviceState":
    from ..emulation.state import DeviceState

    return DeviceState()


def hopper_cubin(ptx: str) -> bytes:
    """Lower Blackwell PTX, through the cache. Raises Refusal if the kernel cannot be emulated."""
    from ..emulation.assemble import assemble, identity

    return cache.fetch(cache.key(ptx, identity()), lambda: {"cubin": assemble(lower(ptx))})["cubin"]


class Session:
    # The innermost active one. A kernel may be built in one session and launched in another.
    current: "Session | None" = None

    def __init__(self, mode: str, arch: str, delay_seed: int = 0, lowers: bool = True) -> None:
        """`lowers` is False for a session that only builds, for a GPU that needs no emulation."""
        self.mode, self.arch, self.delay_seed, self.lowers = mode, arch, delay_seed, lowers
        self.captured: list[str] = []  # the PTX file of each launch in the capture under way
        self.launches = 0
        self.fault: Exception | None = None  # kept, in case the caller swallows it
        self._built = False
        self.frontends = [frontend(self) for frontend in frontends()]

    @contextmanager
    def active(self) -> Iterator[None]:
        self.launches, self.fault, self.captured = 0, None, []
        with patch.object(Session, "current", self), ExitStack() as stack:
            for frontend in self.frontends:
                stack.enter_context(frontend.hooks())
            if self.mode == EMULATED:
                stack.enter_context(self._checking_graphs())
            yield

    @contextmanager
    def _checking_graphs(self) -> Iterator[None]:
        """Check torch's replays as they happen, and those of any other graph on leaving."""
        if _in_graphs and not torch.cuda.is_current_stream_capturing():
            with suppress(KernelFault, Refusal):  # It comes from before this session.
                _device_state().finish("")
        # The seed cannot be set during a capture. A replay reads it from memory, as any launch does.
        if _device_state.cache_info().currsize and not torch.cuda.is_current_stream_capturing():
            _device_state().set_seed(self.delay_seed)
        graph = torch.cuda.CUDAGraph
        try:
            with patch.multiple(graph, capture_end=_tagged(graph.capture_end), replay=_checked(graph.replay)):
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
            _device_state().finish(" or ".join(sorted(set(ptx_files))))
        except Exception as fault:
            self.fault = self.fault or fault
            raise

    @property
    def reached_a_kernel(self) -> bool:
        """Whether a kernel was launched, or with fake tensors, where a library may skip that, built."""
        return self.launches > 0 or (self.mode == COMPILED and self._built)

    def prepare(self, ptx: str) -> tuple[bytes | None, str]:
        """Return the cubin to run in place of the compiler's own, if any, and the file that keeps the PTX."""
        ptx = self.edit(ptx)
        try:
            cubin = hopper_cubin(ptx) if self.lowers and target_of(ptx) >= 100 else None
        except Refusal as refusal:
            if self.mode != COMPILED:
                self.fault = refusal
                raise
        if self.mode == COMPILED:
            self._built = True
            return None, ""
        if cubin is not None:
            cubin = _device_state().bind(cubin)
            _device_state().set_seed(self.delay_seed)  # Its first launch may be captured.
        return cubin, str(cache.keep_text(f"{cache.key(ptx)}.ptx", ptx))

    def edit(self, ptx: str) -> str:
        """Return the PTX unchanged. Tests replace this to plant faults."""
        return ptx


def _tagged(capture_end: Callable[[Any], None]) -> Callable[[Any], None]:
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


def launch(ptx_file: str, function: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    """Call a prepared kernel in the current session, and check it. Without `function`, only count it."""
    session = Session.current
    if session is None or session.mode == NATIVE:
        raise RuntimeError("an emulated kernel was called by an implementation that is not emulated")
    if function is None:
        session.launches += 1
        return None
    if not torch.cuda.is_current_stream_capturing():
        _device_state().set_seed(session.delay_seed)
    returned = function(*args, **kwargs)
    session.launched([ptx_file])
    return returned
