"""Conditions that are valid Python and cannot mean what they say, such as `head_dim == 128 or 256`.

One that always holds would excuse every failure, and one that never does would excuse none.
"""

import ast
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any, NoReturn

from ..errors import UsageError, shown, suggest
from .case import KEYS, Case

# Given a condition on one name, that name and some values for it: whether it holds for each.
Trial = Callable[[ast.expr, str, list[Any]], Iterable[bool]]

_FLAGS = {"true", "false", *(name for name, field in KEYS.items() if field.type in (bool, tuple))}
_TEXTS = {name for name, field in KEYS.items() if field.type is str}
_WORDS = {name: field.choices for name, field in KEYS.items() if field.choices}
# These are true for a case that leaves them at their default.
NEVER_OFF = {name for name, f in KEYS.items() if not (f.is_switch or f.only_with or f.default == 0)}
_FLAG, _NUMBER, _TEXT, _LIST = "true or false", "a number", "text", "a list"
_MOST_TRIED = 100  # constants; the trials take time for the square of their number


def check_condition(root: ast.expr, trial: Trial) -> None:
    """Raise UsageError, with the right spelling, for the first mistake."""
    if _truth(root) is None and ast.unparse(root) != "1":
        _check_test(root)
    nodes = list(ast.walk(root))
    for node in nodes:
        match node:
            case ast.BoolOp(op=op, values=operands):
                for place, operand in enumerate(operands):
                    if _truth(operand) is None:
                        _check_test(operand, operands[place - 1] if place else None)
                    elif _truth(operand) and isinstance(op, ast.Or):
                        _refuse(node, "it is always true. Leave `or true` out, or write only `true`.")
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                _check_test(operand)
            case ast.UnaryOp(operand=ast.expr() as left) | ast.BinOp(left=left):
                if {_kind(left), _kind(getattr(node, "right", left))} & {_TEXT, _LIST}:
                    _refuse(node, "arithmetic needs numbers. Leave out any quotes or brackets.")
            case ast.Compare(left=left, ops=ops, comparators=rest):
                for sign, (a, b) in zip(ops, pairwise([left, *rest]), strict=True):
                    _check_comparison(ast.Compare(a, [sign], [b]))
    for node in nodes:
        if isinstance(node, ast.Compare | ast.BoolOp):
            _check_varies(node, trial)


def _refuse(node: ast.expr, why: str) -> NoReturn:
    raise UsageError(f"{shown(ast.unparse(node))} is not a condition: {why}")


def _truth(node: ast.expr) -> bool | None:
    """The value of `true` or `false`, and None for anything else."""
    match node:
        case ast.Name(id="true") | ast.Constant(value=True):
            return True
        case ast.Name(id="false") | ast.Constant(value=False):
            return False
    return None


def _names(node: ast.expr) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)} - {"true", "false"}


def _kind(node: ast.expr) -> str:
    match node:
        case ast.Name(id=name):
            return _FLAG if name in _FLAGS else _TEXT if name in _TEXTS else _NUMBER
        case ast.Constant(value=value):
            return {bool: _FLAG, str: _TEXT}.get(type(value), _NUMBER)
        case ast.Tuple() | ast.List():
            return _LIST
        case ast.Compare() | ast.BoolOp() | ast.UnaryOp(op=ast.Not()):
            return _FLAG
    return _NUMBER


def _check_test(node: ast.expr, before: ast.expr | None = None) -> None:
    """Check a node whose truth is asked for. `before` is the operand on its left."""
    names = _names(node)
    if not names:
        while isinstance(before, ast.BoolOp):
            before = before.values[-1]
        advice = "Compare a key with it, as in `head_dim in [128, 256]`, or write `true` for every case."
        if isinstance(before, ast.Compare) and _kind(node) != _FLAG:
            advice = f"Write `{_respelt(before, node)}`."
        _refuse(node, f"by itself it is the same for every case. {advice}")
    if _kind(node) == _LIST:
        _refuse(
            node, "a list is always true. Join tests with `and` or `or`, or write `head_dim in [128, 256]`."
        )
    can_be_zero = any(isinstance(part, ast.Mod | ast.Sub | ast.FloorDiv) for part in ast.walk(node))
    if _kind(node) != _FLAG and names <= NEVER_OFF and not can_be_zero:
        name = min(names)
        example = f"{name} == {next(iter(_WORDS[name]))!r}" if name in _WORDS else f"{name} > 1"
        example = {"id": "'-sinks' in id", "scale": "scale != 0` or `'-scale' in id"}.get(name, example)
        _refuse(node, f"every case has that. Compare it with a value, as in `{example}`.")


def _respelt(test: ast.Compare, value: ast.expr) -> str:
    op, other = test.ops[-1], test.comparators[-1]
    if isinstance(op, ast.Eq | ast.NotEq | ast.In | ast.NotIn) and not _names(other):
        op = ast.In() if isinstance(op, ast.Eq | ast.In) else ast.NotIn()
        value = ast.List([*getattr(other, "elts", [other]), *getattr(value, "elts", [value])])
    return ast.unparse(ast.Compare(test.left, [op], [value]))


