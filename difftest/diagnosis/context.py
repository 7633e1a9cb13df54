"""What a diagnosis may know of a call, besides the problem."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..inputs.problem import Problem
from ..spec.case import Case


@dataclass(frozen=True)
class Context:
    case: Case | None = None
    # The inputs as the kernel got them, each with four axes.
    buffers: Mapping[str, Tensor] = field(default_factory=dict)
    # Calls the kernel on other values of the same shapes.
    rerun: Callable[[Problem], Mapping[str, Tensor]] | None = None


def dense_strides(x: Tensor, order: tuple[int, ...]) -> tuple[int, ...]:
    return torch.empty([x.shape[i] for i in order], device="meta").permute(order).stride()


def restrided(x: Tensor, strides: tuple[int, ...]) -> Tensor | None:
    """Returns x read with these strides, or None if they change nothing or leave its buffer."""
    last = x.storage_offset() + sum((size - 1) * step for size, step in zip(x.shape, strides, strict=True))
    differs = any(size > 1 and a != b for size, a, b in zip(x.shape, strides, x.stride(), strict=True))
    inside = last * x.element_size() < x.untyped_storage().nbytes()
    return x.as_strided(x.shape, strides) if differs and inside else None
