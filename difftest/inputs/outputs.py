"""The map from a kernel's results back to dense tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .conventions import NO_KEY
from .problem import Form, Problem
from .storage import KernelAxes, Storage, Varlen

# By name: "out", then any "lse" and "max_logits", then "dq", "dk", "dv" and "dsinks" as the case asks.
Outputs = dict[str, Tensor]


@dataclass
class OutputStorage:
    """The output, the LSE and dQ are stored as q is, and dK and dV as k is."""

    problem: Problem
    queries: Storage
    keys: Storage
    layout: str = "bhsd"

    def _varlen(self, name: str) -> Varlen | None:
        rows = self.keys if name in ("dk", "dv") else self.queries
        return rows if isinstance(rows, Varlen) and name != "dsinks" else None

    def view(self, name: str, x: Tensor) -> Tensor:
        """A kernel's result with the axes of `form`."""
        return KernelAxes(self.layout, bool(self._varlen(name))).load(x.detach())

    def own_shape(self, name: str, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of such a view, as the kernel has it."""
        axes = KernelAxes(self.layout, bool(self._varlen(name)))
        return tuple(axes.store(torch.empty(shape, device="meta")).shape)

    def form(self, name: str) -> Form:
        """The shape and dtype that a view must have. Varlen rows are one batch entry."""
        problem, rows = self.problem, self.problem.q.shape[:3]
        forward = {"out": (*rows, problem.v.shape[3]), "lse": rows, "max_logits": rows}
        shape = forward[name] if name in forward else getattr(problem, name.removeprefix("d")).shape
        if varlen := self._varlen(name):
            shape = (1, shape[1], sum(varlen.lengths), *shape[3:])
        return tuple(shape), torch.float32 if name in ("lse", "max_logits", "dsinks") else problem.q.dtype

    def store(self, name: str, dense: Tensor) -> Tensor:
        """A dense tensor with the shape that the kernel's result has."""
        varlen = self._varlen(name)
        return KernelAxes(self.layout, bool(varlen)).store(varlen.store(dense) if varlen else dense)

    def dense(self, views: Outputs) -> Outputs:
        """With the problem's shapes. The rows that varlen leaves out are filled in as rows with no key."""
        no_key: dict[str, Tensor | float] = {"max_logits": NO_KEY}
        if self._varlen("lse"):
            no_key["lse"] = self.problem.lse_of_no_key[:, None]
        return {
            name: varlen.load(x, no_key.get(name, 0)) if (varlen := self._varlen(name)) else x
            for name, x in views.items()
        }
