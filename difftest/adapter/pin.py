"""Pins a worker to one revision's worktree, and logs what it loads.

An import that would reach the user's checkout, or an installed copy of what the repository holds, is sent
to the worktree. Whatever cannot be sent there is logged as unpinned, and the gate refuses the run.
"""

import json
import os
import site
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from .registry import Spec

VARIABLE = "DIFFTEST_PIN"  # names a file that holds a Pin
LOADED, UNPINNED, OUTSIDE = "loaded", "unpinned", "outside"
CODE = (".py", ".pyc", ".so", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".ptx", ".cubin", ".fatbin")
_FRAMEWORK = str(Path(__file__).resolve().parents[1])
_VERSION_MODULES = ("_version", "version", "__version__")  # A build writes these, and they hold no kernel.
_CACHES = ("CACHE", "TORCH_EXTENSIONS_DIR", "TMPDIR")
_NOT_BUILT_HERE = (
    "is compiled code that was not built from this revision. Build it when it is imported, "
    "or build and run each revision yourself and give the gate the two folders"
)
_redirector: "_ImportRedirector | None" = None


@dataclass(frozen=True)
class Pin:
    checkout: str  # these four paths are absolute, and free of links
    tree: str
    cwd: str
    log: str
    tracked: list[str]  # in the checkout
    held: dict[str, list[str]]  # module -> the files of this revision that may be it, likeliest first
    held_elsewhere: dict[str, list[str]]  # the same for the other revision
    roots: list[str]  # the folders whose modules are taken to be the repository's, whatever they hold


def keep_apart(specs: Sequence[Spec]) -> list[Spec]:
    """Give a process to each target that is not a file of the worktree, so the log shows what it loads."""
    return [
        spec if spec.file and not spec.file.is_absolute() else replace(spec, process=spec.target)
        for spec in specs
    ]


def install() -> None:
    global _redirector
    if path := os.environ.get(VARIABLE):
        _redirector = _ImportRedirector(Pin(**json.loads(Path(path).read_text())))
        _redirector.install()


def log_as(spec: Spec) -> None:
    """Log what is loaded from now on as this implementation's."""
    if _redirector:
        _redirector.argument = spec.argument
        if spec.file:
            _redirector.log_read(spec.file)


def check_libraries() -> None:
    """Log the shared libraries loaded from the checkout, which no hook of Python's sees."""
    if _redirector:
        _redirector.check_libraries()


def paths_used(event: str, arguments: tuple[Any, ...]) -> list[str]:
    """The files that an audit event opens, loads or may hand to a compiler."""
    if event in ("open", "ctypes.dlopen", "import"):
        words: Sequence[Any] = [arguments[event == "import"]]
    elif event == "subprocess.Popen" and isinstance(arguments[1], list | tuple):
        words = arguments[1]
    else:
        return []
    names = (os.fsdecode(word) for word in words if isinstance(word, str | bytes | os.PathLike))
    return [name for name in names if "\0" not in name]


