"""Checks that a kernel gives the same bits when it is called in another way."""

from collections.abc import Iterator
from dataclasses import replace

from ..adapter.call import Call, Outputs
from ..adapter.function import Implementation
from ..inputs.problem import Problem
from ..oracle.checks import as_bits
from ..oracle.locate import locate
from ..results.failures import Code, Failure
from ..spec.case import Case
from ..spec.conflicts import MAX_ELEMENTS
from ..spec.features import SCALED_ACROSS_SEQUENCES
from .contract import call_and_probe
from .monitor import Monitor

# An entry is compared with itself alone, or else in a batch of up to this size, by what the kernel takes.
_COPIES, _ELEMENTS = 8, MAX_ELEMENTS >> 6


def invariances(
    impl: Implementation, case: Case, problem: Problem, outputs: Outputs, monitor: Monitor
) -> Iterator[Failure]:
    """The violations, given the case's outputs in the one convention.

    If the kernel declines the calls that they need, NotImplementedError is raised.
    """
    # These are about the forward pass. So a backward case also shows whether asking for gradients changes O.
    problem = replace(problem, dout=None)

    def compare(code: Code, words: str, call: Call, theirs: slice, ours: slice) -> Iterator[Failure]:
        called = call_and_probe(call, monitor)
        for failure in [called.form] if called.form else called.violations:
            yield replace(failure, data=failure.data | {"invariance": code}, during=f"{words}, ")
        for name, whole in call.natural({} if called.violations else called.outputs).items():
            x, y = whole[theirs], outputs.get(name, whole)[ours]
            if name in outputs and (differs := as_bits(x) != as_bits(y)).any():
                gap = float((x.float() - y).abs()[differs].max())
                yield Failure(code, name, {"call": words, "where": locate(differs), "gap": gap})

    if case.lse_invariant or impl.declared.lse_invariant:
        words = "with return_lse=False" + " and no gradients" * bool(case.backward)
        call = Call(impl, case, problem, return_lse=False)
        yield from compare(Code.LSE_VARIANCE, words, call, slice(None), slice(None))
    if not (case.batch_invariant or impl.declared.batch_invariant):
        return
    if case.nan or case.kv_format in SCALED_ACROSS_SEQUENCES:
        return
    size = max(x.numel() for x in problem.tensors.values())
    most = max(2, min(_COPIES, _ELEMENTS // size))
    batches = [n for n in (1, *range(most, 1, -1)) if n != case.batch]
    others = [replace(case, batch=n, far=None, misshape=None) for n in batches]
    other = next((each for each in others if not impl.declines(each)), None)
    if other is None:
        raise NotImplementedError(f"no other batch size up to {most} ({impl.declines(others[0])})")
    copies = other.batch
    filled = [entry for entry, lengths in enumerate(case.sequences) if all(lengths)]
    for entry in {filled[0], filled[-1]}:
        place = "alone" if copies == 1 else f"in a batch of {copies}"
        words = f"{place} than alone" if case.batch == 1 else f"for batch entry {entry} {place}"
        call = Call(impl, other, problem.entry(entry, copies))
        yield from compare(Code.BATCH_VARIANCE, words, call, slice(-1, None), slice(entry, entry + 1))
