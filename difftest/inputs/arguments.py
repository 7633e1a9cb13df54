"""A problem as one kernel gets it: quantised, varlen or paged, and strided in guarded buffers."""

from typing import Any, cast

import torch
from torch import Tensor

from ..spec import layouts
from ..spec.case import Case
from ..spec.features import FAR_AXES
from ..spec.layouts import LAYOUTS, Placement, Shape
from . import storage, topk
from .formats import KVFormat, parts_of
from .guarded import ALL_ONES, Guarded
from .outputs import OutputStorage
from .pools import Pool, pools_of
from .problem import OPTIONS, TENSOR_FIELDS, Problem
from .storage import KernelAxes, Quantized, Storage, Varlen


class Arguments:
    """`layout` and `contiguous` are as the kernel declares them. `outputs` maps its results back.

    With a `kv_format`, `k` and `v` are whatever its `pack` returns.
    """

    def __init__(self, case: Case, problem: Problem, layout: str = "bhsd", contiguous: bool = False) -> None:
        self._case, self._problem, self._layout, self._contiguous = case, problem, layout, contiguous
        self.buffers: dict[str, Guarded] = {}
        first, *others = pools_of(case, problem)
        queries = [queries for queries, _ in problem.lengths]
        self._of_q = of_q = Varlen("cu_seqlens_q", queries, case.seqlen_q) if case.packed else Storage()
        self.q = self._placed("q", of_q.store(self._values("q")), of_q)
        self.k, self.v = self._keys_and_values(first)
        self.dout = None if problem.dout is None else self._placed("dout", of_q.store(problem.dout), of_q)
        self.outputs = OutputStorage(problem, of_q, first.rows, layout)

        self.keywords: dict[str, Any] = {name: getattr(problem, name) for name in OPTIONS}
        self.keywords.update(
            num_splits=case.splits, max_seqlen_q=max(1, *queries), max_seqlen_k=max(1, *first.lengths)
        )
        if case.replay or case.side_stream:  # These must also hold for the earlier step in the buffers.
            self.keywords.update(max_seqlen_q=case.seqlen_q, max_seqlen_k=case.seqlen_k)
        if case.kv_format:
            self.keywords.update(kv_format=case.kv_format, head_dim_v=case.head_dim_v)
        for name, x in problem.tensors.items():
            if name == "indices":
                self._add_indices(name, x, x.new_tensor(first.lengths)[:, None, None])
            elif name in TENSOR_FIELDS and name not in ("mask", "extra_indices"):
                self._add_field(name, x, per_query=TENSOR_FIELDS[name].axes(x)[1:2] == ["seqlen_q"])
        found = of_q.keywords() | first.rows.keywords()
        for name in filter(found.__contains__, storage.SEQUENCE_KEYWORDS):
            self._add_field(name, torch.as_tensor(found[name], dtype=torch.int32, device=self.q.device))
        if (mask := problem.mask) is not None:
            placement = self._far("mask", _shape(mask)) or layouts.of_mask(case.mask_layout, _shape(mask))
            self.keywords["mask"] = self._guard("mask", mask, placement).expand(*problem.q.shape[:3], -1)
        if problem.indices is not None:
            self._add_physical_indices("physical_indices", problem.indices, first)
        for pool in others:
            assert problem.extra_indices is not None
            self.keywords["extra_k"], self.keywords["extra_v"] = self._keys_and_values(pool)
            self._add_physical_indices("extra_indices", problem.extra_indices, pool)

    def _values(self, name: str) -> Tensor:
        """An operand with any NaN put in, and divided by any scale."""
        problem = self._problem
        x = getattr(problem, name)
        if problem.nan and problem.nan[0] == name:
            x = x.clone()
            x[problem.nan[1]] = torch.nan
        return (
            Quantized(getattr(problem, f"{name}_scale")).store(x) if name in (problem.quantized or ()) else x
        )

    def _keys_and_values(self, pool: Pool) -> tuple[Any, Any]:
        case, problem = self._case, self._problem

        def operand(name: str) -> Any:
            x = getattr(problem, f"{name}_source") if problem.kv_format else self._values(name)
            x = pool.store(x, name, case.spare, x.dtype if problem.kv_format else problem.dtype_of(name))
            if problem.kv_format:
                return self._packed(pool.prefix + name, x, problem.kv_format)
            return self._placed(name, x, pool.rows, pool.prefix)

        k = operand("k")
        if case.k_is_v or (case.v_in_k and case.kv_format):
            return k, k
        return k, k[..., : case.head_dim_v] if case.v_in_k and not self._contiguous else operand("v")

    def _placed(self, name: str, x: Tensor, rows: Storage, prefix: str = "") -> Tensor:
        x = x.to(self._problem.dtype_of(name))
        x = self._guard(prefix + name, x, self._placement(name, _shape(x), x.element_size(), not prefix))
        return KernelAxes(self._layout, isinstance(rows, Varlen)).store(x)

    def _packed(self, name: str, x: Tensor, format: KVFormat) -> Any:
        """Each tensor of the format keeps its strides. The buffers are named k, k[1], k[2] and so on."""
        # Varlen keys may have no rows, and `pack` need not take that.
        x = x if x.numel() else x.new_full((*x.shape[:2], 1, x.shape[3]), torch.nan)
        packed, guarded = format.pack(x.transpose(1, 2).contiguous()), []
        for number, part in enumerate(parts_of(packed)):
            strides = list(part.stride()) or [1]
            if not number and self._case.far == f"{name}_batch":
                strides[0] *= -(-layouts.far_stride(len(part)) // strides[0])
            label, placement = f"{name}[{number}]" if number else name, Placement(tuple(strides))
            self.buffers[label] = Guarded(label, torch.atleast_1d(part), placement, ALL_ONES)
            guarded.append(self.buffers[label].tensor if part.dim() else self.buffers[label].tensor[0])
        if isinstance(packed, Tensor):
            return guarded[0]
        return packed._make(guarded) if hasattr(packed, "_make") else tuple(guarded)

    def _add_physical_indices(self, name: str, indices: Tensor, pool: Pool) -> None:
        rows = self._problem.k[:, :, pool.keys].shape[2]
        physical = pool.rows.physical(indices.long().clamp(min=0), rows).masked_fill(indices < 0, -1)
        self._add_indices(name, physical.int(), pool.rows.slots(len(indices), rows))

    def _add_indices(self, name: str, indices: Tensor, limit: Tensor | int) -> None:
        self._add_field(name, topk.out_of_range(indices, limit) if self._case.out_of_range else indices, True)

    def _far(self, name: str, shape: Shape) -> Placement | None:
        owner, _, axis = (self._case.far or "").partition("_")
        return layouts.far(shape, FAR_AXES.index(axis)) if owner == name else None

    def _placement(self, name: str, shape: Shape, itemsize: int, may_be_far: bool) -> Placement:
        if may_be_far and (far := self._far(name, shape)):
            # With a head stride of 0 elsewhere too, the heads stay one.
            shared = self._case.layout == "stride0" and name != "q"
            return far._replace(strides=(far.strides[0], 0, *far.strides[2:])) if shared else far
        if self._case.layout == "bhds" and not self._contiguous:
            return layouts.bhds(name, shape)
        # Layouts align in units of 2 bytes, so one-byte elements are placed in pairs.
        pair = 2 if itemsize == 1 else 1
        units = (*shape[:3], shape[3] // pair)
        strides, offset = LAYOUTS[self._case.layout](name, units)
        if self._contiguous:
            strides = LAYOUTS[self._layout](name, units).strides
        return Placement((strides[0] * pair, strides[1] * pair, strides[2] * pair, 1), offset * pair)

    def _add_field(self, name: str, x: Tensor, per_query: bool = False) -> None:
        """Adds a contiguous tensor. With varlen queries, one that is (B, Sq, ...) becomes (total, ...)."""
        if per_query and self._case.packed:
            x = self._of_q.store(x[:, None])[0, 0]
        wide = x[(None,) * (4 - x.dim())]
        self.keywords[name] = self._guard(name, wide, layouts.bhsd(name, _shape(wide))).view(x.shape)

    def _guard(self, name: str, values: Tensor, placement: Placement) -> Tensor:
        self.buffers[name] = Guarded(name, values, placement)
        return self.buffers[name].tensor


def _shape(x: Tensor) -> Shape:
    return cast(Shape, tuple(x.shape))
