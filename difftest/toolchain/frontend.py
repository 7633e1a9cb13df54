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
    module: str
    package: str
    extra: str  # of attention-difftest, which installs the package
    frontend: str  # MODULE:CLASS


_COMPILERS = (
    _Compiler("CuTe DSL", "cutlass", "nvidia-cutlass-dsl", "cute", "difftest.toolchain.cute.hooks:Cute"),
)
NAMES = " or ".join(compiler.name for compiler in _COMPILERS)


def installed_compilers() -> list[_Compiler]:
    """Return those that have a front end, without importing any. Raises Unavailable if there is none."""
    if found := [compiler for compiler in _COMPILERS if find_spec(compiler.module)]:
        return found
    first = _COMPILERS[0]
    raise Unavailable(f"{first.package} is not installed: pip install 'attention-difftest[{first.extra}]'")


def frontends() -> Iterator[type[Frontend]]:
    """Import the front end of each installed compiler."""
    for compiler in installed_compilers():
        try:
            yield resolve_name(compiler.frontend)
        except ImportError as error:
            raise Unavailable(
                f"difftest's hooks do not load with this {compiler.name} ({error}): "
                f"pip install 'attention-difftest[{compiler.extra}]', or set {HOOKS}=0 for a native run"
            ) from None
