"""What an attention call means, apart from how its tensors are stored."""

# ruff: noqa: RUF009 (`_tensor` and `_scale` return a `dataclasses.field`)

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..errors import shown
from ..spec import values
from ..spec.case import MAX_WINDOW, Case
from ..spec.dtypes import DTYPES
from . import extras, topk
from .conventions import NO_KEY
from .formats import KVFormat
from .raw import RawInputs

Form = tuple[tuple[int, ...], torch.dtype]


@dataclass(frozen=True)
class TensorField:
    """Declares a tensor of `Problem` that a kernel gets as a keyword of the same name."""

    shapes: tuple[str, ...]  # that it may have, each as names of `Case`'s fields. A case picks by its seed.
    used: Callable[[Case], object]
    values: Callable[[RawInputs, tuple[int, ...]], Tensor] | None = None  # None if made with q, k and v
    dtype: torch.dtype = torch.float32
    custom_form: Callable[[Case], Form] | None = None

    def form(self, case: Case) -> Form:
        axes = self.shapes[case.seed % len(self.shapes)].split()
        usual = tuple(getattr(case, axis) for axis in axes), self.dtype
        return self.custom_form(case) if self.custom_form else usual

    def axes(self, x: Tensor) -> list[str]:
        """The axes of the shape that has as many as `x`, or else of the first."""
        return min(map(str.split, self.shapes), key=lambda axes: len(axes) != x.dim())


def _tensor(*shapes: str, **declared: Any) -> Any:
    return field(default=None, metadata={"tensor": TensorField(shapes, **declared)})


def _scale(operand: str) -> Any:
    return _tensor("batch heads_kv", used=lambda case: operand in DTYPES[case.dtype].quantized)


def _slopes(raw: RawInputs, shape: tuple[int, ...]) -> Tensor:
    """Exact values from 2^-8 to 1/2, the range that models use. Neighbouring heads are far apart."""
    if (captured := raw.captured.get("alibi_slopes")) is not None:
        return (captured if len(shape) == 2 else captured[0]).contiguous()
    random = raw.integers("alibi", (math.prod(shape[:-1]), shape[-1], 1, 1), 8).view(shape)
    octave = (3 * torch.arange(shape[-1], device=random.device) + raw.case.seed + 3) % 7
    return (8 + random).float() / (32 << octave)


