"""Writes findings as the source of a decorator."""

import inspect
import json
import math

from ...adapter.declaration import implementation
from .conventions import value_of, without_assumption
from .findings import Findings

_WIDTH = 100


def write_decorator(found: Findings) -> str:
    """An option that the kernel declares, and that still fits, stays as it was written."""
    trials, options = found.trials, dict(without_assumption(found.trials, found.options))
    if not found.needs_dense:
        options["contiguous"] = trials.declared.get("contiguous", False)
    source = {name: _literal(value) for name, value in trials.declared.items()} | trials.written
    keywords = inspect.signature(implementation).parameters
    for name in options.keys() & keywords.keys():
        if options[name] == value_of(trials.declared, name):
            continue
        source[name] = _literal(options[name])
        if options[name] == value_of({}, name):
            del source[name]
    if found.limits:
        branches = [f"{_literal(limit.reason)} if {limit.condition}" for limit in found.limits]
        own = source.get("supports", "None")
        last = own if own == "None" else f"{own}(case)" if own.isidentifier() else f"({own})(case)"
        source["supports"] = (
            "lambda case: (\n        " + "\n        else ".join([*branches, last]) + "\n    )"
        )
    words = [f"{name}={source[name]}" for name in keywords if name in source]
    line = f"@difftest.implementation({', '.join(words)})"
    if len(line) <= _WIDTH and "\n" not in line:
        return line
    return "\n".join(["@difftest.implementation(", *(f"    {word}," for word in words), ")"])


def _literal(value: object) -> str:
    """Source that needs no import."""
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, float) and math.isinf(value):
        return f'float("{value}")'
    return json.dumps(value) if isinstance(value, str) else repr(value)
