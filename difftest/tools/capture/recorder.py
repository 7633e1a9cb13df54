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
from ...inputs.from_call import check_finite, check_keywords, read_call
from ...results.store import write_atomically, writing
from ...spec.captures import SUFFIX
from ...spec.case import Case
from .describe import fields_of, tensors_of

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

    def __call__(self, q: Tensor, k: Any, v: Any, **keywords: Any) -> None:
        """Record one call, in the one convention. Raises ValueError if it describes no attention problem."""
        check_keywords("record", keywords)
        if self.full:
            self.skipped[f"the limit of {self._limit} was reached"] += 1
            return
        call = read_call(q, k, v, **keywords)
        if call.problem.quantized:
            raise ValueError(f"q, k and v must share bf16, fp16 or fp32, not {k.dtype}")
        check_finite(call.problem)
        tensors = tensors_of(call.problem)
        fields = fields_of(call, {name: x for name, x in keywords.items() if x is not None})
        dtypes, name = _DTYPES[q.dtype], digest(tensors)
        if len(dtypes) > 1 and "mask" in tensors and tensors["mask"].max() > torch.finfo(torch.float16).max:
            dtypes = [dtype for dtype in dtypes if dtype != "fp16"]
        self._store([Case(dtype=dtype, capture=name, **fields).id for dtype in dtypes], name, tensors)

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
