"""The decorator that narrows or widens what a plain function is taken to support."""

import functools
import math
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar, cast

from ..errors import UsageError, shown, suggest
from ..inputs.conventions import NO_KEY, Conventions
from ..inputs.formats import KVFormat
from ..oracle.numerics import BOUNDED_NUMERICS, WITH_GRADIENTS, read_numerics
from ..spec import values
from ..spec.axes import READERS
from ..spec.case import DTYPES, KEYWORDS, TILE, Case
from ..spec.features import KV_FORMATS
from ..toolchain.modes import ARCHS
from .variants import options_of

F = TypeVar("F", bound=Callable[..., Any])
ATTRIBUTE = "_difftest_declaration"
GRADIENTS = ("dq", "dk", "dv", "dsinks")
_NAMED_FORMATS = [name for name in KV_FORMATS if name != "own"]
# No case turns these on or off, so they cannot be required.
_NOT_FEATURES = {"scale", "return_lse", "plan", "max_seqlen_q", "max_seqlen_k", "kv_format", "head_dim_v"}
REQUIRABLE = [name for name in KEYWORDS if name not in _NOT_FEATURES and "physical" not in name]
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
    kv_formats: tuple[str | None, ...] = (None,)  # as a case names them
    own_format: KVFormat | None = None
    q_format: KVFormat | str | None = None
    lse_sink: bool = True
    empty_lse: float = NO_KEY
    undefined_empty_rows: bool = False
    max_logits: bool = False
    varlen_indices: bool = False
    out_of_range_indices: bool = False
    cuda_graph: bool = False
    plan: Callable[..., Any] | None = None
    requires: tuple[str, ...] = ()
    interpretable: bool = False
    any_last_stride: bool = False
    dispatches_to: tuple[tuple[str, str], ...] = ()  # (backend, adapter)

    def conventions(self, case: Case) -> Conventions:
        """Only those that matter in this case, so that kernels share its reference where they can."""
        quantizes_q = (case.kv_format or self.kv_formats == (None,)) and not DTYPES[case.dtype].quantized
        return Conventions(
            own_format=self.own_format if case.kv_format == "own" else None,
            q_format=self.q_format if quantizes_q else None,
            lse_sink=self.lse_sink or not case.sinks,
            empty_lse=self.empty_lse if self.empty_lse != NO_KEY and case.has_empty_rows else NO_KEY,
            blackwell_fp8=self.arch == "sm_100a" and bool(DTYPES[case.dtype].quantized),
        )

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
    kv_formats: Iterable[KVFormat | str | None] | KVFormat = (None,),
    q_format: KVFormat | str | None = None,
    lse_sink: bool = True,
    empty_lse: float = NO_KEY,
    max_logits: bool = False,
    varlen_indices: bool = False,
    out_of_range_indices: bool = False,
    cuda_graph: bool = False,
    plan: Callable[..., Any] | None = None,
    requires: Iterable[str] = (),
    interpretable: bool = False,
    any_last_stride: bool = False,
    dispatches_to: Mapping[str, str] | None = None,
    undefined_empty_rows: bool = False,
) -> Callable[[F], F]:
    """Declare what an attention function supports and how it differs from the calling convention.

    Args:
        name: Its name in results. Defaults to the function's.
        dtypes: Any of "bf16", "fp16", "fp32", "fp8" (e4m3) and "fp8e5m2", or the torch dtypes.
        head_dims: The only head dims that it takes, for both D and Dv.
        devices: "cpu", "cuda" or both.
        supports: Given a `Case`, returns None to take it, or the reason to skip it.
        layout: The order of the axes of q, k, v and the output: "bhsd" or "bshd".
        contiguous: It needs tensors that are dense in that order. Strided cases are skipped.
        lse_base: The base of the logarithm in its LSE, such as 2.
        normalized: False if it returns `exp(s - row max) @ v`, not divided by the row sum.
        deterministic: False if repeats may differ. Each is then judged by itself.
        numerics: Extra roundings that it makes on purpose; see docs/oracle.md.
        tile_m: Query rows in its tile.
        tile_n: Keys in its tile.
        probe: Given "cpu" or "cuda", returns the kernel's version, or raises `Unavailable`.
        arch: For a kernel that the function compiles: "sm_100a", "sm_90a" or "native".
            Its compiles are cached, and "sm_100a" is emulated on Hopper; see docs/emulation.md.
        cute_arch: Another name for `arch`.
        batch_invariant: Check on every case that a sequence has the same bits alone.
        lse_invariant: Check on every case that `return_lse=False` gives the same bits.
        backward: Its output is differentiable by torch's autograd, and backward cases should check that.
        nondeterministic: The gradients that may differ between repeats: "dq", "dk", "dv" or "dsinks".
        variants: A function of flags that default to False, which returns this adapter with those options.
            `--impl NAME+a+b` runs `variants(a=True, b=True)`.
        own_process: It must not share a worker process with any other implementation.
        known_failures: A file of its known failures, relative to the file that calls this decorator.
        skip_unless_named: Given "cpu" or "cuda", returns None, or why to run it only if `--impl` names it.
        kv_formats: The caches that it reads: names such as "v4", one `KVFormat` of your own, and None for
            one that is not quantised. See docs/features.md.
        q_format: How it quantises Q itself. If it has `kv_formats`, this holds only beside a quantised cache.
        lse_sink: False if its LSE leaves the sink out.
        empty_lse: Its LSE for a row with no key: -inf or +inf.
        max_logits: It returns `(out, lse, max_logits)`, with each row's largest logit, or None.
        varlen_indices: It takes `indices` of (total queries, top-k) beside `cu_seqlens_q`.
        out_of_range_indices: It ignores an index past the last key, as it ignores -1.
        cuda_graph: It can be captured in a CUDA graph.
        plan: Its planning step, a function that is called like it. What that returns is passed as `plan`.
        requires: Keywords that it cannot do without, such as "page_table". Other cases are skipped.
        interpretable: Its kernels are all Triton's, so with TRITON_INTERPRET=1 it runs on a CPU too.
        any_last_stride: It takes tensors whose last stride is not 1, as in the layout "bhds".
        dispatches_to: For each backend that it reports, the adapter in `known_failures` whose entries
            then apply to it.
        undefined_empty_rows: A row that sees no key may hold anything, or be left unwritten.
    """
    if function is not None:
        raise UsageError("@difftest.implementation needs parentheses: write @difftest.implementation().")
    if (lse_base := values.real("lse_base", lse_base)) not in (math.e, 2, 10):
        raise values.invalid("lse_base", lse_base, "math.e, 2 or 10")
    hooks = {
        "supports": supports,
        "probe": probe,
        "variants": variants,
        "plan": plan,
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
    formats = [_format("kv_formats", x) for x in _several("kv_formats", kv_formats)]
    if not formats or len(own := [x for x in formats if isinstance(x, KVFormat)]) > 1:
        raise values.invalid("kv_formats", formats, "one or more formats, of which at most one is your own")
    if not isinstance(empty_lse, float) or not math.isinf(empty_lse):
        raise values.invalid("empty_lse", empty_lse, "-math.inf or math.inf")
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
        kv_formats=tuple("own" if isinstance(x, KVFormat) else x for x in formats),
        own_format=own[0] if own else None,
        q_format=_format("q_format", q_format),
        lse_sink=values.truth("lse_sink", lse_sink),
        empty_lse=empty_lse,
        undefined_empty_rows=values.truth("undefined_empty_rows", undefined_empty_rows),
        max_logits=values.truth("max_logits", max_logits),
        varlen_indices=values.truth("varlen_indices", varlen_indices),
        out_of_range_indices=values.truth("out_of_range_indices", out_of_range_indices),
        cuda_graph=values.truth("cuda_graph", cuda_graph),
        plan=plan or None,
        requires=_required(requires),
        interpretable=values.truth("interpretable", interpretable),
        any_last_stride=values.truth("any_last_stride", any_last_stride),
        dispatches_to=_backends(dispatches_to),
    )
    if any_last_stride and contiguous:
        raise UsageError("a contiguous tensor has a last stride of 1. Leave any_last_stride=True out.")
    if interpretable and declaration.arch:
        raise UsageError("an interpreted kernel is built for no arch. Leave interpretable=True out.")
    if dispatches_to and not known_failures:
        raise UsageError("dispatches_to names adapters in a file of known failures. Add known_failures.")
    if max(declaration.tile_m, declaration.tile_n) > MAX_TILE:
        raise UsageError(f"a tile is too large. Use a tile_m and a tile_n of up to {MAX_TILE:,}.")
    if (batch_invariant or lse_invariant) and not deterministic:
        raise UsageError("an invariance needs the same bits in every call. Leave deterministic=False out.")
    if backward and (not normalized or declaration.numerics - WITH_GRADIENTS):
        raise UsageError(
            "backward=True has no bounds for an unnormalised output, rounded logits or quantised operands."
        )
    if q_format and (backward or declaration.numerics.difference(BOUNDED_NUMERICS)):
        raise UsageError("q_format has no bounds beside backward=True or these numerics. Leave one out.")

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


def _required(given: Any) -> tuple[str, ...]:
    for name in (names := _several("requires", given)):
        if isinstance(name, str) and name in KEYWORDS and name not in REQUIRABLE:
            raise UsageError(f"requires: no case turns {name!r} on or off. Use `supports` instead.")
    return _chosen("requires", names, REQUIRABLE)


def _backends(given: Any) -> tuple[tuple[str, str], ...]:
    pairs = tuple(given.items()) if isinstance(given, Mapping) else ()
    if not isinstance(given, Mapping | None) or not all(isinstance(x, str) and x for p in pairs for x in p):
        raise values.invalid("dispatches_to", given, "a dict from backends to the names of adapters")
    return pairs


def _format(key: str, value: Any) -> KVFormat | str | None:
    if isinstance(value, str):
        return _chosen(key, value, _NAMED_FORMATS)[0]
    if isinstance(value, type) and issubclass(value, KVFormat):
        raise UsageError(f"{key} needs an instance: write {value.__name__}().")
    if not isinstance(value, KVFormat | None):
        raise values.invalid(key, value, "the name of a format, a difftest.KVFormat, or None")
    return value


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
