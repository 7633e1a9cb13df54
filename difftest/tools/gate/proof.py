"""What a revision's workers are pinned to, and what their log proves."""

import json
import os
import re
import tomllib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from importlib import metadata
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path, PurePath
from urllib.parse import unquote, urlparse

from ...adapter import variants
from ...adapter.pin import LOADED, OUTSIDE, UNPINNED, Pin
from ...adapter.registry import EMULATED_SUFFIX, split_alias
from ...results.records import Run
from .git import Repository, Worktree

_ROOTS = (".", "src", "python", "lib")
_COMPILED_SOURCES = (".c", ".cc", ".cpp", ".cu", ".pyx")
# Kernel repositories vendor these, and use the installed ones.
_TOOLCHAIN = ("torch", "triton", "cutlass", "cuda", "numpy")


def make_pin(repository: Repository, tree: Worktree, elsewhere: Sequence[str], log: Path) -> Pin:
    """`elsewhere` lists the files of the revision that this one is compared with."""
    inside = repository.cwd.relative_to(repository.root)
    roots = list(dict.fromkeys(str(folder / root) for folder in (inside, PurePath()) for root in _ROOTS))
    return Pin(
        checkout=str(repository.root),
        tree=str(tree.root),
        cwd=str(tree.root / inside),
        log=str(log),
        tracked=repository.tracked,
        held=_modules(tree.files, roots),
        held_elsewhere=_modules(elsewhere, roots),
        roots=roots,
    )


def _modules(files: Sequence[str], roots: list[str]) -> dict[str, list[str]]:
    """Every name under which one of these files could be imported."""
    packages = {str(PurePath(file).parent) for file in files if PurePath(file).name == "__init__.py"}
    found: dict[str, list[tuple[int, str]]] = defaultdict(list)
    for file in files:
        if not file.endswith(".py"):
            continue
        parts = file.removesuffix(".py").removesuffix("/__init__").split("/")
        for start in range(len(parts)):
            folder = "/".join(parts[:start]) or "."
            if folder in roots:
                found[".".join(parts[start:])].append((roots.index(folder), file))
            elif folder not in packages and parts[start] not in _TOOLCHAIN:
                found[".".join(parts[start:])].append((len(roots), file))
    return {name: [file for _, file in sorted(ranked)] for name, ranked in found.items()}


def attest(run: Run, pin: Pin, side: str) -> None:
    """Record in the run what each implementation loaded, and any reason to doubt that it was tested."""
    log = Path(pin.log)
    entries = {tuple(json.loads(line)) for line in log.read_text().splitlines()} if log.exists() else set()
    doubts = [f"{path} {detail}" for kind, _, path, detail in entries if kind == UNPINNED]
    doubts += _installed_builds(pin, {(detail, path) for kind, _, path, detail in entries if kind == OUTSIDE})
    run.doubts = [
        f"The {side} cannot be shown to run its own source: {text}." for text in sorted(set(doubts))
    ]
    loaded: dict[str, set[str]] = defaultdict(set)
    for kind, argument, path, _ in entries:
        if kind == LOADED:
            loaded[_target(argument)].add(path)
    for info in run.impls:
        info.sources = sorted(loaded[_target(info.argument)])
        if not (info.sources or info.unavailable or doubts):
            run.doubts.append(
                f"In the {side}, {info.name} loads nothing from this repository, so no revision of it was "
                "tested. Name a kernel that the repository holds."
            )


def _target(argument: str) -> str:
    """Aliases and variants of one adapter share its imports."""
    return variants.split(split_alias(argument.removesuffix(EMULATED_SUFFIX), lambda _: False)[1])[0]


def _installed_builds(pin: Pin, modules: set[tuple[str, str]]) -> Iterator[str]:
    """Those of these modules that were installed from this repository, and have no source to stand in."""
    sources = {PurePath(file).stem for file in pin.tracked if file.endswith(_COMPILED_SOURCES)}
    packages = {
        name
        for name in pin.held
        for root in pin.roots
        if str(PurePath(root, name, "__init__.py")) in pin.held[name]
    }
    for name, path in modules:
        extension = path.endswith(tuple(EXTENSION_SUFFIXES))
        ours = extension and (name in sources or not packages.isdisjoint(_siblings(name)))
        if ours or name in _own_names(pin.checkout, pin.tree):
            yield (
                f"{path} is an installed build of this repository. Uninstall it, or build and run each "
                "revision yourself and give the gate the two folders"
            )


@cache
def _siblings(name: str) -> set[str]:
    """The top-level modules of the distributions that provide this one."""
    return {each for names in map(_top_level, metadata.distributions()) if name in names for each in names}


def _top_level(distribution: metadata.Distribution) -> set[str]:
    lines = (distribution.read_text("RECORD") or "").splitlines()
    names = {re.split("[/.,]", line, maxsplit=1)[0] for line in lines}
    return names | set((distribution.read_text("top_level.txt") or "").split())


@cache
def _own_names(checkout: str, tree: str) -> set[str]:
    """The top-level modules of what was installed from the checkout, or under its project's name."""
    found = []
    with suppress(OSError, ValueError, KeyError, TypeError, metadata.PackageNotFoundError):
        project = tomllib.loads(Path(tree, "pyproject.toml").read_text())["project"]
        found.append(metadata.distribution(str(project["name"])))
    for distribution in metadata.distributions():
        with suppress(ValueError, KeyError):
            url = urlparse(json.loads(distribution.read_text("direct_url.json") or "")["url"])
            source = Path(os.path.realpath(unquote(url.path)))
            if url.scheme == "file" and source.is_relative_to(checkout) and source.is_dir():
                found.append(distribution)
    return {name for distribution in found for name in _top_level(distribution)}
