"""Attention for some rows of one head, with a field for each thing that a kernel can get wrong."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..inputs.problem import Problem
from ..oracle.logits import Band, Logits, Modifiers, compute_logits, modifiers_of, precision_of
from ..oracle.numerics import Precision
from ..oracle.reference import reference_block

_LOGIT_FIELDS = {"q", "k", "hidden", "scale", "softcap", "biases", "numerics"}


class Softmax(NamedTuple):
    """What an LSE is made of. All but the logits are (rows, 1)."""

    logits: Tensor
    peak: Tensor
    of_keys: Tensor  # the LSE without the sink
    lse: Tensor


@dataclass(frozen=True)
class Model:
    """A part of one sequence's attention. A hypothesis is a change to one of these."""

    problem: Problem
    batch: int
    positions: Tensor
    modifiers: Modifiers

    @property
    def band(self) -> Band:
        return self.modifiers.band

    def but(self, **changes: Any) -> Self:
        return replace(self, **changes)

    def as_if(self, **changes: Any) -> Self:
        """With the masks and biases of a problem that differs in these fields."""
        return self.but(modifiers=self.modifiers.as_if(**changes))

    def with_band(self, **changes: int) -> Self:
        return self.but(modifiers=replace(self.modifiers, band=self.band._replace(**changes)))

    def band_moved(self, **steps: int) -> Self:
        return self.with_band(**{name: getattr(self.band, name) + step for name, step in steps.items()})


@dataclass(frozen=True)
class Rows(Model):
    head: int
    numerics: frozenset[str]
    precision: Precision
    normalized: bool
    q: Tensor  # in the input dtype
    k: Tensor  # in float64, as is v
    v: Tensor
    scale: float
    softcap: float | None
    sink: Tensor | None
    hidden: Tensor  # These two follow `modifiers`, unless a hypothesis sets them.
    biases: dict[str, Tensor]
    # From the logits to those that weigh V, and those that enter the row sum.
    reweigh: Callable[[Tensor], tuple[Tensor, Tensor]] = lambda s: (s, s)
    # The logarithm of what O is divided by, and the LSE that is stored.
    divisor: Callable[[Softmax], Tensor] | None = None
    lse: Callable[[Softmax], Tensor] = lambda softmax: softmax.lse
    max_logits: Callable[[Softmax], Tensor] = lambda softmax: softmax.peak
    # Where they are not None, these replace the problem's.
    lse_sink: bool | None = None
    empty_lse: float | None = None
    zero_keys: Tensor | None = None  # how many more keys there are, whose logits and values are 0

    @property
    def kv_head(self) -> int:
        return self.head // (self.problem.q.shape[1] // self.problem.k.shape[1])

    @property
    def keys(self) -> Tensor:
        return torch.arange(len(self.k), device=self.k.device)

    @property
    def absent(self) -> Tensor:
        """(rows, keys) flags of what lies beyond the lengths of this sequence."""
        return (self.keys >= self.band.seqlen_k) | (self.positions[:, None] >= self.band.seqlen_q)

    @cached_property
    def logits(self) -> Logits:
        options = (self.scale, self.softcap, self.numerics, self.precision)
        return compute_logits(self.q, self.k, *options, self.hidden, self.biases)

    @property
    def total(self) -> Tensor:
        """The logarithm of the row sum with the sink, whatever LSE the kernel stores."""
        return self._weights()[1].lse

    def select(self, x: Tensor) -> Tensor:
        """From one head of the problem's k or v to what these rows hold."""
        return x.double()

    def but(self, **changes: Any) -> Self:
        if "modifiers" in changes:
            changes = _effects(changes["modifiers"]) | changes
        new = replace(self, **changes)
        if _LOGIT_FIELDS.isdisjoint(changes):
            vars(new)["logits"] = self.logits
        return new

    def _weights(self) -> tuple[Tensor, Softmax, Tensor]:
        """The logits that weigh V, the softmax's parts, and the logarithm of the divisor."""
        s = self.logits.values
        for_o, for_sum = self.reweigh(s)
        of_keys = for_sum.logsumexp(-1, keepdim=True)
        if self.zero_keys is not None:
            of_keys = torch.logaddexp(of_keys, self.zero_keys.log())
        lse = of_keys if self.sink is None else torch.logaddexp(of_keys, self.sink)
        softmax = Softmax(s, s.amax(-1, keepdim=True), of_keys, lse)
        divisor = self.divisor(softmax) if self.divisor else lse if self.normalized else softmax.peak
        return for_o, softmax, divisor.nan_to_num(neginf=0.0)

    def predict(self, of: str) -> Tensor:
        """The "output", the "lse" or the "max_logits", with a column axis."""
        (for_o, softmax, divisor), problem = self._weights(), self.problem
        if of == "lse":
            with_sink = problem.lse_sink if self.lse_sink is None else self.lse_sink
            found = self.lse(softmax if with_sink else softmax._replace(lse=softmax.of_keys))
            found = found.masked_fill(found == -math.inf, self.empty_lse or problem.empty_lse)
        else:
            found = (for_o - divisor).exp() @ self.v if of == "output" else self.max_logits(softmax)
        if problem.sequences is None:
            return found
        # No kernel computes the rows beyond a sequence's length.
        filler = (
            float(problem.lse_of_no_key[self.head]) if of == "lse" else 0 if of == "output" else -math.inf
        )
        return found.masked_fill(self.positions[:, None] >= self.band.seqlen_q, filler)

    def bound(self, of: str) -> Tensor:
        """How far rounding can take a kernel with these faults from `predict`."""
        for_o, _, divisor = self._weights()
        logits = self.logits._replace(values=for_o, visible=for_o.isfinite().sum(-1, keepdim=True))
        moments = (self.v, self.v.abs(), self.v.square())
        plain = reference_block(logits, moments, None, self.precision, True, 0)
        if of != "output":
            # A maximum in other units has its error in those units.
            units = (self.predict(of) / plain.row_max).abs().nan_to_num(1.0).clamp(1, 1024)
            usual = plain.lse_bound if of == "lse" else plain.row_max_bound * units
            return 1.5 * usual + 2.0**-22 * self.predict(of).abs().nan_to_num(posinf=0.0)
        gain = (plain.lse - divisor).exp()
        return gain * (plain.bound + (2 * logits.error).clamp(max=20).expm1() * plain.out.abs()) + 2.0**-120


def _effects(at: Modifiers) -> dict[str, Any]:
    nothing = at.keys.new_zeros(len(at.rows), len(at.keys), dtype=torch.bool)
    return {"hidden": nothing if at.hidden is None else at.hidden, "biases": at.biases}


def rows_of(
    problem: Problem, batch: int, head: int, positions: Tensor, numerics: frozenset[str], normalized: bool
) -> Rows:
    at, group = modifiers_of(problem, batch, head, positions), problem.q.shape[1] // problem.k.shape[1]
    k, v = (x[batch, head // group].double() for x in (problem.k, problem.v))
    inputs = (problem.multiplied_q[batch, head, positions], k, v, problem.scale, problem.softcap, at.sink)
    precision = precision_of(problem, numerics)
    return Rows(problem, batch, positions, at, head, numerics, precision, normalized, *inputs, **_effects(at))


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
