"""Each case's value of every name in a condition, for conditions.js."""

import math
from typing import Any

import msgspec

from ..spec.case import KEYS
from ..spec.dtypes import DTYPES
from ..spec.field import Field
from ..triage.terms import CaseTable

_INFINITY = msgspec.Raw(b"1e999")  # JSON has none, but JavaScript reads this as one.


def keys_json(table: CaseTable) -> str:
    keys = {name: _column(field, table) for name, field in KEYS.items() if name != "id"}
    words = (word for dtype in DTYPES.values() for word in (dtype.q, *dtype.spellings))
    spellings = {word: KEYS["dtype"].canonical(word) for word in words}
    data = {"keys": keys, "spellings": spellings, "unreadable": (~table.readable).nonzero()[0].tolist()}
    return msgspec.json.encode(data).decode()


def _column(field: Field, table: CaseTable) -> dict[str, Any]:
    """A key's distinct values, and, if there are several, the place of each case's among them."""
    values = table.values[field.name]
    constant = values and values.count(values[0]) == len(values)
    places = {value: place for place, value in enumerate(values[:1] if constant else dict.fromkeys(values))}
    column: dict[str, Any] = {"choices": list(field.choices)}
    optional_number = field.is_number and field.is_switch
    distinct = [value or None for value in places] if optional_number else places
    column["values"] = [_INFINITY if value == math.inf else value for value in distinct]
    if len(places) > 1:
        column["places"] = list(map(places.__getitem__, values))
    return column
