"""Hypotheses about the online softmax: the rescale, the division, the scale and the LSE."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from ..oracle.logits import LOG2E
from .evidence import Evidence, Hypothesis
from .model import Rows, Softmax, running_maxima

LAZY = 8.0  # the threshold of CUTLASS's and FlashAttention's Blackwell kernels, in base 2
# A fit has freedom enough to mimic an extra rounding, so it is tried only on errors beyond this ratio.
_FIT_ABOVE = 8.0


def walks(evidence: Evidence) -> Iterator[tuple[int, bool, float, str]]:
    """The ways to go through the keys: tile, backward, threshold, and words for them."""
    tiles = [tile for tile in evidence.tiles if tile < evidence.keys]
    for tile, threshold, backward in itertools.product(tiles, (0.0, LAZY), (False, True)):
        if threshold and tile & (tile - 1) and tile != evidence.tile_n:
            continue
        order = ", walked backward" * backward + ", lazy rescale" * bool(threshold)
        yield tile, backward, threshold, f"assuming tiles of {tile} keys{order}"


def _misrescaled(
    rows: Rows, tile: int, backward: bool, threshold: float, *, o: bool, total: bool, late: bool = False
) -> Rows:
    """Gives a tile too much weight if it misses its rescales, or too little if it is rescaled late."""

    def reweigh(s: Tensor) -> tuple[Tensor, Tensor]:
        m = running_maxima(s, tile, backward, threshold)
        excess = torch.cat([m[:, :1], m[:, :-1]], -1) - m if late else m[:, -1:] - m
        excess = excess.nan_to_num(0.0, 0.0, 0.0)
        moved = s + _for_each_key(excess, tile, backward, s)
        return moved if o else s, moved if total else s

    return rows.but(reweigh=reweigh)


def _skipped_once(rows: Rows, tile: int, backward: bool, threshold: float, step: int) -> Rows:
    def reweigh(s: Tensor) -> tuple[Tensor, Tensor]:
        m = running_maxima(s, tile, backward, threshold)
        before = torch.arange(m.shape[1], device=s.device) < step % m.shape[1]
        excess = (m[:, step] - m[:, step - 1]).nan_to_num(0.0, 0.0, 0.0)[:, None] * before
        return s + _for_each_key(excess, tile, backward, s), s

    return rows.but(reweigh=reweigh)


def _for_each_key(x: Tensor, tile: int, backward: bool, s: Tensor) -> Tensor:
    return (x.flip(-1) if backward else x).repeat_interleave(tile, -1)[:, : s.shape[-1]]


def rescale(evidence: Evidence) -> Iterator[Hypothesis]:
    grows = "when the row maximum grows"
    for tile, backward, threshold, words in walks(evidence):
        wrong = partial(_misrescaled, tile=tile, backward=backward, threshold=threshold)
        for cause, what, o in (("o_not_rescaled", "O", True), ("sum_not_rescaled", "the row sum", False)):
            yield Hypothesis(cause, f"{what} is not rescaled {grows} ({words})", wrong, o=o, total=not o)
        if tile in (evidence.tile_n, 64) or not (backward or threshold):
            text = f"neither O nor the row sum is rescaled {grows} ({words})"
            yield Hypothesis("nothing_rescaled", text, wrong, o=True, total=True)
            text = f"O is rescaled after a tile's P V is added, and not before ({words})"
            yield Hypothesis("rescaled_late", text, wrong, o=True, total=False, late=True)

    for tile, backward, threshold, words in walks(evidence):
        for step, which in ((-1, "last"), (1, "second")) if tile in (evidence.tile_n, 64) else ():
            skip = partial(_skipped_once, tile=tile, backward=backward, threshold=threshold, step=step)
            yield Hypothesis("o_not_rescaled", f"O is not rescaled at the {which} tile ({words})", skip)


def _p_against_zero(rows: Rows, in_the_sum: bool) -> Rows:
    def reweigh(s: Tensor) -> tuple[Tensor, Tensor]:
        rounded = s.exp().half().double().log().where(s.amax(-1, keepdim=True) < 0, s)
        return rounded, rounded if in_the_sum else s

    return rows.but(reweigh=reweigh)


def fp16_underflow(evidence: Evidence) -> Iterator[Hypothesis]:
    """In fp16, P is 0 below a logit of about -17, long before exp is."""
    if evidence.problem.dtype_of("v") == torch.float16:
        text = "P underflows in fp16 in rows with low logits: the row maximum starts at 0"
        yield from (Hypothesis("underflow", text, _p_against_zero, in_the_sum=x) for x in (False, True))


def _stale(softmax: Softmax, tile: int, backward: bool) -> Tensor:
    return running_maxima(softmax.logits, tile, backward, LAZY)[:, -1:]


def division(evidence: Evidence) -> Iterator[Hypothesis]:
    if evidence.of != "output" or (probe := evidence.probe) is None:
        return
    undivided = "the output is left unnormalised, not divided by the row sum"
    if evidence.normalized:
        text = f"{undivided}; if that is intended, declare normalized=False"
        yield Hypothesis("unnormalized", text, normalized=False)
        text = f"{undivided}, and no maximum is subtracted"
        yield Hypothesis("unnormalized", text, divisor=lambda x: 0 * x.peak)
        yield Hypothesis("row_sum", "O is divided by the row sum twice", divisor=lambda x: 2 * x.lse - x.peak)
    else:
        text = "the output is divided by the row sum, though declared not to be"
        yield Hypothesis("normalized", text, normalized=True)
    for backward in (False, True):
        stale = partial(_stale, tile=evidence.tile_n, backward=backward)
        if evidence.normalized:
            yield Hypothesis("unnormalized", f"{undivided}, and is relative to a lazy maximum", divisor=stale)
        else:
            text = "a lazy rescale never settles to the true row maximum"
            yield Hypothesis("stale_max", text, divisor=stale)
    if not evidence.ratios.nan_to_num(0.0).max() > _FIT_ABOVE:
        return
    got, right = (evidence.at(probe, x)[:, evidence.columns].double() for x in (evidence.got, evidence.right))
    gains = (got * right).sum(-1) / right.square().sum(-1)
    best = float(gains.median())
    for gain in dict.fromkeys(float(f"{best:.{digits}g}") for digits in (2, 3, 4) if abs(best) > 1e-3):
        text = f"the output is {gain:.4g} times the right one"
        yield Hypothesis("gain", text, lambda rows, by: rows.but(v=rows.v * by), by=gain)
    sums = (probe.total - probe.logits.values.amax(-1, keepdim=True)).exp()[:, 0]
    extra = float(((1 / gains - 1) * sums).median())
    if evidence.normalized and len(gains) > 2 and 0 < extra <= 1.1:
        text = f"about {extra:.2g} is added to the row sum"
        yield Hypothesis("row_sum", text, divisor=lambda x: torch.logaddexp(x.lse, x.peak + math.log(extra)))


def _fitted_scale(evidence: Evidence, probe: Rows, guesses: list[float]) -> float:
    """The best guess, refined by Gauss-Newton steps."""

    def predict(scale: float) -> Tensor:
        return probe.but(scale=scale).predict(evidence.of)[:, evidence.columns]

    got = evidence.at(probe, evidence.got)[:, evidence.columns].double()
    scale = min(guesses, key=lambda guess: float((predict(guess) - got).norm().nan_to_num(math.inf)))
    for _ in range(6):
        here = predict(scale)
        slope = (predict(scale * (1 + 1e-6)) - here) / 1e-6
        step = (slope * (got - here)).sum() / slope.square().sum()
        scale *= 1 + float(step.nan_to_num(0.0).clamp(-0.5, 1))
    return scale


def scale(evidence: Evidence) -> Iterator[Hypothesis]:
    given, (_, _, _, head_dim) = evidence.problem.scale, evidence.problem.q.shape
    text = "every visible key gets one weight: the logits are lost, or saturate"
    yield Hypothesis("flat_logits", text, scale=0.0)
    rounded = float(torch.tensor(given).to(evidence.problem.q.dtype))
    known = {
        "1/sqrt(D), the default": head_dim**-0.5,
        "none at all": 1.0,
        "1/D": 1 / head_dim,
        "1/sqrt(Dv)": evidence.problem.v.shape[3] ** -0.5,
        "exp2 without log2(e)": given / LOG2E,
        "log2(e) once too often": given * LOG2E,
        "applied twice": given**2,
        "rounded to the input dtype": rounded,
        "its size alone": abs(given),
    }
    for words, value in known.items():
        if value != given:
            text = f"the scale is wrong: {value:.6g} ({words}), not {given:.6g}"
            yield Hypothesis("wrong_scale", text, scale=value)
    if evidence.probe and evidence.of == "output" and evidence.ratios.nan_to_num(0.0).max() > _FIT_ABOVE / 2:
        base = given or head_dim**-0.5
        value = _fitted_scale(evidence, evidence.probe, [-base, *(base * 2.0**n for n in range(-4, 5))])
        # Beyond these, the softmax is flat or saturated, and says nothing about a scale.
        if 1 / 64 < abs(value / base) < 64:
            for short in dict.fromkeys(float(f"{value:.{digits}g}") for digits in (2, 3, 4, 6)):
                text = f"the scale is wrong: {short:g} fits the output, and {given:.6g} was given"
                yield Hypothesis("wrong_scale", text, scale=short)


def _sink_conventions(evidence: Evidence) -> Iterator[Hypothesis]:
    declared, empty = evidence.problem.lse_sink, -evidence.problem.empty_lse
    text = (
        "the sink is left out of the LSE; if that is intended, declare lse_sink=False"
        if declared
        else "the LSE includes the sink; if that is intended, leave lse_sink=False out"
    )
    yield Hypothesis("sink", text, lse_sink=not declared)
    text += f". A row that sees no key has an LSE of {empty:g}: {empty_lse_hint(empty)}"
    yield Hypothesis("sink", text, lse_sink=not declared, empty_lse=empty)


def empty_lse_hint(value: float) -> str:
    return f"if that is intended, {'declare empty_lse=math.inf' if value > 0 else 'leave empty_lse out'}"


def sinks_and_softcap(evidence: Evidence) -> Iterator[Hypothesis]:
    problem = evidence.problem
    if (sinks := problem.sinks) is not None:
        sinks, tiles = sinks.double(), -(-evidence.keys // evidence.tile_n)
        yield from _sink_conventions(evidence) if evidence.of == "lse" else ()
        mistakes: dict[str, Callable[[Rows], Tensor | None]] = {
            "is ignored": lambda rows: None,
            "of the first head is used": lambda rows: sinks[0],
            "is indexed by the KV head": lambda rows: sinks[rows.kv_head],
            "is multiplied by the scale": lambda rows: sinks[rows.head] * problem.scale,
            "enters exp2 without log2(e)": lambda rows: sinks[rows.head] / LOG2E,
            "is counted twice": lambda rows: sinks[rows.head] + math.log(2),
            "is counted in every tile": lambda rows: sinks[rows.head] + math.log(tiles),
        }
        for words, pick in mistakes.items():
            yield Hypothesis("sink", f"the sink {words}", lambda rows, f: rows.but(sink=f(rows)), f=pick)
    if cap := problem.softcap:
        yield Hypothesis("softcap", "the softcap is ignored", softcap=None)
        text = "the softcap is applied before the scale"
        yield Hypothesis("softcap", text, softcap=cap * abs(problem.scale))
        yield Hypothesis("softcap", "the softcap is applied after the mask", _capped_late, cap=cap)


def _capped_late(rows: Rows, cap: float) -> Rows:
    return rows.but(reweigh=lambda s: (s.masked_fill(rows.hidden & ~rows.absent, -cap),) * 2)


def lse(evidence: Evidence) -> Iterator[Hypothesis]:
    if evidence.of != "lse":
        return
    scale = evidence.problem.scale or 1.0
    bases: dict[str, Callable[[Softmax], Tensor]] = {
        "is in base 2; if that is intended, declare lse_base=2": lambda x: x.lse * LOG2E,
        "is in base 10; if that is intended, declare lse_base=10": lambda x: x.lse / math.log(10),
        "is multiplied by ln(2) once too often: check lse_base": lambda x: x.lse / LOG2E,
        "adds a maximum in base 2 to a natural logarithm": lambda x: x.lse + x.peak * (LOG2E - 1),
        "adds a natural maximum to a logarithm in base 2": lambda x: x.peak + (x.lse - x.peak) * LOG2E,
    }
    formulas: dict[str, Callable[[Softmax], Tensor]] = {
        "lacks the row maximum": lambda x: x.lse - x.peak,
        "is the row maximum alone": lambda x: x.peak,
        "has a maximum that is not scaled": lambda x: x.lse + x.peak * (1 / scale - 1),
        "has the row sum, and not its logarithm": lambda x: x.peak + (x.lse - x.peak).exp(),
        "has the wrong sign": lambda x: -x.lse,
    }
    for words, formula in (bases | formulas).items():
        yield Hypothesis("lse_base" if words in bases else "lse_formula", f"the LSE {words}", lse=formula)
    for tile, backward, threshold, words in walks(evidence):
        if threshold:
            text = f"the LSE adds the true maximum to a row sum that never settled to it ({words})"
            yield Hypothesis("stale_max", text, lse=partial(_unsettled, tile=tile, backward=backward))


def _unsettled(softmax: Softmax, tile: int, backward: bool) -> Tensor:
    return softmax.lse + (softmax.peak - _stale(softmax, tile, backward)).nan_to_num(0.0)


def max_logits(evidence: Evidence) -> Iterator[Hypothesis]:
    scale, sinks = evidence.problem.scale or 1.0, evidence.problem.sinks
    formulas: dict[str, Callable[[Softmax], Tensor]] = {
        "are not scaled": lambda x: x.peak / scale,
        "are in base 2, and should be in the LSE's base": lambda x: x.peak * LOG2E,
        "are multiplied by ln(2) once too often: they should be in the LSE's base": lambda x: x.peak / LOG2E,
        "start at 0, and not at -inf": lambda x: x.peak.clamp(min=0),
        "are the LSE": lambda x: x.of_keys,
    }
    for tile, backward, threshold, words in walks(evidence):
        if threshold:
            formulas[f"are those of a lazy rescale ({words})"] = partial(_stale, tile=tile, backward=backward)
    for words, formula in formulas.items():
        yield Hypothesis("max_logits", f"the max logits {words}", max_logits=formula)
    if sinks is not None:
        yield Hypothesis("max_logits", "the max logits include the sink", _sink_in_the_maximum)


def _sink_in_the_maximum(rows: Rows) -> Rows:
    return rows.but(max_logits=lambda x: x.peak.clamp(min=rows.sink))
