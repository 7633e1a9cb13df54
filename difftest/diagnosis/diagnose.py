"""Finds the cause of a wrong output, says where it is wrong, and maps its errors."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from itertools import dropwhile, islice
from typing import Any

import torch
from torch import Tensor

from ..adapter.declaration import GRADIENTS, Declaration
from ..inputs.problem import Problem
from ..oracle.checks import Verdict
from ..oracle.exact import ExactOracle
from ..oracle.locate import place
from ..results.failures import OF_EACH_ROW, OUTPUT_NAMES
from ..results.records import NOT_SEARCHED
from . import (
    cache_format,
    declarable,
    extremes,
    fp8,
    gather,
    gradients,
    keys,
    mappings,
    mask_tensor,
    misplaced,
    paging,
    precision,
    reruns,
    sink_gradient,
    softmax,
    sources,
    special,
    splits,
    storage,
    topk,
    windows,
)
from .attended import ONE_HOT, attended, names_keys
from .cache import Caches
from .context import Context
from .evidence import Evidence, Finding, Hypothesis
from .first_tile import nan_from_first_tile
from .gradient_model import GradientEvidence
from .maps import error_map
from .slots import SlotEvidence, has_slots

Family = Callable[[Any], Iterator[Hypothesis]]
Finder = Callable[[Evidence], Iterator[Finding]]
UNEXPLAINED = "unexplained"
_OF_FORMATS = (cache_format.scales, cache_format.rope, cache_format.quantized_q)
_HYPOTHESES = (
    *(storage.lengths, storage.addresses, splits.splits, mask_tensor.mask_tensor, mask_tensor.biases),
    *(topk.topk, fp8.scales, softmax.lse, softmax.rescale, keys.masks, sources.heads_and_batch),
    *(softmax.sinks_and_softcap, keys.ranges, keys.edges, softmax.scale, softmax.division),
    *(sources.contents, sources.strides, precision.inputs, topk.lengths, *_OF_FORMATS),
    softmax.fp16_underflow,
)
_IN_SLOTS = (
    *(
        gather.addresses,
        topk.topk,
        topk.lengths,
        gather.second_pool,
        fp8.scales,
        softmax.lse,
        softmax.rescale,
    ),
    *(sources.heads_and_batch, softmax.sinks_and_softcap, softmax.scale, softmax.division, sources.contents),
    *(sources.strides, precision.inputs, *_OF_FORMATS, softmax.fp16_underflow),
)
_BY_TILE = (splits.splits, softmax.rescale, keys.ranges, keys.edges)
_FITTED = (
    *(mappings.mappings, windows.windows, windows.values_masked),
    *(paging.pages, paging.slots, cache_format.interleaved_scales),
)
_SUBJECTS = {"output": "output", "lse": "LSE", "max_logits": "max logit"}
_GROSS = 32
_FINDERS = (precision.roundings, misplaced.columns, misplaced.rows, special.special_values)
_DESCRIPTIONS = ("rows_permuted", "heads_permuted", "lse_same_in_every_row")
_OF_SCALES = ("fp8_scale", "cache_scale")
# Where both fit, the first is named, and its words allow for the second.
_IMPLIED = (
    ("o_not_rescaled", "nothing_rescaled", "and perhaps the row sum is not either"),
    ("sum_not_rescaled", "nothing_rescaled", "and perhaps O is not either"),
    ("tile_unmasked", "mask_ignored", "or the mask is ignored altogether"),
    ("wrong_batch", "wrong_page", "perhaps through the page table"),
    ("wrong_batch", "wrong_offset", "perhaps through its offset"),
    ("wrong_tile", "wrong_page", "or the wrong page"),
    ("wrong_length", "tile_dropped", "so its last keys are dropped"),
    ("split_combine", "tile_dropped", "so the other keys do not count"),
    *((cause, "gain", "or the output has that factor for another reason") for cause in _OF_SCALES),
    *((cause, "wrong_scale", "or the logits have that factor for another reason") for cause in _OF_SCALES),
    ("second_pool", "topk_length", "perhaps through its length"),
    ("rope", "channels_dropped", "so Q K' uses only the other channels"),
)
# Hypotheses are many small steps, which a shared GPU makes slow.
_ON_THE_CPU = 2**22
# Of one head's K and V. Each hypothesis about keys by position takes a pass over a float64 copy of them.
_MOST_ELEMENTS = {"cpu": 2**25, "cuda": 2**28}
# The fitted and the rarer faults of addresses are many, so they are tried up to this share of that.
_SHARE_FOR_FITTED = 1 / 16
# With more keys than this, a top-k problem is tested only by its slots.
_MOST_TOPK_KEYS = 8192
_TOO_LONG = (
    "unexplained: hypotheses were skipped, since a head has too many keys. Shrink the case to test them"
)
_TOO_LARGE = "hypotheses about the cache's scales and addresses were skipped, since it is too large to unpack"
_NO_FAULT = "unexplained: no known fault gives this {}"
_NO_MEMORY = "unexplained: there was no memory to test hypotheses"


@dataclass
class Diagnosis:
    cause: str
    lines: list[str]
    error_map: dict[str, Any] = field(default_factory=dict)

    @property
    def weights(self) -> list[str]:
        """The lines about a row's weights, which come just before the place."""
        return list(dropwhile(lambda line: not line.startswith(ONE_HOT), self.lines[:-1]))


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
    """Diagnoses the first that is wrong of O, the LSE and the gradients. All must have the right form."""
    context, reference = context or Context(), oracle.reference
    forward = verdict.failures.keys() - set(GRADIENTS)
    wrong = [name for name in GRADIENTS if name in verdict.failures]
    of_rows = [name for name in OF_EACH_ROW if name in forward]
    name = wrong[0] if not forward else of_rows[0] if forward == set(of_rows) else "out"
    of = "output" if name == "out" else name
    on_device = problem
    if forward and max(x.numel() for x in (outputs["out"], *problem.tensors.values())) <= _ON_THE_CPU:
        problem = problem.cpu()

    def evidence_of(name: str) -> Any:
        tensors = (outputs[name], *oracle.expected(name), oracle.ratios(name, outputs[name]))
        if not forward:
            return GradientEvidence(problem, name, *tensors, reference.out, reference.lse, declared, context)
        got, right, bound, ratios = (x.reshape(*x.shape[:3], -1).to(problem.q.device) for x in tensors)
        options = (declared.numerics, declared.normalized, declared.tile_m, declared.tile_n)
        return Evidence(
            problem, of, Caches(problem, context), got, right, bound, ratios, *options, strided, context
        )

    evidence = evidence_of(name)
    where = place(evidence.wrong, declared.tile_m) if evidence.wrong.any() else ""
    where = f"where: {OUTPUT_NAMES[name]}, {where or 'throughout'}"
    picture = error_map(evidence.ratios.view(1, -1, 1, 1) if name == "dsinks" else evidence.ratios, of)
    if not explain:
        return Diagnosis(UNEXPLAINED, [where], picture)
    effort = context.effort

    def search() -> tuple[str, list[str]]:
        with_choices = not effort.only or bool(effort.only & {"precision", "empty_rows"})
        if forward:
            cause, lines = _explain(evidence)
        elif with_choices and (finding := declarable.prescaled_k(problem, oracle, outputs, declared)):
            cause, lines = finding.cause, [finding.text]
        else:
            cause, lines = _explain_gradients(evidence, map(evidence_of, wrong[1:]))
        if with_choices:
            return _with_choices(cause, lines, on_device, oracle, verdict, outputs, declared)
        return cause, lines

    cause, lines = UNEXPLAINED, [NOT_SEARCHED]
    try:
        for _ in effort.attempts((name, verdict.failures[next(iter(verdict.failures))].code)):
            if (found := search())[0] != UNEXPLAINED or not effort.only:
                cause, lines = found
                break
    except (MemoryError, torch.OutOfMemoryError):
        cause, lines = UNEXPLAINED, [_NO_MEMORY]
    if cause != UNEXPLAINED:
        effort.found(cause)
    return Diagnosis(cause, [*lines, where], picture)


