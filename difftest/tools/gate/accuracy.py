"""Whether error grew: a paired test on the logarithm of each case's RMS error, head over base.

It is made on all the cases, and on each slice that a kernel may have separate code for, so that a loss in
one dtype or head dim is not averaged away. Errors are distances from the exact reference, whatever `numerics`
a side declares.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import combinations
from statistics import fmean, median
from typing import NamedTuple

from ...errors import UsageError
from ...results.records import Result
from ...spec.case import Case
from .findings import BLOCKS, FAILS, WITHIN, Pair, Point

_Z = 4.0  # One slice in 30,000 goes this far by chance, and a run has some hundreds.
_LEAST_NOISE = 0.02  # Other tile sizes move a 16-bit case's error by about this much.
_CAP = math.log(8)  # An error that was next to nothing must not outweigh every other case.
# In fp32 the error is that of the sums, so their order alone changes it: 2.2-fold for a tile of 256 keys.
_FP32_SLACK = math.log(3)
# The LSE is fp32 in every dtype. Its error is that of the sums up to the first, and means nothing below the
# second, which is the PTX ISA's limit for lg2.approx.
_LSE_SUMS, _LSE_FLOOR = 2.0**-16, 2.0**-22
_LEAST_FOR_TWO_TERMS = 4  # cases
_MOST_GROWTHS = 5
_COMMAND_SIZES = (4, 8, 16)  # cases


class Output(NamedTuple):
    title: str
    prefix: str  # of its metrics
    checks: tuple[str, ...]


OUT = Output("the output", "", ("form", "element", "bias"))
LSE = Output("the LSE", "lse_", ("lse",))
MAX_LOGITS = Output("max_logits", "max_logits_", ("max_logits",))
OF_EACH_ROW = (LSE, MAX_LOGITS)
OUTPUTS = (
    OUT,
    *OF_EACH_ROW,
    *(Output(f"d{x.upper()}", f"d{x}_", (f"d{x}",)) for x in "qkv"),
    Output("the sink gradient", "dsinks_", ("dsinks",)),
)


class Sample(NamedTuple):
    case: str
    terms: tuple[str, ...]
    log_ratio: float
    excess: float  # what is left of it after the cap and the slack
    noise: float  # its standard deviation, if the two sides only round differently
    declared: bool  # the head's `numerics` excuse a clear loss, which the base did not have


class Growth(NamedTuple):
    when: str  # a condition as in known failures; empty for all cases, and for those that are in no slice
    ratio: float
    members: list[Sample]  # worst first
    declared: bool


def is_exact(result: Result) -> bool:
    """Whether it has distances from the exact reference. Those of the first release don't."""
    return "exact_rms_error" in result.metrics


def metric_prefix(pair: Iterable[Result], output: Output) -> str:
    """Of the errors to compare. Both sides' must be distances from the same kind of reference."""
    return output.prefix + "exact_" * all(map(is_exact, pair))


def samples(pairs: Iterable[Pair], output: Output, least: float) -> list[Sample]:
    """Of the cases where this output of the head is inside its bound."""
    found = []
    plain, exact = (f"{output.prefix}{kind}rms_error" for kind in ("", "exact_"))
    for pair in pairs:
        base, head = pair
        if plain not in head.metrics and exact not in head.metrics:
            continue
        prefix = metric_prefix(pair, output)
        old, new = (result.metrics.get(f"{prefix}rms_error") for result in pair)
        if old is None or new is None or not 0 < old + new < math.inf or not _inside(head, output):
            continue
        # A mended fault must not offset other cases' losses. One that was only declared may be a loss itself.
        if not _inside(base, output) and (new <= old or not _declares_more(pair)):
            continue
        try:
            case, terms = _parsed(head.case)
        except UsageError:
            continue
        sums = case.dtype == "fp32" or (output in OF_EACH_ROW and new < _LSE_SUMS)
        floor, slack = _LSE_FLOOR if output in OF_EACH_ROW else 1e-300, _FP32_SLACK * sums
        log_ratio = math.log(max(new, floor)) - math.log(max(old, floor))
        # The cap rises with the allowance, which would otherwise switch the test off.
        size = min(abs(log_ratio), _CAP + math.log1p(least)) - slack
        count = min(_elements(case, result, output, prefix) for result in pair)
        noise = math.hypot(_LEAST_NOISE, 0.3 / math.sqrt(count), 1 / count)
        clear = old > 0 and log_ratio - slack > max(math.log1p(least), _Z * noise)
        declared = clear and _declares_more(pair)
        excess = math.copysign(max(0.0, size), log_ratio)
        found.append(Sample(head.case, terms, log_ratio, excess, noise, declared))
    return found


def overall(found: Sequence[Sample]) -> float | None:
    """The geometric mean of the ratios, or their median if the cap would understate that."""
    if not found:
        return None
    middle = median(sample.log_ratio for sample in found)
    capped = _mean(found, [max(-_CAP, min(_CAP, sample.log_ratio)) for sample in found])
    return math.exp(min(middle, math.log(1e6)) if middle > _CAP else capped)


def growths(found: Sequence[Sample], least: float) -> Iterator[Growth]:
    """The slice that explains most, then the same among the cases that are left."""
    slices: dict[tuple[str, ...], list[Sample]] = defaultdict(list)
    for sample in found:
        for size in range(3):
            for terms in combinations(sample.terms, size):
                slices[terms].append(sample)
    taken: set[str] = set()
    for _ in range(_MOST_GROWTHS):
        slices = {terms: members for terms, members in slices.items() if _grew(terms, members, least)}
        if not slices:
            break
        terms = max(slices, key=lambda terms: _strength(slices[terms]) * 0.97 ** len(terms))
        yield _growth(terms, slices[terms])
        taken |= {sample.case for sample in slices[terms]}
        slices = {key: [each for each in rest if each.case not in taken] for key, rest in slices.items()}
    # No bound limits a declared loss, so one case is enough.
    if alone := [sample for sample in found if sample.declared and sample.case not in taken]:
        yield _growth((), alone)


