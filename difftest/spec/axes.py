"""The keys of a sweep, read as axes. An axis is a list of choices; a choice sets some fields."""

from collections.abc import Callable
from typing import Any

from ..errors import UsageError, shown
from .case import DTYPES, OPTIONAL, RANGES, TILE
from .features import CHOICES, COUNTS
from .files import at, check_keys, listed

Choice = dict[str, Any]
Axis = list[Choice]

MAX_AXES = 64  # more than there are keys

_DTYPE_SPELLINGS = {word: name for name, dtype in DTYPES.items() for word in (dtype.q, *dtype.spellings)}


def _is_off(value: Any) -> bool:
    return value is False or (isinstance(value, str) and value.lower() in ("none", "default"))


def _integer(value: Any) -> int:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if type(value) is not int:
        raise UsageError("Use a whole number.")
    return value


def _real(value: Any) -> float | None:
    if _is_off(value):
        return None
    if type(value) not in (int, float) or not abs(value) < 1e300:
        raise UsageError('Use a number of a sensible size, or "none".')
    return float(value)


def _flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise UsageError("Use true or false.")
    return value


def _word(value: Any) -> str:
    if not isinstance(value, str):
        raise UsageError("Use a name in quotes.")
    return value.strip().lower()


def _dtype(value: Any) -> str:
    word = _word(value).removeprefix("torch.")
    return _DTYPE_SPELLINGS.get(word, word)


def _window(value: Any) -> tuple[int, int] | None:
    if _is_off(value):
        return None
    if not (isinstance(value, list) and len(value) == 2):
        raise UsageError('Use [left, right], or "none".')
    return _integer(value[0]), _integer(value[1])


def _positive(value: Any) -> int:
    if (number := _integer(value)) < 1:
        raise UsageError("Use 1 or more.")
    return number


def _optional(read: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: None if _is_off(value) else read(value)


READERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(RANGES, _integer),
    **dict.fromkeys(("causal", "top_left", "sinks", "k_is_v", "batch_invariant", "lse_invariant"), _flag),
    **{key: _optional(_word) if key in OPTIONAL else _word for key in (*CHOICES, "after")},
    **dict.fromkeys(COUNTS, _optional(_integer)),
    "packed": _flag,
    "backward": _optional(lambda value: "qkv" if value is True else _word(value)),
    **dict.fromkeys(("q_tiles", "kv_tiles", "tile_m", "tile_n"), _positive),
    **dict.fromkeys(("q_edges", "kv_edges"), _integer),
    "dtype": _dtype,
    "capture": _optional(_word),
    "scale": _real,
    "softcap": lambda value: _real(value) or None,
    "window": _window,
    "layout": _word,
    "pattern": _word,
}

# A length, and the keys that give it in tiles: count, offset from the edge, and tile size.
_LENGTHS = {"seqlen_q": ("q_tiles", "q_edges", "tile_m"), "seqlen_k": ("kv_tiles", "kv_edges", "tile_n")}
_FALLBACK = {"seqlen_q": TILE, "seqlen_k": TILE, "head_dim": 64}


def _read(key: str, value: Any) -> Any:
    try:
        return READERS[key](value)
    except UsageError as remedy:
        raise UsageError(f"{key} = {shown(value)} is not valid. {remedy}") from None


def _plain_axis(key: str, value: Any) -> Axis:
    one_window = key == "window" and isinstance(value, list) and value and type(value[0]) is int
    values = value if isinstance(value, list) and not one_window else [value]
    return [{key: _read(key, item)} for item in values]


def _linked_axis(name: str, value: Any) -> Axis:
    choices = listed(f"linked.{name}", value, dict)
    with at(f"linked.{name}"):
        for choice in choices:
            check_keys(choice, READERS)
        return [{key: _read(key, item) for key, item in choice.items()} for choice in choices]


def _keys(axis: Axis) -> set[str]:
    return {key for choice in axis for key in choice}


def read_axes(table: dict[str, Any]) -> list[Axis]:
    """The axes of a table that holds only case keys and `linked`."""
    named = {key: _plain_axis(key, value) for key, value in table.items() if key != "linked"}
    for group in listed("linked", table.get("linked", []), dict):
        named |= {f"linked.{name}": _linked_axis(name, value) for name, value in group.items()}
    if len(named) > MAX_AXES:
        raise UsageError(
            f"has {len(named):,} axes, and the limit is {MAX_AXES}. Remove those that set no key."
        )
    owners: dict[str, str] = {}
    for name, axis in named.items():
        if not axis:
            raise UsageError(f"{name} is an empty list, which would give no cases. Add a value.")
        for key in sorted(_keys(axis)):
            if owners.setdefault(key, name) != name:
                raise UsageError(f"{key} is set by both {owners[key]} and {name}. Remove one.")
    return list(named.values())


def with_defaults(axes: list[Axis], defaults: list[Axis]) -> list[Axis]:
    """Add each default axis whose keys the sweep leaves alone."""
    taken = {key for axis in axes for key in _keys(axis)}
    for length, (tiles, edges, _) in _LENGTHS.items():
        if length in taken:
            taken |= {tiles, edges}
        elif tiles in taken:
            taken.add(length)
    return [axis for axis in defaults if not _keys(axis) & taken] + axes


def to_fields(choice: Choice) -> dict[str, Any]:
    """The arguments of `Case`, with tile counts turned into lengths."""
    fields = dict(choice)
    for length, (tiles, edges, tile) in _LENGTHS.items():
        count, edge, size = fields.pop(tiles, None), fields.pop(edges, 0), fields.pop(tile, TILE)
        if count is None:
            if edge:
                raise UsageError(f"{edges} needs {tiles}. Add it, or put the lengths in {length}.")
        elif length in fields:
            raise UsageError(f"{tiles} and {length} both set the length. Remove one.")
        else:
            fields[length] = count * size + edge
    return _FALLBACK | fields
