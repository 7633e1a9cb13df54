"""The calls that a worker makes for a case, as plain data from which a script can make them again."""

from collections.abc import Sequence
from typing import Any

from ..adapter.call import Call
from ..adapter.function import Implementation
from ..case.model import Case
from ..inputs.problem import outline

_DECLARED = (
    "layout",
    "lse_base",
    "normalized",
    "deterministic",
    "cute_arch",
    "batch_invariant",
    "lse_invariant",
)


def recipe(impl: Implementation, cases: Sequence[Case]) -> dict[str, Any]:
    declared = impl.declared
    return {key: getattr(declared, key) for key in _DECLARED} | {
        "numerics": sorted(declared.numerics),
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
    call = Call(impl, case, outline(case, "meta"))
    tensors = {name: guarded.tensor for name, guarded in call.buffers.items() if name != "sinks"}
    return {
        "case": case.id,
        "repeats": repeats,
        "keywords": list(call.options),
        "tensors": {name: [x.shape, x.stride(), x.storage_offset()] for name, x in tensors.items()},
    }
