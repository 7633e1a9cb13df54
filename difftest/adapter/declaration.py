"""The decorator that narrows or widens what a plain function is taken to support."""

import functools
import math
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar, cast

from ..errors import UsageError, shown, suggest
from ..oracle.numerics import read_numerics
from ..spec import values
from ..spec.axes import READERS
from ..spec.case import DTYPES, TILE, Case
from ..toolchain.modes import ARCHS
from .variants import options_of

F = TypeVar("F", bound=Callable[..., Any])
ATTRIBUTE = "_difftest_declaration"
GRADIENTS = ("dq", "dk", "dv", "dsinks")
MAX_VALUES = 2**16
MAX_TILE = 2**63 - 1  # what run.json holds


@dataclass(frozen=True)
class Declaration:
    name: str | None = None
    dtypes: tuple[str, ...] = ("bf16", "fp16")
    head_dims: tuple[int, ...] | None = None
    devices: tuple[str, ...] = ("cpu", "cuda")
    supports: Callable[[Case], str | None] | None = None
    layout: str = "bhsd"
    contiguous: bool = False
    lse_base: float = math.e
    normalized: bool = True
    deterministic: bool = True
    numerics: frozenset[str] = frozenset()
    tile_n: int = TILE
    tile_m: int = TILE
    probe: Callable[[str], str | None] | None = None
    arch: str | None = None
    batch_invariant: bool = False
    lse_invariant: bool = False
    backward: bool = False
    nondeterministic: tuple[str, ...] = ()
    variants: Callable[..., Any] | None = None
    own_process: bool = False
    known_failures: Path | None = None
    skip_unless_named: Callable[[str], str | None] | None = None

    def may_vary(self, output: str) -> bool:
        return not self.deterministic or output in self.nondeterministic


