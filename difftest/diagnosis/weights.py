"""The weights that a kernel gives the keys of one wrong row, which it returns if V is one-hot."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..inputs.pools import shared_keys
from ..spec.case import Case
from .context import Rerun
from .evidence import Evidence
from .model import Rows
from .slots import SlotRows

MOST_CALLS = 4
# The weights must give the kernel's output to within this share of its error.
_LEFT_OVER = 0.2
_LEAST_COLUMNS, _MOST_ELEMENTS = 8, 2**26
# These follow the groups of the row's own keys.
ELSEWHERE = ("other KV heads", "other batch entries")


class Weights(NamedTuple):
    """The weights of groups of keys. A group is one key, or those of a range that were not told apart."""

    group_of: Tensor  # for each of the sequence's keys
    got: Tensor  # for each group, as are the next three
    right: Tensor
    bound: Tensor
    visible: Tensor  # how many of its keys the row should see
    elsewhere: Tensor  # for each of ELSEWHERE

    @property
    def wrong(self) -> Tensor:
        return (self.got - self.right).abs() > self.bound


def _compact(labels: Tensor) -> Tensor:
    return labels.unique(return_inverse=True)[1]


@dataclass
class _Meter:
    evidence: Evidence
    row: Rows
    case: Case
    rerun: Rerun

    @property
    def columns(self) -> int:
        return self.evidence.problem.v.shape[3]

    @cached_property
    def keys(self) -> Tensor:
        """The key behind each of the model's, or -1."""
        row = self.row
        keys = row.listed if isinstance(row, SlotRows) else row.keys
        return keys.where(~row.hidden[0], -1)

    def output(self, group_of: Tensor, values: Tensor) -> Tensor | None:
        """The row's output if each group has its row of `values` in V. The last rows are for ELSEWHERE."""
        problem, row = self.evidence.problem, self.row
        v = values.new_empty(problem.v.shape, dtype=problem.v.dtype)
        v[:], v[row.batch] = values[-1], values[-2]
        # What shares memory with the row's keys must have their values.
        heads = slice(None) if self.case.layout == "stride0" else row.kv_head
        v[row.batch, heads, : len(group_of)] = values[group_of].to(v.dtype)
        shared = slice(problem.extra_keys, problem.extra_keys + shared_keys(self.case))
        v[:, :, shared] = v[row.batch, :, shared].clone()
        if self.case.layout == "stride0":
            v = v[:, :1].expand_as(v)
        # With FP8, the kernel gets these values as its codes, which is exact.
        scales = v.new_ones(v.shape[:2]) if problem.v_scale is None else problem.v_scale
        v = v if problem.v_scale is None else v * scales[..., None, None].to(v.dtype)
        spare = {"spare": "zeros"} if self.case.cached else {}
        if (out := self.rerun(replace(problem, v=v), None, **spare).get("out")) is None:
            return None
        found = out[row.batch, row.head, int(row.positions)].to(values) / scales[row.batch, row.kv_head]
        return found if found.isfinite().all() else None

    def measure(self, group_of: Tensor, groups: Tensor, count: int) -> Tensor | None:
        """The weights of these of the `count` groups, with a call for each head dim of them."""
        parts = []
        for part in groups.split(self.columns):
            values = self.row.v.new_zeros(count, self.columns)
            values[part, torch.arange(len(part), device=part.device)] = 1
            if (out := self.output(group_of, values)) is None:
                return None
            parts.append(out[: len(part)])
        return torch.cat(parts)

    def weights(self, group_of: Tensor, got: Tensor) -> Weights:
        """`got` ends with the weights of ELSEWHERE."""
        row, count, seen = self.row, len(got) - len(ELSEWHERE), self.keys >= 0
        # A group's weight is the output for a V of ones there, so it has that output's bound.
        of_model = pad(group_of, (0, 1), value=-1)[self.keys]
        models = [
            row.but(v=(of_model[:, None] == part).double())
            for part in torch.arange(count, device=got.device).split(self.columns)
        ]
        right = torch.cat([x.predict("output")[0] for x in models])
        rounding = torch.finfo(self.evidence.got.dtype)
        bound = torch.cat([x.bound("output")[0] for x in models]) + rounding.eps * (right + rounding.tiny)
        visible = of_model[seen].bincount(minlength=count)
        return Weights(group_of, got[:count], right, bound, visible, got[count:])

    def all_groups(self, group_of: Tensor) -> Weights | None:
        count = int(group_of.max()) + 1 + len(ELSEWHERE)
        got = self.measure(group_of, torch.arange(count, device=group_of.device), count)
        return None if got is None else self.weights(group_of, got)

    def refined(self, coarse: Weights, calls: int) -> Weights | None:
        """With a group of its own for as many keys of the wrong groups as these calls can hold."""
        old, key = coarse.group_of, torch.arange(len(coarse.group_of), device=coarse.got.device)
        seen = torch.isin(key, self.keys)
        # Missing keys change the weights of all the others by one factor, which the median stands for.
        factor = (coarse.got / coarse.right)[coarse.right > coarse.bound].nanmedian().nan_to_num(1.0)
        error = (coarse.got - factor * coarse.right).abs() / (
            coarse.got + factor * coarse.right + coarse.bound
        )
        # The edges of a wrong range lie in the groups that are only partly wrong.
        rank = error.masked_fill((coarse.got == 0) | (coarse.right == 0), 0.01).masked_fill(~coarse.wrong, 0)[
            old
        ]
        rank = rank + 2 * (seen & (rank > 0)) * isinstance(self.row, SlotRows)
        chosen = rank.argsort(descending=True, stable=True)[
            : min(calls * self.columns, int((rank > 0).sum()))
        ]
        if not len(chosen):
            return coarse
        # Those that stay in a group are measured again, since a difference of rounded weights is no zero.
        while True:
            labels = old.clone()
            labels[chosen] = len(coarse.got) + chosen
            group_of = _compact(labels)
            changed = group_of[torch.isin(old, old[chosen])].unique()
            if (excess := len(changed) - calls * self.columns) <= 0:
                break
            chosen = chosen[: -max(1, excess // 2)]
        count = int(group_of.max()) + 1
        if (measured := self.measure(group_of, changed, count + len(ELSEWHERE))) is None:
            return None
        got = coarse.got.new_zeros(count).scatter(0, group_of, coarse.got[old])
        got[changed] = measured
        return self.weights(group_of, torch.cat([got, coarse.elsewhere]))


def _explains(weights: Weights, values: Tensor, out: Tensor) -> bool:
    """Whether the weights give this output, which the kernel made from each group's row of `values`."""
    predicted = torch.cat([weights.got, weights.elsewhere]) @ values
    right = weights.right @ values[: len(weights.right)]
    return bool((out - predicted).norm() < _LEFT_OVER * (out - right).norm())


def measure_weights(evidence: Evidence, row: Rows) -> Weights | None:
    """The weights of one row, or None if they cannot be measured, or are wrong and do not give its output.

    V cannot be changed alone if it lies in K, and a cache format need not hold a one-hot V exactly.
    """
    problem, case, rerun = evidence.problem, evidence.context.case, evidence.context.rerun
    if not (case and rerun) or case.shares_kv or case.kv_format or case.nan or case.far:
        return None
    meter, length = _Meter(evidence, row, case, rerun), row.band.seqlen_k
    if not length or meter.columns < _LEAST_COLUMNS or problem.v.numel() > _MOST_ELEMENTS:
        return None
    key, others = torch.arange(length, device=row.v.device), len(ELSEWHERE)
    # One call is kept to check the weights, unless the wrong output itself can.
    if each_key := length + others <= (MOST_CALLS - 1) * meter.columns:
        weights = meter.all_groups(key)
    else:
        size = 1 << ((length - 1) // (meter.columns - others)).bit_length()
        weights = meter.all_groups(key // size)
        weights = weights and meter.refined(weights, MOST_CALLS - 2)
    if weights is None or not (weights.wrong.any() or weights.elsewhere.any()):
        return weights if each_key else None
    out: Tensor | None
    if each_key and not weights.elsewhere.any():
        values = pad(problem.v[row.batch, row.kv_head, :length].double(), (0, 0, 0, others))
        out = evidence.at(row, evidence.got)[0].double()
    else:
        shape, generator = (len(weights.got) + others, meter.columns), torch.Generator().manual_seed(0)
        values = torch.randn(shape, generator=generator).sign().to(row.v)
        out = meter.output(weights.group_of, values)
    return weights if out is not None and _explains(weights, values, out) else None
