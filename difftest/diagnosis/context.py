"""What a diagnosis may know of a call, besides the problem."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from ..inputs.problem import Problem
from ..spec.case import Case
from .effort import Effort


class Rerun(Protocol):
    def __call__(
        self, problem: Problem, edit: Callable[[Tensor], None] | None = None, **changes: Any
    ) -> Mapping[str, Tensor]:
        """The kernel's outputs, or none if it does not support the call or raises.

        `edit` changes each tensor of the quantised caches in place, and `changes` are fields of the case.
        """


@dataclass(frozen=True)
class Context:
    case: Case | None = None
    # The inputs as the kernel got them, each with four axes, but for those of a cache format.
    buffers: Mapping[str, Tensor] = field(default_factory=dict)
    rerun: Rerun | None = None
    # With a cache format: what `pack` returned for k, v, extra_k and extra_v.
    packed: Mapping[str, Any] = field(default_factory=dict)
    parameters: Collection[str] | None = None  # the kernel's keywords, if it takes only some of the buffers
    effort: Effort = field(default_factory=Effort)  # A new one gives a full search.

    def gets(self, keyword: str) -> bool:
        """Whether the kernel got this buffer, and so may have misused it."""
        return keyword in self.buffers and (self.parameters is None or keyword in self.parameters)

    @property
    def only_physical_indices(self) -> bool:
        return self.gets("physical_indices") and not self.gets("indices")


def dense_strides(x: Tensor, order: tuple[int, ...]) -> tuple[int, ...]:
    return torch.empty([x.shape[i] for i in order], device="meta").permute(order).stride()


def restrided(x: Tensor, strides: tuple[int, ...]) -> Tensor | None:
    """Returns x read with these strides, or None if they change nothing or leave its buffer."""
    last = x.storage_offset() + sum((size - 1) * step for size, step in zip(x.shape, strides, strict=True))
    differs = any(size > 1 and a != b for size, a, b in zip(x.shape, strides, x.stride(), strict=True))
    inside = last * x.element_size() < x.untyped_storage().nbytes()
    return x.as_strided(x.shape, strides) if differs and inside else None
