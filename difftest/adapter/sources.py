"""Which source files make up an implementation, so that an edit to any of them is noticed."""

import ast
import hashlib
import inspect
import os
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from .pin import CODE, paths_used
from .registry import import_root

_FRAMEWORK = f"{Path(__file__).resolve().parents[1]}/"
_INSTALLED = (*(sysconfig.get_path(key) for key in ("stdlib", "purelib", "platlib")), _FRAMEWORK)
_EVENTS = frozenset(("exec", "open", "import", "ctypes.dlopen", "subprocess.Popen"))
_CACHE_VARIABLES = ("XDG_CACHE_HOME", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR")


def source_files(function: Callable[..., Any], file: Path | None, new_modules: Iterable[str]) -> list[str]:
    """The function's file, what loading it imported outside installed packages, and its lazy imports."""
    modules = (sys.modules[name] for name in new_modules)
    paths = {vars(module).get("__file__") for module in modules if inspect.ismodule(module)}
    found = {Path(path) for path in paths if path and _is_own(path) and not _is_cached(path)}
    roots = {file.resolve()} if file else set()
    if inspect.isfunction(inner := inspect.unwrap(function)):
        roots.add(Path(inner.__code__.co_filename))
    unread = [path for path in roots if path.is_file() and _is_own(str(path))]
    while unread:
        new = set(_imported_by(unread.pop())) - roots
        roots |= new
        unread += new
    return sorted(str(path) for path in found | roots if path.is_file())


def fingerprint(files: Iterable[str]) -> str:
    digests = sorted(hashlib.sha256(Path(file).read_bytes()).digest() for file in files)
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16]


def known_failure_files(file: Path) -> Iterator[Path]:
    """Find the files that a source gives as `known_failures="..."`, without importing it."""
    for node in _nodes(file):
        match node:
            case ast.keyword("known_failures", ast.Constant(str(name))) if os.path.isfile(file.parent / name):
                yield Path(os.path.normpath(file.parent / name))


class LoadedSources:
    """Records the code files that this process really loads, reads or compiles, outside installed packages.

    That covers what no import statement names: `importlib.import_module`, CUDA sources and libraries.
    """

    def __init__(self) -> None:
        self._watching = False
        self._start = Path.cwd()
        self._packages: tuple[str, ...] = ()
        self._seen: set[str] = set()
        self._new: dict[str, str] = {}
        self.python_files: list[str] = []

    def watch(self) -> None:
        if not self._watching:
            self._watching, self._start = True, Path.cwd()
            sys.addaudithook(self._audit)

    def add_package(self, function: Callable[..., Any]) -> None:
        """Count the files of this function's package, even though it is installed."""
        name = str(getattr(function, "__module__", "")).partition(".")[0]
        folders = getattr(sys.modules.get(name), "__path__", ()) if name not in ("torch", "difftest") else ()
        if new := tuple(f"{folder}/" for folder in folders if not _is_own(f"{folder}/")):
            self._packages += new
            for path in [path for path in self._seen if path.startswith(new)]:
                self._record(path)

    def take(self) -> dict[str, str]:
        """The digest of each file that is new since the last call, by its path from the run's folder."""
        new, self._new = self._new, {}
        return new

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _EVENTS:
            return
        # A module that has cached bytecode is executed without being opened.
        names = (
            [getattr(arguments[0], "co_filename", "")] if event == "exec" else paths_used(event, arguments)
        )
        for name in names:
            if name.endswith(CODE) and not name.endswith(".pyc"):
                with suppress(OSError):
                    if (path := os.path.abspath(name)) not in self._seen:
                        self._seen.add(path)
                        written = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
                        if not (written or _is_cached(path)):
                            self._record(path)

    def _record(self, path: str) -> None:
        if (_is_own(path) or path.startswith(self._packages)) and os.path.isfile(path):
            file = Path(path)
            name = file.relative_to(self._start) if file.is_relative_to(self._start) else file
            self._new[str(name)] = fingerprint([path])
            self.python_files += [path] * path.endswith(".py")


def _is_cached(path: str) -> bool:
    """Whether a compiler generated it."""
    folders = [os.path.expanduser("~/.cache"), os.path.expanduser("~/.triton")]
    folders += [os.environ.get(name, "") for name in _CACHE_VARIABLES]
    return "/torchinductor_" in path or path.startswith(tuple(f"{each}/" for each in folders if each))


def in_site_packages(path: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.split("/"))


def _is_own(path: str) -> bool:
    return not (path.startswith(_INSTALLED) or in_site_packages(path))


def _nodes(file: Path) -> Iterator[ast.AST]:
    with suppress(SyntaxError, ValueError):
        yield from ast.walk(ast.parse(file.read_bytes()))


def _imported_by(file: Path) -> Iterator[Path]:
    """The files near this one that its import statements name, wherever they stand."""
    for node in _nodes(file):
        if isinstance(node, ast.Import):
            base, names = import_root(file), [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = file.parents[node.level - 1] if 0 < node.level <= len(file.parents) else import_root(file)
            names = [node.module or "", *(f"{node.module or ''}.{alias.name}" for alias in node.names)]
        else:
            continue
        for stem in (base.joinpath(*name.split(".")) for name in names):
            candidates = (Path(f"{stem}.py"), stem / "__init__.py")
            yield from (path for path in candidates if path.is_file() and _is_own(str(path)))
