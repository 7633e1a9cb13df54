"""One of our modules, read and not imported: what it defines, and what each definition refers to."""

import ast
import functools
import re
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from .prune import Edit, Known, Text, pruned

ADAPTERS = "impls"
# A package of kernels that an adapter imports is copied beside the script, under this prefix.
COPY_PREFIX = "repro_"
_FUNCTIONS = (ast.FunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
# They only tell difftest about the function.
_REGISTRATIONS = ("difftest.implementation", "pattern")


class Name(NamedTuple):
    module: str  # within difftest, such as "oracle.checks"; empty for the package itself
    name: str


class Mention(NamedTuple):
    start: int
    end: int
    target: Name
    plain: bool  # written as its own name, so no local variable there hides that name


class Uses:
    """What a definition needs."""

    def __init__(self) -> None:
        self.mentions: list[Mention] = []
        self.edits: list[Edit] = []
        self.imports: dict[str, str] = {}  # a name, and the statement that binds it
        self.attributes: set[str] = set()
        self.packages: set[str] = set()


def adapters_folder() -> Path:
    return Path(str(files(f"difftest.{ADAPTERS}")))


def _path(module: str) -> Path:
    first, *rest = module.split(".")
    path = (adapters_folder() if first == ADAPTERS else Path(__file__).parents[2] / first).joinpath(*rest)
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


def _bound(node: ast.AST) -> Iterator[str]:
    """The names that it binds in the scope that holds it."""
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            yield name
            return
        case ast.Lambda():
            return
        case ast.comprehension():
            yield from (name for each in (node.iter, *node.ifs) for name in _bound(each))
            return
        case ast.Name(id=name, ctx=ast.Store()) | ast.ExceptHandler(name=str(name)):
            yield name
        case ast.MatchAs(name=str(name)) | ast.MatchStar(name=str(name)):
            yield name
        case ast.alias():
            yield node.asname or node.name.partition(".")[0]
    for child in ast.iter_child_nodes(node):
        yield from _bound(child)


def _registers(node: ast.expr) -> bool:
    return ast.unparse(node.func if isinstance(node, ast.Call) else node) in _REGISTRATIONS


class Module:
    def __init__(self, name: str, text: Text) -> None:
        self.name, self.text = name, text
        self.defined: dict[str, ast.stmt] = {}
        self.borrowed: dict[str, Name] = {}
        self._modules: dict[str, str] = {}  # of ours
        self._imports: dict[str, str] = {}
        self._uses: dict[ast.stmt, Uses] = {}
        for top in text.tree.body:
            typing = isinstance(top, ast.If) and ast.unparse(top.test) == "TYPE_CHECKING"
            for node in top.body if isinstance(top, ast.If) and typing else [top]:
                if isinstance(node, ast.Import | ast.ImportFrom):
                    self._read_import(node)
                else:
                    self.defined |= dict.fromkeys(_bound(node), node)

    def _read_import(self, node: ast.Import | ast.ImportFrom) -> None:
        source, level = getattr(node, "module", None) or "", getattr(node, "level", 0)
        ours = level or source.partition(".")[0] == "difftest"
        parts = [*self.name.split(".")[:-level], source] if level else source.split(".")[1:]
        origin = ".".join(filter(None, parts))
        for alias in node.names:
            (local,) = _bound(alias)
            if ours and _path(inner := f"{origin}.{alias.name}".lstrip(".")).is_file():
                self._modules[local] = inner
            elif ours:
                self.borrowed[local] = Name(origin, alias.name)
            elif alias.name == "difftest":
                self._modules[local] = ""
            else:
                self._imports[local] = (f"from {source} " if source else "") + f"import {ast.unparse(alias)}"

    def uses(self, node: ast.stmt) -> Uses:
        """Of a top-level statement or a method. A class's own leave out those of its methods."""
        if node not in self._uses:
            self._uses[node] = uses = Uses()
            if not isinstance(node, ast.ClassDef):
                self._visit(node, set(), uses)
                return uses
            for part in (*node.decorator_list, *node.bases, *node.keywords):
                self._visit(part, set(), uses)
            local = {name for each in node.body for name in _bound(each)}
            for each in node.body:
                if not isinstance(each, ast.FunctionDef):
                    self._visit(each, local, uses)
        return self._uses[node]

    def _visit(self, node: ast.AST, local: set[str], uses: Uses) -> None:
        text, children = self.text, list(ast.iter_child_nodes(node))
        match node:
            case ast.Call(func=ast.Call() as declaration, args=[function]) if _registers(declaration):
                (start, end), (low, high) = text.span(node), text.span(function)
                uses.edits += [(start, low, ""), (high, end, "")]
                children = [function]
            case ast.Attribute(value=ast.Name(id=name)) if name in self._modules.keys() - local:
                uses.mentions.append(Mention(*text.span(node), Name(self._modules[name], node.attr), False))
                return
            case ast.Attribute(attr=name):
                uses.attributes.add(name)
            case ast.Name(id=name) if name not in local:
                if name in self.defined or name in self.borrowed:
                    target = Name(self.name, name) if name in self.defined else self.borrowed[name]
                    uses.mentions.append(Mention(*text.span(node), target, target.name == name))
                elif name in self._imports:
                    uses.imports[name] = self._imports[name]
            case ast.ImportFrom(level=1, module=str(package)) if self.name.startswith(ADAPTERS):
                uses.packages.add(package)
                names = ", ".join(map(ast.unparse, node.names))
                uses.edits.append((*text.span(node), f"from {COPY_PREFIX}{package} import {names}"))
            case ast.FunctionDef():
                for decorator in filter(_registers, node.decorator_list):
                    children.remove(decorator)
                    lines = decorator.lineno, (decorator.end_lineno or 0) + 1
                    uses.edits.append((text.offset(lines[0]), text.offset(lines[1]), ""))
        inner, inside = local, children
        if isinstance(node, _COMPREHENSIONS):
            inner = local | {name for each in node.generators for name in _bound(each.target)}
        elif isinstance(node, _FUNCTIONS):
            inside = [*node.body] if isinstance(node.body, list) else [node.body]
            inner = local | {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)}
            inner |= {name for each in inside for name in _bound(each)}
        for child in children:
            self._visit(child, inner if child in inside else local, uses)


def read(name: str, known: Known, addition: str) -> Module:
    """The module as `known` leaves it. Definitions in `addition` replace its own."""
    source = _path(name).read_text("utf-8") + addition
    relevant = (pair for pair in known.items() if all(word in source for word in re.findall(r"\w+", pair[0])))
    return _parsed(name, source, tuple(relevant))


@functools.lru_cache(maxsize=512)
def _parsed(name: str, source: str, known: tuple[tuple[str, object], ...]) -> Module:
    return Module(name, pruned(source.encode(), dict(known)))
