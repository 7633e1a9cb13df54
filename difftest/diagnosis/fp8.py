"""Hypotheses about the scales that come with FP8 inputs."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from torch import Tensor

from .evidence import Evidence, Finding, Hypothesis
from .model import Rows

# From one tensor's (B, Hkv) scales to the one that the kernel applies to these rows.
Pick = Callable[[Tensor, Rows], Tensor | float]
_OPERANDS = ("qkv", "qk", "kv", "qv", "q", "k", "v")
# A scale that is this much smaller makes all logits equal, or the output almost 0.
_SMALLER = 2.0**-24


def _own(scales: Tensor, rows: Rows) -> float:
    return float(scales[rows.batch, rows.kv_head])


def _of(name: str) -> Pick:
    return lambda _, rows: _own(getattr(rows.problem, f"{name}_scale"), rows)


def _scaled(rows: Rows, picks: dict[str, Pick]) -> Rows:
    factors = dict.fromkeys("qkv", 1.0)
    for name, pick in picks.items():
        scales = getattr(rows.problem, f"{name}_scale")
        factors[name] = float(pick(scales, rows)) / _own(scales, rows)
    return rows.but(scale=rows.scale * factors["q"] * factors["k"], v=rows.v * factors["v"])


def _without(rows: Rows, names: str) -> Rows:
    return _scaled(rows, dict.fromkeys(names, lambda x, rows: 1.0))


def ignored_scales(evidence: Evidence) -> Iterator[Finding]:
    """The scales that can be changed with no effect on the output, in a call for each.

    Without Q's scale, K's or both, the largest logit takes all the weight, so the output cannot tell which.
    """
    problem, probe, rerun = evidence.problem, evidence.probe, evidence.context.rerun
    if problem.q_scale is None or probe is None or not rerun or evidence.of != "output":
        return
    if not any(evidence.improves(_without(probe, names)) for names in _OPERANDS):
        return
    got = evidence.at(probe, evidence.got).double()

    def same(out: Tensor, share: float) -> bool:
        return bool((out.to(got) - got).norm() <= share * got.norm())

    def ignores(name: str) -> bool:
        smaller = {x: getattr(problem, x) * _SMALLER for x in (name, f"{name}_scale")}
        out = rerun(replace(problem, **smaller)).get("out")
        return out is not None and same(evidence.at(probe, out.to(got.device)), 0.01)

    # If equal logits give this output too, as with one key, Q's and K's scales have no effect to lose.
    flat = any(same(_without(probe, names).but(scale=0.0).predict("output"), 0.1) for names in ("", "v"))
    names = "".join(filter(ignores, "v" if flat else "qkv"))
    if names and evidence.improves(_without(probe, names)):
        *others, last = list(names.upper())
        whose = f"scales of {', '.join(others)} and {last} are" if others else f"scale of {last} is"
        text = f"the FP8 {whose} ignored: the output is the same with other values there"
        yield Finding("fp8_scale", text)


def scales(evidence: Evidence) -> Iterator[Hypothesis]:
    problem = evidence.problem
    if (of_q := problem.q_scale) is None or (of_k := problem.k_scale) is None:
        return
    picks: dict[str, Pick] = {
        "ignored": lambda x, rows: 1.0,
        "applied twice": lambda x, rows: _own(x, rows) ** 2,
        "divided by, and not multiplied by": lambda x, rows: 1 / _own(x, rows),
        "that of the first batch entry": lambda x, rows: x[0, rows.kv_head],
        "that of the first head": lambda x, rows: x[rows.batch, 0],
        "the very first, for all heads and entries": lambda x, rows: x[0, 0],
        "indexed by the query head": lambda x, rows: x[rows.batch, rows.head % x.shape[1]],
        "rounded to a power of two": lambda x, rows: 2.0 ** round(math.log2(_own(x, rows))),
    }
    for words, pick in picks.items():
        for names in _OPERANDS:
            text = f"the FP8 scale of {', '.join(names.upper())} is {words}"
            yield Hypothesis("fp8_scale", text, partial(_scaled, picks=dict.fromkeys(names, pick)))
    for text, swaps in (
        ("V gets the FP8 scale of K", {"v": _of("k")}),
        ("K gets the FP8 scale of V", {"k": _of("v")}),
        ("the FP8 scales of K and V are swapped", {"k": _of("v"), "v": _of("k")}),
    ):
        yield Hypothesis("fp8_scale", text, partial(_scaled, picks=swaps))
    if cap := problem.softcap:
        text = "the FP8 scales of Q and K are applied after the softcap"
        yield Hypothesis(
            "fp8_scale", text, lambda rows: rows.but(softcap=cap * _own(of_q, rows) * _own(of_k, rows))
        )
    if evidence.of == "lse":
        text = "the LSE keeps the factor of 256 by which P was scaled"
        yield Hypothesis("lse_formula", text, lambda rows: rows.but(lse=lambda x: x.lse + math.log(256)))
