"""Our own source as text that needs no difftest: the definitions that some names need, in one namespace.

An adapter's `masks.band` becomes `masks_band`. Other definitions keep their names if they can, and their
classes keep only the methods that something mentions. Comments stay, and nothing is imported.
"""

import ast
import builtins
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from ...adapter.registry import Spec
from .modules import ADAPTERS, Module, Name, Uses, read
from .prune import Known


@dataclass
class Tailoring:
    """How the script's copy of the source differs from ours."""

    # Another definition, or an expression. A dotted one is of a module that the script then imports.
    stand_ins: Mapping[Name, Name | str] = field(default_factory=dict)
    additions: Mapping[str, str] = field(default_factory=dict)  # by module; see `modules.read`
    known: Mapping[str, Known] = field(default_factory=dict)  # by module, and under "" for all but adapters
    left_out: Iterable[str] = ()  # methods, such as "Case.__post_init__"
    reserved: Iterable[str] = ()  # the names that the script itself binds


def adapter_of(spec: Spec) -> tuple[Name, str]:
    """A built-in adapter's name, and what follows it in the expression that gives the function."""
    source, _, function = spec.target.rpartition(":")
    module = f"{ADAPTERS}.{source.rpartition('.')[2]}"
    if not spec.variant:
        return Name(module, function), ""
    options = ", ".join(f"{option}=True" for option in spec.variant.split("+")[1:])
    return Name(module, "variant"), f"({options})"


def _is_adapter(module: str) -> bool:
    return module.partition(".")[0] == ADAPTERS


class Inliner:
    """`sections` gives the names that each part of the script is for."""

    def __init__(self, sections: Mapping[str, Iterable[Name]], tailoring: Tailoring) -> None:
        self._tailoring, self._attributes = tailoring, set[str]()
        self._modules: dict[str, Module] = {}
        self.imports: set[str] = set()
        self.packages: set[str] = set()  # to be copied beside the script
        self._needed: dict[Name, bool] = {}  # whether every mention is plain
        self._bound = {*tailoring.reserved, *vars(builtins)}
        while True:  # A method that is kept may mention another.
            self._seen: set[ast.stmt] = set()
            before = len(self._attributes)
            taken = {title: self._take_all(names) for title, names in sections.items()}
            if len(self._attributes) == before:
                break
        self._counts = Counter(each.name for each in self._needed if not _is_adapter(each.module))
        # Each definition comes after those that it needs.
        self.sections = {title: [self._text(*each) for each in parts] for title, parts in taken.items()}

    def spelling(self, name: Name) -> str:
        target = self._resolved(name)
        if isinstance(target, str):
            return target
        module, own = target
        if (
            self._needed[target]
            and self._counts[own] == 1
            and not (_is_adapter(module) or own in self._bound)
        ):
            return own
        prefix = module.rpartition(".")[2]
        return f"_{prefix}{own}" if own.startswith("_") else f"{prefix}_{own}"

    def _module(self, name: str) -> Module:
        if name not in self._modules:
            known = self._tailoring.known
            values = {} if _is_adapter(name) else {**known.get("", {}), **known.get(name, {})}
            self._modules[name] = read(name, values, self._tailoring.additions.get(name, ""))
        return self._modules[name]

    def _resolved(self, name: Name) -> Name | str:
        if (other := self._tailoring.stand_ins.get(name)) is not None:
            return other if isinstance(other, str) else self._resolved(other)
        module = self._module(name.module)
        return name if name.name in module.defined else self._resolved(module.borrowed[name.name])

    def _take_all(self, names: Iterable[Name]) -> list[tuple[Module, ast.stmt]]:
        taken: list[tuple[Module, ast.stmt]] = []
        for name in names:
            self._take(name, True, taken)
        return taken

    def _take(self, name: Name, plain: bool, taken: list[tuple[Module, ast.stmt]]) -> None:
        target = self._resolved(name)
        if isinstance(target, str):
            self.imports.update([f"import {target.partition('.')[0]}"] * ("." in target))
            return
        self._needed[target] = self._needed.get(target, True) and plain
        module = self._module(target.module)
        if (node := module.defined[target.name]) in self._seen:
            return
        self._seen.add(node)
        for uses in self._uses(module, node):
            self.imports.update(uses.imports.values())
            self._bound.update(uses.imports)
            self.packages |= uses.packages
            self._attributes.update(() if _is_adapter(module.name) else uses.attributes)
            for mention in uses.mentions:
                self._take(mention.target, mention.plain, taken)
        taken.append((module, node))

    def _methods(self, module: Module, node: ast.stmt) -> dict[ast.stmt, bool]:
        """Whether each is kept. A base class may call any of them."""
        if not isinstance(node, ast.ClassDef):
            return {}
        whole = _is_adapter(module.name) or any(ast.unparse(base) != "NamedTuple" for base in node.bases)
        return {
            each: (whole or each.name.startswith("__") or each.name in self._attributes)
            and f"{node.name}.{each.name}" not in self._tailoring.left_out
            for each in node.body
            if isinstance(each, ast.FunctionDef)
        }

    def _uses(self, module: Module, node: ast.stmt) -> list[Uses]:
        methods = [each for each, kept in self._methods(module, node).items() if kept]
        return [module.uses(each) for each in (node, *methods)]

    def _text(self, module: Module, node: ast.stmt) -> str:
        text, edits = module.text, []
        for uses in self._uses(module, node):
            edits += uses.edits
            for start, end, target, plain in uses.mentions:
                if (new := self.spelling(target)) != target.name or not plain:
                    edits.append((start, end, new))
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            start = text.source.index(b" " + node.name.encode(), text.span(node)[0]) + 1
            edits.append((start, start + len(node.name), self.spelling(Name(module.name, node.name))))
        for method, kept in self._methods(module, node).items():
            if not kept:
                start, end = text.extent(method)
                edits.append((start - (text.source[start - 2 : start] == b"\n\n"), end, ""))
        return text.edited(*text.extent(node), edits).decode().rstrip()
