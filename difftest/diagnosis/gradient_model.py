"""The backward pass for some rows and keys of one KV head, and the test of a hypothesis about it."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..adapter.declaration import Declaration
from ..inputs.problem import Problem
from ..oracle.checks import excess_error
from ..oracle.logits import compute_logits, modifiers_of, precision_of, softcap_slope
from .context import Context
from .evidence import NEEDED, Finding, Hypothesis, significance, worst_rows, wrong_and_right
from .model import Model

_PROBE, _MOST_HEADS, _MOST_LOGITS = 8, 4, 2**17


@dataclass(frozen=True)
class GradientBlock(Model):
    """The rows and keys behind part of a gradient: all keys for dQ, and all rows of a group for dK and dV."""

    heads: Tensor  # of each row
    q: Tensor  # in float64, as is all below
    k: Tensor
    v: Tensor
    dout: Tensor
    out: Tensor
    lse: Tensor
    delta: Tensor
    logits: Tensor  # after the softcap
    slope: Tensor | float  # the softcap's derivative
    times: Tensor | float = 1.0  # how often each pair of a row and a key counts
    gain: float = 1.0

    def predict(self, name: str) -> tuple[Tensor, Tensor]:
        """The gradient, and the 2-norm of the terms that make it up."""
        p = (self.modifiers.apply(self.logits) - self.lse).exp() * self.times
        products = []
        if name != "dv":
            ds = p * self.slope * (self.dout @ self.v.T - self.delta) * self.problem.scale
            products.append((ds, self.k) if name == "dq" else (ds.T, self.q))
        if name == "dv" or (name == "dk" and self.problem.k is self.problem.v):
            products.append((p.T, self.dout))
        sums = torch.stack([torch.stack([a @ b, a.square() @ b.square()]) for a, b in products]).sum(0)
        return sums[0] * self.gain, sums[1].sqrt() * abs(self.gain)


Placed = tuple[GradientBlock, tuple[int, int, Tensor]]  # with its index in the gradient


@dataclass
class GradientEvidence:
    """A wrong gradient, with its reference and bound in the same shape."""

    problem: Problem
    name: str
    got: Tensor
    right: Tensor
    bound: Tensor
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

    def _block(self, batch: int, head: int, lines: Tensor) -> Placed:
        """The block behind these rows of the gradient, and their place in it."""
        problem = self.problem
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
        options = (problem.scale, problem.softcap, self.declared.numerics, precision_of(problem))
        s = compute_logits(q, k, *options, None, {}).values
        at, slope = modifiers_of(problem, batch, heads, positions, keys), softcap_slope(s, problem.softcap)
        tensors = (q.double(), k, v, dout.double(), out, lse.nan_to_num(neginf=math.inf), delta, s)
        return GradientBlock(problem, batch, positions, at, heads, *tensors, slope), (batch, head, lines)

    @cached_property
    def probe(self) -> Placed:
        """The worst rows of the worst head, on which hypotheses are first tried."""
        return self._block(*worst_rows(self.wrong.double().mean(-1), 0))

    @cached_property
    def _sample(self) -> list[Placed]:
        wrong = self.wrong.any(-1).flatten(0, 1)
        across = self.problem.k.shape[2] if self.name == "dq" else self.group * self.problem.q.shape[2]
        count = max(_PROBE, _MOST_LOGITS // across)
        heads, width = wrong_and_right(wrong.any(-1), _MOST_HEADS).tolist(), self.got.shape[1]
        return [self._block(i // width, i % width, wrong_and_right(wrong[i], count)) for i in heads]

    def test(self, hypothesis: Hypothesis) -> Finding | None:
        """As `Evidence.test`. The terms of a faulty gradient round as those of the right one do."""
        if not self.got[self.wrong].isfinite().all():
            return None
        block, place = self.probe
        left = excess_error(self.got[place], hypothesis.apply(block).predict(self.name)[0])
        if not left.norm() < 0.5 * excess_error(self.got[place], self.right[place]).norm():
            return None
        support, everywhere, u = 0.0, True, precision_of(self.problem).rounding
        for block, place in (self.probe, *self._sample):
            faulty, got, wrong = hypothesis.apply(block), self.got[place], self.wrong[place]
            predicted, terms = faulty.predict(self.name)
            bound = torch.maximum(self.bound[place] * abs(faulty.gain), 8 * u * terms + u * predicted.abs())
            fits = excess_error(got, predicted) <= bound
            if not (fits | ~wrong.any(-1, keepdim=True)).all():
                return None
            everywhere &= bool(fits.all())
            if block is not self.probe[0]:
                support += significance(got, self.right[place], bound, wrong)
        finding = Finding(hypothesis.cause, hypothesis.text, partial=not everywhere)
        return finding if support >= NEEDED["output"] else None
