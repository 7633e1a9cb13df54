"""From a failed verdict to a cause, a place and a map."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..adapter.declaration import GRADIENTS, Declaration
from ..inputs.problem import Problem
from ..oracle.checks import Verdict
from ..oracle.examiner import NAMES, Examiner
from ..oracle.locate import place
from . import keys, misplaced, precision, softmax, sources, special
from .evidence import Evidence, Finding, Hypothesis
from .maps import error_map

Family = Callable[[Evidence], Iterator[Hypothesis]]
Finder = Callable[[Evidence], Iterator[Finding]]
UNEXPLAINED = "unexplained"
_HYPOTHESES = (
    *(softmax.lse, softmax.rescale, keys.masks, sources.heads_and_batch, softmax.sinks_and_softcap),
    *(
        keys.ranges,
        keys.edges,
        softmax.scale,
        softmax.division,
        sources.contents,
        sources.strides,
        precision.inputs,
    ),
)
_BY_TILE = (softmax.rescale, keys.ranges, keys.edges)
_GROSS = 32
_FINDERS = (precision.roundings, misplaced.columns, misplaced.rows, special.special_values)
_DESCRIPTIONS = ("rows_permuted", "heads_permuted", "lse_same_in_every_row")
# Where both fit, the first is true either way.
_IMPLIED = (
    ("o_not_rescaled", "nothing_rescaled", "and perhaps the row sum is not either"),
    ("sum_not_rescaled", "nothing_rescaled", "and perhaps O is not either"),
    ("tile_unmasked", "mask_ignored", "or the mask is ignored altogether"),
)
# Hypotheses are many small steps, which a shared GPU makes slow.
_ON_THE_CPU = 2**22


@dataclass
class Diagnosis:
    cause: str
    lines: list[str]
    error_map: dict[str, Any] = field(default_factory=dict)


def diagnose(
    problem: Problem,
    examiner: Examiner,
    verdict: Verdict,
    outputs: dict[str, Tensor],
    declared: Declaration,
    strided: Sequence[Tensor] = (),
    explain: bool = True,
) -> Diagnosis:
    """For outputs of the right form. The subject is the first that is wrong: O, the LSE, a gradient."""
    judge, out, lse = examiner.judge, outputs["out"], outputs.get("lse")
    reference, forward = judge.reference, verdict.failures.keys() - set(GRADIENTS)
    if not forward:
        return _of_gradients(problem, examiner, verdict, outputs, declared, explain)
    if lse is not None and forward == {"lse"}:
        of, tensors = (
            "lse",
            (lse[..., None], reference.lse, reference.lse_limit, judge.lse_ratios(lse)[..., None]),
        )
    else:
        of, tensors = "output", (out, reference.out, reference.limit, judge.ratios(out))
    if max(x.numel() for x in (out, *problem.tensors.values())) <= _ON_THE_CPU:
        problem = problem.cpu()
    got, right, limit, ratios = (x.to(problem.q.device) for x in tensors)
    evidence = Evidence(
        *(problem, of, got, right, limit, ratios),
        *(declared.numerics, declared.normalized, declared.tile_m, declared.tile_n, strided),
    )
    where = place(evidence.wrong, declared.tile_m) if evidence.wrong.any() else ""
    where = f"where: {'the LSE' if of == 'lse' else 'the output'}, {where or 'throughout'}"
    picture = error_map(ratios, of)
    if not explain:
        return Diagnosis(UNEXPLAINED, [where], picture)
    try:
        findings = _findings(evidence, _HYPOTHESES, _FINDERS)
        if not findings:
            evidence.odd_tiles = True
            findings = _findings(evidence, _BY_TILE, (precision.roundings, special.special_values))
    except (MemoryError, torch.OutOfMemoryError):
        return Diagnosis(UNEXPLAINED, ["unexplained: there was no memory to test hypotheses", where], picture)
    if not findings:
        return Diagnosis(
            UNEXPLAINED,
            [f"unexplained: no known fault gives this {of.replace('lse', 'LSE')}", where],
            picture,
        )
    if len(findings) > 1:
        candidates = [f"  - {finding.text}" for finding in findings]
        headline = f"unexplained: this case cannot tell apart {len(findings)} faults that each fit"
        return Diagnosis(UNEXPLAINED, [headline, *candidates, where], picture)
    ((cause, text, partial),) = findings
    return Diagnosis(cause, [text + ", in part of the output" * partial, where], picture)


def _of_gradients(
    problem: Problem,
    examiner: Examiner,
    verdict: Verdict,
    outputs: dict[str, Tensor],
    declared: Declaration,
    explain: bool,
) -> Diagnosis:
    name = next(name for name in GRADIENTS if name in verdict.failures)
    ratios = examiner.gradient_ratios(name, outputs[name])
    where = f"where: {NAMES[name]}, {place(~(ratios <= 1), declared.tile_m) or 'throughout'}"
    picture = error_map(ratios.view(1, -1, 1, 1) if name == "dsinks" else ratios, name)
    headline = [f"unexplained: no known fault gives this {NAMES[name]}"] if explain else []
    return Diagnosis(UNEXPLAINED, [*headline, where], picture)


def _findings(evidence: Evidence, families: Sequence[Family], finders: Sequence[Finder]) -> list[Finding]:
    """One for each cause that fits."""
    found: dict[str, Finding] = {}
    for family in families if evidence.probe else ():
        for hypothesis in family(evidence):
            known = found.get(hypothesis.cause)
            if (known is None or known.partial) and (finding := evidence.test(hypothesis)):
                found[finding.cause] = known if known and finding.partial else finding
    # An extra rounding is the costliest to test, and cannot pass for a gross error that has a cause.
    gross = (
        any(not finding.partial for finding in found.values()) and evidence.ratios.nan_to_num().max() > _GROSS
    )
    for finder in finders[bool(gross) :] if evidence.wrong.any() else finders[:1]:
        for finding in finder(evidence):
            if finding.cause not in found or found[finding.cause].partial:
                found[finding.cause] = finding
    # A fault that also predicts the right rows beats one that doesn't, and a mere description.
    whole = {cause: finding for cause, finding in found.items() if not finding.partial}
    found = (
        {cause: finding for cause, finding in whole.items() if cause not in _DESCRIPTIONS} or whole or found
    )
    for cause, wider, words in _IMPLIED:
        if cause in found and wider in found:
            del found[wider]
            found[cause] = found[cause]._replace(text=f"{found[cause].text}, {words}")
    return list(found.values())
