"""Checks that a kernel gives the same bits when it is called in another way."""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from ..adapter.function import Call, Implementation
from ..case.model import MAX_ELEMENTS, Case
from ..inputs.problem import Problem
from ..oracle.checks import as_bits
from ..oracle.locate import locate
from .monitor import Monitor
from .trial import NAMES, Outputs, run_trial

# A lone entry is compared with itself in a batch of this size, or in a smaller one if it is large.
_COPIES, _ELEMENTS = 8, MAX_ELEMENTS >> 6


def invariances(
    impl: Implementation, case: Case, problem: Problem, outputs: Outputs, monitor: Monitor
) -> Iterator[tuple[str, str]]:
    """The breaches. If the kernel declines a call that the case asks for, NotImplementedError is raised."""

    def compare(
        cause: str, words: str, call: Call, other: Problem, theirs: slice, ours: slice
    ) -> Iterator[tuple[str, str]]:
        trial = run_trial(call, other, 1, monitor, None)
        for text in [trial.form] if trial.form else [text for _, text in trial.breaches]:
            yield cause, f"{words}, {text}"
        for name, x, y in zip(NAMES, trial.outputs, outputs, strict=False):
            if not trial.breaches and (differs := as_bits(x[theirs]) != as_bits(y[ours])).any():
                gap = float((x[theirs].float() - y[ours]).abs()[differs].max())
                yield cause, f"{name} has other bits {words}: {locate(differs)}, by up to {gap:.3g}"

    if case.lse_invariant or impl.declared.lse_invariant:
        call = Call(impl, case, problem, return_lse=False)
        yield from compare("lse_variance", "with return_lse=False", call, problem, slice(None), slice(None))
    if not (case.batch_invariant or impl.declared.batch_invariant):
        return
    size = max(x.numel() for x in (problem.q, problem.k, problem.v))
    copies = 1 if case.batch > 1 else max(2, min(_COPIES, _ELEMENTS // size))
    other = replace(case, batch=copies)
    if reason := impl.declines(other):
        raise NotImplementedError(f"batch invariance needs a batch of {copies}, and it {reason}")
    for entry in {0, case.batch - 1}:

        def pick(x: Tensor, entry: int = entry) -> Tensor:
            return x[entry : entry + 1].expand(copies, -1, -1, -1)

        part = replace(problem, q=pick(problem.q), k=pick(problem.k), v=pick(problem.v))
        words = f"for batch entry {entry} alone" if copies == 1 else f"in a batch of {copies} than alone"
        yield from compare(
            "batch_variance", words, Call(impl, other, part), part, slice(-1, None), slice(entry, entry + 1)
        )