def _with_choices(
    cause: str,
    lines: list[str],
    problem: Problem,
    oracle: ExactOracle,
    verdict: Verdict,
    outputs: dict[str, Tensor],
    declared: Declaration,
) -> tuple[str, list[str]]:
    """Adds any declaration under which the outputs would pass."""
    if declarable.only_empty_rows(oracle, outputs):
        if cause == UNEXPLAINED:
            cause, lines = "empty_rows", ["only the rows that see no key are wrong"]
        return cause, [*lines, declarable.EMPTY_ROWS_HINT]
    if cause != UNEXPLAINED or verdict.failures.keys() <= set(GRADIENTS):
        return cause, lines
    if not (choices := declarable.passing_choices(problem, oracle, verdict, outputs, declared)):
        return cause, lines
    added = declarable.choice_lines(choices, declared)
    no_fault = lines[0] in map(_NO_FAULT.format, _SUBJECTS.values()) and not names_keys(lines)
    if not (no_fault and choices[0].everywhere):
        return cause, lines + added
    if choices[0].quantizes:  # Many faults are small beside such a bound.
        return cause, [lines[0], *added]
    return "precision", [f"precision is lost: {added[0]}", *added[1:]]


def _explain(evidence: Evidence) -> tuple[str, list[str]]:
    """Takes the first search that finds anything: by key, by slot, by other tiles, by fits, by more calls."""
    problem, effort = evidence.problem, evidence.context.effort
    evidence.odd_tiles = False
    limit = _MOST_ELEMENTS.get(problem.q.device.type, _MOST_ELEMENTS["cpu"])
    elements = evidence.keys * (problem.k.shape[3] + problem.v.shape[3])
    by_slot, by_key = has_slots(problem), elements <= limit
    if by_slot and (problem.extra_keys or evidence.context.only_physical_indices):
        by_key = False  # A kernel that is given slots knows no positions.
    by_key &= not by_slot or evidence.keys <= _MOST_TOPK_KEYS
    in_slots = SlotEvidence(**{x.name: getattr(evidence, x.name) for x in fields(evidence)})
    model = in_slots if by_slot else evidence
    findings = list(effort.candidates([fp8.ignored_scales], model)) if by_key or by_slot else []
    if by_key and not findings:
        findings = _findings(evidence, _HYPOTHESES, _FINDERS)
    if by_slot and not findings:
        findings = _findings(in_slots, _IN_SLOTS, _FINDERS)
    if by_key and not findings:
        evidence.odd_tiles = True
        findings = _findings(evidence, _BY_TILE, (precision.roundings, special.special_values))
    if by_key and elements <= limit * _SHARE_FOR_FITTED:
        findings = _or_fitted(findings, evidence, _FITTED)
    elif by_slot:
        findings = _or_fitted(findings, in_slots, [mappings.mappings])
    findings = findings or list(islice(effort.candidates([reruns.misread_bytes], evidence), 1))
    if not (findings or by_key or by_slot):
        return UNEXPLAINED, [_TOO_LONG]
    for finder in (_nan_from_first_tile, extremes.nan_from_an_extreme, extremes.fp32_mask):
        findings = findings or list(effort.candidates([finder], model))
    cause, lines = _conclusion(findings, _SUBJECTS[evidence.of], "the output")
    if not (findings or effort.only):
        lines += [_TOO_LARGE] * evidence.caches.too_large + attended(model)
    return cause, lines


