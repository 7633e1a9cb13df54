"""Hypotheses about the sinks' gradient: minus the sum, over the rows, of delta times the sink's weight."""

from collections.abc import Iterator

from torch import Tensor

from ..oracle.checks import excess_error
from ..oracle.logits import LOG2E
from .evidence import NEEDED, Finding, significance
from .gradient_model import GradientEvidence
from .gradients import known_factors

# There is one number for each head. A fit within the whole bound, which is rarely used up, would be too easy.
_SHARE_OF_THE_BOUND = 0.5


def _predictions(evidence: GradientEvidence) -> Iterator[tuple[str, str, Tensor, float]]:
    """A cause, words, the (B, Hq, rows) terms that would be summed, and how much larger their errors are."""
    assert evidence.problem.sinks is not None
    lead, delta = evidence.problem.sinks[:, None] - evidence.lse[..., 0], evidence.delta[..., 0]
    terms = -lead.exp() * delta
    for factor, text in known_factors(evidence).items():
        yield "gradient_factor", text, terms * factor, abs(factor)
    for words, share in (
        ("enters exp2 without log2(e)", (lead / LOG2E).exp()),
        ("has log2(e) once too often", (lead * LOG2E).exp()),
    ):
        gain = float(share.norm() / lead.exp().norm())
        yield "sink", f"the sink's weight {words}", -share * delta, max(1.0, gain)
    for words, part in (("first", terms[:1]), ("last", terms[-1:])) if len(terms) > 1 else ():
        yield "wrong_batch", f"only the {words} batch entry counts, and not their sum", part, 1.0
    rows = terms.shape[2]
    for tile in (tile for tile in dict.fromkeys((evidence.declared.tile_m, 128, 64)) if tile < rows):
        last = (rows - 1) // tile * tile
        yield "tile_dropped", f"only the first tile of {tile} queries counts", terms[..., :tile], 1.0
        yield "tile_dropped", f"only the last tile of {tile} queries counts", terms[..., last:], 1.0
        yield "tile_dropped", f"the last tile of {tile} queries is dropped", terms[..., :last], 1.0


def findings(evidence: GradientEvidence) -> Iterator[Finding]:
    got = evidence.got
    for cause, text, terms, gain in _predictions(evidence):
        bound = evidence.bound * gain * _SHARE_OF_THE_BOUND
        fits = (excess_error(got, terms.sum((0, 2))) <= bound).all()
        if fits and significance(got, evidence.right, bound, evidence.wrong) >= NEEDED["lse"]:
            yield Finding(cause, text)
