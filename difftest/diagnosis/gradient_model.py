"""The backward pass for some rows and keys of one KV head, and the test of a hypothesis about it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..adapter.declaration import Declaration
from ..inputs.problem import Problem
from ..oracle.checks import excess_error
from ..oracle.logits import masked_logits, precision_of
from ..oracle.visibility import added_bias
from .context import Context
from .evidence import NEEDED, Finding, both_kinds, luck
from .visibility import Sight, hidden_by, sight_of

_PROBE, _MOST_HEADS, _MOST_LOGITS, _MOST_FLAGS = 8, 4, 2**17, 2**24


@dataclass(frozen=True)
class Patch:
    """dQ needs all the keys of its rows. dK and dV need all the rows, of every head in the group."""

    problem: Problem
    batch: int
    heads: Tensor  # of each row
    positions: Tensor
    keys: Tensor
    q: Tensor  # in float64, as is all below
    k: Tensor
    v: Tensor
    dout: Tensor
    out: Tensor
    lse: Tensor
    delta: Tensor
    logits: Tensor  # after the softcap
    slope: Tensor | float  # the softcap's derivative
    added: Tensor  # a mask's values, and -inf where a key is hidden
    times: Tensor | float = 1.0  # how often each pair of a row and a key counts
    gain: float = 1.0

    @property
    def sight(self) -> Sight:
        return sight_of(self.problem, self.batch)

    def but(self, **changes: Any) -> "Patch":
        return replace(self, **changes)

    def seeing(self, problem: Problem, sight: Sight | None = None) -> "Patch":
        """With the masks of another problem, or with other edges."""
        sight, width, parts = sight or sight_of(problem, self.batch), problem.k.shape[2], []
        for part in torch.stack([self.positions, self.heads]).split(max(1, _MOST_FLAGS // width), 1):
            place = part[0], self.batch, part[1]
            hidden, bias = hidden_by(sight, problem, *place, width)[:, self.keys], added_bias(problem, *place)
            parts.append(torch.where(hidden, -math.inf, 0.0 if bias is None else bias[:, self.keys]))
        return self.but(added=torch.cat(parts))

    def predict(self, name: str) -> tuple[Tensor, Tensor]:
        """The gradient, and the 2-norm of the terms that make it up."""
        p = (self.logits + self.added - self.lse).exp() * self.times
        products = []
        if name != "dv":
            ds = p * self.slope * (self.dout @ self.v.T - self.delta) * self.problem.scale
            products.append((ds, self.k) if name == "dq" else (ds.T, self.q))
        if name == "dv" or (name == "dk" and self.problem.k is self.problem.v):
            products.append((p.T, self.dout))
        sums = torch.stack([torch.stack([a @ b, a.square() @ b.square()]) for a, b in products]).sum(0)
        return sums[0] * self.gain, sums[1].sqrt() * abs(self.gain)


class Suspect(NamedTuple):
    cause: str
    text: str
    apply: Callable[[Patch], Patch]


@dataclass
class GradientEvidence:
    """`got`, `right`, `limit` and `ratios` have the shape of the gradient."""

    problem: Problem
    name: str
    got: Tensor
    right: Tensor
    limit: Tensor
    ratios: Tensor
    out: Tensor  # the right one, as is the LSE
    lse: Tensor
    declared: Declaration
    context: Context

    @cached_property
    def wrong(self) -> Tensor:
        return ~(self.ratios <= 1)

    @cached_property
    def dout(self) -> Tensor:
        assert self.problem.dout is not None
        return self.problem.dout

    @cached_property
    def delta(self) -> Tensor:
        return (self.dout * self.out).sum(-1, keepdim=True)

    @property
    def group(self) -> int:
        return self.problem.q.shape[1] // self.problem.k.shape[1]

    def _patch(self, flat_head: int, lines: Tensor) -> tuple[Patch, tuple[int, int, Tensor]]:
        """For these rows of the gradient, with their place in it."""
        problem, (batch, head) = self.problem, divmod(flat_head, self.got.shape[1])
        rows, keys = (torch.arange(x.shape[2], device=lines.device) for x in (problem.q, problem.k))
        if self.name == "dq":
            kv_head, heads, positions = head // self.group, 0 * lines + head, lines
        else:
            members = torch.arange(head * self.group, (head + 1) * self.group, device=lines.device)
            kv_head, keys = head, lines
            heads, positions = members.repeat_interleave(len(rows)), rows.repeat(self.group)
        q, dout, out, lse, delta = (
            x[batch, heads, positions] for x in (problem.q, self.dout, self.out, self.lse, self.delta)
        )
        k, v = (x[batch, kv_head, keys].double() for x in (problem.k, problem.v))
        cap, numerics = problem.softcap, self.declared.numerics
        s = masked_logits(q, k, None, problem.scale, cap, numerics, precision_of(problem)).values
        patch = Patch(
            *(problem, batch, heads, positions, keys, q.double(), k, v, dout.double(), out),
            *(lse.nan_to_num(neginf=math.inf), delta, s, 1 - (s / cap).square() if cap else 1.0, s),
        )
        return patch.seeing(problem), (batch, head, lines)

    @cached_property
    def probe(self) -> tuple[Patch, tuple[int, int, Tensor]]:
        """The worst rows of the worst head, on which hypotheses are screened."""
        badness = self.wrong.double().mean(-1).flatten(0, 1)
        head = int(badness.amax(-1).argmax())
        worst = badness[head].topk(min(_PROBE, badness.shape[1]))
        return self._patch(head, worst.indices[worst.values > 0])

    @cached_property
    def _sample(self) -> list[tuple[Patch, tuple[int, int, Tensor]]]:
        wrong = self.wrong.any(-1).flatten(0, 1)
        across = self.problem.k.shape[2] if self.name == "dq" else self.group * self.problem.q.shape[2]
        count = max(_PROBE, _MOST_LOGITS // across)
        heads = both_kinds(wrong.any(-1), _MOST_HEADS).tolist()
        return [self._patch(head, both_kinds(wrong[head], count)) for head in heads]

    def test(self, suspect: Suspect) -> Finding | None:
        """As `Evidence.test`. The terms of a faulty gradient round as those of the right one do."""
        if not self.got[self.wrong].isfinite().all():
            return None
        patch, place = self.probe
        left, before = (
            excess_error(self.got[place], x).norm()
            for x in (suspect.apply(patch).predict(self.name)[0], self.right[place])
        )
        if not left < 0.5 * before:
            return None
        support, everywhere, u = 0.0, True, precision_of(self.problem).rounding
        for patch, place in (self.probe, *self._sample):
            faulty, got, wrong = suspect.apply(patch), self.got[place], self.wrong[place]
            predicted, terms = faulty.predict(self.name)
            limit = torch.maximum(self.limit[place] * abs(faulty.gain), 8 * u * terms + u * predicted.abs())
            fits = excess_error(got, predicted) <= limit
            if not (fits | ~wrong.any(-1, keepdim=True)).all():
                return None
            everywhere &= bool(fits.all())
            if patch is not self.probe[0]:
                support += luck(got, self.right[place], limit, wrong)
        return Finding(suspect.cause, suspect.text, not everywhere) if support >= NEEDED["output"] else None
