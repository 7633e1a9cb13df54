"""One implementation with its own guarded copy of one problem."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..inputs.arguments import Arguments
from ..inputs.outputs import Outputs as Outputs
from ..inputs.problem import Problem
from ..results.failures import Failure
from ..spec.case import Case
from . import facts
from .function import Implementation


class Call:
    def __init__(self, impl: Implementation, case: Case, problem: Problem, return_lse: bool = True) -> None:
        self._impl, self.declared = impl, impl.declared
        self.given = given = Arguments(case, problem, impl.declared.layout, impl.declared.contiguous)
        self.buffers, self.form, self.own_shape = given.buffers, given.outputs.form, given.outputs.own_shape
        self.arguments = (given.q, given.k, given.v)
        self.options = impl.keywords(given.keywords | {"return_lse": return_lse})
        self._leaves: dict[str, Tensor] = {}
        if problem.dout is not None and case.backward:
            inputs = dict(zip("qkv", self.arguments, strict=True))
            names = case.backward.replace("v", "") if case.k_is_v else case.backward
            self._leaves = {f"d{name}": inputs[name] for name in names}
            if case.sinks and case.backward == "qkv":
                self._leaves["dsinks"] = self.options["sinks"]
            for x in self._leaves.values():
                x.requires_grad_()

    def __call__(self) -> dict[str, Any]:
        """What the kernel returned, as views with the axes of `form`."""
        with self._impl.running():
            with _untimed(bool(self._leaves)):
                returned = self._impl.function(*self.arguments, **self.options)
            out, lse = (
                returned if isinstance(returned, tuple | list) and len(returned) == 2 else (returned, None)
            )
            outputs = {"out": out} | ({} if lse is None else {"lse": lse}) | self._gradients(out)
        view = self.given.outputs.view
        return {name: view(name, x) if isinstance(x, Tensor) else x for name, x in outputs.items()}

    def _gradients(self, out: Any) -> dict[str, Any]:
        dout = self.given.dout
        if dout is None or not isinstance(out, Tensor) or (out.shape, out.dtype) != (dout.shape, dout.dtype):
            return {}
        if not out.requires_grad:
            return dict.fromkeys(self._leaves)
        # In this thread, where compiles are recognised and cached.
        with torch.autograd.set_multithreading_enabled(False), facts.timed():
            gradients = torch.autograd.grad(out, list(self._leaves.values()), dout, allow_unused=True)
        return dict(zip(self._leaves, gradients, strict=True))

    def natural(self, outputs: Outputs) -> Outputs:
        """Returns the outputs with the problem's dense shapes, and the LSE as a natural logarithm."""
        converted, base = dict(outputs), self.declared.lse_base
        if "lse" in outputs and base != math.e:
            converted["lse"] = (outputs["lse"].double() * math.log(base)).float()
        return self.given.outputs.dense(converted)

    def damage(self) -> Failure | None:
        with torch.no_grad():
            return next(filter(None, (guarded.damage() for guarded in self.buffers.values())), None)


@contextmanager
def _untimed(active: bool) -> Iterator[None]:
    """A benchmark of a backward case times the backward pass alone."""
    span = facts.current.span
    facts.current.span = None if active else span
    try:
        yield
    finally:
        facts.current.span = span
