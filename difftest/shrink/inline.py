"""A built-in adapter as source that needs no difftest: the definitions that it uses, in one namespace.

`masks.band` becomes `masks_band`. Text is edited in place, so comments stay. Nothing is imported.
"""

import ast
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path

from ..adapter.registry import Spec

# A package of kernels that an adapter imports is copied beside the script, under this prefix.
COPY_PREFIX = "repro_"
# What stands for each name of the public API, and the import that it needs.
_STAND_INS = {
    "Case": ("object", None),
    "Unavailable": ("RuntimeError", None),
    "compiling": ("contextlib.nullcontext", "import contextlib"),
    "timed": ("contextlib.nullcontext", "import contextlib"),
    "report_backend": ("say_once", None),
}
_FUNCTIONS = (ast.FunctionDef, ast.Lambda)

Edit = tuple[int, int, str]  # the bytes from, and up to, and what replaces them


def adapters_folder() -> Path:
    return Path(str(files("difftest.impls")))


def _flat(module: str, name: str) -> str:
    return f"_{module}{name}" if name.startswith("_") else f"{module}_{name}"


class _Module:
    def __init__(self, name: str) -> None:
        self.name, self.source = name, (adapters_folder() / f"{name}.py").read_bytes()
        self.lines = self.source.splitlines(keepends=True)
        self.defined: dict[str, ast.stmt] = {}
        self.borrowed: dict[str, tuple[str, str]] = {}  # from a sibling, or from difftest
        self.modules: set[str] = set()  # siblings, and difftest
        self.imports: dict[str, str] = {}
        for node in ast.parse(self.source).body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                self._read_import(node)
            elif isinstance(node, ast.FunctionDef | ast.ClassDef):
                self.defined[node.name] = node
            else:
                self.defined |= dict.fromkeys(_stored(node), node)

    def _read_import(self, node: ast.Import | ast.ImportFrom) -> None:
        source, level = getattr(node, "module", None), getattr(node, "level", 0)
        for alias in node.names:
            local = alias.asname or alias.name.partition(".")[0]
            if source and (level or source == "difftest"):
                self.borrowed[local] = source, alias.name
            elif level or alias.name == "difftest":
                self.modules.add(local)
            else:
                self.imports[local] = (f"from {source} " if source else "") + f"import {ast.unparse(alias)}"

    def offset(self, line: int, column: int = 0) -> int:
        return sum(map(len, self.lines[: line - 1])) + column

    def span(self, node: ast.expr | ast.stmt) -> tuple[int, int]:
        end = self.offset(node.end_lineno or 0, node.end_col_offset or 0)
        return self.offset(node.lineno, node.col_offset), end


def _stored(node: ast.AST) -> set[str]:
    """The names that are bound anywhere in it."""
    nodes = list(ast.walk(node))
    return {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}


def _locals(function: ast.AST) -> set[str]:
    names = _stored(function)
    for node in list(ast.walk(function))[1:]:
        if isinstance(node, ast.arg):
            names.add(node.arg)
        elif isinstance(node, ast.FunctionDef):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name)
    return names


def _is_declaration(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func) == "difftest.implementation"


class Inliner:
    def __init__(self) -> None:
        self.imports: set[str] = set()
        self.packages: set[str] = set()  # to be copied beside the script
        self.definitions: list[str] = []  # each after those that it needs
        self._modules: dict[str, _Module] = {}
        self._taken: set[ast.stmt] = set()

    def add(self, spec: Spec) -> str:
        """The expression that gives this adapter."""
        source, _, function = spec.target.rpartition(":")
        module = source.rpartition(".")[2]
        if not spec.variant:
            return self._need(module, function)
        options = ", ".join(f"{option}=True" for option in spec.variant.split("+"))
        return f"{self._need(module, 'variant')}({options})"

    def _need(self, source: str, name: str) -> str:
        if source == "difftest":
            text, statement = _STAND_INS[name]
            self.imports.update([statement] if statement else [])
            return text
        module = self._modules.get(source) or self._modules.setdefault(source, _Module(source))
        if name in module.borrowed:
            return self._need(*module.borrowed[name])
        if (node := module.defined[name]) not in self._taken:
            self._taken.add(node)
            self.definitions.append(self._rewritten(module, node))
        return _flat(source, name)

    def _rewritten(self, module: _Module, node: ast.stmt) -> str:
        first = min(each.lineno for each in [node, *getattr(node, "decorator_list", [])])
        while first > 1 and module.lines[first - 2].startswith(b"#"):
            first -= 1
        start, end = module.offset(first), module.offset((node.end_lineno or 0) + 1)
        edits = list(self._edits(module, node, set()))
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            name = module.source.index(b" " + node.name.encode(), module.span(node)[0]) + 1
            edits.append((name, name + len(node.name), _flat(module.name, node.name)))
        text = module.source[:end]
        for low, high, new in sorted(edits, reverse=True):
            text = text[:low] + new.encode() + text[high:]
        return text[start:].decode().rstrip()

    def _edits(self, module: _Module, node: ast.AST, local: set[str]) -> Iterator[Edit]:
        children = list(ast.iter_child_nodes(node))
        match node:
            case ast.Call(func=declaration, args=[function]) if _is_declaration(declaration):
                (start, end), (low, high) = module.span(node), module.span(function)
                yield from ((start, low, ""), (high, end, ""))
                children = [function]
            case ast.Attribute(value=ast.Name(id=name)) if name in module.modules - local:
                yield *module.span(node), self._need(name, node.attr)
                return
            case ast.Name(id=name) if name not in local:
                if name in module.defined or name in module.borrowed:
                    yield *module.span(node), self._need(module.name, name)
                elif name in module.imports:
                    self.imports.add(module.imports[name])
            case ast.ImportFrom(level=1, module=str(package)):
                self.packages.add(package)
                names = ", ".join(map(ast.unparse, node.names))
                yield *module.span(node), f"from {COPY_PREFIX}{package} import {names}"
            case ast.FunctionDef():
                for decorator in filter(_is_declaration, node.decorator_list):
                    children.remove(decorator)
                    yield module.offset(decorator.lineno), module.offset((decorator.end_lineno or 0) + 1), ""
        if isinstance(node, _FUNCTIONS):
            local = local | _locals(node)
        for child in children:
            yield from self._edits(module, child, local)
