"""What a kernel compiler must supply to be cached, built with no GPU, and emulated."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import TYPE_CHECKING, NamedTuple, Protocol

from ..errors import Unavailable
from .modes import HOOKS

if TYPE_CHECKING:
    from .session import Session


class Frontend(Protocol):
    """One compiler's hooks. Each session makes its own."""

    def __init__(self, session: "Session") -> None: ...

    def hooks(self) -> AbstractContextManager[object]:
        """Cache compiles. Unless native, also give PTX to `Session.prepare`, and launches to `launch`."""

    @staticmethod
    def without_gpu(sms: int) -> AbstractContextManager[object]:
        """Answer the compiler's own queries about a GPU that is absent."""


class _Compiler(NamedTuple):
    name: str
    modules: tuple[str, ...]  # that its front end needs
    frontend: str  # MODULE:CLASS
    caches: bool = False  # whether it has anything to do in a native run


_COMPILERS = (
    _Compiler("CuTe DSL", ("cutlass",), "difftest.toolchain.cute.hooks:Cute", caches=True),
    _Compiler("Triton", ("triton",), "difftest.toolchain.triton:Triton"),
    _Compiler("CUDA C++", ("cramjam", "elftools"), "difftest.toolchain.cuda.hooks:Cuda"),
)
_UNDER_TEST = "difftest.toolchain.cuda.libraries:under_test"
REMEDY = "pip install 'attention-difftest[emulation]'"


def _installed(*modules: str) -> bool:
    """A folder of that name, such as a checkout of CUTLASS, does not count."""
    return all((spec := find_spec(module)) and spec.origin for module in modules)


def require_assembler() -> None:
    """Raises Unavailable if PTX cannot be lowered here."""
    if not (find_spec("cuda") and _installed("cuda.bindings")):
        raise Unavailable(f"cuda-bindings is not installed: {REMEDY}")


def watched_compilers() -> str:
    """Their names, for the message when no kernel was seen."""
    names = [compiler.name for compiler in _COMPILERS if _installed(*compiler.modules)]
    return " or ".join(names) + ("" if _COMPILERS[-1].name in names else f" (for CUDA C++, {REMEDY})")


def holds_blackwell_library() -> bool:
    """Whether this process has a library whose modules the driver will load once, lowered or not."""
    return _installed(*_COMPILERS[-1].modules) and bool(resolve_name(_UNDER_TEST)())


def frontends(native: bool = False) -> Iterator[type[Frontend]]:
    """Import the front end of each installed compiler."""
    for compiler in _COMPILERS:
        try:
            if (compiler.caches or not native) and _installed(*compiler.modules):
                yield resolve_name(compiler.frontend)
        except ImportError as error:
            raise Unavailable(
                f"difftest's hooks do not load with this {compiler.name} ({error}): "
                f"pip install 'attention-difftest[cute]', or set {HOOKS}=0 for a native run"
            ) from None
