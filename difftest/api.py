"""The public functions for debugging in Python. Each imports torch only when it is called."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

from .errors import UsageError, shown
from .inputs.conventions import NO_KEY, Conventions
from .spec import values
from .spec.case import KEYWORDS, TILE, Case

if TYPE_CHECKING:
    import torch

    from .inputs.formats import KVFormat
    from .report.notebook import ShownResult

_IN_KEYWORDS = KEYWORDS.keys() - {"physical_indices"}


class Inputs(SimpleNamespace):
    """A case's tensors and keywords, as an adapter gets them. `x.scale` is `x.keywords["scale"]`."""

    def __getattr__(self, name: str) -> Any:
        return self.keywords.get(name) if name in _IN_KEYWORDS else super().__getattribute__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        (self.keywords if name in _IN_KEYWORDS else vars(self))[name] = value


class Reference(NamedTuple):
    """In float64, with the shapes of a kernel's results."""

    out: torch.Tensor
    bound: torch.Tensor
    lse: torch.Tensor
    row_max: torch.Tensor


def make_inputs(
    case: Case | str,
    *,
    device: torch.device | str | None = None,
    kv_format: KVFormat | None = None,
    q_format: KVFormat | str | None = None,
) -> Inputs:
    """Return the inputs of a case or its id, with the bits and strides that a sweep gives a kernel.

    The result has `q`, `k`, `v`, each keyword of the convention, and `dout` for a backward case.
    `keywords` holds those that the case uses: call `attention(x.q, x.k, x.v, **x.keywords)`. It leaves out
    `physical_indices`, which a kernel takes in place of `indices`.
    The device is by default the GPU, if there is one. `kv_format` is your own format, for a case with
    `kv_own`. `q_format` is how your kernel quantises Q, which a sweep's values allow for.
    """
    from .inputs.arguments import Arguments
    from .inputs.generate import generate

    case, place = _case(case), _device(device)
    conventions = _conventions(case, place, kv_format, q_format)
    given = Arguments(case, generate(case, place, conventions=conventions))
    always = ["scale", "causal", "kv_format", "head_dim_v", "extra_v"]
    always += ["max_seqlen_q", "max_seqlen_k"] * case.packed
    used = [name for name, needed in KEYWORDS.items() if needed(case) or name in always]
    keywords = {name: x for name in used if (x := given.keywords.get(name)) is not None}
    x = Inputs(case=case, q=given.q, k=given.k, v=given.v, dout=given.dout, keywords=keywords)
    x.physical_indices = slots = given.keywords.get("physical_indices")
    x._conventions, x._physical_as_made = conventions, None if slots is None else slots.clone()
    return x


def compute_reference(x: Inputs, *, lse_sink: bool = True, empty_lse: float = NO_KEY) -> Reference:
    """Return the right `out` and `lse` for what `make_inputs` gave, with any edits made since.

    A correct kernel has `(got - out).abs() <= bound`. `row_max` is the largest logit of each row's keys,
    which a kernel returns as `max_logits`. `lse_sink` and `empty_lse` are as for `implementation`.
    """
    if not isinstance(x, Inputs):
        raise UsageError(
            f"compute_reference needs what make_inputs returns, not {shown(x)}. "
            "Write compute_reference(make_inputs(case))."
        )
    import torch

    from .inputs.from_call import check_finite, read_call
    from .oracle.exact import ExactOracle

    keywords = x.keywords | {
        "q_format": x._conventions.q_format,
        "lse_sink": lse_sink,
        "empty_lse": empty_lse,
    }
    if keywords.get("kv_format") == "own":
        keywords["kv_format"] = x._conventions.own_format
    slots, made = x.physical_indices, x._physical_as_made
    if slots is not None and not (isinstance(slots, torch.Tensor) and made is not None and slots.equal(made)):
        keywords |= {"physical_indices": slots, "indices": None}
    call = read_call(x.q, x.k, x.v, case=x.case, **keywords)
    check_finite(problem := call.problem)
    with torch.no_grad(), torch.autocast(x.q.device.type, enabled=False):
        oracle = ExactOracle(problem, frozenset(), normalized=True, tile_n=TILE)
        exact, lse = oracle.reference, oracle.expected("lse").exact
    # The output's own rounding: half an ulp, at the largest value within the bound.
    dtype, largest = torch.finfo(problem.q.dtype), exact.out.abs() + exact.bound
    half_ulp = largest.clamp(min=dtype.tiny).log2().floor().exp2() * dtype.eps / 2
    bound = (exact.bound + half_ulp).masked_fill(exact.empty, 0)
    dense = exact.out, bound, lse, exact.row_max[..., 0]
    return Reference(*(call.outputs.store("out", tensor) for tensor in dense))


