"""The keys of a sweep, read as axes. An axis is a list of choices; a choice sets some fields."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ..errors import UsageError
from .case import FIELDS, TILE
from .field import Field
from .files import at, check_keys, listed
from .values import invalid, whole

Choice = dict[str, Any]
Axis = list[Choice]

MAX_AXES = 64  # more than there are keys
MAX_CHOICES = 1_000_000
# A length, and the keys that give it in tiles: count, offset from the edge, and tile size.
_LENGTHS = {"seqlen_q": ("q_tiles", "q_edges", "tile_m"), "seqlen_k": ("kv_tiles", "kv_edges", "tile_n")}
_FALLBACK = {"seqlen_q": TILE, "seqlen_k": TILE, "head_dim": 64}
_REMEDIES: dict[type, str] = {
    float: 'a number of a sensible size, or "none"',
    bool: "true or false",
    str: "a name in quotes",
    tuple: '[left, right], or "none"',
}


def _read(field: Field, value: Any) -> Any:
    """Return a TOML value as the field's type. `Case` checks its range."""
    if field.optional and (value is False or (type(value) is str and value.lower() in ("none", "default"))):
        return None
    if field.type is int:
        return whole(field.name, value)
    if field.type is float and type(value) in (int, float) and abs(value) < 1e300:
        return field.canonical(float(value))
    if field.type is str and isinstance(value, str):
        return field.canonical(value.strip().lower())
    if field.type is tuple and isinstance(value, list) and len(value) == 2:
        return tuple(whole(field.name, side) for side in value)
    if field.type is bool and isinstance(value, bool):
        return value
    if field.bare and value is True:
        return field.bare
    raise invalid(field.name, value, _REMEDIES[field.type])


def _positive(key: str, value: Any) -> int:
    if (number := whole(key, value)) < 1:
        raise invalid(key, value, "1 or more")
    return number


READERS: dict[str, Callable[[Any], Any]] = {
    **{name: partial(_read, field) for name, field in FIELDS.items()},
    **{key: partial(_positive, key) for key in ("q_tiles", "kv_tiles", "tile_m", "tile_n")},
    **{key: partial(whole, key) for key in ("q_edges", "kv_edges")},
}


def _plain_axis(key: str, value: Any) -> Axis:
    one_window = key == "window" and isinstance(value, list) and value and type(value[0]) is int
    values = value if isinstance(value, list) and not one_window else [value]
    return [{key: READERS[key](item)} for item in values]


def _linked_axis(name: str, value: Any) -> Axis:
    choices = listed(f"linked.{name}", value, dict)
    with at(f"linked.{name}"):
        for choice in choices:
            check_keys(choice, READERS)
        return [{key: READERS[key](item) for key, item in choice.items()} for choice in choices]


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


def _replaces(choice: Choice, default: Axis) -> bool:
    taken = set(choice)
    for length, (tiles, edges, _) in _LENGTHS.items():
        if length in taken:
            taken |= {tiles, edges}
        elif tiles in taken:
            taken.add(length)
    return bool(taken & _keys(default))


def with_defaults(axes: list[Axis], defaults: list[Axis]) -> list[Axis]:
    """Add each default axis, except to the choices that set one of its keys."""
    untouched, axes = [], list(axes)
    for default in defaults:
        replaced = [[_replaces(choice, default) for choice in axis] for axis in axes]
        if not any(map(any, replaced)):
            untouched.append(default)
        elif not any(map(all, replaced)):
            # It joins the first axis that may replace it, so that the later ones still do.
            first = next(index for index, flags in enumerate(replaced) if any(flags))
            if len(axes[first]) * len(default) > MAX_CHOICES:
                raise UsageError(
                    f"a linked axis has over {MAX_CHOICES:,} values with its defaults. Split it."
                )
            pairs = zip(axes[first], replaced[first], strict=True)
            axes[first] = [other | choice for choice, own in pairs for other in ([{}] if own else default)]
    return untouched + axes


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
