"""Case ids, such as `bf16-b2-h8-hkv1-sq128-sk257-d64-causal-rising`.

A field at its default is left out, so a new field changes no old id.
"""

import re
from collections.abc import Callable
from dataclasses import MISSING
from functools import lru_cache
from itertools import compress
from operator import attrgetter, ne
from typing import Any, NamedTuple

from ..errors import UsageError, shown
from .field import Field


class _Syntax(NamedTuple):
    regex: str
    read: Callable[[str], Any]
    write: Callable[[Any], str]


_SYNTAX: dict[type, _Syntax] = {
    int: _Syntax("[0-9]{1,20}", int, str),
    # "-" separates tokens, so a minus sign is written "m". Adding 0.0 turns -0.0 into 0.0.
    float: _Syntax(
        r"m?[0-9]+(\.[0-9]+)?(e[m+]?[0-9]+)?",
        lambda text: float(text.replace("m", "-")),
        lambda value: repr(value + 0.0).removesuffix(".0").replace("-", "m"),
    ),
    bool: _Syntax("", lambda _: True, lambda _: ""),
    str: _Syntax("[a-z0-9_]+", str, str),
    tuple: _Syntax("[0-9]{1,20}_[0-9]{1,20}", lambda text: tuple(map(int, text.split("_"))), "%d_%d".__mod__),
}
_EXAMPLE = "An id looks like bf16-h8-hkv1-sq128-sk257-d64-causal; `difftest cases --ids SUITE` lists some."


def _syntax(field: Field) -> _Syntax:
    if bare := field.bare:
        return _Syntax("(_[a-z]+)?", lambda text: text[1:] or bare, lambda word: f"_{word}" * (word != bare))
    usual = _SYNTAX[field.type]
    return usual._replace(regex=field.regex or (usual.regex if field.token else "|".join(field.choices)))


class Codec:
    """Writes and reads the ids of a table of fields."""

    def __init__(self, fields: dict[str, Field]) -> None:
        self._syntax = syntax = {name: _syntax(field) for name, field in fields.items()}
        self._required = [name for name, f in fields.items() if f.in_every_id or f.default is MISSING]
        self._defaults = [MISSING if f.in_every_id else f.default for f in fields.values()]
        self._leaders = [
            (i, list(fields).index(f.follows)) for i, f in enumerate(fields.values()) if f.follows
        ]
        self._tokens, self._writers = [f.token for f in fields.values()], [s.write for s in syntax.values()]
        self._values = attrgetter(*fields)
        self._word = re.compile("|".join(f"{f.token}(?P<{n}>{syntax[n].regex})" for n, f in fields.items()))
        # A report reads every id of a run, and they share most of their words.
        self._read_cached = lru_cache(maxsize=2**14)(self._read)

    def encode(self, case: object) -> str:
        values, defaults = self._values(case), list(self._defaults)
        for place, leader in self._leaders:
            defaults[place] = values[leader]
        given = compress(range(len(values)), map(ne, values, defaults))
        return "-".join([self._tokens[i] + self._writers[i](values[i]) for i in given])

    def decode(self, case_id: str) -> dict[str, Any]:
        given: dict[str, Any] = {}
        for name, value in map(self._read_cached, case_id.split("-")):
            if name in given:
                raise UsageError(f"{name} is given twice. Remove one.")
            given[name] = value
        for name in self._required:
            if name not in given:
                raise UsageError(f"{name} is missing. {_EXAMPLE}")
        return given

    def _read(self, word: str) -> tuple[str, Any]:
        match = self._word.fullmatch(word)
        if match is None or match.lastgroup is None:
            raise UsageError(f"{shown(word)} is not part of an id. {_EXAMPLE}")
        return match.lastgroup, self._syntax[match.lastgroup].read(match[match.lastgroup])