def _check_comparison(test: ast.Compare) -> None:
    left, (op,), (right,) = test.left, test.ops, test.comparators
    if not _names(test):
        _refuse(test, "it names no key of a case. Write keys without quotes, or `true` for every case.")
    if ast.dump(left) == ast.dump(right):
        _refuse(test, "both sides are the same. Change one.")
    if not isinstance(op, ast.In | ast.NotIn):
        _check_alike(test, left, right)
        if _kind(left) == _TEXT and not isinstance(op, ast.Eq | ast.NotEq):
            _refuse(test, "text has no size. Use == or `in`.")
    elif isinstance(right, ast.Tuple | ast.List):
        if not right.elts:
            _refuse(test, "the list is empty. Add a value.")
        for item in right.elts:
            _check_alike(test, left, item)
    elif isinstance(left, ast.Name) and left.id in ("dtype", "layout") and _has_one_word(right, left.id):
        _check_alike(test, left, right)
    elif not _names(right) or (_kind(left), _kind(right)) != (_TEXT, _TEXT):
        _refuse(
            test, f"`in` needs a list. Write `{ast.unparse(ast.Compare(left, [op], [ast.List([right])]))}`."
        )
    elif isinstance(left, ast.Constant) and isinstance(right, ast.Name):
        part, choices = str(left.value), _WORDS.get(right.id, ())
        if not re.fullmatch(r"[a-z0-9_.+-]+", part) or (
            choices and not any(part in word for word in choices)
        ):
            advice = suggest(part, choices) if choices else "Write a part of one, in lower case."
            _refuse(test, f"that does not tell one {right.id} from another. {advice}")


def _has_one_word(node: ast.expr, name: str) -> bool:
    """Whether `name in node` works as `==`. It does in `dtype in ('bf16')`, which holds no other dtype."""
    text = node.value if isinstance(node, ast.Constant) else None
    return text is not None and not (text in _WORDS[name] and sum(w in str(text) for w in _WORDS[name]) > 1)


def _check_alike(test: ast.Compare, a: ast.expr, b: ast.expr) -> None:
    """Check that two things which are compared could be equal."""
    if isinstance(a, ast.Tuple | ast.List) and isinstance(b, ast.Tuple | ast.List):
        if len(a.elts) != len(b.elts):
            _refuse(test, "the lists differ in length. Give each key one value.")
        for x, y in zip(a.elts, b.elts, strict=True):
            _check_alike(test, x, y)
        return
    for key, value in ((a, b), (b, a)):
        if isinstance(key, ast.Name) and _truth(key) is None:
            _check_value(test, key.id, value)
    if (kinds := {_kind(a), _kind(b)}) != {_FLAG, _NUMBER} and len(kinds) > 1:
        advice = "Put words in quotes, and numbers, true and false without."
        if _names(a) == {"window"}:
            advice = "Use `window`, `window_left` or `window_right`."
        elif _kind(b) == _LIST:
            advice = (
                f"Write `{ast.unparse(a)} {'not in' if isinstance(test.ops[0], ast.NotEq) else 'in'} [...]`."
            )
        _refuse(test, f"it compares {_kind(a)} with {_kind(b)}. {advice}")


def _check_value(test: ast.Compare, name: str, value: ast.expr) -> None:
    choices = _WORDS.get(name, ())
    # A count that is off equals false, but one that is on does not equal true.
    if name not in _FLAGS and _truth(value) is not None and (_truth(value) or name in _TEXTS | NEVER_OFF):
        advice = "Compare it with a value." if name in NEVER_OFF else f"Write `{name}` or `not {name}`."
        _refuse(test, f"{name} is {_kind(ast.Name(name))}. {advice}")
    match value:
        case ast.Name(id=word) if word in choices:
            _refuse(test, f"{word} is read as a key. Write {word!r}, in quotes.")
        case ast.Name(id=other) if choices and other in _WORDS and not set(choices) & set(_WORDS[other]):
            _refuse(test, f"{name} and {other} have no value in common. Compare each with a word in quotes.")
        case ast.Constant(value=word) if choices and word not in choices:
            _refuse(test, f"{name} is never {shown(word)}. {suggest(word, choices)}")
        case ast.Constant(value=str(word)) if name == "id" and (spelt := Case.parse(word).id) != word:
            _refuse(test, f"that case's id is {spelt!r}. Write it so.")
        case ast.Constant(value=str(word)) if name == "capture":
            Case(seqlen_q=1, seqlen_k=1, head_dim=1, capture=word)


def _check_varies(node: ast.Compare | ast.BoolOp, trial: Trial) -> None:
    """Try the tests that are on one key at, between and beyond their constants."""
    tests: dict[str, list[ast.expr]] = defaultdict(list)
    for test in node.values if isinstance(node, ast.BoolOp) else [node]:
        if len(names := _names(test)) == 1 and not any(isinstance(x, ast.BinOp) for x in ast.walk(test)):
            tests[names.pop()].append(test)
    for name, group in tests.items():
        joined = ast.BoolOp(node.op, group) if isinstance(node, ast.BoolOp) and group[1:] else group[0]
        constants = [part.value for part in ast.walk(joined) if isinstance(part, ast.Constant)]
        if len(constants) > _MOST_TRIED or (name in _TEXTS and name not in _WORDS):
            continue
        edges = sorted(
            {sign * x for x in (1, *constants) if isinstance(x, int | float) for sign in (-1, 0, 1)}
        )
        numbers = [-1e308, *edges, *((x + y) / 2 for x, y in pairwise(edges)), 1e308]
        values = [False, True] if name in _FLAGS else ["", *_WORDS[name]] if name in _WORDS else numbers
        if len(outcomes := set(trial(joined, name, values))) == 1:
            advice = f"Check each `and` and `or`, or write `{name} in [...]` or `{name} not in [...]`."
            if name in _FLAGS:
                advice = (
                    f"Write `{name}` or `not {name}`" + ", or use `window_left`" * (name == "window") + "."
                )
            _refuse(joined, f"it is {'always' if outcomes.pop() else 'never'} true. {advice}")