def implementation(
    function: None = None,
    /,
    *,
    name: str | None = None,
    dtypes: Iterable[object] = ("bf16", "fp16"),
    head_dims: Iterable[int] | None = None,
    devices: Iterable[str] = ("cpu", "cuda"),
    supports: Callable[[Case], str | None] | None = None,
    layout: str = "bhsd",
    contiguous: bool = False,
    lse_base: float = math.e,
    normalized: bool = True,
    deterministic: bool = True,
    numerics: Iterable[str] = (),
    tile_m: int = TILE,
    tile_n: int = TILE,
    probe: Callable[[str], str | None] | None = None,
    arch: str | None = None,
    cute_arch: str | None = None,
    batch_invariant: bool = False,
    lse_invariant: bool = False,
    backward: bool = False,
    nondeterministic: Iterable[str] = (),
    variants: Callable[..., Any] | None = None,
    own_process: bool = False,
    known_failures: str | Path | None = None,
    skip_unless_named: Callable[[str], str | None] | None = None,
) -> Callable[[F], F]:
    """Declare what an attention function supports and how it differs from the one convention.

    Args:
        name: Its name in results. Defaults to the function's.
        dtypes: Any of "bf16", "fp16", "fp32", "fp8" (e4m3) and "fp8e5m2", or the torch dtypes.
        head_dims: The only head dims that it takes, for both D and Dv.
        devices: "cpu", "cuda" or both.
        supports: Given a `Case`, returns None to take it, or the reason to decline it.
        layout: The order of the axes of q, k, v and the output: "bhsd" or "bshd".
        contiguous: It needs tensors that are dense in that order. Strided cases are declined.
        lse_base: The base of the logarithm in its LSE, such as 2.
        normalized: False if it returns `exp(s - row max) @ v`, not divided by the row sum.
        deterministic: False if repeats may differ. Each is then judged by itself.
        numerics: Extra roundings that it makes on purpose; see docs/oracle.md.
        tile_m: Query rows in its tile.
        tile_n: Keys in its tile.
        probe: Given "cpu" or "cuda", returns the kernel's version, or raises `Unavailable`.
        arch: For a kernel that the function compiles: "sm_100a", "sm_90a" or "native".
            Its compiles are cached, and "sm_100a" is emulated on Hopper; see docs/emulation.md.
        cute_arch: The older spelling of `arch`.
        batch_invariant: Check on every case that a batch entry has the same bits alone.
        lse_invariant: Check on every case that `return_lse=False` gives the same bits.
        backward: Its output is differentiable by torch's autograd, and backward cases should check that.
        nondeterministic: The gradients that may differ between repeats: "dq", "dk", "dv" or "dsinks".
        variants: A function of flags that default to False, which returns this adapter with those options.
            `--impl NAME+a+b` runs `variants(a=True, b=True)`.
        own_process: It must not share a worker process with any other implementation.
        known_failures: A file of its known failures, relative to the file that calls this decorator.
        skip_unless_named: Given "cpu" or "cuda", returns None, or why to run it only if `--impl` names it.
    """
    if function is not None:
        raise UsageError("@difftest.implementation needs parentheses: write @difftest.implementation().")
    if (lse_base := values.real("lse_base", lse_base)) not in (math.e, 2, 10):
        raise values.invalid("lse_base", lse_base, "math.e, 2 or 10")
    hooks = {
        "supports": supports,
        "probe": probe,
        "variants": variants,
        "skip_unless_named": skip_unless_named,
    }
    for key, hook in hooks.items():
        if hook and not callable(hook):
            raise values.invalid(key, hook, "a function, or None")
    options_of(variants or None)
    if not isinstance(known_failures, str | Path | None):
        raise values.invalid("known_failures", known_failures, "the path of a file")
    folder = Path(sys._getframe(1).f_code.co_filename).absolute().parent
    for key, value in (("arch", arch), ("cute_arch", cute_arch)):
        if value:
            _chosen(key, [value], ARCHS)
    if arch and cute_arch and arch != cute_arch:
        raise UsageError(f"arch={arch!r} and cute_arch={cute_arch!r} are one option. Leave cute_arch out.")
    declaration = Declaration(
        name=values.text("name", name) if name else None,
        dtypes=_chosen("dtypes", [_dtype(dtype) for dtype in _several("dtypes", dtypes)], DTYPES),
        head_dims=None
        if head_dims is None
        else tuple(values.whole("head_dims", dim) for dim in _several("head_dims", head_dims)),
        devices=_chosen("devices", devices, ("cpu", "cuda")),
        supports=supports,
        layout=_chosen("layout", [layout], ("bhsd", "bshd"))[0],
        contiguous=values.truth("contiguous", contiguous),
        lse_base=int(lse_base) if lse_base.is_integer() else lse_base,
        normalized=values.truth("normalized", normalized),
        deterministic=values.truth("deterministic", deterministic),
        numerics=checked_numerics(numerics),
        tile_m=values.positive("tile_m", tile_m),
        tile_n=values.positive("tile_n", tile_n),
        probe=probe,
        arch=arch or cute_arch,
        batch_invariant=values.truth("batch_invariant", batch_invariant),
        lse_invariant=values.truth("lse_invariant", lse_invariant),
        backward=values.truth("backward", backward),
        nondeterministic=_chosen("nondeterministic", nondeterministic, GRADIENTS),
        variants=variants or None,
        own_process=values.truth("own_process", own_process),
        known_failures=folder / known_failures if known_failures else None,
        skip_unless_named=skip_unless_named,
    )
    if max(declaration.tile_m, declaration.tile_n) > MAX_TILE:
        raise UsageError(f"a tile is too large. Use a tile_m and a tile_n of up to {MAX_TILE:,}.")
    if (batch_invariant or lse_invariant) and not deterministic:
        raise UsageError("an invariance needs the same bits in every call. Leave deterministic=False out.")
    if backward and (not normalized or declaration.numerics & {"round_qk", "round_logits"}):
        raise UsageError("backward=True has no bounds for an unnormalised output, or for rounded logits.")

    def decorate(function: F) -> F:
        if not callable(function):
            raise UsageError(
                f"@difftest.implementation(...) was put on {shown(function)}. Put it on a function."
            )
        return with_declaration(function, declaration)

    return decorate


def declaration_of(function: Callable[..., Any]) -> Declaration:
    return getattr(function, ATTRIBUTE, Declaration())


def with_declaration(function: F, declaration: Declaration) -> F:
    """Return a new function, so that one kernel can be declared several times."""

    @functools.wraps(function, updated=())
    def declared(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    vars(declared).update({ATTRIBUTE: declaration, "variants": declaration.variants})  # for repro scripts
    return cast(F, declared)


def checked_numerics(names: Any) -> frozenset[str]:
    return read_numerics([values.text("numerics", name) for name in _several("numerics", names)])


def _dtype(value: Any) -> str:
    """A torch dtype is known by its `repr`."""
    return READERS["dtype"](value if isinstance(value, str) else shown(value))


def _several(key: str, value: Any) -> tuple[Any, ...]:
    if isinstance(value, str) or not isinstance(value, Iterable) or getattr(value, "shape", None) == ():
        return (value,)
    if len(items := tuple(islice(value, MAX_VALUES + 1))) > MAX_VALUES:
        raise UsageError(f"{key} has more than {MAX_VALUES:,} values. List fewer, or use `supports`.")
    return items


def _chosen(key: str, given: Any, choices: Iterable[str]) -> tuple[str, ...]:
    for word in (words := _several(key, given)):
        if not isinstance(word, str) or word not in choices:
            raise UsageError(f"{key}: {shown(word)} is unknown. {suggest(word, choices)}")
    return words
