"""For `difftest exec`: our FmhaKernel under the name that the users' scripts import, if they have none."""

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

_NAMES = ("dsv4", "dsv4.kernels", "dsv4.kernels.attention", "dsv4.kernels.attention.fmha")


class Dsv4Fallback(MetaPathFinder, Loader):
    """An import hook for `dsv4`. Last in `sys.meta_path`, it is asked only if nothing else has the name."""

    def __init__(self, script: Path, say: Callable[[str], None]) -> None:
        self._near, self._say, self._in_use = (Path.cwd(), *script.resolve().parents), say, False

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name == _NAMES[0]:
            # A user who has a dsv4 nearby means that one, and a pass by our kernel would mislead.
            for folder in self._near:
                if (folder / "dsv4/kernels").is_dir():
                    raise ModuleNotFoundError(
                        f"dsv4 is not importable, but {folder} holds it. Put that folder on PYTHONPATH.",
                        name=name,
                    )
            self._in_use = True
        return ModuleSpec(name, self, is_package=True) if self._in_use and name in _NAMES else None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ == _NAMES[-1]:
            vars(module)["FmhaKernel"] = import_module("difftest.impls.fmha").FmhaKernel
            self._say("no dsv4 package is importable, so difftest's own FmhaKernel stands in")

    def origin(self) -> str | None:
        """Which FmhaKernel the script got, if any."""
        if (module := sys.modules.get(_NAMES[-1])) is None:
            return None
        return "difftest's own, and not one of yours" if self._in_use else module.__file__