def _under(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


class _ImportRedirector:
    def __init__(self, pin: Pin) -> None:
        self._pin, self._tracked, self.argument = pin, frozenset(pin.tracked), ""
        self._fd = os.open(pin.log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        self._logged: set[tuple[str, ...]] = set()
        self._originals: dict[str, str] = {}  # a package's folder in the worktree -> the one it stands for
        places = [sys.prefix, sys.base_prefix, *site.getsitepackages(), site.getusersitepackages()]
        places += [tempfile.gettempdir(), os.path.expanduser("~/.cache"), os.path.expanduser("~/.triton")]
        places += [value for key, value in os.environ.items() if any(word in key for word in _CACHES)]
        inside = (os.path.realpath(place) for place in places if os.path.isabs(place))
        self._exempt = [_FRAMEWORK, *(p for p in inside if _under(p, pin.checkout) and p != pin.checkout)]

    def install(self) -> None:
        # An entry that is no path may be an editable install's name for its own finder.
        entries = (os.path.abspath(entry) if os.path.exists(entry or ".") else entry for entry in sys.path)
        sys.path[:] = map(self._in_worktree, list(entries))
        for key, value in list(os.environ.items()):
            if key != VARIABLE and key != "PATH" and self._pin.checkout in value:
                os.environ[key] = os.pathsep.join(map(self._in_worktree, value.split(os.pathsep)))
        os.chdir(self._pin.cwd)
        for name, module in list(sys.modules.items()):
            file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
            if not file or "." in name or name == "__main__":
                continue
            real = os.path.realpath(file)
            plain = any(self._at_a_root(name, each) for each in self._pin.held.get(name, ()))
            if (plain or self._in_checkout(real)) and self._is_copy(name, real):
                self._log(UNPINNED, file, "was imported before the worktree could take its place")
        sys.meta_path.insert(0, self)
        sys.addaudithook(self._audit)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        finders = (
            each for each in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(each, "find_spec")
        )
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec is None:
            return self._missing(name, path)
        if not spec.has_location:
            return self._namespace(spec)
        origin = os.path.realpath(spec.origin or "")
        if _under(origin, self._pin.tree):
            self._log(LOADED, os.path.relpath(origin, self._pin.tree))
        elif self._is_copy(name, origin):
            return self._redirect(name, spec, origin)
        elif "." not in name and name not in sys.stdlib_module_names:
            self._log(OUTSIDE, origin, name)
        return spec

    def log_read(self, path: str | Path) -> None:
        """Log a file that is read, or handed to a compiler, outside the import system."""
        real = os.path.realpath(path)
        own = self._in_checkout(real)
        if not os.path.isfile(real) or os.path.basename(real).partition(".")[0] in _VERSION_MODULES:
            return
        if _under(real, self._pin.tree) and real.endswith(CODE):
            self._log(LOADED, os.path.relpath(real, self._pin.tree))
        elif own and (own in self._tracked or real.endswith(CODE)):
            self._log(UNPINNED, real, "was read from your checkout. Name it relative to the kernel's file")

    def check_libraries(self) -> None:
        with open("/proc/self/maps", errors="surrogateescape") as maps:
            paths = {line.split(maxsplit=5)[-1].rstrip("\n") for line in maps if self._pin.checkout in line}
        for path in paths:
            if ".so" in os.path.basename(path) and self._in_checkout(path):
                self._log(UNPINNED, path, _NOT_BUILT_HERE)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        for path in paths_used(event, arguments):
            self.log_read(path)

    def _in_checkout(self, real: str) -> str:
        """Return the path relative to the user's checkout, or "" if it lies elsewhere."""
        if not _under(real, self._pin.checkout) or any(
            _under(real, p) for p in (self._pin.tree, *self._exempt)
        ):
            return ""
        return os.path.relpath(real, self._pin.checkout)

    def _in_worktree(self, path: str) -> str:
        own = self._in_checkout(os.path.realpath(path)) if os.path.isabs(path) else ""
        pinned = os.path.normpath(os.path.join(self._pin.tree, own))
        return pinned if own and os.path.exists(pinned) else path

    def _is_copy(self, name: str, origin: str) -> bool:
        if _under(origin, _FRAMEWORK) or _under(origin, self._pin.tree):
            return False
        if self._in_checkout(origin):
            return True
        if name.partition(".")[0] in sys.stdlib_module_names and _under(origin, sysconfig.get_path("stdlib")):
            return False
        return any(self._matches(name, origin, held) for held in (self._pin.held, self._pin.held_elsewhere))

    def _at_a_root(self, name: str, file: str) -> bool:
        return str(Path(file).parents[name.count(".") + file.endswith("/__init__.py")]) in self._pin.roots

    def _matches(self, name: str, origin: str, held: dict[str, list[str]]) -> list[str]:
        """Return the files that may be this module. A folder must share file names too, unlike tests."""
        package = os.path.basename(origin).startswith("__init__.")
        matches = []
        for file in held.get(name, ()):
            if self._at_a_root(name, file):
                return [file]
            if package and file.endswith("/__init__.py"):
                theirs = {path.stem for path in Path(origin).parent.glob("*.py")} - {"__init__"}
                if 2 * sum(f"{name}.{stem}" in held for stem in theirs) >= len(theirs):
                    matches.append(file)
            elif not package and not file.endswith("/__init__.py"):
                matches.append(file)
        return matches

    def _redirect(self, name: str, spec: ModuleSpec, origin: str) -> ModuleSpec:
        own = self._in_checkout(origin)
        files = [os.path.join(self._pin.tree, file) for file in self._candidates(name, origin, own)]
        if not files:
            if own and own not in self._tracked:
                if name.rpartition(".")[2] in _VERSION_MODULES:
                    return spec
                self._log(UNPINNED, origin, _why_untracked(origin))
            raise ModuleNotFoundError(f"this revision has no module named {name!r}", name=name)
        if files[1:]:
            self._log(UNPINNED, origin, "may be a copy of any of several files here. Put one on PYTHONPATH")
        found = spec_from_file_location(name, files[0])
        assert found is not None
        for folder in found.submodule_search_locations or ():
            self._originals[folder] = os.path.dirname(origin)
        self._log(LOADED, os.path.relpath(files[0], self._pin.tree))
        return found

    def _candidates(self, name: str, origin: str, own: str) -> list[str]:
        """Return the worktree's files for a module, which may have become a package, or moved."""
        stem = own.removesuffix(".py").removesuffix("/__init__")
        for file in (f"{stem}/__init__.py", f"{stem}.py", own) if own else ():
            real = os.path.realpath(os.path.join(self._pin.tree, file))
            if _under(real, self._pin.tree) and os.path.isfile(real):
                return [file]
        return self._matches(name, origin, self._pin.held)

    def _namespace(self, spec: ModuleSpec) -> ModuleSpec:
        if spec.submodule_search_locations is not None:
            folders = list(spec.submodule_search_locations)
            if (moved := list(map(self._in_worktree, folders))) != folders:
                spec.submodule_search_locations = moved
        return spec

    def _missing(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        """Log a module that only the checkout has, as a kernel may quietly fall back without it."""
        found = PathFinder.find_spec(name, list(self._originals_of(sys.path if path is None else path)))
        if found is None or not found.has_location:
            return None
        origin = os.path.realpath(found.origin or "")
        own = self._in_checkout(origin)
        if own in self._tracked or name in self._pin.held_elsewhere:
            return None
        if name.rpartition(".")[2] in _VERSION_MODULES:
            return found
        if own or origin.endswith(tuple(EXTENSION_SUFFIXES)):
            self._log(UNPINNED, origin, _why_untracked(origin))
        return None

    def _originals_of(self, folders: Sequence[str]) -> Iterator[str]:
        for folder in folders:
            for ours, theirs in (*self._originals.items(), (self._pin.tree, self._pin.checkout)):
                if isinstance(folder, str) and _under(folder, ours):
                    yield theirs + folder.removeprefix(ours)

    def _log(self, kind: str, path: str, detail: str = "") -> None:
        """Append to the log at once, since the process may die in the next call."""
        if (entry := (kind, self.argument, path, detail)) not in self._logged:
            self._logged.add(entry)
            os.write(self._fd, json.dumps(entry).encode() + b"\n")


def _why_untracked(path: str) -> str:
    return _NOT_BUILT_HERE if path.endswith(".so") else "is needed, and is not committed. Commit it"
