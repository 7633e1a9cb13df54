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
from ..oracle.empty_rows import EmptyRowFiller
from ..results.failures import OF_EACH_ROW, Failure
from ..spec.case import Case
from ..toolchain.modes import NATIVE
from . import facts
from .function import Implementation


class Call:
    def __init__(self, impl: Implementation, case: Case, problem: Problem, return_lse: bool = True) -> None:
        self._impl, self.declared = impl, impl.declared
        self.is_native = impl.mode == NATIVE
        self.given = given = Arguments(case, problem, impl.declared.layout, impl.declared.contiguous)
        self.buffers, self.form, self.own_shape = given.buffers, given.outputs.form, given.outputs.own_shape
        self.arguments = (given.q, given.k, given.v)
        self._offered = given.keywords | {"return_lse": return_lse}
        self.options = impl.keywords(self._offered)
        self._plans: list[Any] = []  # all are kept, since a graph may read an earlier one's memory
        undefined = self.declared.undefined_empty_rows and case.has_empty_rows and not problem.q.is_meta
        self._fill_empty_rows = EmptyRowFiller(given.outputs) if undefined else None
        self._leaves: dict[str, Tensor] = {}
        if problem.dout is not None and case.backward:
            inputs = dict(zip("qkv", self.arguments, strict=True))
            names = case.backward.replace("v", "") if case.k_is_v else case.backward
            self._leaves = {f"d{name}": inputs[name] for name in names}
            if case.sinks and case.backward == "qkv":
                self._leaves["dsinks"] = self.options["sinks"]
            for x in self._leaves.values():
                x.requires_grad_()

    def plan(self) -> None:
        """Runs any planning step, which is given the previous plan. Later calls reuse the result."""
        if planner := self._impl.planner:
            keywords = planner.keywords(self._offered | {"plan": self._plans[-1] if self._plans else None})
            self._plans.append(planner.function(*self.arguments, **keywords))

    def __call__(self) -> dict[str, Any]:
        """What the kernel returned, as views with the axes of `form`."""
        with self._impl.running():
            return self._run()

    def _run(self) -> dict[str, Any]:
        if not self._plans:
            self.plan()
        planned = {"plan": self._plans[-1]} if self._plans else {}
        with _untimed(bool(self._leaves)):
            outputs = self._named(self._impl.function(*self.arguments, **self.options | planned))
        outputs |= self._gradients(outputs["out"])
        view = self.given.outputs.view
        outputs = {name: view(name, x) if isinstance(x, Tensor) else x for name, x in outputs.items()}
        if self._fill_empty_rows:
            self._fill_empty_rows(outputs)
        return outputs

    def _named(self, returned: Any) -> dict[str, Any]:
        """A result of the wrong length is kept whole as "out", for the check of its form to report."""
        names = ("out", *OF_EACH_ROW[: 1 + self.declared.max_logits])
        if not isinstance(returned, tuple | list) or len(returned) != len(names):
            return {"out": (returned,) if self.declared.max_logits else returned}
        return {name: x for name, x in zip(names, returned, strict=True) if x is not None or name == "out"}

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
        """Returns the outputs with the problem's dense shapes, and any logarithm in base e."""
        converted, base = dict(outputs), self.declared.lse_base
        if "lse" in outputs:
            converted["lse"] = outputs["lse"].float()
        for name in filter(outputs.__contains__, OF_EACH_ROW if base != math.e else ()):
            converted[name] = (outputs[name].double() * math.log(base)).float()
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