def check_case(
    attention: Callable[..., Any],
    case: Case | str,
    *,
    device: torch.device | str | None = None,
    delay_seed: int = 0,
    emulate: bool = False,
    strict_hazards: bool = False,
) -> ShownResult:
    """Put a function through every check of one case, in this process, and return the result.

    The result has the fields of a line of results.jsonl, such as `status` and `diagnosis`. It prints its
    diagnosis, and shows its error map in a notebook. Known failures do not apply, and nothing stops a hang.
    `delay_seed`, `emulate` and `strict_hazards` are the flags of those names.
    """
    if not callable(attention):
        raise UsageError(
            f"check_case needs a function and then a case, not {shown(attention)}. "
            "Import the function, as in `from difftest.impls.eager import fp32`."
        )
    from .check import case_check
    from .check.isolation import IsolatedImplementation
    from .check.monitor import Monitor
    from .report.notebook import ShownResult

    case, place, impl = _case(case), _device(device), IsolatedImplementation(attention, emulate)

    def load() -> IsolatedImplementation:
        impl.probe(place.type, delay_seed)
        return impl

    name = impl.declared.name or getattr(attention, "__name__", type(attention).__name__)
    monitor = Monitor(interactive=True)
    with closing(case_check.CaseCheck(case, place, monitor, strict_hazards=strict_hazards)) as check:
        result, _ = case_check.check_case(load, name, check)
    result.mode, result.changed = "" if impl.mode == "native" else impl.mode, list(impl.changed)
    return ShownResult(**vars(result))


def _case(case: Case | str) -> Case:
    return case if isinstance(case, Case) else Case.parse(case)


def _conventions(case: Case, device: torch.device, kv_format: object, q_format: object) -> Conventions:
    from .inputs.call_formats import check_head_dim, read_format
    from .inputs.raw import operand_dtype

    if kv_format is not None and (case.kv_format != "own" or isinstance(kv_format, str)):
        raise UsageError(
            "kv_format is for your own KVFormat, and a case with kv_own in its id. "
            "An id names a built-in format itself, as kv_v4 does."
        )
    dtype = operand_dtype(case, "q")
    own = read_format("kv_format", kv_format, dtype, device)
    of_q = read_format("q_format", q_format, dtype, device)
    if own:
        for dim in (case.head_dim, case.head_dim if case.shares_kv else case.head_dim_v):
            check_head_dim(own, dim)
        if own.page_size and {case.page_size, case.extra_page_size or case.page_size} != {own.page_size}:
            raise UsageError(f"the format {type(own).__name__} takes only pages of {own.page_size}")
    if of_q:
        check_head_dim(of_q, case.head_dim)
    return Conventions(own, of_q)


def _device(device: torch.device | str | None) -> torch.device:
    import torch

    from .runner.device import choose_device

    try:
        place = torch.device(device) if device else None
    except (RuntimeError, TypeError):
        raise values.invalid("device", device, '"cpu" or "cuda"') from None
    if place is None or place.type == "cuda":
        chosen = choose_device("cuda" if place else None, option='device="{}"')
    return place or torch.device(chosen)
