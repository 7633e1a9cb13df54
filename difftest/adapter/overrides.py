"""Reading a function's decorator, and trying the function with other options. Both travel as JSON."""

import ast
import inspect
import json
import textwrap
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from .declaration import Declaration, declaration_of, implementation, with_declaration

# Not an option of the decorator: the function is given a `top_left` parameter, which it ignores.
IGNORES_TOP_LEFT = "ignores_top_left"


def overridden(function: Callable[..., Any], overrides: str) -> Callable[..., Any]:
    """Return the function with this JSON object of the decorator's options in place of its own."""
    options = json.loads(overrides)
    if options.pop(IGNORES_TOP_LEFT, False):
        function = _ignoring_top_left(function)
    read = declaration_of(implementation(**options)(function))
    changes = {name: getattr(read, name) for name in options}
    return with_declaration(function, replace(declaration_of(function), **changes))


def _ignoring_top_left(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, top_left: bool, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    signature = inspect.signature(getattr(inspect.unwrap(function), "forward", function))
    added = inspect.Parameter("top_left", inspect.Parameter.KEYWORD_ONLY)
    parameters = sorted([*signature.parameters.values(), added], key=lambda parameter: parameter.kind)
    vars(call)["__signature__"] = signature.replace(parameters=parameters)
    call.__module__, call.__qualname__ = function.__module__, getattr(function, "__qualname__", "")
    return with_declaration(call, declaration_of(function))


def read_decorator(function: Callable[..., Any]) -> dict[str, dict[str, Any]]:
    """Return the options that differ from the defaults: `values` that JSON can hold, and `source` for all."""
    values, source = {}, _written(function)
    default, keywords = Declaration(), inspect.signature(implementation).parameters
    for name, value in vars(declaration_of(function)).items():
        if name not in keywords or value == getattr(default, name):
            continue
        if isinstance(value, frozenset | tuple):
            value = sorted(value) if isinstance(value, frozenset) else list(value)
        if isinstance(value, str | int | float | list):
            values[name] = value
        else:
            named = getattr(value, "__name__", "")
            text = repr(str(value)) if isinstance(value, Path) else named if named.isidentifier() else "..."
            source.setdefault(name, text)
    return {"values": values, "source": source}


def _written(function: Callable[..., Any]) -> dict[str, str]:
    """Each keyword of the decorator as it is written, if it stands above the function."""
    with suppress(OSError, TypeError, SyntaxError):
        text = textwrap.dedent(inspect.getsource(function))
        definition = ast.parse(text).body[0]
        for decorator in getattr(definition, "decorator_list", ()):
            if isinstance(decorator, ast.Call) and ast.unparse(decorator.func).endswith("implementation"):
                return {
                    word.arg.replace("cute_arch", "arch"): str(ast.get_source_segment(text, word.value))
                    for word in decorator.keywords
                    if word.arg
                }
    return {}
