"""Suite files: TOML in, cases out."""

import itertools
import math
import stat
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ..errors import UsageError, shown, suggest
from . import captures, sampling
from .auto import AUTO
from .axes import READERS, Axis, read_axes, to_fields, with_defaults
from .case import Case, check_details
from .draws import Source, captures_of
from .files import at, check_keys, file_mode, listed, read_toml, shipped

MAX_CASES = 1_000_000
MAX_PAIRS = 100_000
MAX_NESTING = 256
MAX_INCLUDED = 5_000_000  # cases, counted at every include that brings them
LEDGER_FILE = "known.toml"
_SETTINGS = ("name", "mode", "count", "mode_seed")
_MODES = ("grid", "pairwise", "sample")


@dataclass(frozen=True)
class Suite:
    path: Path
    description: str
    sweeps: list[tuple[str, list[Case]]]
    variants: list[str]  # of implementations; an include does not bring its own
    sources: list[Source]  # what `--for` draws from, with those of includes

    @cached_property
    def cases(self) -> list[Case]:
        return list(dict.fromkeys(case for _, cases in self.sweeps for case in cases))


def shipped_suites() -> list[str]:
    return sorted(path.stem for path in shipped("").glob("*.toml") if path.name != LEDGER_FILE)


def load_suite(name: str, folder: Path = Path()) -> Suite:
    """A shipped suite by name, or a file by its path from `folder`."""
    return _Loader().load(_find(name, folder), ())


class _Loader:
    """Reads each file once, however often it is included, and applies the limits to all of them together."""

    def __init__(self) -> None:
        self._loaded: dict[tuple[Path, Path], Suite] = {}
        self._made = self._included = 0

    def load(self, path: Path, parents: tuple[Path, ...]) -> Suite:
        # Includes are relative to the folder of a link, and not to that of its target.
        file, folder = path.resolve(), path.parent.resolve()
        with at(path):
            if file in parents:
                raise UsageError("includes itself. Remove the include.")
            if (file, folder) in self._loaded:
                return self._loaded[file, folder]
            if len(parents) > MAX_NESTING:
                raise UsageError(f"includes are nested more than {MAX_NESTING} deep. List them in one file.")
            table = read_toml(path)
            check_keys(table, ("description", "include", "cases", "variants", "defaults", "sweep"))
            names = dict.fromkeys(listed("include", table.get("include", []), str))
            paths = {name: _find(name, path.parent) for name in names}
        included = {}
        # An error names the outermost file and its own, and not the hundreds that may lie between.
        with nullcontext() if parents else at(path):
            for name, other in paths.items():
                included[name] = suite = self.load(other, (*parents, file))
                self._included += max(len(suite.cases), len(suite.sources))
                if self._included > MAX_INCLUDED:
                    raise UsageError(
                        f"its includes bring more than {MAX_INCLUDED:,} cases, counting repeats. "
                        "Include each file once."
                    )
        with at(path):
            self._loaded[file, folder] = suite = self._build(path, table, included)
        return suite

    def _build(self, path: Path, table: dict[str, Any], included: dict[str, Suite]) -> Suite:
        sweeps = [(f"include {name}", suite.cases) for name, suite in included.items()]
        own: list[Source] = []
        if case_ids := listed("cases", table.get("cases", []), str):
            self._made += len(case_ids)
            if self._made > MAX_CASES:
                raise UsageError(f"has more than the {MAX_CASES:,} cases that a suite may hold. Split it.")
            sweeps.append(("cases", [Case.parse(case_id) for case_id in case_ids]))
            own += sweeps[-1][1]
        defaults = _read_defaults(table.get("defaults", {}))
        for number, sweep in enumerate(listed("sweep", table.get("sweep", []), dict), 1):
            with at(f"sweep {number}" + (f" ({sweep['name']})" if "name" in sweep else "")):
                cases = _expand(sweep, defaults, MAX_CASES - self._made)
                self._made += len(cases)
                sweeps.append((str(sweep.get("name", f"sweep {number}")), cases))
                own.append(_axes(sweep, defaults))
        if not sweeps:
            raise UsageError("holds no cases. Add a [[sweep]] table, or a list of ids as `cases`.")
        inherited = {id(source): source for suite in included.values() for source in suite.sources}
        sources = [*inherited.values(), *own]
        for digest in captures_of(sources):
            captures.remember(digest, path.parent)
        variants = listed("variants", table.get("variants", []), str)
        return Suite(path, str(table.get("description", "")), sweeps, variants, sources)


