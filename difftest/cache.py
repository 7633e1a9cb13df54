"""The disk cache of compiled kernels. Any number of processes may share it."""

import functools
import hashlib
import os
import tempfile
import time
import zipfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

Entry = dict[str, bytes]

LOG = "builds.log"  # a line for each real build: its entry, what that holds, who built it, and the seconds
builder = "on-demand"


class BeingBuilt(Exception):
    """Another process is building this entry."""


def folder() -> Path:
    """Return the cache's folder. It holds code that will run, so the fallback is private to this process."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    path = Path(os.environ.get("DIFFTEST_CACHE") or Path(home, "difftest"))
    with suppress(OSError):
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path if os.access(path, os.W_OK) else Path(_private_folder().name)


@functools.cache
def _private_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="difftest-cache-")


def key(*parts: str | bytes) -> str:
    digests = (hashlib.sha256(part.encode() if isinstance(part, str) else part).digest() for part in parts)
    return hashlib.sha256(b"".join(digests)).hexdigest()[:32]


def fetch(name: str, build: Callable[[], Entry], waits: bool = True) -> Entry:
    """Return the stored entry, or build it. While one process builds it, the others wait for it.

    Unless it `waits`, a builder gets BeingBuilt instead.
    """
    path = folder() / f"{name}.zip"
    if (entry := _read(path)) is not None:
        return entry
    from filelock import FileLock, Timeout  # It is slow to import, and only a build needs it.

    lock_path = path.with_suffix(".lock")
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(lock_path, timeout=-1 if waits or builder != "ahead" else 0))
        except Timeout:
            raise BeingBuilt from None
        except (OSError, NotImplementedError):  # With no locks, it is only built twice.
            pass
        if (entry := _read(path)) is None:
            started = time.monotonic()
            entry = build()
            with suppress(OSError):  # A full disk costs only time.
                with path.with_name(LOG).open("a") as log:
                    log.write(f"{name} {'+'.join(entry)} {builder} {time.monotonic() - started:.2f}\n")
                _write(path, entry)
        lock_path.unlink(missing_ok=True)
    return entry


def mark(name: str) -> None:
    with suppress(OSError):
        (folder() / f"{name}.done").touch()


def is_marked(name: str) -> bool:
    return (folder() / f"{name}.done").exists()


def keep_text(name: str, text: str) -> Path:
    """Store a file for people to read. Its name must depend on its content."""
    path = folder() / name
    if not path.exists():
        with suppress(OSError):
            path.write_text(text)
    return path


def _read(path: Path) -> Entry | None:
    """Return the entry, or None if it is missing or fails its checksums."""
    try:
        with zipfile.ZipFile(path) as archive:
            return {name: archive.read(name) for name in archive.namelist()}
    except Exception:
        return None


def _write(path: Path, entry: Entry) -> None:
    with (
        tempfile.NamedTemporaryFile(dir=path.parent, suffix=".part", delete=False) as file,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive,
    ):
        for name, data in entry.items():
            archive.writestr(name, data)
    Path(file.name).replace(path)