@dataclass(frozen=True)
class Problem:
    """What one attention call means: q is (B, Hq, Sq, D), k (B, Hkv, Sk, D), v (B, Hkv, Sk, Dv).

    However a kernel gets them, q, k and v are dense and finite here, and q has the dtype of the output.
    The keys of a second pool come first in k and v, and `sequences` counts them.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float
    causal: bool = False
    window: tuple[int, int] | None = None
    top_left: bool = False
    sinks: Tensor | None = _tensor("heads_q", used=lambda case: case.sinks, values=extras.sink_logits)
    infinite_sinks: bool = False  # whether any is +inf or -inf
    softcap: float | None = None
    alibi_slopes: Tensor | None = _tensor("heads_q", "batch heads_q", used=lambda c: c.alibi, values=_slopes)
    sequences: list[tuple[int, int]] | None = None  # the queries and keys that each batch entry really has
    mask: Tensor | None = _tensor(
        "batch heads_q seqlen_q seqlen_k",  # or of size 1 along any of the first three
        used=lambda case: case.mask,
        values=extras.mask_values,
        custom_form=extras.mask_form,
    )
    indices: Tensor | None = _tensor(
        "batch seqlen_q topk", used=lambda case: case.topk, values=topk.indices, dtype=torch.int32
    )
    topk_length: Tensor | None = _tensor(
        "batch seqlen_q", used=lambda case: case.topk_length, values=topk.lengths, dtype=torch.int32
    )
    # Each pool's indices count from its own first key.
    extra_keys: int = 0
    extra_indices: Tensor | None = _tensor(
        "batch seqlen_q extra_topk",
        used=lambda case: case.extra_topk,
        values=partial(topk.indices, pool="extra_"),
        dtype=torch.int32,
    )
    extra_topk_length: Tensor | None = _tensor(
        "batch seqlen_q",
        used=lambda case: case.extra_topk and case.topk_length,
        values=partial(topk.lengths, pool="extra_"),
        dtype=torch.int32,
    )
    # A kernel gets k_source and v_source, packed in this format. k and v are exactly what that unpacks to.
    kv_format: KVFormat | None = None
    k_source: Tensor | None = None
    v_source: Tensor | None = None
    quantized_q: Tensor | None = None  # in float32: what a kernel that quantises q itself multiplies
    # A kernel gets each operand that `quantized` names in that dtype, and divided by its scale.
    quantized: dict[str, torch.dtype] | None = None
    q_scale: Tensor | None = _scale("q")
    k_scale: Tensor | None = _scale("k")
    v_scale: Tensor | None = _scale("v")
    hopper_fp8: bool = False  # whether their products go through tensor cores that keep 14 bits of a sum
    dout: Tensor | None = None
    nan: tuple[str, tuple[int, ...]] | None = None  # the tensor, and the element, where a kernel gets a NaN
    # As the kernel declares them
    lse_sink: bool = True
    empty_lse: float = NO_KEY

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: x for name, x in vars(self).items() if isinstance(x, Tensor)}

    @property
    def left_reach(self) -> int | None:
        """How far to the left of the bottom-right diagonal a query can see, if a window limits that."""
        return self.window[0] if self.window and not self.top_left and self.indices is None else None

    @property
    def lengths(self) -> list[tuple[int, int]]:
        """`sequences`, also where all have the full lengths."""
        return self.sequences or [(self.q.shape[2], self.k.shape[2])] * len(self.q)

    @property
    def multiplied_q(self) -> Tensor:
        return self.q if self.quantized_q is None else self.quantized_q

    @property
    def lse_of_no_key(self) -> Tensor:
        """(Hq,): the LSE that the kernel should return for a row with no key."""
        if self.sinks is None or not self.lse_sink:
            return torch.full(self.q.shape[1:2], self.empty_lse, device=self.q.device)
        return self.sinks.detach().masked_fill(self.sinks == -math.inf, self.empty_lse)

    def uses_only(self, known: Collection[str]) -> bool:
        """Whether every other field is at its default. A shortcut asks, so that no new field escapes it."""
        others = ((getattr(self, x.name), x.default) for x in fields(self) if x.name not in known)
        return all(not isinstance(x, Tensor) and x == default for x, default in others)

    def dtype_of(self, operand: str) -> torch.dtype:
        """The dtype in which a kernel gets q, k, v or dout."""
        return (self.quantized or {}).get(operand, getattr(self, operand).dtype)

    def cpu(self) -> "Problem":
        moved: dict[str, Any] = {name: x.cpu() for name, x in self.tensors.items()}
        return replace(self, **moved | ({"v": moved["k"]} if self.k is self.v else {}))

    def entry(self, index: int, copies: int) -> "Problem":
        """A batch of copies of one entry."""
        picked: dict[str, Any] = {
            name: x[min(index, len(x) - 1)].expand(copies if len(x) == len(self.q) else 1, *x.shape[1:])
            for name, x in self.tensors.items()
            if name not in TENSOR_FIELDS or TENSOR_FIELDS[name].axes(x)[0] == "batch"
        }
        return replace(self, **picked, sequences=self.sequences and [self.sequences[index]] * copies)


def has_narrow_fp8_sums(device: torch.device) -> bool:
    """Whether this is a Hopper or Ada GPU."""
    return device.type == "cuda" and (8, 9) <= torch.cuda.get_device_capability(device) < (10, 0)


def _read_window(key: str, value: object) -> tuple[int, int]:
    left, right = values.pair(key, value)
    if min(left, right) < 0:
        raise ValueError(
            f"{key} must be two integers of 0 or more (large for an open side), not {shown(value)}"
        )
    return min(left, MAX_WINDOW), min(right, MAX_WINDOW)


TENSOR_FIELDS: dict[str, TensorField] = {x.name: x.metadata["tensor"] for x in fields(Problem) if x.metadata}
# The plain values that a case, its problem and a kernel's keywords share, each with what reads a user's.
OPTIONS: dict[str, Callable[[str, Any], Any]] = {
    "scale": values.real,
    "causal": values.truth,
    "top_left": values.truth,
    "window": _read_window,
    "softcap": lambda key, value: None if value is False else values.real(key, value) or None,
}
