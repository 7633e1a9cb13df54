"""Calling a kernel, and the checks of its contract: inputs, guard bands, written outputs and repeats."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch

from ..adapter.call import Call, Outputs
from ..oracle.checks import any_set, as_bits, form_fault, lse_dtype
from ..oracle.locate import locate
from ..results.failures import OF_EACH_ROW, Code, Failure
from .interference import Interference, interference_for
from .monitor import Monitor
from .poison import Allocations, poison, unwritten


@dataclass
class CallResult:
    """What a kernel returned, and how it broke the contract."""

    outputs: Outputs = field(default_factory=dict)  # our own copies; empty if their form was wrong
    form: Failure | None = None
    violations: list[Failure] = field(default_factory=list)
    undisturbed: str = ""  # why it had no dirty shared memory and no load, if it should have


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def call_and_probe(
    call: Call, monitor: Monitor, repeats: int = 1, accept: Callable[[Outputs], bool] = lambda _: True
) -> CallResult:
    """Call the kernel `repeats` times.

    Repeats must give the same bits. If an output is declared to vary, `accept` judges each repeat too,
    and the first that it refuses is the output that is returned.
    """
    device, called = call.arguments[0].device, CallResult()
    interference, called.undisturbed = interference_for(call)
    dirty = interference.dirty_shared_memory if interference else lambda: None
    # A switch to another process cleans shared memory, so it is dirtied as late as can be.
    allocations = Allocations(device, after_fill=dirty)
    dirty()
    monitor.enter("kernel")
    with allocations.poisoned():
        returned = call()
    synchronize(device)
    monitor.enter("judge")
    called.form = wrong_form(returned, call)
    called.violations += stray_writes(call, {} if called.form else returned, allocations)
    if called.form:
        return called
    called.outputs = {name: x.clone(memory_format=torch.contiguous_format) for name, x in returned.items()}
    release(returned, call)
    del returned
    if not called.violations:
        _repeat(called, call, repeats - 1, monitor, accept, interference)
    return called


def stray_writes(call: Call, outputs: Outputs, allocations: Allocations) -> Iterator[Failure]:
    """What was written and should not have been, and the reverse."""
    of_inputs = (guarded.suspect() for guarded in call.buffers.values())
    of_outputs = (look(x) for x in outputs.values() for look in (unwritten, allocations.overrun))
    if not any_set(chain(of_inputs, of_outputs)):
        return
    if damage := call.damage():
        yield damage
    for name, x in outputs.items():
        if (blank := unwritten(x)).any():
            yield Failure(Code.UNWRITTEN, name, {"where": locate(blank)})
        if allocations.overrun(x).any():
            yield Failure(Code.OVERRUN, name)


def _repeat(
    called: CallResult,
    call: Call,
    count: int,
    monitor: Monitor,
    accept: Callable[[Outputs], bool],
    interference: Interference | None,
) -> None:
    """A deterministic kernel is launched back to back, with no wait for the GPU, as races need.

    The later half of the repeats run under load. An ordinary case has one repeat, and so costs no more.
    """
    device, names = call.arguments[0].device, list(called.outputs)
    steady = {name: x for name, x in called.outputs.items() if not call.declared.may_vary(name)}
    varies = len(steady) < len(names)
    differing: Outputs = {}
    gaps: Outputs = {}
    differing_unloaded: Outputs = {}
    load = interference.loader() if interference and count > 1 else None
    loaded = 0
    if interference and count:  # The first call may have compiled for seconds before its launch.
        interference.dirty_shared_memory()
    for number in range(count):
        if varies and not accept(called.outputs):
            break
        if load and number >= count - count // 2:
            loaded += 1
        monitor.enter("kernel")
        with load(loaded) if load and loaded else nullcontext():
            returned = call()
        if list(returned) != names or wrong_form(returned, call):
            called.violations.append(Failure(Code.REPEAT_MALFORMED))
            break
        same = count == 1 and not any_set(as_bits(returned[name]) != as_bits(x) for name, x in steady.items())
        for name, original in () if same else steady.items():
            flags, gap = (
                as_bits(returned[name]) != as_bits(original),
                (returned[name].float() - original).abs(),
            )
            differing[name], gaps[name] = flags | differing.get(name, flags), gap.maximum(gaps.get(name, gap))
        if not loaded:
            differing_unloaded = dict(differing)
        if varies:
            synchronize(device)
            monitor.enter("judge")
            release({name: x for name, x in called.outputs.items() if name not in steady}, call)
            called.outputs = {
                name: steady[name] if name in steady else x.clone() for name, x in returned.items()
            }
        release(returned, call)
    synchronize(device)
    monitor.enter("judge")
    called.violations += stray_writes(call, {}, Allocations(device))
    for name, flags in differing.items():
        if flags.any():
            under_load = {"loaded": loaded} if loaded and not differing_unloaded[name].any() else {}
            called.violations.append(varied(name, flags, gaps[name], count + 1, **under_load))


def varied(name: str, differing: torch.Tensor, gaps: torch.Tensor, calls: int, **more: int) -> Failure:
    remedy = "deterministic=False" if name in ("out", *OF_EACH_ROW) else f"nondeterministic=[{name!r}]"
    data = {"calls": calls, "where": locate(differing), "gap": float(gaps[differing].max())}
    return Failure(Code.NONDETERMINISTIC, name, data | more | {"remedy": remedy})


def wrong_form(returned: dict[str, Any], call: Call) -> Failure | None:
    if call.declared.max_logits and isinstance(returned["out"], tuple):
        return Failure(Code.NO_MAX_LOGITS, "out")
    for name, x in returned.items():
        shape, dtype = call.form(name)
        if isinstance(x, torch.Tensor) and x.shape != shape:
            got, right = call.own_shape(name, x.shape), call.own_shape(name, shape)
            return Failure(Code.WRONG_SHAPE, name, {"got": str(got), "expected": str(right)})
        if name == "lse":
            dtype = lse_dtype(x, call.form("out")[1], call.declared.numerics)
        if fault := form_fault(name, x, shape, dtype, call.arguments[0]):
            return fault
    return None


def release(outputs: Outputs, call: Call) -> None:
    # An output may be a view of an input: with one key, it is v.
    inputs = {guarded.tensor.untyped_storage().data_ptr() for guarded in call.buffers.values()}
    for x in outputs.values():
        if x.untyped_storage().data_ptr() not in inputs:
            poison(x)
