"""The calls that a worker makes for a case, as plain data from which a script can make them again."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from torch import Tensor

from ..adapter.call import Call
from ..adapter.declaration import Declaration
from ..adapter.function import Implementation
from ..inputs.problem import outline
from ..spec.case import Case

# What changes the calls, or how they are judged.
_DECLARED = (
    "layout",
    "contiguous",
    "lse_base",
    "normalized",
    "deterministic",
    "nondeterministic",
    "numerics",
    "batch_invariant",
    "lse_invariant",
)


def recipe(impl: Implementation, cases: Sequence[Case]) -> dict[str, Any]:
    declared, usual = impl.declared, Declaration()
    unusual = {key: x for key in _DECLARED if (x := getattr(declared, key)) != getattr(usual, key)}
    return {
        "declared": {key: sorted(x) if isinstance(x, frozenset) else x for key, x in unusual.items()},
        "cute_arch": declared.arch,
        "probe": declared.probe is not None,
        "calls": {case.id: _calls(impl, case) for case in cases},
    }


def _calls(impl: Implementation, case: Case) -> list[dict[str, Any]]:
    """None if it declines the case, and two if the case has an `after`."""
    if impl.declines(case):
        return []
    before = case._predecessor()
    earlier = [_call(impl, before, 1)] if before and not impl.declines(before) else []
    return [*earlier, _call(impl, case, case.repeats)]


def _call(impl: Implementation, case: Case, repeats: int) -> dict[str, Any]:
    problem = outline(case, "meta")
    call = Call(impl, case, problem)
    given = dict(zip("qkv", call.arguments, strict=True)) | call.options | {"dout": call._given.dout}
    tensors = {name: x for name, x in given.items() if isinstance(x, Tensor)}
    return {
        "case": case.id,
        "repeats": repeats,
        "keywords": {name: None if name in tensors else x for name, x in call.options.items()},
        "tensors": {
            name: [str(x.dtype), x.shape, x.stride(), x.requires_grad] for name, x in tensors.items()
        },
        "absent": [field.name for field in fields(problem) if getattr(problem, field.name) is None],
    }
