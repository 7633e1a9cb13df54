"""Finds and imports the user's own `dsv4` package."""

import sys
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import difftest

from . import needs

_REMEDY = "run in the folder that holds your dsv4 package, or put that folder on PYTHONPATH"
_LOCAL = Path("dsv4/kernels")


def has_only_production() -> bool:
    """Whether the package has `production.py`, and no longer `fmha`. This imports nothing."""
    if _LOCAL.is_dir():
        folders = [_LOCAL / "attention"]
    else:
        roots = spec.submodule_search_locations if (spec := find_spec("dsv4")) else None
        folders = [Path(root, "kernels/attention") for root in roots or ()]
    names = {path.name for folder in folders for path in folder.glob("*")}
    return "production.py" in names and not names & {"fmha", "fmha.py"}


def load(name: str, entry_point: str) -> ModuleType:
    """Import `dsv4.kernels.attention.NAME`, which must have this entry point, or raise Unavailable."""
    if local := _LOCAL.is_dir():
        sys.path.insert(0, str(Path.cwd()))
    if find_spec("dsv4") is None:
        raise difftest.Unavailable(f"no package named dsv4 is importable: {_REMEDY}")
    module = needs.module(f"dsv4.kernels.attention.{name}", "mend that, and run again")
    if not hasattr(module, entry_point):
        raise difftest.Unavailable(f"{module.__file__} has no {entry_point}: {_REMEDY}")
    # A folder with no __init__.py loses to any regular package, wherever that lies.
    if local and not Path(module.__file__ or "").resolve().is_relative_to(_LOCAL.resolve()):
        raise difftest.Unavailable(f"{module.__file__} shadows the dsv4 here: add dsv4/__init__.py")
    return module
