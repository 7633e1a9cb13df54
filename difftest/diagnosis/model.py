"""Attention for some rows of one head, with a handle on each thing that a kernel can get wrong."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..inputs.problem import Problem
from ..oracle.logits import Logits, masked_logits, precision_of
from ..oracle.reference import reference_block
from ..oracle.visibility import added_bias, hidden_keys
from .visibility import Sight, hidden_by, sight_of


class Softmax(NamedTuple):
    """What an LSE is made of. All but the logits are (rows, 1)."""

    logits: Tensor
    peak: Tensor
    of_keys: Tensor  # the LSE without the sink
    lse: Tensor


@dataclass(frozen=True)
class Rows:
    problem: Problem
    batch: int
    head: int
    positions: Tensor
    numerics: frozenset[str]
    normalized: bool
    q: Tensor  # in the input dtype
    k: Tensor  # in float64, as is v
    v: Tensor
    hidden: Tensor
    scale: float
    softcap: float | None
    sink: Tensor | None
    bias: Tensor | None
    logits: Logits
    # From the logits to those that weigh V, and those that enter the row sum.
    reweigh: Callable[[Tensor], tuple[Tensor, Tensor]] = lambda s: (s, s)
    # The logarithm of what O is divided by, and the LSE that is stored.
    divisor: Callable[[Softmax], Tensor] | None = None
    lse: Callable[[Softmax], Tensor] = lambda softmax: softmax.lse

    @property
    def kv_head(self) -> int:
        return self.head // (self.problem.q.shape[1] // self.problem.k.shape[1])

    @property
    def keys(self) -> Tensor:
        return torch.arange(len(self.k), device=self.k.device)

    @property
    def sight(self) -> Sight:
        return sight_of(self.problem, self.batch)

    @property
    def absent(self) -> Tensor:
        """(rows, keys) flags of what lies beyond the lengths of this batch entry."""
        return (self.keys >= self.sight.length) | (self.positions[:, None] >= self.sight.queries)

    def seeing(self, sight: Sight) -> "Rows":
        return self.but(
            hidden=hidden_by(sight, self.problem, self.positions, self.batch, self.head, len(self.k))
        )

    def as_if(self, **changes: Any) -> "Rows":
        """With the masks of a problem that differs in these fields."""
        problem, place = replace(self.problem, **changes), (self.positions, self.batch, self.head)
        hidden = hidden_keys(problem, *place)
        return self.but(
            hidden=self.hidden & False if hidden is None else hidden, bias=added_bias(problem, *place)
        )

    def with_zero_keys(self, count: Tensor) -> "Rows":
        """With this many more keys whose logits and values are 0. They act as a sink does."""
        return self.but(sink=count.log() if self.sink is None else torch.logaddexp(self.sink, count.log()))

    def but(self, **changes: Any) -> "Rows":
        new = replace(self, **changes)
        if changes.keys() & {"q", "k", "hidden", "scale", "softcap", "bias"}:
            # A hypothesis may add padded keys.
            bias = new.bias if new.bias is None else pad(new.bias, (0, len(new.k) - new.bias.shape[1]))
            options = (new.scale, new.softcap, new.numerics, precision_of(new.problem))
            logits = masked_logits(new.q, new.k, new.hidden, *options, bias)
            return replace(new, logits=logits)
        return new

    def _weights(self) -> tuple[Tensor, Softmax, Tensor]:
        """The logits that weigh V, the softmax's parts, and the logarithm of the divisor."""
        s = self.logits.values
        for_o, for_sum = self.reweigh(s)
        of_keys = for_sum.logsumexp(-1, keepdim=True)
        lse = of_keys if self.sink is None else torch.logaddexp(of_keys, self.sink)
        softmax = Softmax(s, s.amax(-1, keepdim=True), of_keys, lse)
        divisor = self.divisor(softmax) if self.divisor else lse if self.normalized else softmax.peak
        return for_o, softmax, divisor.nan_to_num(neginf=0.0)

    def predict(self, of: str) -> Tensor:
        """The "output" or the "lse", with a column axis."""
        for_o, softmax, divisor = self._weights()
        found = self.lse(softmax) if of == "lse" else (for_o - divisor).exp() @ self.v
        if self.problem.sequences is None:
            return found
        # No kernel computes the rows that packing leaves out.
        sinks = self.problem.sinks
        filler = 0.0 if of != "lse" else -math.inf if sinks is None else float(sinks[self.head])
        return found.masked_fill(self.positions[:, None] >= self.sight.queries, filler)

    def limit(self, of: str) -> Tensor:
        """How far rounding can take a kernel with these faults from `predict`."""
        for_o, _, divisor = self._weights()
        logits = self.logits._replace(values=for_o, visible=for_o.isfinite().sum(-1, keepdim=True))
        moments, precision = (self.v, self.v.abs(), self.v.square()), precision_of(self.problem)
        plain = reference_block(logits, moments, None, precision, True, 0)
        if of == "lse":
            return 1.5 * plain.lse_limit + 2.0**-22 * self.predict(of).abs().nan_to_num(posinf=0.0)
        gain = (plain.lse - divisor).exp()
        return gain * (plain.limit + (2 * logits.error).clamp(max=20).expm1() * plain.out.abs()) + 2.0**-120


def rows_of(
    problem: Problem, batch: int, head: int, positions: Tensor, numerics: frozenset[str], normalized: bool
) -> Rows:
    kv_head = head // (problem.q.shape[1] // problem.k.shape[1])
    q, k, v = problem.q[batch, head, positions], problem.k[batch, kv_head].double(), problem.v[batch, kv_head]
    hidden, bias = hidden_keys(problem, positions, batch, head), added_bias(problem, positions, batch, head)
    if hidden is None:
        hidden = torch.zeros(len(q), len(k), dtype=torch.bool, device=q.device)
    sink = None if problem.sinks is None else problem.sinks[head].double()
    logits = masked_logits(
        q, k, hidden, problem.scale, problem.softcap, numerics, precision_of(problem), bias
    )
    place = (problem, batch, head, positions, numerics, normalized)
    return Rows(*place, q, k, v.double(), hidden, problem.scale, problem.softcap, sink, bias, logits)


def running_maxima(s: Tensor, tile: int, backward: bool, threshold: float) -> Tensor:
    """(rows, tiles): the maximum that each tile's P is relative to, in the order of the walk.

    A lazy kernel keeps the old one until it has grown by `threshold`, in base 2.
    """
    padded = pad(s, (0, -s.shape[-1] % tile), value=-math.inf)
    peaks = padded.unflatten(-1, (-1, tile)).amax(-1)
    maxima = (peaks.flip(-1) if backward else peaks).cummax(-1).values
    if threshold:
        kept = list(maxima.unbind(-1))
        for t in range(1, len(kept)):
            kept[t] = torch.where(kept[t] - kept[t - 1] > threshold * math.log(2), kept[t], kept[t - 1])
        maxima = torch.stack(kept, -1)
    return maxima
