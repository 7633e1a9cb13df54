"""Follows each implementation through the runs, and says what changed between two of them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from .folders import ONE_NIGHT
from .runs import DatedRun, Sample


class Change(NamedTuple):
    """What differs between two runs of one implementation."""

    edited: bool  # a file that it loaded differs, or the runs do not tell
    commit: bool
    environment: list[str]  # such as "torch 2.9.0 → 2.10.0"

    @property
    def nothing(self) -> bool:
        return not any(self)


def compare(old: Sample, new: Sample) -> Change:
    commits = bool(old.commit and new.commit)
    one_clean_commit = commits and old.commit == new.commit and not (old.info.dirty or new.info.dirty)
    edited = (
        _source(old) != _source(new)
        or not (old.info.fingerprint or one_clean_commit)
        or any(new.sources.get(name, digest) != digest for name, digest in old.sources.items())
    )
    before, after = old.environment, new.environment
    environment = [
        f"{key} {before.get(key, 'none')} → {after.get(key, 'none')}"
        for key in after | before
        if before.get(key) != after.get(key)
    ]
    # Releases with other checks may share a version number. The first stored no exact errors.
    if old.errors and new.exact_errors and not old.exact_errors and not environment:
        environment.append("difftest's first release → a later one")
    return Change(edited, commits and old.commit != new.commit, environment)


def _source(sample: Sample) -> tuple[str, str]:
    """One file may hold several functions, which one name stands for in turn."""
    return sample.info.fingerprint, sample.info.argument.rpartition(":")[2]


@dataclass(eq=False)
class Series:
    """One implementation in the runs that have it, oldest first."""

    label: str
    samples: list[Sample]
    latest: list[Sample]  # those that say how it does now; none if it is no longer run

    def __post_init__(self) -> None:
        self._changes: dict[tuple[int, int], Change] = {}

    def change(self, old: Sample, new: Sample) -> Change:
        if (key := (old.number, new.number)) not in self._changes:
            self._changes[key] = compare(old, new)
        return self._changes[key]

    @cached_property
    def by_number(self) -> dict[int, Sample]:
        return {sample.number: sample for sample in self.samples}


def follow(runs: Sequence[DatedRun]) -> list[Series]:
    """Return a series for each implementation, or for each of its GPU models if its runs alternate.

    Otherwise a case that fails on only one of two GPUs would look flaky.
    """
    by_name: dict[str, list[Sample]] = defaultdict(list)
    for run in runs:
        for sample in run.samples:
            by_name[sample.info.name].append(sample)
    found = []
    for samples in by_name.values():
        visits = [name for name, _ in groupby(sample.hardware for sample in samples if sample.checked)]
        parts = {"": samples}
        if len(visits) > len(set(visits)):
            parts = {f" on {name}": [each for each in samples if each.hardware == name] for name in visits}
        for suffix, part in parts.items() if visits else ():
            label = next(each.info.label for each in reversed(part) if each.checked)
            found.append(Series(label + suffix, part, _latest(part, runs[-1])))
    return found


def _latest(samples: list[Sample], last: DatedRun) -> list[Sample]:
    """The samples of the last night, without those that a later run repeats.

    So a replay of one case, or a second suite, does not turn a sweep's new failures into old ones.
    """
    kept: list[Sample] = []
    seen: list[Sample] = []
    for sample in reversed(samples):
        if last.started - sample.started >= ONE_NIGHT:
            break
        if not any(_repeats(later, sample) for later in seen):
            kept.append(sample)
        seen.append(sample)
    return kept[::-1]


def _repeats(later: Sample, earlier: Sample) -> bool:
    shared = len(later.statuses.keys() & earlier.statuses.keys())
    return 2 * shared > len(earlier.statuses) or (bool(later.suites) and later.suites == earlier.suites)
