"""Each case's value of every name in a condition, for conditions.js."""

import json
from collections.abc import Callable
from typing import Any

from ..spec.case import KEYS, Case
from ..spec.dtypes import DTYPES
from ..spec.field import Field
from ..triage.terms import CaseTable


def keys_json(table: CaseTable) -> str:
    keys = {name: _column(field, table) for name, field in KEYS.items() if name != "id"}
    words = (word for dtype in DTYPES.values() for word in (dtype.q, *dtype.spellings))
    spellings = {word: KEYS["dtype"].canonical(word) for word in words}
    data = {"keys": keys, "spellings": spellings, "unreadable": (~table.readable).nonzero()[0].tolist()}
    # JSON has no infinity, but JavaScript reads a number this large as one. No text here is a user's.
    return json.dumps(data, separators=(",", ":")).replace("Infinity", "1e999")


def _column(field: Field, table: CaseTable) -> dict[str, Any]:
    """A key's distinct values, and, if there are several, the place of each case's among them."""
    read: Callable[[Case], Any] = field.getter()
    values = list(map(read, table.cases))
    places = {value: place for place, value in enumerate(dict.fromkeys(values))}
    column: dict[str, Any] = {"choices": list(field.choices), "isSwitch": field.is_switch}
    optional_number = field.is_number and field.is_switch
    column["values"] = [value or None for value in places] if optional_number else list(places)
    if len(places) > 1:
        column["places"] = list(map(places.__getitem__, values))
    return column
