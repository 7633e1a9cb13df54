"""Reads a run, and keeps only what a history needs of it, so that many runs fit in memory."""

import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from pathlib import Path

from ...errors import UsageError
from ...results.records import FAILING, ImplInfo, Result, Run
from ...results.store import read_folder
from ...results.summary import Summary
from .folders import Folder, LeftOut, find_runs, suite_names

WRONG = frozenset((*FAILING, "known"))
CONCLUSIVE = WRONG | {"pass"}


@dataclass(eq=False)
class Sample:
    """One implementation in one run."""

    number: int  # of the run, from 1
    started: datetime
    run: Run  # whose device and options apply to it
    info: ImplInfo
    statuses: dict[str, str] = field(default_factory=dict)  # by case, as are the next four
    failures: dict[str, Result] = field(default_factory=dict)  # known ones too, with the status that they had
    folders: dict[str, Path] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)  # RMS error of a pass
    exact_errors: dict[str, float] = field(default_factory=dict)  # from the exact reference, if stored
    sources: dict[str, str] = field(default_factory=dict)  # digests of the files that it loaded

    def add(self, result: Result, folder: Path) -> None:
        case = sys.intern(result.case)
        if case in self.failures:  # As in a merge, a pass never replaces a failure.
            return
        self.statuses[case], self.folders[case] = sys.intern(result.status), folder
        self.sources.update(result.sources)
        if result.status in WRONG:
            if result.status == "known":
                result.status = result.known_as if result.known_as in FAILING else "fail"
            result.output, result.error_map, result.metrics, result.differences = "", None, {}, {}
            self.failures[case] = result
        elif result.status == "pass":
            for key, errors in (("rms_error", self.errors), ("exact_rms_error", self.exact_errors)):
                if (error := result.metrics.get(key)) and 1e-100 < error < 1e100:
                    errors[case] = error

    @cached_property
    def counts(self) -> Counter[str]:
        return Counter(self.statuses.values())

    @property
    def failed(self) -> int:
        return sum(self.counts[status] for status in FAILING)

    @property
    def checked(self) -> int:
        return sum(self.counts[status] for status in CONCLUSIVE)

    @cached_property
    def commit(self) -> str:
        """Empty unless it is a hash, since it goes into commands."""
        commit = self.run.revision or self.info.commit
        return commit if re.fullmatch("[0-9a-f]{7,64}", commit) else ""

    @property
    def hardware(self) -> str:
        return self.run.environment.get("gpu", "the CPU")

    @cached_property
    def suites(self) -> tuple[str, ...]:
        return suite_names(self.run)

    @cached_property
    def environment(self) -> dict[str, str]:
        """All that may change an outcome, other than the source."""
        run, emulated = self.run, self.info.mode == "emulated"
        version = None if self.info.version == run.environment.get("torch") else self.info.version
        options = {
            "version": version,
            "mode": self.info.mode or "native",
            "--timeout": run.timeout and f"{run.timeout:g}",
            "--delay-seed": emulated and run.delay_seed,
            "--strict-hazards": emulated and run.strict_hazards and "on",
        }
        return run.environment | {key: str(value) for key, value in options.items() if value}


@dataclass
class DatedRun:
    """A run, or all the shards of one."""

    number: int
    started: datetime
    folders: list[Path]
    samples: list[Sample]
    unfinished: str  # what it lacks
    followed_by: list[Path] = field(default_factory=list)  # runs just after it that show nothing


def read_runs(paths: Sequence[Path]) -> tuple[list[DatedRun], LeftOut]:
    """Return the runs that checked something, oldest first, and the paths that were left out."""
    runs: list[DatedRun] = []
    left_out: LeftOut = {}
    for shards in find_runs(paths, left_out):
        run = _read(len(runs) + 1, shards, left_out)
        if any(sample.checked for sample in run.samples):
            runs.append(run)
        else:
            left_out |= dict.fromkeys(run.folders, "it checked nothing")
            if runs:
                runs[-1].followed_by.append(shards[0].path)
    return runs, dict(sorted(left_out.items()))


def _read(number: int, shards: list[Folder], left_out: LeftOut) -> DatedRun:
    started = shards[0].started
    samples: dict[str, Sample] = {}
    read: dict[Path, Run] = {}
    everything: list[Result] = []
    for _, path, _ in shards:
        try:
            run, results = read_folder(path)
        except UsageError as error:
            left_out[path] = str(error).removeprefix(f"{path}/")
            continue
        read[path] = run
        everything += results
        for info in run.impls:
            origin = replace(run.origin(info.name), cases=[], suite_cases=[], deselected=[])
            samples.setdefault(info.name, Sample(number, started, origin, info))
        for result in results:
            samples[result.impl].add(result, path)
    unfinished = "; ".join(_gaps(list(read.values()), everything, samples)) if read else ""
    return DatedRun(number, started, list(read), list(samples.values()), unfinished)


def _gaps(runs: list[Run], results: list[Result], samples: dict[str, Sample]) -> Iterator[str]:
    parts = [part for run in runs for part in run.parts or [run]]
    impls = [sample.info for sample in samples.values()]
    summary = Summary(replace(runs[0], impls=impls, parts=parts), results)
    if summary.gaps:
        yield f"{summary.gaps} missing"
    if any(part.cut_short for part in parts):
        yield "stopped before its time was up"
