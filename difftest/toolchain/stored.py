"""A library's CuTe DSL kernels, whole on disk, so that only one process ever traces each.

The rest of the cache is keyed by the traced program. This part must be told what shapes a kernel, so it is
only for the built-in adapters, whose libraries have such a key.
"""

import os
import re
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from .. import cache
from ..errors import UsageError
from .session import Session

_QUOTED_NAME = re.compile(rb"""(?<=["'])[A-Za-z]\w+(?=["'])""")
_OF_EACH_WORKER = ("CUDA_VISIBLE_DEVICES", "PYTEST_")


def folders_of(package: str) -> list[Path]:
    """Found without importing it."""
    spec = find_spec(package)
    return [*map(Path, (spec and spec.submodule_search_locations) or ())]


def _sources(places: Iterable[Path]) -> list[bytes]:
    """Each Python file's name and then its text."""
    parts = []
    for place in places:
        for path in [place] if place.is_file() else sorted(place.rglob("*.py")):
            parts += [bytes(path.relative_to(place)), path.read_bytes()]
    return parts


class StoredKernels:
    """Make it before the library is imported. `folders` hold the Python that may shape its kernels.

    So may any environment variable that they name, except those that are `ignored`.
    """

    def __init__(self, folders: Iterable[Path], ignored: tuple[str, ...] = ()) -> None:
        self._places = [Path(__file__).parent, *folders_of("cutlass")]
        self._digests = [cache.key(*_sources([place])) for place in self._places]
        self._names: set[str] = set()
        self._ignored = _OF_EACH_WORKER + ignored
        self.include(folders)

    def include(self, places: Iterable[Path]) -> None:
        """Adds folders or files."""
        for place in places:
            if not any(map(place.is_relative_to, self._places)):
                sources = _sources([place])
                self._places.append(place)
                self._digests.append(cache.key(*sources))
                self._names.update(name.decode() for name in _QUOTED_NAME.findall(b"\n".join(sources)))

    def compile(self, key: object, function: Any, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        """As `cute.compile`, but the result can only be called.

        The `repr` of `key` must tell apart all that shapes the kernel, but for the sources, the types of the
        arguments, the environment, the SM count and the DSL's own settings.
        """
        from cutlass import cute

        def compile_it() -> Any:
            return cute.compile(function, *args, **kwargs)

        if (session := Session.current) is None:
            return compile_it()
        from .cute import whole

        def build() -> cache.Entry:
            entry = whole.build(session, compile_it)
            # A later run would take this kernel for another's.
            if [cache.key(*_sources([place])) for place in self._places] != self._digests:
                raise UsageError("its source changed during the run. Start a new run.")
            return entry

        named = sorted(name for name in self._names & set(os.environ) if not name.startswith(self._ignored))
        call = repr((key, whole.types(args), kwargs, [(name, os.environ[name]) for name in named]))
        name = cache.key(*self._digests, call, whole.settings(session))
        return whole.load(session, cache.fetch(name, build, waits=False)) or compile_it()
