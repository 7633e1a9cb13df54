"""Sorts the paths that were given into runs, oldest first, and says why any path is left out."""

import filecmp
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from ...errors import UsageError
from ...results.records import Run
from ...results.store import RESULTS, RUN, read_run

ONE_NIGHT = timedelta(hours=12)  # Runs that start within this time may be pieces of one sweep.

LeftOut = dict[Path, str]  # with the reason


class Folder(NamedTuple):
    started: datetime
    path: Path
    run: Run


def find_runs(paths: Sequence[Path], left_out: LeftOut) -> list[list[Folder]]:
    """Return the folders of each run: one, or one for each of its shards."""
    folders = []
    for path in {os.path.realpath(each): each for each in _expand(paths)}.values():
        try:
            folders.append(_open(path))
        except UsageError as error:
            left_out[path] = str(error).removeprefix(f"{path}/")
    folders = sorted(_with_bases_first(folders), key=lambda folder: folder[:2])
    return _join_shards(_without_overlap(_without_copies(folders, left_out), left_out))


def _with_bases_first(folders: list[Folder]) -> Iterator[Folder]:
    """A gate runs its head first, but its base is the earlier commit."""
    heads = {path.parent: started for started, path, run in folders if path.name == "head" and run.revision}
    for folder in folders:
        head = heads.get(folder.path.parent) if folder.path.name == "base" else None
        yield folder._replace(started=min(folder.started, head)) if head else folder


def _expand(paths: Iterable[Path]) -> Iterator[Path]:
    """A folder that holds runs stands for all that it holds."""
    for path in paths:
        if not os.path.lexists(path):
            raise UsageError(f"{path} does not exist. Name the folders of stored runs, as in reports/*.")
        inside = []
        if not (_is_run(path) or _is_gate(path)):
            with suppress(OSError):
                inside = sorted(path.iterdir())
        yield from inside if any(map(_is_run, inside)) else [path]


def _is_run(path: Path) -> bool:
    return os.path.exists(path / RUN)


def _is_gate(path: Path) -> bool:
    return os.path.exists(path / "gate.md") or (_is_run(path / "base") and _is_run(path / "head"))


def _open(path: Path) -> Folder:
    """Raises UsageError with the reason to leave it out."""
    if not os.path.isdir(path):
        raise UsageError("not a folder")
    if not _is_run(path):
        raise UsageError("a gate" if _is_gate(path) else f"no {RUN}")
    run = read_run(path)
    if run.compile_only:
        raise UsageError("compiled only")
    if any(part.doubts for part in (run, *run.parts)):
        raise UsageError("a side of a gate that may not have run its own source")
    try:
        started = datetime.fromisoformat(run.started)
        return Folder(started.replace(tzinfo=started.tzinfo or UTC).astimezone(UTC), path, run)
    except (ValueError, OverflowError):
        raise UsageError(f"`started` in its {RUN} is not a time") from None


def _identity(run: Run) -> tuple[object, ...]:
    """What is the same in a run and in its entry among the `parts` of a merge."""
    return run.started, run.shard, run.seed, suite_names(run), _setup(run)


def _setup(run: Run) -> tuple[object, ...]:
    """What the shards of one run have in common. Their machines may have different CPUs or GPU names."""
    sources = tuple((info.argument, info.version, info.fingerprint, info.commit) for info in run.impls)
    return run.shard_of, run.device, run.capability, run.environment.get("torch"), sources


def _without_copies(folders: list[Folder], left_out: LeftOut) -> list[Folder]:
    kept: list[Folder] = []
    for folder in folders:
        twins = (each.path for each in kept if each.started == folder.started and each.run == folder.run)
        if original := next((path for path in twins if _same_results(path, folder.path)), None):
            left_out[folder.path] = f"a copy of {original}"
        else:
            kept.append(folder)
    return kept


def _same_results(first: Path, second: Path) -> bool:
    try:
        return filecmp.cmp(first / RESULTS, second / RESULTS, shallow=False)
    except OSError:
        return False


def _without_overlap(folders: list[Folder], left_out: LeftOut) -> list[Folder]:
    """No run counts twice. A merge is used only if some of its runs are not given."""
    plain = {_identity(folder.run) for folder in folders if not folder.run.parts}
    merged: dict[tuple[object, ...], Path] = {}
    for _, path, run in sorted(folders, key=lambda folder: -len(folder.run.parts)):
        parts = set(map(_identity, run.parts))
        if parts and parts <= plain | merged.keys():
            left_out[path] = "a merge of runs that are also given"
        elif parts:
            merged |= dict.fromkeys(parts, path)
        elif merge := merged.get(_identity(run)):
            left_out[path] = f"part of the merge {merge}"
    return [folder for folder in folders if folder.path not in left_out]


def _join_shards(folders: list[Folder]) -> list[list[Folder]]:
    runs: list[list[Folder]] = []
    latest: dict[tuple[object, ...], list[Folder]] = {}
    for folder in folders:
        run = folder.run
        key = _setup(run), (run.shard or "").partition("/")[2], suite_names(run)
        shards = latest.get(key) if run.shard else None
        if (
            shards
            and folder.started - shards[0].started < ONE_NIGHT
            and all(each.run.shard != run.shard for each in shards)
        ):
            shards.append(folder)
        else:
            runs.append([folder])
            latest[key] = runs[-1]
    return runs


def suite_names(run: Run) -> tuple[str, ...]:
    """Without their folders, which differ between machines."""
    return tuple(sorted(Path(suite).stem for suite in run.suites))
