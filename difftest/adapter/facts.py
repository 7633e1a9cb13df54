"""What an implementation can tell the framework while it runs. Outside a sweep, it has no effect."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass


@dataclass
class Facts:
    backend: str | None = None
    compiling: int = 0
    span: Callable[[], AbstractContextManager[None]] | None = None  # set while a call is timed


current = Facts()


def report_backend(description: str) -> None:
    """Record which kernel really ran in this call. The text is stored with the result."""
    current.backend = str(description)


@contextmanager
def compiling() -> Iterator[None]:
    """Count the time in this block against `--compile-timeout`, and not `--timeout`.

    CuTe DSL, Triton, torch.compile, torch's C++ extensions and imports are recognised without it.
    """
    current.compiling += 1
    try:
        yield
    finally:
        current.compiling -= 1


def timed() -> AbstractContextManager[None]:
    """Make `difftest bench` time this block alone, and not the conversions around it. Blocks add up."""
    return current.span() if current.span else nullcontext()
