"""Which source files make up an implementation, so that an edit to any of them is noticed."""

import ast
import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from .registry import import_root

_FRAMEWORK = f"{Path(__file__).resolve().parents[1]}/"
_INSTALLED = (*(sysconfig.get_path(key) for key in ("stdlib", "purelib", "platlib")), _FRAMEWORK)


def source_files(function: Callable[..., Any], file: Path | None, new_modules: Iterable[str]) -> list[str]:
    """The function's file, what loading it imported outside installed packages, and its lazy imports."""
    modules = (sys.modules[name] for name in new_modules)
    paths = {vars(module).get("__file__") for module in modules if inspect.ismodule(module)}
    found = {Path(path) for path in paths if path and _is_own(path)}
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


def _is_own(path: str) -> bool:
    return not path.startswith(_INSTALLED) and "-packages/" not in path


def _imported_by(file: Path) -> Iterator[Path]:
    """The files near this one that its import statements name, wherever they stand."""
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError):
        return
    for node in nodes:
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
