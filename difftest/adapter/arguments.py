"""A problem as one kernel gets it: quantised, packed or paged, and laid out in guarded buffers."""

import itertools
from typing import Any

import torch
from torch import Tensor

from ..inputs import storage
from ..inputs.extras import FP8
from ..inputs.guarded import Guarded
from ..inputs.problem import Problem
from ..spec import layouts
from ..spec.case import Case
from ..spec.features import FAR_AXES, SPARES
from ..spec.layouts import LAYOUTS, Placement, Shape
from .declaration import Declaration


class Arguments:
    def __init__(self, case: Case, problem: Problem, declared: Declaration) -> None:
        self._case, self._problem, self._declared = case, problem, declared
        self.buffers: dict[str, Guarded] = {}
        self.keywords: dict[str, Any] = {
            name: getattr(problem, name) for name in ("scale", "causal", "top_left", "window", "softcap")
        } | {"num_splits": case.splits}
        sequences = problem.sequences or [(problem.q.shape[2], problem.k.shape[2])] * len(problem.q)
        self._queries, self._keys = ([pair[side] for pair in sequences] for side in (0, 1))
        self._table = None
        if case.page_size:
            width = -(-case.seqlen_k // case.page_size)
            self._table = storage.page_table(len(problem.q), width, case.seed, problem.q.device)
        self.q, self.k = self._operand("q"), self._operand("k")
        self.v = self.k if case.k_is_v else self._operand("v")
        self.dout = None if problem.dout is None else self._operand("dout")
        self._add_small_tensors()
        if problem.mask is not None:
            self.keywords["mask"] = self._mask(problem.mask)

    def packing(self, name: str) -> list[int] | None:
        """The lengths by which this tensor is packed, if it is."""
        of_keys = name in ("k", "v", "dk", "dv")
        if not self._case.packed or name == "dsinks" or (of_keys and self._case.page_size):
            return None
        return self._keys if of_keys else self._queries

    def _operand(self, name: str) -> Tensor:
        problem, case = self._problem, self._case
        x = getattr(problem, name)
        scale = None if name == "dout" else getattr(problem, f"{name}_scale")
        if scale is not None:
            x = x.float() / scale.repeat_interleave(x.shape[1] // scale.shape[1], 1)[..., None, None]
        if problem.nan and problem.nan[0] == name:
            x = x.clone()
            x[problem.nan[1]] = torch.nan
        if (lengths := self.packing(name)) is not None:
            x = storage.packed(x, lengths)
        elif case.cached and name in "kv":
            x = self._in_cache(name, x)
        x = x if scale is None else x.to(FP8)
        x = self._guard(name, x, self._placement(name, _shape(x), x.element_size()))
        x = x.transpose(1, 2) if self._declared.layout == "bshd" else x
        return x if lengths is None else x[0]

    def _in_cache(self, name: str, x: Tensor) -> Tensor:
        case = self._case
        spare = storage.filler(SPARES[case.spare][name == "v"], name)
        if self._table is None or not case.page_size:
            return storage.cached(x, [(0, keys) for keys in self._keys], case.seqlen_k, spare)
        used = [(self._evicted(*pair), pair[1]) for pair in zip(self._queries, self._keys, strict=True)]
        return storage.paged(
            storage.cached(x, used, self._table.shape[1] * case.page_size, spare), self._table, spare
        )

    def _evicted(self, queries: int, keys: int) -> int:
        """The rows of the whole pages that lie before every query's window. A server reuses those."""
        case, size = self._case, self._case.page_size or 1
        if not case.window or case.top_left or case.topk:
            return 0
        return max(0, keys - queries - case.window[0]) // size * size

    def _far(self, name: str, shape: Shape) -> Placement | None:
        owner, _, axis = (self._case.far or "").partition("_")
        return layouts.far(shape, FAR_AXES.index(axis)) if owner == name else None

    def _placement(self, name: str, shape: Shape, size: int) -> Placement:
        if far := self._far(name, shape):
            # With a head stride of 0 elsewhere too, the heads stay one.
            shared = self._case.layout == "stride0" and name != "q"
            return far._replace(strides=(far.strides[0], 0, *far.strides[2:])) if shared else far
        # Layouts align in units of 2 bytes, so FP8 is placed in pairs.
        pair = 2 if size == 1 else 1
        units = (*shape[:3], shape[3] // pair)
        strides, offset = LAYOUTS[self._case.layout](name, units)
        if self._declared.contiguous:
            strides = LAYOUTS[self._declared.layout](name, units).strides
        return Placement((strides[0] * pair, strides[1] * pair, strides[2] * pair, 1), offset * pair)

    def _mask(self, mask: Tensor) -> Tensor:
        placement = self._far("mask", _shape(mask)) or layouts.of_mask(self._case.mask_layout, _shape(mask))
        return self._guard("mask", mask, placement).expand(*self._problem.q.shape[:3], -1)

    def _add_small_tensors(self) -> None:
        problem, case = self._problem, self._case
        small = {
            name: getattr(problem, name) for name in ("sinks", "indices", "q_scale", "k_scale", "v_scale")
        }
        lists = {"seqlens_k": self._keys} if case.cached else {}
        for side in "qk":
            if (lengths := self.packing(side)) is not None:
                lists[f"cu_seqlens_{side}"] = [0, *itertools.accumulate(lengths)]
        small |= {
            name: torch.tensor(x, dtype=torch.int32, device=problem.q.device) for name, x in lists.items()
        }
        small["page_table"] = None if self._table is None else self._table.int()
        for name, x in small.items():
            if x is not None:
                wide = x[(None,) * (4 - x.dim())]
                self.keywords[name] = self._guard(name, wide, layouts.bhsd(name, _shape(wide))).view(x.shape)
        self.keywords |= {"max_seqlen_q": max(1, *self._queries), "max_seqlen_k": max(1, *self._keys)}

    def _guard(self, name: str, values: Tensor, placement: Placement) -> Tensor:
        self.buffers[name] = Guarded(name, values, placement)
        return self.buffers[name].tensor


def _shape(x: Tensor) -> Shape:
    batch, heads, rows, columns = x.shape
    return batch, heads, rows, columns
