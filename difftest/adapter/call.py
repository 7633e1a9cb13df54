"""One implementation with its own guarded copy of one problem."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..inputs import storage
from ..inputs.problem import Problem
from ..results.failures import Failure
from ..spec.case import Case
from . import facts
from .arguments import Arguments
from .function import Implementation

# By name: "out", then "lse" if there is one, then "dq", "dk", "dv" and "dsinks" as the case asks.
Outputs = dict[str, Tensor]
Form = tuple[tuple[int, ...], torch.dtype]


class Call:
    def __init__(self, impl: Implementation, case: Case, problem: Problem, return_lse: bool = True) -> None:
        self._impl, self._problem, self.declared = impl, problem, impl.declared
        self._given = given = Arguments(case, problem, impl.declared)
        self.buffers = given.buffers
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
        return {name: self._viewed(name, x) for name, x in outputs.items()}

    def _gradients(self, out: Any) -> dict[str, Any]:
        dout = self._given.dout
        if dout is None or not isinstance(out, Tensor) or (out.shape, out.dtype) != (dout.shape, dout.dtype):
            return {}
        if not out.requires_grad:
            return dict.fromkeys(self._leaves)
        # In this thread, where compiles are recognised and cached.
        with torch.autograd.set_multithreading_enabled(False), facts.timed():
            gradients = torch.autograd.grad(out, list(self._leaves.values()), dout, allow_unused=True)
        return dict(zip(self._leaves, gradients, strict=True))

    def _viewed(self, name: str, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        x = x.detach() if self._given.packing(name) is None else x.detach()[None]
        return x.transpose(1, 2) if self.declared.layout == "bshd" and x.dim() == 4 else x

    def own_shape(self, name: str, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of a view, as the kernel has it."""
        if self.declared.layout == "bshd" and len(shape) == 4:
            shape = [shape[axis] for axis in (0, 2, 1, 3)]
        return tuple(shape if self._given.packing(name) is None else shape[1:])

    def _dense_shape(self, name: str) -> tuple[int, ...]:
        problem = self._problem
        if name in ("out", "lse"):
            return (*problem.q.shape[:3], problem.v.shape[3])[: 4 if name == "out" else 3]
        return tuple(getattr(problem, name[1:]).shape)

    def form(self, name: str) -> Form:
        """The shape and dtype that an output must have. Packed rows are one batch entry."""
        shape, lengths = self._dense_shape(name), self._given.packing(name)
        dtype = torch.float32 if name in ("lse", "dsinks") else self._problem.q.dtype
        return (shape if lengths is None else (1, shape[1], sum(lengths), *shape[3:])), dtype

    def natural(self, outputs: Outputs) -> Outputs:
        """In the one convention. The rows that packing left out are filled in as rows with no key."""
        converted, base = dict(outputs), self.declared.lse_base
        if "lse" in outputs and base != math.e:
            converted["lse"] = (outputs["lse"].double() * math.log(base)).float()
        for name, x in converted.items():
            if (lengths := self._given.packing(name)) is not None:
                padding = x.new_zeros(self._dense_shape(name))
                if name == "lse":
                    padding += -math.inf if (sinks := self._problem.sinks) is None else sinks[:, None]
                converted[name] = storage.unpacked(x, lengths, padding)
        return converted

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
