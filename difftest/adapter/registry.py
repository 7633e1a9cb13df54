"""From what a user names to import strings. Nothing is imported here: that is a worker's job."""

import os
import stat
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import entry_points
from pathlib import Path

from ..errors import UsageError, suggest
from ..spec.files import at, file_mode
from . import variants

ENTRY_POINT_GROUP = "difftest.impls"
BUILT_IN = {
    "fp32": "difftest.impls.eager:fp32",
    "sdpa-math": "difftest.impls.sdpa:math",
    "sdpa-flash": "difftest.impls.sdpa:flash",
    "sdpa-efficient": "difftest.impls.sdpa:efficient",
    "sdpa-cudnn": "difftest.impls.sdpa:cudnn",
    "flex": "difftest.impls.flex:flex",
    "fa2": "difftest.impls.flash_attention:fa2",
    "fa3": "difftest.impls.flash_attention:fa3",
    "fa4": "difftest.impls.flash_attention_4:fa4",
    "fa4-sm100": "difftest.impls.flash_attention_4:fa4_sm100",
    "cutlass": "difftest.impls.cutlass_blackwell:cutlass_blackwell",
    "cutlass-hopper": "difftest.impls.cutlass_hopper:cutlass_hopper",
    "fmha": "difftest.impls.fmha_adapter:fmha",
    "fmha-sm90": "difftest.impls.fmha_sm90_adapter:fmha_sm90",
    "dsv4": "difftest.impls.dsv4_adapter:dsv4",
}
# FlashAttention 4 settles on one architecture for each process.
_OWN_PROCESS = (BUILT_IN["fa4-sm100"],)


@dataclass(frozen=True)
class Spec:
    argument: str  # what `--impl` takes to select it
    target: str  # FILE.py:FUNC or MODULE:FUNC
    name: str | None  # None until the function is loaded, as it may declare one
    named: bool  # the user asked for it, so it has to check something
    process: str = ""  # implementations with different values get different worker processes
    variant: str = ""  # its options, joined by +

    @property
    def built_in(self) -> bool:
        return self.target in BUILT_IN.values()

    @property
    def file(self) -> Path | None:
        source = self.target.rpartition(":")[0]
        return Path(source) if source.endswith(".py") else None


def registered() -> list[tuple[str, str]]:
    """(name, target) of the built-in implementations, and of those that packages register."""
    found = {(point.name, point.value) for point in entry_points(group=ENTRY_POINT_GROUP)}
    return [*BUILT_IN.items(), *sorted(found - set(BUILT_IN.items()))]


def resolve(arguments: Sequence[str], swept: Sequence[str] = ()) -> list[Spec]:
    """The implementations that `--impl` arguments name or, with none, every registered one.

    Each variant in `swept` joins them if its adapter is among them.
    """
    if not arguments:
        specs = [Spec(name, target, name, named=False) for name, target in registered()]
    else:
        specs = _keep_apart([spec for argument in dict.fromkeys(arguments) for spec in _resolve(argument)])
    bases = {spec.argument: spec for spec in specs}
    specs += [_variant(name, base.named) for name in swept if (base := bases.get(name.partition("+")[0]))]
    return [
        replace(spec, process=spec.target) if spec.target in _OWN_PROCESS else spec
        for spec in dict.fromkeys(specs)
    ]


def _variant(name: str, named: bool) -> Spec:
    base, _, options = name.partition("+")
    return Spec(name, BUILT_IN[base], name, named, variant=options)


def split_alias(argument: str, is_file: Callable[[str], object] = os.path.isfile) -> tuple[str, str]:
    """The NAME, which may be empty, and the IMPL of `[NAME=]IMPL`.

    `lr=3/kernel.py:f` can be read in two ways, and the files decide. Such a path comes back with `./`
    before it, which has only one reading.
    """
    name, equals, target = argument.partition("=")
    if not equals or "/" in name:
        return "", argument
    whole, rest = (text.rpartition(":")[0] or text for text in (argument, target))
    if not (whole.endswith(".py") and is_file(whole)):
        return name, target
    if is_file(rest):
        aliased = f"{name}=./{os.path.relpath(rest)}{target.removeprefix(rest)}"
        raise UsageError(
            f"--impl {argument} is ambiguous, as both {whole} and {rest} are files. "
            f"Write ./{argument} for the first, or {aliased} for the second."
        )
    return "", f"./{argument}"


def _resolve(argument: str) -> list[Spec]:
    name, target = split_alias(argument)
    if ":" in target:
        spec = Spec(argument if name else target, target, name or None, named=True)
        with at("--impl"):
            missing = spec.file and not stat.S_ISREG(file_mode(spec.file))
        if missing:
            other = f" or {name}={spec.file}" if name else ""
            raise UsageError(f"--impl {argument}: there is no file {spec.file}{other}. Check the path.")
        return [spec]
    if target.endswith(".py"):
        raise UsageError(f"--impl {argument}: name the function too, as {target}:FUNC.")
    known = registered()
    if specs := [Spec(argument, path, name or key, named=True) for key, path in known if key == target]:
        return specs
    if "+" in target:
        with at(f"--impl {argument}"):
            specs = [_variant(each, named=True) for each in variants.expand(target)]
        return [replace(spec, name=name, argument=argument) for spec in specs] if name else specs
    raise UsageError(
        f"--impl {argument}: no implementation has that name. {suggest(target, dict(known))} "
        "For your own, use FILE.py:FUNC or MODULE:FUNC."
    )


def import_root(file: Path) -> Path:
    """The folder that goes on `sys.path` for this file: its own, or the one above its package."""
    root = file.resolve().parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root = root.parent
    return root


def _keep_apart(specs: list[Spec]) -> list[Spec]:
    """Give each folder its own process if two hold a module of one name.

    In one process, old/kernel.py and new/kernel.py would both get the first `import helper`.
    """
    roots = {import_root(spec.file) for spec in specs if spec.file}
    if any(not spec.file and not spec.built_in for spec in specs):
        roots.add(Path.cwd())
    names = [name for root in roots for name in _importable(root)]
    if len(names) == len(set(names)):
        return specs
    return [replace(spec, process=str(import_root(spec.file))) if spec.file else spec for spec in specs]


def _importable(root: Path) -> set[str]:
    stems = {p.name.partition(".")[0] for p in root.iterdir() if p.is_dir() or p.suffix in (".py", ".so")}
    return stems - {"", "__pycache__"}
