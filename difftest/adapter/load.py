"""Importing an implementation."""

import contextlib
import functools
import hashlib
import importlib
import importlib.util
import re
import sys
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from ..errors import Unavailable, UsageError, shown, suggest
from ..results.failures import Code, Failure
from ..results.known_failures import read_ledger
from . import pin, variants
from .declaration import Declaration, declaration_of, with_declaration
from .overrides import overridden
from .registry import Spec, import_root, registered, split_alias

_FRAMEWORK = Path(__file__).resolve().parents[1]
_read_once = functools.cache(read_ledger)


def load_function(spec: Spec) -> Callable[..., Any]:
    """Import the spec's function. For `+all`, return the first variant that it stands for."""
    source, _, attribute = spec.target.rpartition(":")
    pin.log_as(spec)
    try:
        module = _import_file(spec.file.resolve()) if spec.file else _import_module(source)
    except (Exception, SystemExit) as error:
        raise UsageError(f"{source} failed to import: {describe(error)}. {_remedy(error)}") from None
    try:
        function = functools.reduce(getattr, attribute.split("."), module)
    except AttributeError:
        names = [name for name, value in vars(module).items() if callable(value) and name[0] != "_"]
        advice = suggest(attribute, names) if names else "Define it there."
        raise UsageError(f"{source} has no function {attribute!r}. {advice}") from None
    if not callable(function):
        raise UsageError(f"{attribute} is a {type(function).__name__}. Name a function.")
    chosen = _variant(spec, function) if spec.variant else function
    return overridden(chosen, spec.overrides) if spec.overrides else chosen


def _variant(spec: Spec, plain: Callable[..., Any]) -> Callable[..., Any]:
    base = declaration_of(plain)
    adapter = variants.split(split_alias(spec.argument)[1])[0]
    options = variants.expand(adapter, spec.variant, variants.options_of(base.variants))[0].split("+")[1:]
    if not (options and base.variants):
        return plain
    try:
        function = base.variants(**dict.fromkeys(options, True))
    except Unavailable:
        raise
    except Exception as error:
        raise UsageError(f"its variants function raised {describe(error)}. {_remedy(error)}") from None
    if not callable(function):
        raise UsageError(f"its variants function returned {shown(function)}. Return the adapter.")
    shared = ("name", "variants", "own_process", "known_failures", "dispatches_to", "skip_unless_named")
    inherited = {key: getattr(base, key) for key in shared}
    return with_declaration(function, replace(declaration_of(function), **inherited))


def known_failure_tables(spec: Spec, declared: Declaration) -> dict[str, list[dict[str, Any]]]:
    """Return the `known` and `tested` tables that name this adapter in its own file of known failures.

    The name in results plays no part, so an alias keeps them, and a user's own `fa4` does not gain them.
    """
    names = {declared.name, spec.target.rpartition(":")[2]}
    names |= {name for name, target in registered() if target == spec.target}
    if not (file := declared.known_failures):
        return {}
    tables = {
        kind: [table for table in _read_once(file, kind) if table["impl"] in names]
        for kind in ("known", "tested")
    }
    # A dispatcher may pad or convert its arguments first, so a pass through it is no news.
    tables["known"] += [
        table | {"backend": backend, "sometimes": True}
        for backend, adapter in declared.dispatches_to
        for table in _read_once(file, "known")
        if table["impl"] == adapter and table.get("backend", "") in backend
    ]
    return tables


def describe(error: BaseException) -> Failure:
    """Return an exception as a failure, with the innermost place that is not ours or torch's."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(("<", str(_FRAMEWORK), contextlib.__file__))
        and "/torch/" not in frame.filename
    ]
    place = f"{Path(frames[-1].filename).name}, line {frames[-1].lineno}" if frames else ""
    text = re.sub(r"\x1b\[[0-9;]*m", "", str(error)).strip()  # Some compilers colour their errors.
    text = text if len(text) <= 2000 else text[:2000] + " ..."
    return Failure(Code.EXCEPTION, data={"type": type(error).__name__, "message": text, "place": place})


def _remedy(error: BaseException) -> str:
    if isinstance(error, ModuleNotFoundError):
        return f"Install {error.name}, or put its folder on PYTHONPATH."
    return "Mend that, and run again."


def _import_module(name: str) -> ModuleType:
    if str(Path.cwd()) not in sys.path and not name.startswith("difftest."):
        sys.path.insert(0, str(Path.cwd()))
    return importlib.import_module(name)


@functools.cache
def _import_file(file: Path) -> ModuleType:
    root = import_root(file)
    if str(root) not in sys.path:
        sys.path.insert(0, str(root))
    if root != file.parent:
        dotted = ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
        module = importlib.import_module(dotted)
        if Path(module.__file__ or "").resolve() != file:
            raise ImportError(f"the name {dotted} belongs to {module.__file__}; rename the package")
        return module
    # Under its own name if that is free, so that a helper which imports it gets this copy.
    taken = file.stem in sys.modules or not file.stem.isidentifier()
    name = f"_difftest_{hashlib.sha256(bytes(file)).hexdigest()[:12]}" if taken else file.stem
    module_spec = importlib.util.spec_from_file_location(name, file)
    assert module_spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(module_spec)
    try:
        # From source: cached bytecode misses an edit that keeps the file's size and second.
        exec(compile(file.read_bytes(), str(file), "exec", dont_inherit=True), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module
