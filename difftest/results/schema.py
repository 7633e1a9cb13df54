"""Whether stored JSON has the types that the records declare, so that no reader needs to ask again."""

import math
import re
from dataclasses import MISSING, dataclass, fields, is_dataclass
from functools import cache
from itertools import chain
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

from .records import STATUSES, Result, Run


class Damaged(ValueError):
    """Its text names the field."""


@dataclass
class ErrorMap:
    of: str
    shape: list[int]
    row_step: int
    column_step: int
    head_step: int
    batch_step: int
    grid: list[str]
    heads: str
    batch: str


@dataclass
class Timing:
    median_ms: float
    low_ms: float
    high_ms: float
    tflops: float
    gbps: float
    gpu: str
    rounds: list[float]


# A result keeps these as plain dictionaries.
_NESTED = {"error_map": ErrorMap, "timing": Timing}
_KINDS = {str: "text", bool: "true or false", int: "a whole number", float: "a number", list: "a list"}


def check_results(rows: list[Any]) -> None:
    _check(rows, Result, "")
    for row in rows:
        if row["status"] not in STATUSES:
            raise Damaged(f"status must be one of {', '.join(STATUSES)}")
        if any(ratio and ratio < 0 for ratio in row.get("ratios", {}).values()):
            raise Damaged("ratios must not be negative")
        if (picture := row.get("error_map")) and len(picture["shape"]) != 4:
            raise Damaged("error_map.shape must have four sizes")
        if (timing := row.get("timing")) and min(timing["median_ms"], min(timing["rounds"], default=0)) <= 0:
            raise Damaged("timing must have rounds, and times above 0")


def check_run(data: Any) -> None:
    _check([data], Run, "")
    names = [info["name"] for info in data["impls"]]
    if len(set(names)) < len(names):
        raise Damaged("impls must have different names")
    if data.get("shard") is not None:
        match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", data["shard"])
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise Damaged("shard must be I/N, with I from 1 to N")
    parts = data.get("parts", [])
    if parts and {info["name"] for part in parts for info in part["impls"]} != set(names):
        raise Damaged("parts must list the same implementations as impls")
    for part in parts:
        check_run(part)


@cache
def _fields(record: type) -> list[tuple[str, Any, bool]]:
    """Each field's name and type, and whether it is required."""
    hints = get_type_hints(record)
    return [(f.name, hints[f.name], f.default is MISSING is f.default_factory) for f in fields(record)]


def _check(values: list[Any], hint: Any, name: str) -> None:
    """It takes one field of many records at once, which is several times faster than a record at a time."""
    if not values or hint is Any:
        return
    if isinstance(hint, UnionType):
        (inner,) = set(get_args(hint)) - {NoneType}
        _check([value for value in values if value is not None], inner, name)
        return
    record = isinstance(hint, type) and is_dataclass(hint)
    kind = dict if record else get_origin(hint) or hint
    if not set(map(type, values)) <= ({int, float} if kind is float else {kind}):
        raise Damaged(f"{name or 'it'} must be {_KINDS.get(kind, 'an object')}")
    if record:
        _check_fields(values, hint, f"{name}." if name else "")
    elif kind is list or kind is dict:
        items = chain.from_iterable(values if kind is list else map(dict.values, values))
        _check(list(items), get_args(hint)[-1], f"{name}[]")
    elif (kind is int and not 0 <= min(values) <= max(values) < 2**63) or (
        kind is float and not (max(map(abs, values)) < 1.7e308 and all(map(math.isfinite, values)))
    ):
        raise Damaged(f"{name} is out of range")


def _check_fields(rows: list[dict[str, Any]], record: type, prefix: str) -> None:
    for name, hint, required in _fields(record):
        column = [row[name] for row in rows if name in row]
        if required and len(column) < len(rows):
            raise Damaged(f"{prefix}{name} is missing")
        if name in _NESTED:
            column, hint = [value for value in column if value != {}], _NESTED[name]
        _check(column, hint, prefix + name)
