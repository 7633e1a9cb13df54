"""`difftest.capture`. torch is imported only when it is used."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def capture(folder: str | os.PathLike[str] = "captures", *, limit: int = 64) -> Iterator[Callable[..., None]]:
    """Record up to `limit` attention calls, for `difftest run FOLDER/suite.toml` to replay.

    Calls of torch's scaled_dot_product_attention in this thread are recorded by themselves. For another
    kernel, call what this yields: `record(q, k, v, scale=..., causal=...)`, in the one convention.
    Raises RuntimeError if nothing was recorded, and warns of calls that were left out.
    """
    from .recorder import SUITE, Recorder
    from .sdpa import Listener

    if type(limit) is not int or limit < 1:
        raise ValueError(f"limit must be a whole number of 1 or more, not {limit!r}")
    if (suite := Path(folder, SUITE)).exists():
        raise FileExistsError(f"{suite} holds an earlier capture. Name another folder.")
    record = Recorder(Path(folder).absolute(), limit)
    with Listener(record):
        yield record
    skipped = "; ".join(f"{count} because {why}" for why, count in record.skipped.items())
    if not record.calls:
        advice = "Make the model use scaled_dot_product_attention, or call the function that capture yields."
        raise RuntimeError(
            f"no attention call was recorded. {f'Left out: {skipped}.' if skipped else advice}"
        )
    if skipped:
        warnings.warn(f"difftest.capture left calls out: {skipped}", stacklevel=3)
