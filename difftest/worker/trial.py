"""Calling a kernel, and the checks on its conduct: inputs, guard bands, written outputs and repeats."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..adapter.function import Call
from ..inputs.problem import Problem
from ..oracle.checks import as_bits, form_fault
from ..oracle.locate import locate
from .monitor import Monitor
from .poison import Allocations, poison, unwritten

Outputs = list[Tensor]  # the output, then the LSE if there is one
NAMES = ("the output", "the LSE")


@dataclass
class Trial:
    outputs: Outputs = field(default_factory=list)  # our own copies; empty if their form was wrong
    form: str | None = None
    breaches: list[tuple[str, str]] = field(default_factory=list)  # a cause, and words


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def run_trial(
    call: Call, problem: Problem, repeats: int, monitor: Monitor, accept: Callable[[Outputs], bool] | None
) -> Trial:
    """Call the kernel `repeats` times.

    Repeats must give the same bits. For a nondeterministic kernel, `accept` judges each one instead,
    and the first that it refuses becomes the trial's output.
    """
    device, trial = problem.q.device, Trial()
    allocations = Allocations(device)
    monitor.enter("kernel")
    with allocations.poisoned():
        out, lse = call()
    synchronize(device)
    monitor.enter("judge")
    returned = _returned(out, lse)
    trial.form = _form(returned, problem)
    if damage := call.damage():
        trial.breaches.append(("stray_write", damage))
    if trial.form:
        return trial
    for name, x in zip(NAMES, returned, strict=False):
        if (blank := unwritten(x)).any():
            trial.breaches.append(
                ("unwritten", f"{name} was left unwritten, or made from unwritten memory: {locate(blank)}")
            )
        if allocations.overrun(x):
            trial.breaches.append(("stray_write", f"the kernel wrote past the end of {name}"))
    trial.outputs = [x.detach().clone() for x in returned]
    _release(returned, call)
    del out, lse, returned
    if not trial.breaches:
        _repeat(trial, call, problem, repeats - 1, monitor, accept)
    return trial


def _repeat(
    trial: Trial,
    call: Call,
    problem: Problem,
    count: int,
    monitor: Monitor,
    accept: Callable[[Outputs], bool] | None,
) -> None:
    """A deterministic kernel is launched back to back, with no wait for the GPU, as races need."""
    first = trial.outputs
    differing = [torch.zeros_like(x, dtype=torch.bool) for x in first]
    gaps = [torch.zeros_like(x, dtype=torch.float32) for x in first]
    for _ in range(count):
        if accept and not accept(trial.outputs):
            break
        monitor.enter("kernel")
        returned = _returned(*call())
        if len(returned) != len(first) or _form(returned, problem):
            trial.breaches.append(("form", "a repeat of the call returned tensors of another form"))
            break
        if accept:
            synchronize(problem.q.device)
            monitor.enter("judge")
            _release(trial.outputs, call)
            trial.outputs = [x.detach().clone() for x in returned]
        else:
            for flags, gap, x, original in zip(differing, gaps, returned, first, strict=True):
                flags |= as_bits(x) != as_bits(original)
                torch.maximum(gap, (x.detach().float() - original).abs(), out=gap)
        _release(returned, call)
    synchronize(problem.q.device)
    monitor.enter("judge")
    if damage := call.damage():
        trial.breaches.append(("stray_write", damage))
    for name, flags, gap in zip(NAMES, differing, gaps, strict=False):
        if flags.any():
            text = (
                f"{name} changed between {count + 1} identical calls: {locate(flags)}, "
                f"by up to {float(gap[flags].max()):.3g}; this is a race or "
                "leftover state, unless the kernel should declare deterministic=False"
            )
            trial.breaches.append(("race", text))


def _returned(out: Tensor, lse: Tensor | None) -> Outputs:
    return [out] if lse is None else [out, lse]


def _form(returned: Outputs, problem: Problem) -> str | None:
    q = problem.q
    forms = ((torch.Size((*q.shape[:3], problem.v.shape[3])), q.dtype), (q.shape[:3], torch.float32))
    faults = (form_fault(name, x, *form, q) for name, x, form in zip(NAMES, returned, forms, strict=False))
    return next(filter(None, faults), None)


def _release(outputs: Outputs, call: Call) -> None:
    # An output may be a view of an input: with one key, it is v.
    inputs = {guarded.tensor.untyped_storage().data_ptr() for guarded in call.inputs}
    for x in outputs:
        if x.untyped_storage().data_ptr() not in inputs:
            poison(x)
