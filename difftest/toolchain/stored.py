"""A library's CuTe DSL kernels, whole on disk, so that only one process ever traces each.

The rest of the cache is keyed by the traced program. This part must be told what shapes a kernel, so it is
only for the built-in adapters, whose libraries have such a key.
"""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from .. import cache
from ..errors import UsageError
from .session import Session


class StoredKernels:
    """Make it when the library is imported. `folders` hold all the Python that may shape its kernels."""

    def __init__(self, folders: Iterable[Path]) -> None:
        self._folders = [*folders, Path(__file__).parent]
        self._digest = self._read()

    def _read(self) -> str:
        return cache.key(
            *(path.read_bytes() for folder in self._folders for path in sorted(folder.rglob("*.py")))
        )

    def compile(self, key: object, function: Any, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        """As `cute.compile`, but the result can only be called.

        The `repr` of `key` must tell apart all that shapes the kernel, but for the sources, the types of the
        arguments and the DSL's own settings.
        """
        from cutlass import cute

        def compile_it() -> Any:
            return cute.compile(function, *args, **kwargs)

        if (session := Session.current) is None:
            return compile_it()
        from .cute import whole

        def build() -> cache.Entry:
            entry = whole.build(session, compile_it)
            if self._read() != self._digest:  # A later run would take this kernel for another's.
                raise UsageError("its source changed during the run. Start a new run.")
            return entry

        name = cache.key(self._digest, repr((key, whole.types(args), kwargs)), whole.settings(session))
        return whole.load(session, cache.fetch(name, build, waits=False)) or compile_it()
