"""What an attention call means, apart from how its tensors are stored, and the problem of each case."""

# ruff: noqa: RUF009 (`_tensor` and `_scale` return a `dataclasses.field`)

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch
from torch import Tensor

from ..errors import shown
from ..spec import values
from ..spec.case import MAX_WINDOW, Case
from ..spec.dtypes import DTYPES
from ..spec.patterns import PATTERNS
from . import captured, extras, noise
from .raw import Normal, RawInputs, operand_dtype

Form = tuple[tuple[int, ...], torch.dtype]
# Correct fp16 kernels may overflow from 2^15 on.
_FP16_LARGEST = 2.0**15 - 16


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
    random = raw.integers("alibi", (math.prod(shape[:-1]), shape[-1], 1, 1), 8).view(shape)
    octave = (3 * torch.arange(shape[-1], device=random.device) + raw.case.seed + 3) % 7
    return (8 + random).float() / (32 << octave)


@dataclass(frozen=True)
class Problem:
    """What one attention call means: q is (B, Hq, Sq, D), k (B, Hkv, Sk, D), v (B, Hkv, Sk, Dv).

    However a kernel gets them, the tensors here are dense and finite, and q has the dtype of the output.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float
    causal: bool = False
    window: tuple[int, int] | None = None
    top_left: bool = False
    sinks: Tensor | None = _tensor("heads_q", used=lambda case: case.sinks, values=extras.sink_logits)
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
        "batch seqlen_q topk", used=lambda case: case.topk, values=extras.topk_indices, dtype=torch.int32
    )
    # A kernel gets each operand that `quantized` names in that dtype, and divided by its scale.
    quantized: dict[str, torch.dtype] | None = None
    q_scale: Tensor | None = _scale("q")
    k_scale: Tensor | None = _scale("k")
    v_scale: Tensor | None = _scale("v")
    dout: Tensor | None = None
    nan: tuple[str, tuple[int, ...]] | None = None  # the tensor, and the element, where a kernel gets a NaN

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: x for name, x in vars(self).items() if isinstance(x, Tensor)}

    @property
    def left_reach(self) -> int | None:
        """How far to the left of the bottom-right diagonal a query can see, if a window limits that."""
        return self.window[0] if self.window and not self.top_left and self.indices is None else None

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


def _assemble(case: Case, tensors: dict[str, Any]) -> Problem:
    nan = None
    if case.nan:
        batch, heads, length, dim = tensors[case.nan].shape
        nan = case.nan, (batch - 1, heads - 1, (length * 2 // 3 + case.seed) % length, dim // 3)
    options: dict[str, Any] = {name: getattr(case, name) for name in OPTIONS} | {"scale": case.softmax_scale}
    return Problem(
        **tensors | options,
        sequences=case.sequences if case.lengths else None,
        quantized={name: operand_dtype(case, name) for name in DTYPES[case.dtype].quantized} or None,
        nan=nan,
    )


def generate(case: Case, device: torch.device, normal: Normal = noise.normal) -> Problem:
    """Returns the case's problem. `normal` may be a faster function with the same bits."""
    raw, dtype = RawInputs(case, device, normal), operand_dtype(case, "out")
    if case.capture:
        captured.fill(raw, case.capture)
    PATTERNS[case.pattern](raw)

    tensors = {}
    for name in "qk" if case.k_is_v else "qkv":
        x = getattr(raw, name)
        if dtype == torch.float16:
            x = x.clamp(-_FP16_LARGEST, _FP16_LARGEST)
        if name in DTYPES[case.dtype].quantized:
            x, scale = extras.quantized(raw, name, x, min(case.heads_kv, x.shape[1]))
            tensors[f"{name}_scale"] = scale.expand(-1, case.heads_kv)
        tensors[name] = x.to(dtype).expand(-1, case.heads_q if name == "q" else case.heads_kv, -1, -1)
    if case.k_is_v:
        tensors |= {"v" + name[1:]: x for name, x in tensors.items() if name[0] == "k"}
    for name, declared in TENSOR_FIELDS.items():
        if declared.values and declared.used(case):
            tensors[name] = declared.values(raw, declared.form(case)[0])
    if case.backward:
        tensors["dout"] = raw.normal("dout", (*raw.q.shape[:3], case.head_dim_v)).to(dtype)
    return _assemble(case, tensors)


def outline(case: Case, device: str) -> Problem:
    """Returns a problem with the case's shapes and dtypes, and no memory behind them."""
    rows, keys = (case.batch, case.heads_q, case.seqlen_q), (case.batch, case.heads_kv, case.seqlen_k)
    shapes = {"q": (*rows, case.head_dim), "k": (*keys, case.head_dim), "v": (*keys, case.head_dim_v)}
    if case.backward:
        shapes["dout"] = (*rows, case.head_dim_v)
    forms: dict[str, Form] = {name: (shape, operand_dtype(case, "out")) for name, shape in shapes.items()}
    forms |= {name: declared.form(case) for name, declared in TENSOR_FIELDS.items() if declared.used(case)}
    ones = {name: torch.ones((), dtype=dtype, device=device).expand(n) for name, (n, dtype) in forms.items()}
    return _assemble(case, ones)