def beyond(found: Iterable[Sample], least: float) -> list[str]:
    """The cases whose own error grew by more than is allowed. Every growth has one."""
    return [sample.case for sample in found if sample.excess >= math.log1p(least) - 1e-12]


def enough_to_block(growth: Growth, least: float) -> list[str]:
    """A few of its cases on which alone the gate finds a growth too. Empty if it takes many."""
    clearest = sorted(growth.members, key=lambda sample: -sample.excess / sample.noise)
    for size in _COMMAND_SIZES:
        for members in (growth.members[:size], clearest[:size]):
            if any(growths(members, least)):
                return [sample.case for sample in members]
    return []


def points(pairs: Iterable[Pair], output: Output, grown: Collection[str]) -> Iterator[Point | None]:
    """The RMS errors of each case that has both. None stands for those with a zero or an infinity."""
    for pair in pairs:
        key = f"{metric_prefix(pair, output)}rms_error"
        if key in pair.base.metrics and key in pair.head.metrics:
            old, new = (result.metrics[key] or 0 for result in pair)
            inside = _inside(pair.base, output) and _inside(pair.head, output)
            mark = BLOCKS if pair.head.case in grown else WITHIN if inside else FAILS
            yield Point(old, new, mark) if min(old, new) > 0 else None


def _growth(terms: tuple[str, ...], members: Sequence[Sample]) -> Growth:
    ordered = sorted(members, key=lambda each: (-each.excess, -each.log_ratio))
    return Growth(" and ".join(terms), overall(members) or 1, ordered, any(each.declared for each in members))


def _inside(result: Result, output: Output) -> bool:
    return result.status in ("pass", "fail", "known") and set(result.failed_checks).isdisjoint(output.checks)


def _declares_more(pair: Pair) -> bool:
    """Whether the head's `numerics` move its reference further than the base's do."""
    old, new = (result.metrics.get("numerics_rms_error") or 0 for result in pair)
    return all(map(is_exact, pair)) and new > old


def _elements(case: Case, result: Result, output: Output, prefix: str) -> float:
    """How many elements carry the error, at the least. A few large ones make its RMS a poor estimate."""
    queries, keys = case.batch * case.heads_q * case.seqlen_q, case.batch * case.heads_kv * case.seqlen_k
    total = {
        "": queries * case.head_dim_v,
        "lse_": queries,
        "max_logits_": queries,
        "dq_": queries * case.head_dim,
        "dk_": keys * case.head_dim,
        "dv_": keys * case.head_dim_v,
        "dsinks_": case.heads_q,
    }[output.prefix]
    rms, largest = result.metrics[f"{prefix}rms_error"], result.metrics.get(f"{prefix}max_error")
    return max(1.0, total * (rms / largest) ** 2) if rms and largest else total


@lru_cache(maxsize=2**16)
def _parsed(case_id: str) -> tuple[Case, tuple[str, ...]]:
    """Each implementation and output needs the same cases, and parsing is most of a comparison's time."""
    case = Case.parse(case_id)
    return case, tuple(_terms(case))


def _terms(case: Case) -> Iterator[str]:
    yield f"dtype == {case.dtype!r}"
    yield f"head_dim == {case.head_dim}"
    yield "causal" if case.causal else "not causal"
    yield "masked" if case.masked else "not masked"
    yield "kv_tiles == 1" if case.kv_tiles == 1 else "kv_tiles >= 2"
    yield from (f"kv_tiles >= {least}" for least in (4, 8, 32) if case.kv_tiles >= least)
    optional = {
        "window": case.window is not None,
        "top_left": case.top_left,
        "sinks": case.sinks,
        "softcap": case.softcap is not None,
        "k_is_v": case.k_is_v,
        "v_in_k": case.v_in_k,
        f"kv_format == {case.kv_format!r}": case.kv_format is not None,
        "topk": case.topk is not None,
        "extra_topk": case.extra_topk is not None,
        "group > 1": case.group > 1,
        "seqlen_q == 1": case.seqlen_q == 1,
        "head_dim_v != head_dim": case.head_dim_v != case.head_dim,
        "'-scale' in id": case.scale is not None,
        f"layout == {case.layout!r}": case.layout != "bhsd",
    }
    yield from (term for term, holds in optional.items() if holds)


def _mean(members: Sequence[Sample], values: Sequence[float]) -> float:
    return fmean(values, [sample.noise**-2 for sample in members])


def _grew(terms: tuple[str, ...], members: Sequence[Sample], least: float) -> bool:
    if len(members) < (_LEAST_FOR_TWO_TERMS if terms[1:] else 1):
        return False
    mean = _mean(members, [sample.excess for sample in members])
    if mean < math.log1p(least):
        return False
    if all(sample.excess > _Z * sample.noise for sample in members):
        return True
    # The standard error is the larger of what the cases' sizes predict and what their spread shows.
    weight = sum(sample.noise**-2 for sample in members)
    spread = math.sqrt(sum(((sample.excess - mean) / sample.noise**2) ** 2 for sample in members)) / weight
    return mean > _Z * max(weight**-0.5, spread * math.sqrt(len(members) / max(1, len(members) - 1)))


def _strength(members: Sequence[Sample]) -> float:
    weight = sum(sample.noise**-2 for sample in members)
    return _mean(members, [sample.excess for sample in members]) * math.sqrt(weight)
