"""The public functions for debugging in Python. Each imports torch only when it is called."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

from .spec.case import KEYWORDS, Case

if TYPE_CHECKING:
    import torch

    from .report.notebook import ShownResult


class Inputs(SimpleNamespace):
    """A case's tensors and keywords, as an adapter gets them. `x.scale` is `x.keywords["scale"]`."""

    def __getattr__(self, name: str) -> Any:
        return self.keywords.get(name) if name in KEYWORDS else super().__getattribute__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        (self.keywords if name in KEYWORDS else vars(self))[name] = value


class Reference(NamedTuple):
    """In float64, with the shapes of a kernel's results."""

    out: torch.Tensor
    bound: torch.Tensor
    lse: torch.Tensor
    row_max: torch.Tensor


def make_inputs(case: Case | str, *, device: torch.device | str | None = None) -> Inputs:
    """Return the inputs of a case or its id, with the bits and strides that a sweep gives a kernel.

    The result has `q`, `k`, `v`, each keyword of the convention, and `dout` for a backward case.
    `keywords` holds those that the case uses: call `attention(x.q, x.k, x.v, **x.keywords)`.
    The device is by default the GPU, if there is one.
    """
    from .inputs.arguments import Arguments
    from .inputs.generate import generate

    case = _case(case)
    given = Arguments(case, generate(case, _device(device)))
    always = ("scale", "causal", *("max_seqlen_q", "max_seqlen_k") * case.packed)
    used = [name for name, needed in KEYWORDS.items() if needed(case) or name in always]
    keywords = {name: x for name in used if (x := given.keywords.get(name)) is not None}
    return Inputs(case=case, q=given.q, k=given.k, v=given.v, dout=given.dout, keywords=keywords)


def compute_reference(x: Inputs) -> Reference:
    """Return the right `out` and `lse` for what `make_inputs` gave, with any edits made since.

    A correct kernel has `(got - out).abs() <= bound`. `row_max` is the largest logit of each row's keys.
    """
    import torch

    from .inputs.from_call import check_finite, read_call
    from .oracle import reference

    problem, stored, _ = read_call(x.q, x.k, x.v, **x.keywords)
    check_finite(problem)
    with torch.no_grad(), torch.autocast(x.q.device.type, enabled=False):
        exact = reference.compute_reference(problem)
    # The output's own rounding: half an ulp, at the largest value within the bound.
    dtype, largest = torch.finfo(problem.q.dtype), exact.out.abs() + exact.bound
    half_ulp = largest.clamp(min=dtype.tiny).log2().floor().exp2() * dtype.eps / 2
    bound = (exact.bound + half_ulp).masked_fill(exact.empty, 0)
    dense = exact.out, bound, exact.lse[..., 0], exact.row_max[..., 0]
    return Reference(*(stored.store("out", tensor) for tensor in dense))


def check_case(
    attention: Callable[..., Any],
    case: Case | str,
    *,
    device: torch.device | str | None = None,
    delay_seed: int = 0,
) -> ShownResult:
    """Put a function through every check of one case, in this process, and return the result.

    The result has the fields of a line of results.jsonl, such as `status` and `diagnosis`. It prints its
    diagnosis, and shows its error map in a notebook. No ledger is consulted, and nothing stops a hang.
    `delay_seed` is that of `--delay-seed`, for an emulated kernel.
    """
    from .check import case_check
    from .check.isolation import IsolatedImplementation
    from .check.monitor import Monitor
    from .report.notebook import ShownResult

    case, place, impl = _case(case), _device(device), IsolatedImplementation(attention)

    def load() -> IsolatedImplementation:
        impl.probe(place.type, delay_seed)
        return impl

    name = impl.declared.name or getattr(attention, "__name__", type(attention).__name__)
    with closing(case_check.CaseCheck(case, place, Monitor(interactive=True))) as check:
        result, _ = case_check.check_case(load, name, check)
    result.mode, result.changed = "" if impl.mode == "native" else impl.mode, list(impl.changed)
    return ShownResult(**vars(result))


def _case(case: Case | str) -> Case:
    return case if isinstance(case, Case) else Case.parse(case)


def _device(device: torch.device | str | None) -> torch.device:
    import torch

    from .runner.device import choose_device

    place = torch.device(device or choose_device(None))
    if device and place.type == "cuda":
        choose_device("cuda")
    return place
