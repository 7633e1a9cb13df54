"""Suite files: TOML in, cases out."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import UsageError, suggest
from . import captures, covers
from .axes import READERS, Axis, read_axes, to_fields, with_defaults
from .draws import Source, captures_of
from .features import check_details
from .files import at, check_keys, listed, read_toml, shipped
from .model import Case

MAX_CASES = 1_000_000
MAX_PAIRS = 100_000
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

    @property
    def cases(self) -> list[Case]:
        return list(dict.fromkeys(case for _, cases in self.sweeps for case in cases))


def shipped_suites() -> list[str]:
    return sorted(path.stem for path in shipped("").glob("*.toml") if path.name != LEDGER_FILE)


def load_suite(name: str, folder: Path = Path(), parents: Sequence[Path] = ()) -> Suite:
    """A shipped suite by name, or a file by its path from `folder`."""
    path = _find(name, folder)
    with at(path):
        if path.resolve() in parents:
            raise UsageError("includes itself. Remove the include.")
        table = read_toml(path)
        check_keys(table, ("description", "include", "cases", "variants", "defaults", "sweep"))
        sweeps = []
        sources: list[Source] = []
        for other in listed("include", table.get("include", []), str):
            included = load_suite(other, path.parent, [*parents, path.resolve()])
            sweeps.append((f"include {other}", included.cases))
            sources += included.sources
        if case_ids := listed("cases", table.get("cases", []), str):
            sweeps.append(("cases", [Case.parse(case_id) for case_id in case_ids]))
            sources += sweeps[-1][1]
        defaults = _read_defaults(table.get("defaults", {}))
        for number, sweep in enumerate(listed("sweep", table.get("sweep", []), dict), 1):
            room = MAX_CASES - sum(len(cases) for _, cases in sweeps)
            with at(f"sweep {number}" + (f" ({sweep['name']})" if "name" in sweep else "")):
                sweeps.append((str(sweep.get("name", f"sweep {number}")), _expand(sweep, defaults, room)))
                sources.append(_axes(sweep, defaults))
        if not sweeps:
            raise UsageError("holds no cases. Add a [[sweep]] table, or a list of ids as `cases`.")
        for digest in captures_of(sources):
            captures.remember(digest, path.parent)
        variants = listed("variants", table.get("variants", []), str)
        return Suite(path, str(table.get("description", "")), sweeps, variants, sources)


def _find(name: str, folder: Path) -> Path:
    if name in shipped_suites():
        return shipped(f"{name}.toml")
    if (folder / name).is_file():
        return folder / name
    if name.lower().endswith(".toml") or "/" in name:
        raise UsageError(f"{folder / name}: no such suite file. Check the path.")
    raise UsageError(f"no suite is named {name!r}. {suggest(name, shipped_suites())}")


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
            words = ", ".join(f"{key} = {value!r}" for key, value in choice.items() if key in varied)
            raise UsageError(f"{error} It arises with {words}." if words else str(error)) from None
    check_details((key for axis in _axes(sweep, []) for option in axis for key in option), cases)
    return list(dict.fromkeys(cases))


def _rows(sweep: dict[str, Any], sizes: list[int], room: int) -> Iterable[covers.Row]:
    mode, count, seed = str(sweep.get("mode", "grid")).lower(), sweep.get("count"), sweep.get("mode_seed", 0)
    if mode not in _MODES:
        raise UsageError(f"mode = {mode!r} is unknown. {suggest(mode, _MODES)}")
    if type(seed) is not int:
        raise UsageError(f"mode_seed = {seed!r} is not valid. Use a whole number.")
    if mode != "sample" and count is not None:
        raise UsageError('count belongs to mode = "sample". Set that mode, or remove count.')
    if mode == "pairwise":
        pairs = sum(a * b for a, b in itertools.combinations([size for size in sizes if size > 1], 2))
        if pairs > MAX_PAIRS:
            raise UsageError(f'has {pairs:,} pairs, and the limit is {MAX_PAIRS:,}. Use mode = "sample".')
        return covers.pairwise(sizes, seed)
    total = math.prod(sizes)
    if mode == "sample":
        if type(count) is not int or count < 1:
            raise UsageError('mode = "sample" needs count, a whole number of 1 or more.')
        total = min(total, count)
    if total > room:
        raise UsageError(
            f"gives {total:,} cases, and a suite may hold {MAX_CASES:,}. "
            'Use mode = "pairwise", or mode = "sample" with a smaller count.'
        )
    return covers.sample(sizes, total, seed)
