"""Writes each call's tensors, and the suite that lists them."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from ...errors import WriteError
from ...inputs.captured import digest
from ...inputs.from_call import check_finite, read_call
from ...inputs.problem import OPTIONS
from ...results.store import write_atomically, writing
from ...spec.captures import SUFFIX
from ...spec.case import Case
from ...spec.features import MASK_LAYOUTS

SUITE = "suite.toml"
HIDDEN = -1e4  # an additive mask hides a key with any value up to this
_DTYPES = {torch.bfloat16: ["bf16"], torch.float16: ["fp16"], torch.float32: ["fp32", "bf16", "fp16"]}


def _as_logits(mask: Tensor) -> Tensor:
    """Returns an additive float32 mask that hides with -inf. Models hide with any large negative number."""
    hidden = ~mask if mask.dtype == torch.bool else mask <= HIDDEN
    return (
        (torch.zeros_like(hidden) if mask.dtype == torch.bool else mask)
        .float()
        .masked_fill(hidden, -torch.inf)
    )


class Recorder:
    def __init__(self, folder: Path, limit: int) -> None:
        self._folder, self._limit = folder, limit
        self.calls: dict[str, list[str]] = {}  # the first id of each call, and all its ids
        self.skipped: Counter[str] = Counter()

    @property
    def full(self) -> bool:
        return len(self.calls) >= self._limit

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float | None = None,
        causal: bool = False,
        top_left: bool = False,
        window: tuple[int, int] | None = None,
        sinks: Tensor | None = None,
        softcap: float | None = None,
        mask: Tensor | None = None,
    ) -> None:
        """Record one call, in the one convention. Raises ValueError if it describes no attention problem."""
        if self.full:
            self.skipped[f"the limit of {self._limit} was reached"] += 1
            return
        band: dict[str, Any] = {"causal": causal, "top_left": top_left, "window": window}
        problem = read_call(q, k, v, scale=scale, sinks=sinks, softcap=softcap, mask=mask, **band).problem
        if problem.quantized:
            raise ValueError(f"q, k and v must share bf16, fp16 or fp32, not {k.dtype}")
        check_finite(problem)
        mask = problem.mask
        named = {"q": q, "k": k, "v": v, "sinks": sinks, "mask": None if mask is None else _as_logits(mask)}
        tensors = {
            name: x.detach().to("cpu", copy=True).contiguous() for name, x in named.items() if x is not None
        }
        default = abs(problem.scale * q.shape[3] ** 0.5 - 1) < 1e-12
        fields: dict[str, Any] = {
            **dict(zip(("batch", "heads_q", "seqlen_q", "head_dim"), q.shape, strict=True)),
            **dict(zip(("heads_kv", "seqlen_k", "head_dim_v"), v.shape[1:], strict=True)),
            **{name: getattr(problem, name) for name in OPTIONS},
            "scale": None if default else problem.scale,
            # With equal lengths the two alignments are one, and more kernels take bottom-right.
            "top_left": problem.top_left and q.shape[2] != k.shape[2],
            "sinks": sinks is not None,
            "k_is_v": k is v,
            "layout": "bshd" if q.shape[1] > 1 and q.stride(1) < q.stride(2) else "bhsd",
            "capture": digest(tensors),
        }
        if mask is not None:
            shared = tuple(axis for axis in range(3) if mask.shape[axis] == 1)
            layouts = [name for name, axes in MASK_LAYOUTS.items() if set(axes) <= set(shared)]
            layout = max(layouts, key=lambda name: len(MASK_LAYOUTS[name]))
            kind = "bool" if mask.dtype == torch.bool else "same"
            fields |= {"mask": "captured", "mask_dtype": kind, "mask_layout": layout}
        dtypes = _DTYPES[q.dtype]
        if (
            q.dtype == torch.float32
            and mask is not None
            and tensors["mask"].max() > torch.finfo(torch.float16).max
        ):
            dtypes = [dtype for dtype in dtypes if dtype != "fp16"]
        self._store([Case(dtype=dtype, **fields).id for dtype in dtypes], fields["capture"], tensors)

    def _store(self, ids: list[str], name: str, tensors: dict[str, Tensor]) -> None:
        """Writes the tensors and the suite. On a full disk, the folder keeps only the earlier calls."""
        file, calls = self._folder / f"{name}{SUFFIX}", self.calls | {ids[0]: ids}
        with writing(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
        is_new = not file.exists()
        write_atomically(file, save(tensors))
        lines = "".join(f"    {json.dumps(case)},\n" for ids in calls.values() for case in ids)
        try:
            write_atomically(self._folder / SUITE, f'description = "Captured calls"\ncases = [\n{lines}]\n')
        except WriteError:
            if is_new:
                file.unlink()
            raise
        self.calls = calls