def _nan_from_first_tile(evidence: Evidence) -> Iterator[Finding]:
    return nan_from_first_tile(evidence, isinstance(evidence, SlotEvidence))


def _or_fitted(findings: list[Finding], evidence: Evidence, families: Sequence[Family]) -> list[Finding]:
    """The findings, unless they hold for only a part of the output and one of these families does better."""
    if evidence.of == "max_logits" or not (
        evidence.wrong_finite_rows.any() and all(x.partial for x in findings)
    ):
        return findings
    if evidence.shows_one_key:  # Among so many hypotheses, one would pick that key by luck.
        return findings
    fitted = _best(_fitting(evidence.context.effort.candidates(families, evidence), evidence.test))
    return fitted if not findings or any(not x.partial for x in fitted) else findings


def _explain_gradients(first: GradientEvidence, others: Iterable[GradientEvidence]) -> tuple[str, list[str]]:
    """The cause for the first wrong gradient. Its text names each other one that it explains too."""
    if not first.wrong.any():
        gain = float((first.got.double() * first.right).sum() / first.right.square().sum())
        text = f"{OUTPUT_NAMES[first.name]}: on average, the values are {gain:.4f} times the right ones"
        return UNEXPLAINED, [f"unexplained: {text}"]
    families = () if first.name == "dsinks" else gradients.FAMILIES
    hypotheses = list(first.context.effort.candidates(families, first))
    found = _fitting(hypotheses, first.test)
    for finding in sink_gradient.findings(first) if first.name == "dsinks" else ():
        found.setdefault(finding.cause, finding)
    findings = _best(found | {finding.cause: finding for finding in gradients.special_values(first)})
    cause, lines = _conclusion(findings, OUTPUT_NAMES[first.name].removeprefix("the "), "it")
    if cause != UNEXPLAINED:
        same = [hypothesis for hypothesis in hypotheses if hypothesis.text == findings[0].text]
        named = [
            first,
            *(x for x in others if x.name != "dsinks" and x.wrong.any() and any(map(x.test, same))),
        ]
        lines[0] = f"{', '.join(OUTPUT_NAMES[x.name] for x in named)}: {lines[0]}"
    return cause, lines


