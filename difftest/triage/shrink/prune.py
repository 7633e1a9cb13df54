"""Source text without the branches that known values rule out. Text is edited in place, so comments stay.

A value is known by the last two words of its expression, less their underscores: `self._case.mask` is
"case.mask", and `self.packing(name)` is "self.packing()". "fused.*" stands for all that a module has.
A condition that is not understood stays, with both its branches.
"""

import ast
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

Edit = tuple[int, int, str]  # the bytes from, and up to, and what replaces them
Known = Mapping[str, object]

_UNKNOWN: Any = object()
_COMPARISONS: dict[type[ast.cmpop], Callable[[Any, Any], bool]] = {
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.In: lambda x, among: x in among,
    ast.NotIn: lambda x, among: x not in among,
}
_EXITS = (ast.Return, ast.Raise, ast.Continue, ast.Break)


class Text:
    def __init__(self, source: bytes) -> None:
        self.source, self.tree = source, ast.parse(source)
        self.lines = source.splitlines(keepends=True)
        self._starts = [0, *itertools.accumulate(map(len, self.lines))]

    def offset(self, line: int, column: int = 0) -> int:
        return self._starts[line - 1] + column

    def span(self, node: ast.expr | ast.stmt) -> tuple[int, int]:
        end = self.offset(node.end_lineno or 0, node.end_col_offset or 0)
        return self.offset(node.lineno, node.col_offset), end

    def extent(self, node: ast.stmt) -> tuple[int, int]:
        """Its whole lines, with its decorators and the comment above it."""
        first = min(each.lineno for each in [node, *getattr(node, "decorator_list", [])])
        while first > 1 and self.lines[first - 2].lstrip().startswith(b"#"):
            first -= 1
        return self.offset(first), self.offset((node.end_lineno or 0) + 1)

    def edited(self, start: int, end: int, edits: list[Edit]) -> bytes:
        text = self.source[:end]
        for low, high, new in sorted(edits, reverse=True):
            text = text[:low] + new.encode() + text[high:]
        return text[start:]


def pruned(source: bytes, known: Known) -> Text:
    text, settled = Text(source), set[bytes]()
    while known:
        edits = []
        for function in _functions(text.tree):
            if (own := text.source[slice(*text.span(function))]) in settled:
                continue
            if edit := next(_Pruner(text, function, known).edits(), None):
                edits.append(edit)
            else:
                settled.add(own)
        if not edits:
            break
        text = Text(text.edited(0, len(text.source), edits))
    return text


def _functions(tree: ast.Module) -> Iterator[ast.FunctionDef]:
    for top in tree.body:
        members = top.body if isinstance(top, ast.ClassDef) else [top]
        yield from (node for node in members if isinstance(node, ast.FunctionDef))


def _key(node: ast.expr) -> str:
    match node:
        case ast.Call(func=function):
            return f"{_key(function)}()"
        case ast.Attribute(value=ast.Name(id=owner) | ast.Attribute(attr=owner), attr=name):
            return f"{owner.lstrip('_')}.{name.lstrip('_')}"
        case ast.Name(id=name):
            return name
    return ""


def _names(node: ast.AST, context: type[ast.expr_context]) -> Counter[str]:
    return Counter(n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, context))