def _find(name: str, folder: Path) -> Path:
    if name == AUTO:
        raise UsageError(
            f"{AUTO} depends on the kernel, so only run, pytest, gate, cases and audit can name it."
        )
    if name in shipped_suites():
        return shipped(f"{name}.toml")
    if stat.S_ISREG(mode := file_mode(folder / name)):
        return folder / name
    if name.lower().endswith(".toml") or "/" in name:
        why = (
            "is a folder, pipe or device. Name a suite file" if mode else "no such suite file. Check the path"
        )
        raise UsageError(f"{folder / name}: {why}.")
    raise UsageError(f"no suite is named {shown(name)}. {suggest(name, [*shipped_suites(), AUTO])}")


def _read_defaults(table: Any) -> list[Axis]:
    with at("[defaults]"):
        if not isinstance(table, dict):
            raise UsageError("must be one table. Write it with single brackets.")
        check_keys(table, [*READERS, "linked"])
        return read_axes(table)


def _axes(sweep: dict[str, Any], defaults: list[Axis]) -> list[Axis]:
    check_keys(sweep, [*READERS, "linked", *_SETTINGS])
    return with_defaults(read_axes({k: v for k, v in sweep.items() if k not in _SETTINGS}), defaults)


def _expand(sweep: dict[str, Any], defaults: list[Axis], room: int) -> list[Case]:
    axes = _axes(sweep, defaults)
    cases = []
    for row in _rows(sweep, [len(axis) for axis in axes], room):
        choice = {key: value for axis, i in zip(axes, row, strict=True) for key, value in axis[i].items()}
        try:
            cases.append(Case(**to_fields(choice)))
        except UsageError as error:
            varied = {key for axis in axes if len(axis) > 1 for option in axis for key in option}
            words = ", ".join(f"{key} = {shown(value)}" for key, value in choice.items() if key in varied)
            raise UsageError(f"{error} It arises with {words}." if words else str(error)) from None
    check_details((key for axis in _axes(sweep, []) for option in axis for key in option), cases)
    return list(dict.fromkeys(cases))


def _rows(sweep: dict[str, Any], sizes: list[int], room: int) -> Iterable[sampling.Row]:
    mode, count, seed = str(sweep.get("mode", "grid")).lower(), sweep.get("count"), sweep.get("mode_seed", 0)
    if mode not in _MODES:
        raise UsageError(f"mode = {shown(mode)} is unknown. {suggest(mode, _MODES)}")
    if type(seed) is not int:
        raise UsageError(f"mode_seed = {shown(seed)} is not valid. Use a whole number.")
    if mode != "sample" and count is not None:
        raise UsageError('count belongs to mode = "sample". Set that mode, or remove count.')
    if mode == "pairwise":
        pairs = sum(a * b for a, b in itertools.combinations([size for size in sizes if size > 1], 2))
        if pairs > MAX_PAIRS:
            raise UsageError(f'has {pairs:,} pairs, and the limit is {MAX_PAIRS:,}. Use mode = "sample".')
    rows = list(sampling.pairwise(sizes, seed)) if mode == "pairwise" else []
    total = len(rows) or math.prod(sizes)
    if mode == "sample":
        if type(count) is not int or count < 1:
            raise UsageError('mode = "sample" needs count, a whole number of 1 or more.')
        total = min(total, count)
    if total > room:
        raise UsageError(
            f"gives {total:,} cases, and a suite with its includes may hold {MAX_CASES:,}. "
            'Use mode = "pairwise", or mode = "sample" with a smaller count.'
        )
    return rows or sampling.sample(sizes, total, seed)
