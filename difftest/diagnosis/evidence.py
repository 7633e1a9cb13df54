"""A wrong output, and the test of whether a hypothesis explains it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..inputs.problem import Problem
from ..oracle.checks import excess_error
from ..spec.case import TILE
from .cache import Caches
from .context import Context
from .model import Model, Rows, rows_of

_PROBE_ROWS, _MOST_HEADS, _MOST_LOGITS = 8, 16, 2**21
_FEW_ROWS = 4
# A guess that lands within rounding of a value n roundings away has a chance of 1/n. In nats, the wrong
# values must together be this unlikely to fit by luck, and one of them can give this much.
NEEDED, _MOST_FROM_ONE = {"output": 16.0, "lse": 8.0, "max_logits": 8.0}, 9.0
_CLOSEST = 1 / 32  # of the bound
M = TypeVar("M", bound=Model)


class Hypothesis:
    """A fault that a kernel may have: `change(model, **arguments)`, or new values of the model's fields."""

    def __init__(self, cause: str, text: str, change: Callable[..., Any] | None = None, /, **arguments: Any):
        self.cause, self.text, self._change, self._arguments = cause, text, change, arguments

    def apply(self, model: M) -> M:
        return self._change(model, **self._arguments) if self._change else model.but(**self._arguments)


class Finding(NamedTuple):
    cause: str
    text: str
    partial: bool = False  # the rest of the output shows that the fault is not everywhere


