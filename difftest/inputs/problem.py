"""A case with its tensors."""

from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from ..spec.case import DTYPES, Case
from ..spec.features import MASK_LAYOUTS
from ..spec.patterns import PATTERNS
from . import captured, extras, noise
from .raw import Normal, RawInputs

# Correct fp16 kernels may overflow from 2^15 on.
_FP16_LARGEST = 2.0**15 - 16


@dataclass(frozen=True)
class Problem:
    """What one attention call means: q is (B, Hq, Sq, D), k (B, Hkv, Sk, D), v (B, Hkv, Sk, Dv).

    However a kernel gets them, the tensors here are dense, finite and in the dtype of the output.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float
    causal: bool = False
    window: tuple[int, int] | None = None
    top_left: bool = False
    sinks: Tensor | None = None
    softcap: float | None = None
    sequences: list[tuple[int, int]] | None = None  # the queries and keys that each batch entry really has
    mask: Tensor | None = None  # (B, Hq, Sq, Sk), or of size 1 along any of the first three
    indices: Tensor | None = None  # (B, Sq, topk)
    # (B, Hkv). A kernel gets q, k and v divided by these, in FP8.
    q_scale: Tensor | None = None
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None
    dout: Tensor | None = None
    nan: tuple[str, tuple[int, ...]] | None = None  # the tensor, and the element, where a kernel gets a NaN

    @property
    def tensors(self) -> dict[str, Tensor]:
        values = ((field.name, getattr(self, field.name)) for field in fields(self))
        return {name: x for name, x in values if isinstance(x, Tensor)}

    def cpu(self) -> "Problem":
        moved: dict[str, Any] = {name: x.cpu() for name, x in self.tensors.items()}
        return replace(self, **moved | ({"v": moved["k"]} if self.k is self.v else {}))

    def entry(self, index: int, copies: int) -> "Problem":
        """A batch of copies of one entry."""
        picked: dict[str, Any] = {
            name: x[min(index, len(x) - 1)].expand(copies if len(x) == len(self.q) else 1, *x.shape[1:])
            for name, x in self.tensors.items()
            if name != "sinks"
        }
        return replace(self, **picked, sequences=self.sequences and [self.sequences[index]] * copies)


def _output_dtype(case: Case) -> torch.dtype:
    return getattr(torch, DTYPES[case.dtype].out)


def _mask_form(case: Case) -> tuple[tuple[int, ...], torch.dtype]:
    sizes = (case.batch, case.heads_q, case.seqlen_q, case.seqlen_k)
    shape = tuple(1 if axis in MASK_LAYOUTS[case.mask_layout] else size for axis, size in enumerate(sizes))
    return shape, {"bool": torch.bool, "same": _output_dtype(case), "fp32": torch.float32}[case.mask_dtype]


def _assemble(case: Case, tensors: dict[str, Any]) -> Problem:
    nan = None
    if case.nan:
        batch, heads, length, dim = tensors[case.nan].shape
        nan = case.nan, (batch - 1, heads - 1, (length * 2 // 3 + case.seed) % length, dim // 3)
    return Problem(
        **tensors,
        scale=case.softmax_scale,
        causal=case.causal,
        window=case.window,
        top_left=case.top_left,
        softcap=case.softcap,
        sequences=case.sequences if case.lengths else None,
        nan=nan,
    )


def generate(case: Case, device: torch.device, normal: Normal = noise.normal) -> Problem:
    """`normal` may be a faster function with the same bits."""
    raw, dtype = RawInputs(case, device, normal), _output_dtype(case)
    if case.capture:
        captured.fill(raw, case.capture)
    PATTERNS[case.pattern](raw)

    tensors = {}
    for name in "qk" if case.k_is_v else "qkv":
        values = getattr(raw, name)
        if case.dtype == "fp16":
            values = values.clamp(-_FP16_LARGEST, _FP16_LARGEST)
        elif case.dtype == "fp8":
            values, scale = extras.quantized(raw, name, values, min(case.heads_kv, values.shape[1]))
            tensors[f"{name}_scale"] = scale.expand(-1, case.heads_kv)
        tensors[name] = values.to(dtype).expand(-1, case.heads_q if name == "q" else case.heads_kv, -1, -1)
    if case.k_is_v:
        tensors |= {"v" + name[1:]: x for name, x in tensors.items() if name[0] == "k"}
    if case.sinks:
        # They are float32, with values that survive a kernel's conversion to the input dtype.
        tensors["sinks"] = raw.sinks.to(dtype).float()
    if case.mask:
        tensors["mask"] = extras.mask_values(raw, *_mask_form(case), dtype)
    if case.topk:
        tensors["indices"] = extras.topk_indices(raw, [keys for _, keys in case.sequences])
    if case.backward:
        tensors["dout"] = raw.normal("dout", (*raw.q.shape[:3], case.head_dim_v)).to(dtype)
    return _assemble(case, tensors)


def outline(case: Case, device: str) -> Problem:
    """The problem's shapes and dtypes, with no memory behind them."""

    def blank(*shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.ones((), dtype=dtype or _output_dtype(case), device=device).expand(shape)

    rows, keys = (case.batch, case.heads_q, case.seqlen_q), (case.batch, case.heads_kv, case.seqlen_k)
    tensors = {
        "q": blank(*rows, case.head_dim),
        "k": blank(*keys, case.head_dim),
        "v": blank(*keys, case.head_dim_v),
    }
    if case.dtype == "fp8":
        tensors |= {f"{name}_scale": blank(*keys[:2], dtype=torch.float32) for name in "qkv"}
    if case.sinks:
        tensors["sinks"] = blank(case.heads_q, dtype=torch.float32)
    if case.mask:
        shape, dtype = _mask_form(case)
        tensors["mask"] = blank(*shape, dtype=dtype)
    if case.topk:
        tensors["indices"] = blank(case.batch, case.seqlen_q, case.topk, dtype=torch.int32)
    if case.backward:
        tensors["dout"] = blank(*rows, case.head_dim_v)
    return _assemble(case, tensors)
