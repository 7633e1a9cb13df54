"""A problem as one kernel gets it: quantised, varlen or paged, and strided in guarded buffers."""

from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from ..spec import layouts
from ..spec.case import Case
from ..spec.features import FAR_AXES, SPARES
from ..spec.layouts import LAYOUTS, Placement, Shape
from . import storage
from .guarded import Guarded
from .outputs import OutputStorage
from .problem import OPTIONS, TENSOR_FIELDS, Problem
from .storage import KernelAxes, PaddedCache, PagedCache, Quantized, Storage, Varlen


class Arguments:
    """`layout` and `contiguous` are as the kernel declares them. `outputs` maps its results back."""

    def __init__(self, case: Case, problem: Problem, layout: str = "bhsd", contiguous: bool = False) -> None:
        self._case, self._problem, self._layout, self._contiguous = case, problem, layout, contiguous
        self.buffers: dict[str, Guarded] = {}
        sequences = problem.sequences or [(problem.q.shape[2], problem.k.shape[2])] * len(problem.q)
        queries, keys = map(list, zip(*sequences, strict=True))
        of_q = Varlen("cu_seqlens_q", queries, case.seqlen_q) if case.packed else Storage()
        of_k = Varlen("cu_seqlens_k", keys, case.seqlen_k) if case.packed else Storage()
        of_k = self._cache(sequences) if case.cached else of_k
        self.q, self.k = self._operand("q", of_q), self._operand("k", of_k)
        self.v = self.k if case.k_is_v else self._operand("v", of_k)
        self.dout = None if problem.dout is None else self._operand("dout", of_q)
        self.outputs = OutputStorage(problem, of_q, of_k, layout)

        self.keywords: dict[str, Any] = {name: getattr(problem, name) for name in OPTIONS}
        self.keywords.update(
            num_splits=case.splits, max_seqlen_q=max(1, *queries), max_seqlen_k=max(1, *keys)
        )
        for name, x in problem.tensors.items():
            if name in TENSOR_FIELDS and name != "mask":
                self._add_contiguous(name, x)
        found = of_q.keywords() | of_k.keywords()
        for name in filter(found.__contains__, storage.SEQUENCE_KEYWORDS):
            self._add_contiguous(name, torch.as_tensor(found[name], dtype=torch.int32, device=self.q.device))
        if (mask := problem.mask) is not None:
            placement = self._far("mask", _shape(mask)) or layouts.of_mask(case.mask_layout, _shape(mask))
            self.keywords["mask"] = self._guard("mask", mask, placement).expand(*problem.q.shape[:3], -1)

    def _cache(self, sequences: list[tuple[int, int]]) -> PaddedCache:
        case, size = self._case, self._case.page_size
        if not size:
            return PaddedCache([(0, keys) for _, keys in sequences], case.seqlen_k)
        table = storage.shuffled_pages(
            len(sequences), -(-case.seqlen_k // size), case.seed, self._problem.q.device
        )
        used = storage.slots_in_use(sequences, size, self._problem.left_reach)
        return PagedCache(used, case.seqlen_k, table=table, page_size=size)

    def _operand(self, name: str, rows: Storage) -> Tensor:
        problem = self._problem
        x, dtype = getattr(problem, name), problem.dtype_of(name)
        if problem.nan and problem.nan[0] == name:
            x = x.clone()
            x[problem.nan[1]] = torch.nan
        if dtype != x.dtype:
            x = Quantized(getattr(problem, f"{name}_scale")).store(x)
        if isinstance(rows, PaddedCache):
            rows = replace(rows, filler=storage.filler(SPARES[self._case.spare][name == "v"], name, dtype))
        x = rows.store(x).to(dtype)
        x = self._guard(name, x, self._placement(name, _shape(x), dtype.itemsize))
        return KernelAxes(self._layout, isinstance(rows, Varlen)).store(x)

    def _far(self, name: str, shape: Shape) -> Placement | None:
        owner, _, axis = (self._case.far or "").partition("_")
        return layouts.far(shape, FAR_AXES.index(axis)) if owner == name else None

    def _placement(self, name: str, shape: Shape, itemsize: int) -> Placement:
        if far := self._far(name, shape):
            # With a head stride of 0 elsewhere too, the heads stay one.
            shared = self._case.layout == "stride0" and name != "q"
            return far._replace(strides=(far.strides[0], 0, *far.strides[2:])) if shared else far
        # Layouts align in units of 2 bytes, so one-byte elements are placed in pairs.
        pair = 2 if itemsize == 1 else 1
        units = (*shape[:3], shape[3] // pair)
        strides, offset = LAYOUTS[self._case.layout](name, units)
        if self._contiguous:
            strides = LAYOUTS[self._layout](name, units).strides
        return Placement((strides[0] * pair, strides[1] * pair, strides[2] * pair, 1), offset * pair)

    def _add_contiguous(self, name: str, x: Tensor) -> None:
        wide = x[(None,) * (4 - x.dim())]
        self.keywords[name] = self._guard(name, wide, layouts.bhsd(name, _shape(wide))).view(x.shape)

    def _guard(self, name: str, values: Tensor, placement: Placement) -> Tensor:
        self.buffers[name] = Guarded(name, values, placement)
        return self.buffers[name].tensor


def _shape(x: Tensor) -> Shape:
    return cast(Shape, tuple(x.shape))