class _Pruner:
    """The edits to one function. Only the first is valid, since they may overlap."""

    def __init__(self, text: Text, function: ast.FunctionDef, known: Known) -> None:
        self._text, self._known = text, dict(known)
        self._nodes = list(ast.walk(function))
        updated = (node.target for node in self._nodes if isinstance(node, ast.AugAssign))
        self._reads = _names(function, ast.Load) + Counter(n.id for n in updated if isinstance(n, ast.Name))
        self._reads += _names(function, ast.Del)
        stores = _names(function, ast.Store) + Counter(n.arg for n in self._nodes if isinstance(n, ast.arg))
        for node in self._nodes:
            match node:
                case ast.NamedExpr(ast.Name(name), value) | ast.Assign([ast.Name(name)], value):
                    if stores[name] == 1 and (found := self._value(value)) is not _UNKNOWN:
                        self._known[name] = found

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=value):
                return value
            case ast.NamedExpr(value=inner):
                return self._value(inner)
            case ast.UnaryOp(op=ast.Not(), operand=inner):
                return _UNKNOWN if (truth := self._truth(inner)) is None else not truth
            case ast.BoolOp(op=op, values=[first, *_]) if self._truth(first) is isinstance(op, ast.Or):
                return self._value(first)
            case ast.BinOp(left=left, op=ast.BitAnd()) if self._value(left) == ():
                return ()
            case ast.Compare(left=left, ops=[op], comparators=[right]) if type(op) in _COMPARISONS:
                sides = self._value(left), self._value(right)
                return _UNKNOWN if _UNKNOWN in sides else _COMPARISONS[type(op)](*sides)
        key = _key(node)
        return self._known.get(key, self._known.get(f"{key.partition('.')[0]}.*", _UNKNOWN))

    def _truth(self, node: ast.expr) -> bool | None:
        if not isinstance(node, ast.BoolOp):
            return None if (value := self._value(node)) is _UNKNOWN else bool(value)
        decisive, truths = isinstance(node.op, ast.Or), []
        for operand in node.values:
            truths.append(self._truth(operand))
            if truths[-1] is decisive:
                return decisive
            if truths[-1] is None and any(isinstance(each, ast.Call) for each in ast.walk(operand)):
                return None  # The call may have an effect.
        return None if None in truths else not decisive

    def _decided(self, test: ast.expr, dead: Callable[[bool], list[Any]]) -> bool | None:
        """None too if the test binds a name that is read by code that stays."""
        if (truth := self._truth(test)) is None or not (bound := _names(test, ast.Store)):
            return truth
        reads = self._reads.copy()
        for node in [test, *dead(truth)]:
            reads -= _names(node, ast.Load)
        return None if bound.keys() & reads.keys() else truth

    def edits(self) -> Iterator[Edit]:
        for node in self._nodes:
            for block in (getattr(node, "body", None), getattr(node, "orelse", None)):
                if isinstance(block, list):
                    yield from self._in_block(block)
            if isinstance(node, ast.IfExp):
                yield from self._of_choice(node)
            elif isinstance(node, ast.BoolOp) and not _names(node, ast.Store):
                value = self._value(node)
                if value is None or isinstance(value, bool):
                    yield *self._text.span(node), repr(value)

    def _of_choice(self, node: ast.IfExp) -> Iterator[Edit]:
        truth = self._decided(node.test, lambda truth: [node.orelse if truth else node.body])
        if truth is not None:
            kept = node.body if truth else node.orelse
            text = self._text.source[slice(*self._text.span(kept))].decode()
            yield (
                *self._text.span(node),
                f"({text})" if "\n" in text or isinstance(kept, ast.NamedExpr) else text,
            )

    def _in_block(self, block: list[ast.stmt]) -> Iterator[Edit]:
        text = self._text
        for index, node in enumerate(block):
            rest = block[index + 1 :]
            if isinstance(node, _EXITS) and rest:
                yield text.extent(node)[1], text.extent(rest[-1])[1], ""
            elif isinstance(node, ast.If):
                yield from self._of_branch(node, rest, alone=len(block) == 1)
            elif len(block) > 1 and self._is_left_over(node):
                yield *text.extent(node), ""

    def _is_left_over(self, node: ast.stmt) -> bool:
        """Whether it has no effect, now that the branches are gone."""
        match node:
            case ast.For(iter=value, body=[ast.Pass()], orelse=[]):
                return isinstance(value, ast.Constant) or _key(value).endswith(".items()")
            case ast.Assign([ast.Name(name)], ast.Name(same)) if name == same:
                return True
            case ast.Assign([ast.Name(name)], value) if name not in self._reads:
                shared = any(isinstance(each, ast.Global | ast.Nonlocal) for each in self._nodes)
                return not shared and not any(
                    isinstance(n, ast.Call | ast.NamedExpr) for n in ast.walk(value)
                )
        return False

    def _of_branch(self, node: ast.If, rest: list[ast.stmt], alone: bool) -> Iterator[Edit]:
        def dead(truth: bool) -> list[ast.stmt]:
            exits = truth and isinstance(node.body[-1], _EXITS)
            return (node.orelse if truth else node.body) + (rest if exits else [])

        if (truth := self._decided(node.test, dead)) is None:
            return
        text, kept = self._text, node.body if truth else node.orelse
        indent, is_elif = " " * node.col_offset, text.source.startswith(b"elif", text.span(node)[0])
        if not kept:
            yield *text.extent(node), f"{indent}pass\n" if alone and not is_elif else ""
            return
        new = text.source[text.extent(kept[0])[0] : text.extent(kept[-1])[1]].decode()
        if kept[0].col_offset == node.col_offset:  # It is an `elif`.
            new = new if is_elif else new.replace(f"{indent}elif", f"{indent}if", 1)
        elif is_elif:
            new = f"{indent}else:\n{new}"
        else:
            deeper = " " * (kept[0].col_offset - node.col_offset)
            new = "".join(line.removeprefix(deeper) for line in new.splitlines(keepends=True))
        yield *text.extent(node), new
