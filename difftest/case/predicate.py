"""Conditions on a case, such as `causal and seqlen_q % 64 == 1`. They are interpreted, never run."""

import ast
import functools
import math
import operator
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from ..errors import UsageError, suggest
from .features import COUNTS
from .model import WORDS, Case

Term = Callable[[Case], Any]


def _count(name: str, case: Case) -> int:
    return getattr(case, name) or 0


_NAMES: dict[str, Term] = {
    **{f.name: operator.attrgetter(f.name) for f in fields(Case)},
    **{
        name: operator.attrgetter(name)
        for name in ("id", "group", "kv_tiles", "masked", "cached", "has_empty_rows")
    },
    **{name: functools.partial(_count, name) for name in COUNTS},
    "scale": lambda case: case.softmax_scale,
    "softcap": lambda case: case.softcap or 0.0,
    "window": lambda case: case.window is not None,
    "window_left": lambda case: case.window[0] if case.window else math.inf,
    "window_right": lambda case: case.window[1] if case.window else math.inf,
    "max_seqlen_q": lambda case: max(queries for queries, _ in case.sequences),
    "min_seqlen_q": lambda case: min(queries for queries, _ in case.sequences),
    "min_seqlen_k": lambda case: min(keys for _, keys in case.sequences),
    "true": lambda _: True,
    "false": lambda _: False,
}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
    ast.Not: operator.not_,
    ast.USub: operator.neg,
    # As floats, so that text and lists are refused and nothing grows without limit.
    ast.Add: lambda a, b: float(a) + float(b),
    ast.Sub: lambda a, b: float(a) - float(b),
    ast.Mult: lambda a, b: float(a) * float(b),
    ast.Mod: lambda a, b: float(a) % b if b else math.nan,
    ast.FloorDiv: lambda a, b: float(a) // b if b else math.nan,
}


def parse_predicate(text: str) -> Callable[[Case], bool]:
    try:
        term = _compile(ast.parse(" ".join(text.split()), mode="eval").body)
        term(Case(seqlen_q=1, seqlen_k=1, head_dim=1))
    except UsageError:
        raise
    except (SyntaxError, ValueError, TypeError, OverflowError, RecursionError, MemoryError) as error:
        raise UsageError(
            f"{text!r} is not a condition ({error}). Write one like: causal and head_dim > 64."
        ) from None
    return lambda case: (value := term(case)) is not math.nan and bool(value)


def _compile(node: ast.expr) -> Term:
    """Every operand is evaluated each time, so one trial run finds the type errors of them all."""
    match node:
        case ast.Constant(value=int() | float() | str() as value):
            return lambda _: value
        case ast.Name(id=name):
            if name not in _NAMES:
                raise UsageError(f"unknown name {name!r}. {suggest(name, _NAMES)} Put text in quotes.")
            return _NAMES[name]
        case ast.Tuple(elts=items) | ast.List(elts=items):
            return _apply(lambda *values: values, items)
        case ast.BoolOp(op=op, values=items):
            return _apply(lambda *values: all(values) if isinstance(op, ast.And) else any(values), items)
        case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
            return _apply(_OPERATORS[type(op)], [operand])
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            return _apply(_OPERATORS[type(op)], [left, right])
        case ast.Compare(left=left, ops=ops, comparators=rest) if all(type(op) in _OPERATORS for op in ops):
            _check_words(node)
            tests = [_OPERATORS[type(op)] for op in ops]
            return _apply(lambda *v: min(test(v[i], v[i + 1]) for i, test in enumerate(tests)), [left, *rest])
    raise UsageError(f"{ast.unparse(node)!r} is not allowed. Use comparisons, and, or, not, + - * // and %.")


def _apply(function: Callable[..., Any], nodes: list[ast.expr]) -> Term:
    terms = [_compile(node) for node in nodes]
    return lambda case: function(*[term(case) for term in terms])


def _check_words(node: ast.Compare) -> None:
    """A misspelt dtype or pattern would match nothing, in silence."""
    if isinstance(node.left, ast.Name) and (choices := WORDS.get(node.left.id)):
        for part in ast.walk(node):
            if isinstance(part, ast.Constant) and part.value not in choices:
                raise UsageError(f"{node.left.id} is never {part.value!r}. {suggest(part.value, choices)}")
