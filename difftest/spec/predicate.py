"""Conditions on a case, such as `causal and seqlen_q % 64 == 1`. They are interpreted, never run."""

import ast
import functools
import math
import operator
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any

from ..errors import UsageError, shown, suggest
from .case import KEYS, Case
from .files import MAX_WORD
from .predicate_checks import check_condition

Term = Callable[[Case], Any]

MAX_LENGTH = 1_000_000
MAX_DEPTH = 100


class _Absent(int):
    """A number that is off: false, neither smaller nor larger than any, and of no value in arithmetic."""


_OFF, _NO_VALUE = _Absent(), _Absent()


def _number(name: str, case: Case) -> float:
    return getattr(case, name) or _OFF


def _compared(test: Callable[[Any, Any], bool], absent: tuple[_Absent, ...]) -> Callable[[Any, Any], bool]:
    return lambda a, b: test(a, b) and not any(x is y for x in (a, b) for y in absent)


def _arithmetic(operation: Callable[[float, float], float]) -> Callable[[Any, Any], float]:
    """Return the operation on floats, so that text and lists are refused and nothing grows without limit."""

    def apply(a: Any, b: Any) -> float:
        try:
            value = operation(float(a), float(b))
        except ZeroDivisionError:
            return _NO_VALUE
        return _NO_VALUE if isinstance(a, _Absent) or isinstance(b, _Absent) or math.isnan(value) else value

    return apply


_OPTIONAL_NUMBERS = [name for name, field in KEYS.items() if field.is_number and field.is_switch]
_NAMES: dict[str, Term] = {
    **{name: field.getter() for name, field in KEYS.items()},
    **{name: functools.partial(_number, name) for name in _OPTIONAL_NUMBERS},
    "true": lambda _: True,
    "false": lambda _: False,
}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Eq: _compared(operator.eq, (_NO_VALUE,)),
    ast.NotEq: _compared(operator.ne, (_NO_VALUE,)),
    ast.Lt: _compared(operator.lt, (_OFF, _NO_VALUE)),
    ast.LtE: _compared(operator.le, (_OFF, _NO_VALUE)),
    ast.Gt: _compared(operator.gt, (_OFF, _NO_VALUE)),
    ast.GtE: _compared(operator.ge, (_OFF, _NO_VALUE)),
    ast.In: _compared(lambda item, items: item in items, (_NO_VALUE,)),
    ast.NotIn: _compared(lambda item, items: item not in items, (_NO_VALUE,)),
    ast.Not: operator.not_,
    ast.USub: functools.partial(_arithmetic(operator.sub), 0),
    ast.Add: _arithmetic(operator.add),
    ast.Sub: _arithmetic(operator.sub),
    ast.Mult: _arithmetic(operator.mul),
    ast.Mod: _arithmetic(operator.mod),
    ast.FloorDiv: _arithmetic(operator.floordiv),
}


def parse_predicate(text: str) -> Callable[[Case], bool]:
    try:
        term = _compile(tree := _with_usual_spellings(_parse(text)), _NAMES)
        check_condition(tree, _trial)
        term(Case(seqlen_q=1, seqlen_k=1, head_dim=1))
    except UsageError:
        raise
    except (SyntaxError, ValueError, TypeError, OverflowError) as error:
        raise UsageError(
            f"{shown(text)} is not a condition ({error}). Write one like: causal and head_dim > 64."
        ) from None
    return lambda case: bool(term(case))


def _parse(text: str) -> ast.expr:
    if len(text) > MAX_LENGTH or re.search(rf"\b\w{{{MAX_WORD + 1}}}", text):
        raise UsageError(
            f"{shown(text)} is too long. Use up to {MAX_LENGTH:,} characters, and {MAX_WORD} for a number."
        )
    # Once the lines are joined, a comment would hide those after it.
    line = " ".join(re.sub("#.*", "", text).split())
    with suppress(RecursionError, MemoryError):  # Both are how Python's parser refuses deep nesting.
        level: list[ast.AST] = [tree := ast.parse(line, mode="eval").body]
        for _ in range(MAX_DEPTH):
            if not (level := [child for node in level for child in ast.iter_child_nodes(node)]):
                return tree
    raise UsageError(f"{shown(text)} is nested more than {MAX_DEPTH} deep. Split it into several entries.")


def _with_usual_spellings(tree: ast.expr) -> ast.expr:
    """Respell the words that a key is compared with as its cases do: "fp8e5m2" for "float8_e5m2"."""

    def respell(key: ast.expr, value: ast.expr) -> None:
        match key, value:
            case ast.Name(id=name), ast.Constant(value=str(word)) if name in KEYS and KEYS[name].choices:
                value.value = KEYS[name].canonical(word)
            case (ast.Tuple(elts=keys) | ast.List(elts=keys), ast.Tuple(elts=items) | ast.List(elts=items)):
                for pair in zip(keys, items, strict=False):
                    respell(*pair)

    for test in (node for node in ast.walk(tree) if isinstance(node, ast.Compare)):
        for op, (left, right) in zip(test.ops, pairwise([test.left, *test.comparators]), strict=True):
            among = isinstance(op, ast.In | ast.NotIn)
            for item in getattr(right, "elts", [right]) if among else [right]:
                respell(left, item)
            if not among:
                respell(right, left)
    return tree


def _trial(node: ast.expr, name: str, values: list[Any]) -> Iterator[bool]:
    """Whether a condition on one name holds for each of these values, and when that key is off."""
    term = _compile(node, _NAMES | {name: lambda value: value})
    off = [_OFF] if name in _OPTIONAL_NUMBERS else [math.inf] if name.startswith("window_") else []
    return (bool(term(value)) for value in [*values, *off])


def _compile(node: ast.expr, names: dict[str, Term]) -> Term:
    """Return a function of a case. It evaluates every operand, so one trial finds all type errors."""

    def apply(function: Callable[..., Any], nodes: list[ast.expr]) -> Term:
        terms = [_compile(each, names) for each in nodes]
        return lambda case: function(*[term(case) for term in terms])

    match node:
        case ast.Constant(value=int() | float() | str() as value):
            return lambda _: value
        case ast.Name(id=name):
            if name not in names:
                raise UsageError(f"unknown name {name!r}. {suggest(name, names)} Put text in quotes.")
            return names[name]
        case ast.Tuple(elts=items) | ast.List(elts=items):
            return apply(lambda *values: values, items)
        case ast.BoolOp(op=op, values=items):
            return apply(lambda *values: all(values) if isinstance(op, ast.And) else any(values), items)
        case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
            return apply(_OPERATORS[type(op)], [operand])
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            return apply(_OPERATORS[type(op)], [left, right])
        case ast.Compare(left=left, ops=ops, comparators=rest) if all(type(op) in _OPERATORS for op in ops):
            tests = [_OPERATORS[type(op)] for op in ops]
            return apply(lambda *v: min(test(v[i], v[i + 1]) for i, test in enumerate(tests)), [left, *rest])
    raise UsageError(
        f"{shown(ast.unparse(node))} is not allowed. Use comparisons, and, or, not, + - * // and %."
    )
