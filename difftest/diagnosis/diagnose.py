"""From a failed verdict to a cause, a place and a map."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..adapter.declaration import GRADIENTS, Declaration
from ..inputs.problem import Problem
from ..oracle.checks import Verdict
from ..oracle.exact import NAMES, ExactOracle
from ..oracle.locate import place
from . import (
    fp8,
    gradients,
    keys,
    mask_tensor,
    misplaced,
    precision,
    sink_gradient,
    softmax,
    sources,
    special,
    splits,
    storage,
    topk,
)
from .context import Context
from .evidence import Evidence, Finding, Hypothesis
from .gradient_model import GradientEvidence
from .maps import error_map

Family = Callable[[Evidence], Iterator[Hypothesis]]
Finder = Callable[[Evidence], Iterator[Finding]]
UNEXPLAINED = "unexplained"
_HYPOTHESES = (
    *(storage.lengths, storage.addresses, splits.splits, mask_tensor.mask_tensor, mask_tensor.biases),
    *(topk.topk, fp8.scales, softmax.lse, softmax.rescale, keys.masks, sources.heads_and_batch),
    *(softmax.sinks_and_softcap, keys.ranges, keys.edges, softmax.scale, softmax.division),
    *(sources.contents, sources.strides, precision.inputs),
)
_BY_TILE = (splits.splits, softmax.rescale, keys.ranges, keys.edges)
_GROSS = 32
_FINDERS = (precision.roundings, misplaced.columns, misplaced.rows, special.special_values)
_DESCRIPTIONS = ("rows_permuted", "heads_permuted", "lse_same_in_every_row")
# Where both fit, the first is true either way.
_IMPLIED = (
    ("o_not_rescaled", "nothing_rescaled", "and perhaps the row sum is not either"),
    ("sum_not_rescaled", "nothing_rescaled", "and perhaps O is not either"),
    ("tile_unmasked", "mask_ignored", "or the mask is ignored altogether"),
    ("wrong_batch", "wrong_page", "perhaps through the page table"),
    ("wrong_batch", "wrong_offset", "perhaps through its offset"),
    ("wrong_tile", "wrong_page", "or the wrong page"),
    ("wrong_length", "tile_dropped", "so its last keys are dropped"),
    ("split_combine", "tile_dropped", "so the other keys do not count"),
)
# Hypotheses are many small steps, which a shared GPU makes slow.
_ON_THE_CPU = 2**22
_NO_MEMORY = "unexplained: there was no memory to test hypotheses"


@dataclass
class Diagnosis:
    cause: str
    lines: list[str]
    error_map: dict[str, Any] = field(default_factory=dict)


def diagnose(
    problem: Problem,
    oracle: ExactOracle,
    verdict: Verdict,
    outputs: dict[str, Tensor],
    declared: Declaration,
    strided: Sequence[Tensor] = (),
    explain: bool = True,
    context: Context | None = None,
) -> Diagnosis:
    """For outputs of the right form. The subject is the first that is wrong: O, the LSE, a gradient."""
    judge, out, lse = oracle.judge, outputs["out"], outputs.get("lse")
    reference, forward = judge.reference, verdict.failures.keys() - set(GRADIENTS)
    context = context or Context()
    if not forward:
        wrong = {name: outputs[name] for name in GRADIENTS if name in verdict.failures}
        return _of_gradients(problem, oracle, wrong, declared, context, explain)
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
        *(declared.numerics, declared.normalized, declared.tile_m, declared.tile_n, strided, context),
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
        return Diagnosis(UNEXPLAINED, [_NO_MEMORY, where], picture)
    cause, lines = _conclusion(findings, of.replace("lse", "LSE"), "the output")
    return Diagnosis(cause, [*lines, where], picture)


def _conclusion(findings: list[Finding], subject: str, whole: str) -> tuple[str, list[str]]:
    if not findings:
        return UNEXPLAINED, [f"unexplained: no known fault gives this {subject}"]
    if len(findings) > 1:
        headline = f"unexplained: this case cannot tell apart {len(findings)} faults that each fit"
        return UNEXPLAINED, [headline, *(f"  - {finding.text}" for finding in findings)]
    ((cause, text, partial),) = findings
    return cause, [text + f", in part of {whole}" * partial]


def _of_gradients(
    problem: Problem,
    oracle: ExactOracle,
    wrong: dict[str, Tensor],
    declared: Declaration,
    context: Context,
    explain: bool,
) -> Diagnosis:
    reference = oracle.judge.reference

    def evidence_of(name: str) -> GradientEvidence:
        tensors = (wrong[name], *oracle.gradients[name], oracle.gradient_ratios(name, wrong[name]))
        return GradientEvidence(problem, name, *tensors, reference.out, reference.lse, declared, context)

    name, *others = wrong
    evidence = evidence_of(name)
    where = f"where: {NAMES[name]}, {place(evidence.wrong, declared.tile_m) or 'throughout'}"
    picture = error_map(evidence.ratios.view(1, -1, 1, 1) if name == "dsinks" else evidence.ratios, name)
    if not explain:
        return Diagnosis(UNEXPLAINED, [where], picture)
    try:
        hypotheses = (
            [] if name == "dsinks" else [s for family in gradients.FAMILIES for s in family(evidence)]
        )
        found = _fitting(hypotheses, evidence.test)
        for finding in sink_gradient.findings(evidence) if name == "dsinks" else ():
            found.setdefault(finding.cause, finding)
        found |= {finding.cause: finding for finding in gradients.special_values(evidence)}
        findings, named = _best(found), [name]
        if len(findings) == 1:
            same = [hypothesis for hypothesis in hypotheses if hypothesis.text == findings[0].text]
            named += [x for x in others if x != "dsinks" and any(map(evidence_of(x).test, same))]
    except (MemoryError, torch.OutOfMemoryError):
        return Diagnosis(UNEXPLAINED, [_NO_MEMORY, where], picture)
    cause, lines = _conclusion(findings, NAMES[name].removeprefix("the "), "it")
    if cause != UNEXPLAINED:
        lines[0] = f"{', '.join(NAMES[x] for x in named)}: {lines[0]}"
    return Diagnosis(cause, [*lines, where], picture)


def _fitting(
    hypotheses: Iterable[Hypothesis], test: Callable[[Hypothesis], Finding | None]
) -> dict[str, Finding]:
    """The first of each cause that fits, unless a later one fits everywhere."""
    found: dict[str, Finding] = {}
    for hypothesis in hypotheses:
        known = found.get(hypothesis.cause)
        if (known is None or known.partial) and (finding := test(hypothesis)):
            found[finding.cause] = known if known and finding.partial else finding
    return found


def _findings(evidence: Evidence, families: Sequence[Family], finders: Sequence[Finder]) -> list[Finding]:
    """One for each cause that fits."""
    hypotheses = (hypothesis for family in families if evidence.probe for hypothesis in family(evidence))
    found = _fitting(hypotheses, evidence.test)
    # An extra rounding is the costliest to test, and cannot pass for a gross error that has a cause.
    gross = (
        any(not finding.partial for finding in found.values()) and evidence.ratios.nan_to_num().max() > _GROSS
    )
    for finder in finders[bool(gross) :] if evidence.wrong.any() else finders[:1]:
        for finding in finder(evidence):
            if finding.cause not in found or found[finding.cause].partial:
                found[finding.cause] = finding
    return _best(found)


def _best(found: dict[str, Finding]) -> list[Finding]:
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
