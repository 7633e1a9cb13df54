"""What a worker on another machine needs besides the plan: the user's kernels, and captured tensors."""

import os
import re
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from importlib.machinery import PathFinder
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from .. import cache
from ..adapter.registry import Spec, import_root
from ..adapter.sources import fingerprint, in_site_packages, known_failure_files, source_files
from ..errors import UsageError
from ..spec import captures

_CHUNK_BYTES = 2**22
_OWN_CODE = (".py", ".cu", ".cuh", ".h")


def pack(specs: Sequence[Spec]) -> dict[str, Any]:
    """For each kernel that this machine has: its import root, its file from there, and its sources."""
    found = {spec.target: file for spec in specs if not spec.built_in and (file := _locate(spec))}
    kernels = {
        target: (str(root := import_root(file)), str(file.relative_to(root)), _sources(file))
        for target, file in found.items()
    }
    return {"difftest": _own_digest(), "kernels": kernels}


def unpack(kernel_files: dict[str, Any], specs: Sequence[Spec], stack: ExitStack) -> list[Spec]:
    """The specs for this machine. Its own copy of a kernel is used if there is one, and must be the same."""
    if kernel_files["difftest"] != _own_digest():
        raise UsageError("its difftest is not the controller's. Install the same one on both.")
    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="difftest-kernels-")))
    targets = {}
    for spec in specs:
        if spec.target not in kernel_files["kernels"]:
            continue
        root, main, sources = kernel_files["kernels"][spec.target]
        if file := _locate(spec):
            _compare(spec, file, sources)
        elif not in_site_packages(root):  # An installed package is more than its Python files.
            folder = scratch / cache.key(root)
            for name, data in sources.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(data)
            targets[spec.target] = f"{folder / main}:{spec.target.rpartition(':')[2]}"
    return [replace(spec, target=targets.get(spec.target, spec.target)) for spec in specs]


def _compare(spec: Spec, file: Path, sources: dict[str, bytes]) -> None:
    own = _sources(file)
    if differing := sorted({name for name, _ in own.items() ^ sources.items()}):
        raise UsageError(
            f"--impl {spec.argument}: {', '.join(differing[:4])} in {import_root(file)} differs from the "
            "controller's. Update that copy, or remove it, and the controller will send its own."
        )


def _locate(spec: Spec) -> Path | None:
    """The file that a worker would load. Nothing is imported."""
    if spec.file:
        return spec.file.resolve() if spec.file.is_file() else None
    top, *rest = spec.target.rpartition(":")[0].split(".")
    with suppress(ImportError, ValueError):
        found = PathFinder.find_spec(top, [os.getcwd(), *sys.path]) or find_spec(top)
        for name in rest:
            found = found and PathFinder.find_spec(name, list(found.submodule_search_locations or ()))
        if found and found.origin and found.origin.endswith(".py"):
            return Path(found.origin).resolve()
    return None


def _sources(file: Path) -> dict[str, bytes]:
    """The file, its packages, and what their import statements name nearby."""
    root, found = import_root(file), set[Path]()
    unread = {file}
    while unread:
        new = {Path(path) for path in source_files(Path, unread.pop(), ())} - found
        found |= (new := {path for path in new if path.is_relative_to(root)})
        packages = (
            root / folder / "__init__.py" for path in new for folder in path.relative_to(root).parents
        )
        unread |= {path for path in packages if path.is_file() and path.parent != root} - found
    found |= {path for each in found for path in known_failure_files(each) if path.is_relative_to(root)}
    return {str(path.relative_to(root)): path.read_bytes() for path in found}


def _own_digest() -> str:
    """Two commits of one version may judge differently."""
    folders = (Path(str(files(package))).resolve() for package in ("difftest", "difftest.impls"))
    return fingerprint({str(p) for folder in folders for p in folder.rglob("*") if p.suffix in _OWN_CODE})


def serve_captures(channel: Any) -> None:
    """Answer each request with a piece of a file, or with nothing at its end."""

    def answer(request: tuple[str, int]) -> None:
        (digest, offset), piece = request, b""
        with suppress(UsageError, OSError):
            if re.fullmatch("[0-9a-f]{16}", digest):
                with captures.find(digest).open("rb") as file:
                    piece = os.pread(file.fileno(), _CHUNK_BYTES, offset)
        channel.send(piece)

    channel.setcallback(answer)


def fetch_capture(channel: Any, digest: str) -> None:
    """Into this machine's cache, unless it is there. If that fails, the case says that it is missing."""
    with suppress(UsageError):
        captures.find(digest)
        return
    with suppress(OSError), tempfile.TemporaryDirectory(dir=cache.folder()) as scratch:
        path = Path(scratch, f"{digest}{captures.SUFFIX}")
        with path.open("wb") as file:
            channel.send((digest, 0))
            while file.write(channel.receive()):
                channel.send((digest, file.tell()))
        if path.stat().st_size:
            path.replace(cache.folder() / path.name)
