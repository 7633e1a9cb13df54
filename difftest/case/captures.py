"""Finding the file of a captured call. Its name is a digest of its tensors, so any copy will do."""

from contextlib import suppress
from pathlib import Path

from ..cute import cache
from ..errors import UsageError

SUFFIX = ".safetensors"


def _link(digest: str) -> Path:
    return cache.folder() / f"{digest}{SUFFIX}"


def remember(digest: str, folder: Path) -> None:
    """Link to the file beside a suite, so that workers and later commands can find it by a case's id."""
    file, link = (folder / f"{digest}{SUFFIX}").resolve(), _link(digest)
    if file.is_file() and link.resolve() != file:
        link.unlink(missing_ok=True)
        with suppress(FileExistsError):
            link.symlink_to(file)


def find(digest: str) -> Path:
    if not (file := _link(digest).resolve()).is_file():
        raise UsageError(
            f"{digest}{SUFFIX} was not found. Keep it beside the suite that names it, and run "
            "`difftest cases SUITE.toml` once on this machine."
        )
    return file
