"""What a NaN in an input must reach, and what it may."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..inputs.problem import Problem
from ..results.failures import OF_EACH_ROW
from .logits import modifiers_of


class NanSpread(NamedTuple):
    """Flags, in the shape of the output."""

    required: Tensor
    allowed: Tensor  # a hidden key's NaN can still spread, through an additive mask or a P of 0

    def replaced(self, outputs: dict[str, Tensor], right: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """The forward outputs, with the right values wherever the NaN may have spread."""
        clean = {"out": torch.where(self.allowed, right("out").to(outputs["out"].dtype), outputs["out"])}
        for name in filter(outputs.__contains__, OF_EACH_ROW):
            clean[name] = torch.where(self.allowed.any(-1), right(name).float(), outputs[name])
        return clean


def nan_spread(problem: Problem, name: str, element: tuple[int, ...]) -> NanSpread:
    batch, head, row, column = element
    device, group = problem.q.device, problem.q.shape[1] // problem.k.shape[1]
    required = torch.zeros(*problem.q.shape[:3], problem.v.shape[3], dtype=torch.bool, device=device)
    allowed, columns = required.clone(), slice(column, column + 1) if name == "v" else slice(None)
    positions = torch.arange(problem.q.shape[2], device=device)[slice(row, row + 1) if name == "q" else ...]
    for each in [head] if name == "q" else range(head * group, (head + 1) * group):
        allowed[batch, each, positions, columns] = True
        for rows in positions.split(max(1, 2**22 // problem.k.shape[2])):
            if (hidden := modifiers_of(problem, batch, each, rows).hidden) is not None:
                rows = rows[~(hidden.all(-1) if name == "q" else hidden[:, row])]
            required[batch, each, rows, columns] = True
    return NanSpread(required, allowed)
