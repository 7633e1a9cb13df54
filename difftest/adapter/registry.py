"""Turns `--impl` arguments into import strings. It imports nothing: only a worker does."""

import os
import stat
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.metadata import entry_points
from pathlib import Path

from ..errors import UsageError, suggest
from ..spec.files import at, file_mode
from . import variants

ENTRY_POINT_GROUP = "difftest.impls"
EMULATED_SUFFIX = "@emulated"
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
    "flashmla": "difftest.impls.flashmla:flashmla",
    "flashmla-sm100": "difftest.impls.flashmla:flashmla_sm100",
    "flashinfer": "difftest.impls.flashinfer:flashinfer",
    "cutlass": "difftest.impls.cutlass_blackwell:cutlass_blackwell",
    "cutlass-mla": "difftest.impls.cutlass_mla:cutlass_mla",
    "cutlass-hopper": "difftest.impls.cutlass_hopper:cutlass_hopper",
    "fmha": "difftest.impls.fmha_adapter:fmha",
    "fmha-sm90": "difftest.impls.fmha_sm90_adapter:fmha_sm90",
    "dsv4": "difftest.impls.dsv4_adapter:dsv4",
}
# A run with no `--impl` leaves these out, as the first release did, and does not import their libraries.
ONLY_IF_NAMED = {
    "sdpa": "difftest.impls.sdpa:public",
    "vllm": "difftest.impls.vllm_triton:unified",
    "vllm-decode": "difftest.impls.vllm_triton:decode",
    "vllm-prefill": "difftest.impls.vllm_triton:prefill",
    "sglang-decode": "difftest.impls.sglang_triton:decode",
    "sglang-extend": "difftest.impls.sglang_triton:extend",
}
BUILT_IN |= ONLY_IF_NAMED


@dataclass(frozen=True)
class Spec:
    argument: str  # what `--impl` takes to select it
    target: str  # FILE.py:FUNC or MODULE:FUNC
    name: str | None  # None until the function is loaded, as it may declare one
    named: bool  # the user asked for it, so it has to check something
    process: str = ""  # implementations with different values get different worker processes
    variant: str = ""  # its options, as in +smem_p+unpacked; only a worker can check or expand them
    suite: str = field(default="", compare=False)  # the one that asked for this variant, for messages
    emulate: bool = False  # even on a GPU that would run it natively
    overrides: str = ""  # options to try in place of its own; see overrides.py

    @property
    def suffix(self) -> str:
        """What follows its name, and its argument."""
        return EMULATED_SUFFIX * self.emulate

    @property
    def own_process(self) -> str:
        return self.target + self.variant + self.suffix

    @property
    def built_in(self) -> bool:
        return self.target in BUILT_IN.values()

    @property
    def file(self) -> Path | None:
        source = self.target.rpartition(":")[0]
        return Path(source) if source.endswith(".py") else None

    @property
    def aliased(self) -> bool:
        return self.name not in (None, self.argument)

    def as_variant(self, variant: str) -> "Spec":
        """Return the spec of the same adapter with these options. An alias stays as it is."""
        if self.aliased:
            return replace(self, variant=variant)
        argument = self.argument.removesuffix(self.variant) + variant
        return replace(self, variant=variant, argument=argument, name=self.name and argument)


def registered() -> list[tuple[str, str]]:
    """(name, target) of the built-in implementations, and of those that packages register."""
    found = {(point.name, point.value) for point in entry_points(group=ENTRY_POINT_GROUP)}
    return [*BUILT_IN.items(), *sorted(found - set(BUILT_IN.items()))]


def resolve(arguments: Sequence[str], swept: Mapping[str, str] | None = None) -> list[Spec]:
    """The implementations that `--impl` arguments name or, with none, those that run by default.

    `swept` maps variants to the suites that list them. Each joins them if its adapter is among them.
    """
    if not arguments:
        default = [pair for pair in registered() if pair not in ONLY_IF_NAMED.items()]
        specs = [Spec(name, target, name, named=False) for name, target in default]
    else:
        named = (_resolve(argument, f"--impl {argument}") for argument in dict.fromkeys(arguments))
        specs = _keep_apart([spec for each in named for spec in each])
    plain = {_adapter(spec): spec for spec in specs if not (spec.variant or spec.aliased)}
    for name, suite in (swept or {}).items():
        with at(f"{suite}: variants"):
            listed = _resolve(name, name)
            if listed[0].aliased:
                raise UsageError(f"{name}: a variant in a suite takes no NAME=. Leave that out.")
        specs += [
            replace(base.as_variant(spec.variant), suite=suite)
            for spec in listed
            if (base := plain.get(_adapter(spec)))
        ]
    return list(dict.fromkeys(specs))


def _adapter(spec: Spec) -> tuple[object, ...]:
    """Return what is the same for all variants of an adapter, however its path is spelt."""
    file = spec.file and spec.file.resolve()
    return (file, spec.target.rpartition(":")[2]) if file else (spec.argument.removesuffix(spec.variant),)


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


def _resolve(argument: str, place: str) -> list[Spec]:
    if argument.endswith(EMULATED_SUFFIX):
        return [replace(x, emulate=True) for x in _resolve(argument.removesuffix(EMULATED_SUFFIX), place)]
    alias, text = split_alias(argument)
    known = registered()
    target, variant = (text, "") if text in dict(known) else variants.split(text)
    if ":" in target:
        spec = Spec(argument if alias else text, target, alias or None, named=True, variant=variant)
        with at("--impl"):
            missing = spec.file and not stat.S_ISREG(file_mode(spec.file))
        if missing:
            other = f" or {alias}={spec.file}" if alias else ""
            raise UsageError(f"{place}: there is no file {spec.file}{other}. Check the path.")
        return [spec]
    if text.endswith(".py"):
        raise UsageError(f"{place}: name the function too, as {text}:FUNC.")
    if paths := [path for key, path in known if key == target]:
        return [Spec(argument, path, alias or text, named=True, variant=variant) for path in paths]
    raise UsageError(
        f"{place}: no implementation has that name. {suggest(target, dict(known))} "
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
