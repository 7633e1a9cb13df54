"""Loads and calls implementations so that none can affect another, or the checks, through the process."""

import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from ..adapter.auto import auto_cases
from ..adapter.function import Implementation
from ..adapter.load import load_function
from ..adapter.registry import Spec
from ..adapter.sources import LoadedSources, source_files
from ..spec.case import Case
from . import settings

loaded_sources = LoadedSources()
# By source, since a module is imported once however many of its functions are named.
_set_on_import: dict[str, settings.Values] = {}


@contextmanager
def _end_forked_child() -> Iterator[None]:
    """A child that returns or raises from a kernel would go on as a second worker, on the same pipes."""
    pid, code = os.getpid(), 0
    try:
        yield
    except SystemExit as stop:
        code = (stop.code or 0) if isinstance(stop.code, int | None) else 1
        raise
    except BaseException:
        code = 1
        if os.getpid() != pid:
            traceback.print_exc()
        raise
    finally:
        if os.getpid() != pid:
            os._exit(code & 0xFF)


class IsolatedImplementation(Implementation):
    """An implementation whose process settings hold only while its own code runs.

    It is given as a spec to load, or as a function that the caller has imported.
    """

    def __init__(self, spec: Spec | Callable[..., Any], emulate: bool = False) -> None:
        self._modules_before = set(sys.modules)
        self.on_import: settings.Values = {}
        self.changed: settings.Values = {}  # by its calls, since this was last cleared
        self._configured: settings.Values = {}
        self.files: list[str] = []
        self._file, self._is_users = None, isinstance(spec, Spec) and not spec.built_in
        if not isinstance(spec, Spec):
            super().__init__(spec, emulate)
            return
        self._file = spec.file and spec.file.resolve()
        self.on_import = _set_on_import.setdefault(spec.target.rpartition(":")[0], {})
        if not spec.built_in:
            loaded_sources.watch()
        with self._scoped({}, self.on_import):
            super().__init__(load_function(spec), spec.emulate)
        if not spec.built_in:
            loaded_sources.add_package(inspect.unwrap(self.function))

    def probe(self, device: str, delay_seed: int = 0) -> str | None:
        with self._scoped(dict(self.on_import), self.on_import):
            version = super().probe(device, delay_seed)
            self.files = source_files(self.function, self._file, set(sys.modules) - self._modules_before)
        return version

    def declines(self, case: Case) -> str | None:
        with self._calling() if self.declared.supports else nullcontext():
            return super().declines(case)

    def auto_cases(self, on_gpu: bool, seed: int, others: list[Case]) -> list[Case]:
        with self._calling():
            return auto_cases(self, on_gpu, seed, others)

    @contextmanager
    def running(self, expects_a_kernel: bool = True) -> Iterator[None]:
        with self._calling(), super().running(expects_a_kernel):
            yield

    def mentions(self, text: str) -> bool:
        """Whether a user's own source files hold this text."""
        files = map(Path, {*self.files, *loaded_sources.python_files}) if self._is_users else ()
        return any(text.encode() in file.read_bytes() for file in files if file.is_file())

    @contextmanager
    def _scoped(self, values: settings.Values, changes: settings.Values) -> Iterator[None]:
        with settings.scoped(values, changes, self.mentions), _end_forked_child():
            yield

    @contextmanager
    def _calling(self) -> Iterator[None]:
        changes: settings.Values = {}
        try:
            with self._scoped(self.on_import | self._configured, changes):
                yield
        finally:
            self.changed |= changes
            self._configured |= {name: x for name, x in changes.items() if settings.is_configuration(name)}
