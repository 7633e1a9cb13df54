"""Checks that a kernel gives the same bits when it is called in another way."""

from collections.abc import Iterator
from dataclasses import replace

from ..adapter.call import Call, Outputs
from ..adapter.function import Implementation
from ..case.model import MAX_ELEMENTS, Case
from ..inputs.problem import Problem
from ..oracle.checks import as_bits
from ..oracle.examiner import NAMES
from ..oracle.locate import locate
from .monitor import Monitor
from .trial import run_trial

# A lone entry is compared with itself in a batch of this size, or in a smaller one if it is large.
_COPIES, _ELEMENTS = 8, MAX_ELEMENTS >> 6


def invariances(
    impl: Implementation, case: Case, problem: Problem, outputs: Outputs, monitor: Monitor
) -> Iterator[tuple[str, str]]:
    """The breaches, given the case's outputs in the one convention.

    If the kernel declines a call that the case asks for, NotImplementedError is raised.
    """
    # These are about the forward pass. So a backward case also shows whether asking for gradients changes O.
    problem = replace(problem, dout=None)

    def compare(cause: str, words: str, call: Call, theirs: slice, ours: slice) -> Iterator[tuple[str, str]]:
        trial = run_trial(call, monitor)
        for text in [trial.form] if trial.form else [text for _, text in trial.breaches]:
            yield cause, f"{words}, {text}"
        for name, whole in call.natural({} if trial.breaches else trial.outputs).items():
            x, y = whole[theirs], outputs.get(name, whole)[ours]
            if name in outputs and (differs := as_bits(x) != as_bits(y)).any():
                gap = float((x.float() - y).abs()[differs].max())
                yield cause, f"{NAMES[name]} has other bits {words}: {locate(differs)}, by up to {gap:.3g}"

    if case.lse_invariant or impl.declared.lse_invariant:
        words = "with return_lse=False" + " and no gradients" * bool(case.backward)
        call = Call(impl, case, problem, return_lse=False)
        yield from compare("lse_variance", words, call, slice(None), slice(None))
    if not (case.batch_invariant or impl.declared.batch_invariant) or case.nan:
        return
    size = max(x.numel() for x in problem.tensors.values())
    copies = 1 if case.batch > 1 else max(2, min(_COPIES, _ELEMENTS // size))
    other = replace(case, batch=copies, far=None, misshape=None)
    if reason := impl.declines(other):
        raise NotImplementedError(f"batch invariance needs a batch of {copies}, and it {reason}")
    filled = [entry for entry, lengths in enumerate(case.sequences) if all(lengths)]
    for entry in {filled[0], filled[-1]}:
        words = f"for batch entry {entry} alone" if copies == 1 else f"in a batch of {copies} than alone"
        call = Call(impl, other, problem.entry(entry, copies))
        yield from compare("batch_variance", words, call, slice(-1, None), slice(entry, entry + 1))
