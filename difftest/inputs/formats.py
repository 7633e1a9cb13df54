"""The base class of quantised cache formats. It imports no torch, since `difftest` exports it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from ..errors import UsageError, shown, suggest

if TYPE_CHECKING:
    from torch import Tensor


class KVFormat(ABC):
    """How a quantised cache holds K or V. Subclass it, and give an instance to `kv_formats=` or `q_format=`.

    The attributes say which cases fit the format, and where its scales change, so that inputs can test them.

    Attributes:
        head_dim: The only head dim that it takes, or None for any. The default is 512.
        page_size: The only page size that it takes, or None (the default) for any.
        block: How many columns share a scale, or None (the default) for all of a token's.
        rope: How many of the last columns are not quantised. The default is 0.
        any_page_stride: True if the kernel reads stride(0) of the first tensor, whose first axis is pages.
    """

    head_dim: int | None = 512
    page_size: int | None = None
    block: int | None = None
    rope: int = 0
    any_page_stride: bool = False

    @abstractmethod
    def pack(self, x: Tensor) -> Any:
        """Return what the kernel gets as `k` or `v`: a tensor, or a tuple of them. Strides are kept.

        `x` is (pages, page size, KV heads, head dim), in Q's dtype. Slots that no token owns hold NaN.
        """

    @abstractmethod
    def unpack(self, packed: Any) -> Tensor:
        """Return the values that the kernel should multiply, in the order that `pack` got them."""

    @staticmethod
    def named(name: str) -> KVFormat:
        """Return a built-in format: "fp8_head", "fp8_token", "v32", "v4", "mxfp8" or "nvfp4"."""
        from .named_formats import FORMATS

        if not isinstance(name, str) or name not in FORMATS:
            raise UsageError(f"the format {shown(name)} is unknown. {suggest(name, FORMATS)}")
        return FORMATS[name]


def parts_of(packed: Any) -> tuple[Tensor, ...]:
    """The tensors that `pack` returned."""
    return tuple(packed) if isinstance(packed, tuple | list) else (packed,)
