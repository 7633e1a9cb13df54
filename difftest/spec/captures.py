"""Finding the file of a captured call. Its name is a digest of its tensors, so any copy will do."""

import os
from contextlib import suppress
from pathlib import Path

from .. import cache
from ..errors import UsageError, WriteError, explain

SUFFIX = ".safetensors"


def _link(digest: str) -> Path:
    return cache.folder() / f"{digest}{SUFFIX}"


def remember(digest: str, folder: Path) -> None:
    """Link to the file beside a suite, so that workers and later commands can find it by a case's id."""
    if not (digest.isalnum() and os.path.isfile(file := folder / f"{digest}{SUFFIX}")):
        return
    if os.path.realpath(link := _link(digest)) != str(file := file.resolve()):
        try:
            link.unlink(missing_ok=True)
            with suppress(FileExistsError):
                link.symlink_to(file)
        except OSError as error:
            raise WriteError(f"{link} cannot be written: {explain(error)}") from None


def find(digest: str) -> Path:
    if not os.path.isfile(link := _link(digest)):
        raise UsageError(
            f"{digest}{SUFFIX} was not found. Keep it beside the suite that names it, and run "
            "`difftest cases SUITE.toml` once on this machine."
        )
    return link.resolve()
