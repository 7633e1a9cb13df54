"""The calls that a worker makes for a case, in forms that `repro.py` can use."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from ..adapter.call import Call
from ..adapter.function import Implementation
from ..check.refusal import with_bad_shape
from ..check.saved_tensors import describe_call, save_tensors
from ..check.server_call import make_call
from ..inputs.generate import outline
from ..inputs.guarded import Guarded
from ..oracle.exact import ExactOracle
from ..spec.case import Case


def recipe(impl: Implementation, case: Case, device: str, folder: str | None) -> list[dict[str, Any]]:
    """Describes each call. With a folder, its tensors are saved there, as the description's `file`."""
    declared = impl.declared
    calls: list[dict[str, Any]] = []
    for each, repeats in _calls(impl, case):
        # A user's `pack` may need values.
        problem = (
            impl.problem(each, torch.device(device))
            if folder or each.kv_format == "own"
            else outline(each, "meta", declared.conventions(each))
        )
        call, file = Call(impl, each, problem), folder and f"{folder}/{len(calls)}.safetensors"
        if file:
            oracle = ExactOracle(problem, declared.numerics, declared.normalized, declared.tile_n)
            save_tensors(Path(file), call, {}, oracle)
        calls.append(
            describe_call(call)
            | {"case": each.id, "repeats": repeats, "file": file}
            | {"out_dtype": str(call.form("out")[1]), "axes": declared.layout}
            | {"has_probe": declared.probe is not None, "cute_arch": declared.arch}
            | {"has_plan": declared.plan is not None, "max_logits": declared.max_logits}
            | {"converts_outputs": declared.undefined_empty_rows or "round_lse" in declared.numerics}
        )
    return calls


def call_bare(
    function: Callable[..., Any], case_id: str, device: str, delay_seed: int = 0, **for_checks: bool
) -> None:
    """Makes the case's calls with no guard bands and no checks. Scripts import it, for `--bare`."""
    impl, case, place = Implementation(function), Case.parse(case_id), torch.device(device)
    impl.probe(place.type, delay_seed)
    rows, Guarded.rows = Guarded.rows, 0
    try:
        for each, repeats in _calls(impl, case):
            call = make_call(impl, each, problem := impl.problem(each, place))
            for _ in range(repeats):
                call()
            if each.misshape:
                with suppress(Exception):  # It should refuse these shapes.
                    Call(impl, each, with_bad_shape(problem, each.misshape))()
        if place.type == "cuda":
            torch.cuda.synchronize()
    finally:
        Guarded.rows = rows


def _calls(impl: Implementation, case: Case) -> list[tuple[Case, int]]:
    """Returns the cases that are run, with their repeats: none if it is skipped, and two with `after`."""
    if impl.declines(case):
        return []
    before = case._predecessor()
    earlier = [(before, 1)] if before and not impl.declines(before) else []
    return [*earlier, (case, case.repeats)]
