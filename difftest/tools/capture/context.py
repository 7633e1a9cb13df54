"""`difftest.capture`. torch is imported only when it is used."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ...spec import values
from ...spec.files import file_mode


@contextmanager
def capture(folder: str | os.PathLike[str] = "captures", *, limit: int = 64) -> Iterator[Callable[..., None]]:
    """Record up to `limit` attention calls, for `difftest run FOLDER/suite.toml` to replay.

    Calls of torch's scaled_dot_product_attention in this thread are recorded by themselves. For another
    kernel, call what this yields: `record(q, k, v, scale=..., causal=...)`, with an adapter's keywords.
    Raises ValueError if the folder cannot be written, and RuntimeError if nothing was recorded. Warns of
    calls that were left out.
    """
    from .recorder import SUITE, Recorder
    from .sdpa import SdpaInterceptor

    limit = values.positive("limit", limit)
    if not isinstance(folder, str | os.PathLike):
        raise values.invalid("folder", folder, "a path")
    if file_mode(suite := Path(folder, SUITE)):
        raise FileExistsError(f"{suite} holds an earlier capture. Name another folder.")
    record = Recorder(Path(folder).absolute(), limit)
    with SdpaInterceptor(record):
        yield record
    skipped = "; ".join(f"{count} because {why}" for why, count in record.skipped.items())
    if not record.calls:
        advice = "Make the model use scaled_dot_product_attention, or call the function that capture yields."
        raise RuntimeError(
            f"no attention call was recorded. {f'Left out: {skipped}.' if skipped else advice}"
        )
    if skipped:
        warnings.warn(f"difftest.capture left calls out: {skipped}", stacklevel=3)