def _conclusion(findings: list[Finding], subject: str, whole: str) -> tuple[str, list[str]]:
    if not findings:
        return UNEXPLAINED, [_NO_FAULT.format(subject)]
    if len(findings) > 1:
        headline = f"unexplained: this case cannot tell apart {len(findings)} faults that each fit"
        return UNEXPLAINED, [headline, *(f"  - {finding.text}" for finding in findings)]
    ((cause, text, partial),) = findings
    return cause, [text + f", in part of {whole}" * partial]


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
    """A finding for each cause that fits."""
    if evidence.of == "max_logits":
        families, finders = [softmax.max_logits], [special.special_values]
    candidates = evidence.context.effort.candidates
    found = _fitting(candidates(families if evidence.probe else (), evidence), evidence.test)
    # An extra rounding is the costliest to test, and cannot pass for a gross error that has a cause.
    explained = any(not finding.partial for finding in found.values())
    gross = explained and evidence.ratios.nan_to_num().max() > _GROSS
    for finding in candidates(finders[bool(gross) :] if evidence.wrong.any() else finders[:1], evidence):
        if finding.cause not in found or found[finding.cause].partial:
            found[finding.cause] = finding
    return _best(found)


def _best(found: dict[str, Finding]) -> list[Finding]:
    # A fault that also predicts the right rows beats one that doesn't, and a mere description.
    whole = {cause: finding for cause, finding in found.items() if not finding.partial}
    faults = {cause: finding for cause, finding in whole.items() if cause not in _DESCRIPTIONS}
    found = faults or whole or found
    for cause, wider, words in _IMPLIED:
        if cause in found and wider in found:
            del found[wider]
            found[cause] = found[cause]._replace(text=f"{found[cause].text}, {words}")
    return list(found.values())
