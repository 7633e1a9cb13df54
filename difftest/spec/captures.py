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


def lengths(digest: str, batch: int, longest: tuple[int, int]) -> list[tuple[int, int]]:
    """Return the queries and keys of each captured sequence, up to `longest`.

    A report may be read where the file is not, so all then have the longest. Running such a case is an error.
    """
    from safetensors import SafetensorError, safe_open

    stored = []
    with suppress(UsageError, OSError, SafetensorError), safe_open(find(digest), "numpy") as file:
        stored = file.get_tensor("lengths").tolist()[:batch]
    found = [(min(queries, longest[0]), min(keys, longest[1])) for queries, keys in stored]
    return found + [longest] * (batch - len(found))
