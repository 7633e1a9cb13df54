"""When a kernel runs in Triton's interpreter, and which cases it can be judged on there."""

import inspect
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import metadata
from typing import Any

from packaging.version import Version

from ..errors import Unavailable
from ..spec.case import Case
from . import facts

VARIABLE = "TRITON_INTERPRET"
LABEL = "interpreted"
_TILE, _MAX_TILES = 32, 1024  # A tile takes about 10 ms, and a case is called several times.


def enabled() -> bool:
    """Whether the interpreter is on. These are the spellings that Triton accepts."""
    return os.environ.get(VARIABLE, "").lower() in ("1", "true", "on", "yes", "y")


def has_kernel_beside(function: Callable[..., Any]) -> bool:
    """Whether the function's own module defines or imports an interpreted kernel."""
    if (loaded := sys.modules.get("triton.runtime.interpreter")) is None:
        return False
    names = getattr(inspect.unwrap(function), "__globals__", {})
    return any(isinstance(value, loaded.InterpretedFunction) for value in names.values())


def require_working() -> None:
    """Raise Unavailable if the installed interpreter would fail on a correct kernel."""
    try:
        triton, numpy = (Version(metadata.version(name)) for name in ("triton", "numpy"))
    except metadata.PackageNotFoundError as error:
        raise Unavailable(f"Triton's interpreter needs {error.name}: pip install {error.name}") from None
    if triton.release < (3, 7) and numpy.release >= (2, 4):
        raise Unavailable(
            f"the interpreter of Triton {triton} cannot run a loop with NumPy {numpy}: "
            "pip install 'numpy<2.4'"
        )


def labelled(version: str | None) -> str:
    """Add the label as a local version, so that the ranges of known failures still apply."""
    return f"{version}{'.' if '+' in version else '+'}{LABEL}" if version else LABEL


@contextmanager
def running() -> Iterator[None]:
    """Label a call's backend. Its time is charged to the compile limit, as being slow here is no hang."""
    try:
        with facts.compiling(), warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # NumPy's, for the infinities of masked logits
            yield
    finally:
        if not (backend := facts.current.backend or "").endswith(LABEL):
            facts.current.backend = f"{backend}, {LABEL}" if backend else LABEL


def declines(case: Case) -> str | None:
    """Return why the interpreter's result would say nothing about the kernel, or None."""
    if case.dtype not in ("fp16", "fp32") or case.kv_format:
        # It multiplies the bits of bf16 as integers, and does not round to bf16 or FP8 as a GPU does.
        return "Triton's interpreter is right only in fp16 and fp32, with no quantised cache"
    if case.side_stream or case.replay == "graph":
        return "Triton's interpreter has no streams or CUDA graphs"
    tiles = case.batch * case.heads_q * -(-case.seqlen_q // _TILE) * -(-case.all_keys // _TILE)
    if case.far or tiles > _MAX_TILES:
        return "is too large for Triton's interpreter"
    return None