@dataclass
class Evidence:
    """A wrong output, LSE or max logits, with its reference and bound. Each is (B, Hq, Sq, columns or 1)."""

    problem: Problem
    of: str  # "output", "lse" or "max_logits"
    caches: Caches
    got: Tensor
    right: Tensor
    bound: Tensor
    ratios: Tensor
    numerics: frozenset[str] = frozenset()
    normalized: bool = True
    tile_m: int = TILE
    tile_n: int = TILE
    strided: Sequence[Tensor] = field(default_factory=list)  # q, k and v as the kernel got them
    context: Context = field(default_factory=Context)
    odd_tiles: bool = False  # set for a second search, with the unusual sizes

    @cached_property
    def wrong(self) -> Tensor:
        return ~(self.ratios <= 1)

    @cached_property
    def wrong_rows(self) -> Tensor:
        return self.wrong.any(-1)

    @cached_property
    def columns(self) -> Tensor:
        """Flags of the columns with a wrong number. A fault may be confined to them."""
        return (self.wrong & self.got.isfinite()).flatten(0, 2).any(0)

    @property
    def keys(self) -> int:
        """How many keys each `Rows` has."""
        return self.problem.k.shape[2]

    @property
    def tiles(self) -> list[int]:
        """The sizes of KV tile to try, the declared one first."""
        usual = list(dict.fromkeys((self.tile_n, 128, 64)))
        if self.keys > 8192:
            return [] if self.odd_tiles else usual[:1]
        if self.odd_tiles and self.problem.quantized:
            return []  # FP8's bounds are so wide that one of many sizes would fit by luck.
        return [tile for tile in range(256, 0, -16) if tile not in usual] if self.odd_tiles else usual

    def rows(self, batch: int, head: int, positions: Tensor) -> Rows:
        return rows_of(self.problem, batch, head, positions, self.numerics, self.normalized)

    def slots(self, rows: Rows) -> dict[str, Tensor]:
        """By the prefix of each pool's keywords: the slots of the rows' keys there, in the rows' order."""
        return {"": self.caches.slots_at(self.caches.right_address, rows.batch, rows.keys)}

    def at(self, rows: Rows, x: Tensor) -> Tensor:
        return x[rows.batch, rows.head, rows.positions]

    @cached_property
    def severity(self) -> Tensor:
        """The share of each finite row that is wrong, and a little for how wrong."""
        worst = self.ratios.nan_to_num(0.0, 1e30).amax(-1).log1p().clamp(max=50)
        return (self.wrong.double().mean(-1) + worst / 100) * self.got.isfinite().all(-1)

    @cached_property
    def wrong_finite_rows(self) -> Tensor:
        return self.wrong_rows & self.got.isfinite().all(-1)

    @cached_property
    def probe(self) -> Rows | None:
        """The worst finite rows of the worst head, on which hypotheses are fitted and first tried."""
        return self.rows(*worst_rows(self.severity, 0.5)) if self.severity.any() else None

    @cached_property
    def sample(self) -> list[Rows]:
        """All the rows, or in a large problem a spread of wrong and of right ones."""
        budget = max(_MOST_LOGITS // self.problem.k.shape[2], _PROBE_ROWS)
        return self._spread(budget, min(_MOST_HEADS, max(2, budget // 64)))

    @property
    def small_sample(self) -> list[Rows]:
        """Enough to confirm a cause that the kernel has shown on other cases."""
        return self._spread(4 * _PROBE_ROWS, 2)

    def _spread(self, budget: int, most_heads: int) -> list[Rows]:
        wrong, heads_q = self.wrong_rows.flatten(0, 1), self.wrong.shape[1]
        heads = wrong_and_right(wrong.any(-1), most_heads)
        return [
            self.rows(head // heads_q, head % heads_q, wrong_and_right(wrong[head], budget // len(heads)))
            for head in heads.tolist()
        ]

    @property
    def shows_one_key(self) -> bool:
        """Whether only a few rows are wrong, and the worst are each little more than one row of V."""
        if self.of != "output" or self.probe is None or self.wrong_rows.sum() >= _FEW_ROWS:
            return False
        got = self.at(self.probe, self.got).double()
        error = (got - self.at(self.probe, self.right)).norm(dim=-1)
        return bool((torch.cdist(got, self.probe.v).amin(-1) < error / 4).all())

    def misfit(self, rows: Rows) -> float:
        """The error that is left in the wrong columns if these rows are how the kernel computes."""
        left = excess_error(self.at(rows, self.got), rows.predict(self.of))[:, self.columns]
        return float(left.nan_to_num(nan=torch.inf).norm())

    @cached_property
    def _probe_misfit(self) -> float:
        return self.misfit(self.probe) if self.probe else 0.0

    def improves(self, faulty: Rows) -> bool:
        """Whether this change to the probe takes more than half of its error away."""
        return self.misfit(faulty) < 0.5 * self._probe_misfit

    def test(self, hypothesis: Hypothesis) -> Finding | None:
        """A finding, if the hypothesis puts each wrong row within its bound and removes most error."""
        if self.probe is None or not self.improves(hypothesis.apply(self.probe)):
            return None
        support, everywhere = 0.0, True
        for rows in (self.probe, *(self.small_sample if self.context.effort.only else self.sample)):
            faulty, got, wrong = hypothesis.apply(rows), self.at(rows, self.got), self.at(rows, self.wrong)
            predicted, bound = faulty.predict(self.of), faulty.bound(self.of)
            left = excess_error(got, predicted)
            fits = (left <= bound) | (got == predicted.to(got.dtype))
            # Where the fault leaves a row with no key, a kernel may give anything.
            fits |= faulty.hidden.all(-1, keepdim=True) & ~rows.hidden.all(-1, keepdim=True) & ~got.isfinite()
            if not (fits | ~(wrong | wrong.any(-1, keepdim=True) & self.columns)).all():
                return None
            everywhere &= bool(fits.all())
            if rows is not self.probe and wrong.any():
                # A guess that leaves only a part of the bound is that much less likely to be luck.
                # But FP8's bounds are so wide that a merely similar fault leaves as little.
                closest = 1 if self.problem.quantized else _CLOSEST
                part = (left / bound)[wrong.any(-1)].nan_to_num(1.0).max().clamp(closest, 1)
                support += significance(got, self.at(rows, self.right), bound * part, wrong)
        if support < NEEDED[self.of]:
            return None
        return Finding(hypothesis.cause, hypothesis.text, partial=not everywhere)


def worst_rows(severity: Tensor, share: float) -> tuple[int, int, Tensor]:
    """The batch entry and head of the worst row, and its worst rows that have this share of that severity."""
    batch, head = divmod(int(severity.amax(-1).argmax()), severity.shape[1])
    values, rows = severity[batch, head].topk(min(_PROBE_ROWS, severity.shape[2]))
    return batch, head, rows[(values > 0) & (values >= values[0] * share)].sort().values


def best_few(misfits: Tensor) -> list[int]:
    """The indices of the least misfits, in the order given, since that puts the likeliest first."""
    values, indices = misfits.nan_to_num(nan=torch.inf).sort(stable=True)
    return sorted(indices[values <= 2 * values[0]][:4].tolist())


def significance(got: Tensor, right: Tensor, bound: Tensor, wrong: Tensor) -> float:
    """In nats, how unlikely a guess is to come within `bound` of the wrong values."""
    window = bound + torch.finfo(got.dtype).eps * got.abs() / 2
    return float(((got - right).abs() / window).log().nan_to_num(0.0)[wrong].clamp(0, _MOST_FROM_ONE).sum())


def evenly_spaced(indices: Tensor, count: int) -> Tensor:
    """At most `count` of the indices, with the first and the last."""
    if len(indices) <= count:
        return indices
    return indices[torch.linspace(0, len(indices) - 1, count, dtype=torch.float64).round().long()]


def wrong_and_right(wrong: Tensor, count: int) -> Tensor:
    """At most `count` indices, of which a quarter are right ones if there are so many."""
    bad, good = wrong.nonzero()[:, 0], (~wrong).nonzero()[:, 0]
    bad = evenly_spaced(bad, count - min(len(good), count // 4))
    return torch.cat([bad, evenly_spaced(good, count - len(bad))]).sort().values
