"""The public functions for debugging in Python. Each imports torch only when it is called."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from .spec.case import KEYWORDS, Case

if TYPE_CHECKING:
    import torch

    from .report.notebook import ShownResult


class Inputs(SimpleNamespace):
    """A case's tensors and keywords, as an adapter gets them."""


def make_inputs(case: Case | str, *, device: torch.device | str | None = None) -> Inputs:
    """Return the inputs of a case or its id, with the bits and strides that a sweep gives a kernel.

    The result has `q`, `k`, `v`, each keyword of the convention, and `dout` for a backward case.
    `keywords` holds those that the case uses: call `attention(x.q, x.k, x.v, **x.keywords)`.
    The device is by default the GPU, if there is one.
    """
    from .inputs.arguments import Arguments
    from .inputs.problem import generate

    case = _case(case)
    given = Arguments(case, generate(case, _device(device)))
    values = {name: given.keywords.get(name) for name in KEYWORDS}
    always = ("scale", "causal", *("max_seqlen_q", "max_seqlen_k") * case.packed)
    used = [name for name, needed in KEYWORDS.items() if needed(case) or name in always]
    keywords = {name: values[name] for name in used if values[name] is not None}
    return Inputs(case=case, q=given.q, k=given.k, v=given.v, dout=given.dout, keywords=keywords, **values)


def check_case(
    attention: Callable[..., Any], case: Case | str, *, device: torch.device | str | None = None
) -> ShownResult:
    """Put a function through every check of one case, in this process, and return the result.

    The result has the fields of a line of results.jsonl, such as `status` and `diagnosis`. It prints its
    diagnosis, and shows its error map in a notebook. No ledger is consulted, and nothing stops a hang.
    """
    from .check import case_check
    from .check.isolation import IsolatedImplementation
    from .check.monitor import Monitor
    from .report.notebook import ShownResult

    case, place, impl = _case(case), _device(device), IsolatedImplementation(attention)

    def load() -> IsolatedImplementation:
        impl.probe(place.type)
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
