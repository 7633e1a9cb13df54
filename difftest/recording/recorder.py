"""Writes each call's tensors, and the suite that lists them."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from ..assertion import check_problem
from ..case.captures import SUFFIX
from ..case.model import Case
from ..errors import UsageError
from ..inputs.captured import digest
from ..results.store import write_atomically

SUITE = "suite.toml"
_DTYPES = {torch.bfloat16: ["bf16"], torch.float16: ["fp16"], torch.float32: ["fp32", "bf16", "fp16"]}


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
    ) -> None:
        """Record one call, in the one convention. Raises ValueError if it describes no attention problem."""
        if self.full:
            self.skipped[f"the limit of {self._limit} was reached"] += 1
            return
        check_problem(q, k, v, sinks, window)
        named = {"q": q, "k": k, "v": v, "sinks": sinks}
        tensors = {
            name: x.detach().to("cpu", copy=True).contiguous() for name, x in named.items() if x is not None
        }
        default = scale is None or abs(scale * q.shape[3] ** 0.5 - 1) < 1e-12
        fields: dict[str, Any] = {
            **dict(zip(("batch", "heads_q", "seqlen_q", "head_dim"), q.shape, strict=True)),
            **dict(zip(("heads_kv", "seqlen_k", "head_dim_v"), v.shape[1:], strict=True)),
            "scale": None if default or scale is None else float(scale),
            "causal": bool(causal),
            "window": window and tuple(window),
            # With equal lengths the two alignments are one, and more kernels take bottom-right.
            "top_left": bool(top_left) and q.shape[2] != k.shape[2],
            "sinks": sinks is not None,
            "softcap": float(softcap) if softcap else None,
            "k_is_v": k is v,
            "layout": "bshd" if q.shape[1] > 1 and q.stride(1) < q.stride(2) else "bhsd",
            "capture": digest(tensors),
        }
        try:
            ids = [Case(dtype=dtype, **fields).id for dtype in _DTYPES[q.dtype]]
        except UsageError as error:
            raise ValueError(str(error)) from None
        self._folder.mkdir(parents=True, exist_ok=True)
        save_file(tensors, self._folder / f"{fields['capture']}{SUFFIX}")
        self.calls[ids[0]] = ids
        lines = [f"    {json.dumps(case)},\n" for ids in self.calls.values() for case in ids]
        write_atomically(
            self._folder / SUITE, f'description = "Captured calls"\ncases = [\n{"".join(lines)}]\n'
        )
