"""Whether error grew: a paired test on the logarithm of each case's RMS error, head over base.

It is made on all the cases, and on each slice that a kernel may have separate code for, so that a loss in
one dtype or head dim is not averaged away.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations
from statistics import fmean
from typing import NamedTuple

from ..case.model import Case
from ..errors import UsageError
from ..results.records import Result
from .findings import Pair

_Z = 4.0  # One slice in 30,000 goes this far by chance, and a run has some hundreds.
_LEAST_NOISE = 0.02  # Other tile sizes move a 16-bit case's error by about this much.
_CAP = math.log(8)  # An error that was next to nothing must not outweigh every other case.
# In fp32 the error is that of the sums, so their order alone changes it: 2.2-fold for a tile of 256 keys.
_FP32_SLACK = math.log(3)
_LEAST_FOR_TWO_TERMS = 4  # cases
_MOST_GROWTHS = 5
# By the prefix of their metrics.
OUTPUTS = {"": "RMS error", "dq_": "dQ's RMS error", "dk_": "dK's RMS error", "dv_": "dV's RMS error"}


class Sample(NamedTuple):
    case: str
    terms: tuple[str, ...]
    log_ratio: float
    excess: float  # what is left of it after the slack
    noise: float  # its standard deviation, if the two sides only round differently


class Growth(NamedTuple):
    when: str  # in the ledger's language; empty for all cases
    ratio: float
    cases: list[str]  # worst first


def samples(pairs: Iterable[Pair], prefix: str = "") -> list[Sample]:
    """Of the cases whose output is inside the bound on both sides."""
    found = []
    for base, head in pairs:
        old, new = _error(base, prefix), _error(head, prefix)
        if old is None or new is None or old == new == 0:
            continue
        try:
            case = Case.parse(head.case)
        except UsageError:
            continue
        log_ratio = max(-_CAP, min(_CAP, math.log(max(new, 1e-300)) - math.log(max(old, 1e-300))))
        slack = _FP32_SLACK if case.dtype == "fp32" else 0.0
        excess = math.copysign(max(0.0, abs(log_ratio) - slack), log_ratio)
        count = min(_elements(case, result, prefix) for result in (base, head))
        noise = math.hypot(_LEAST_NOISE, 0.3 / math.sqrt(count), 1 / count)
        found.append(Sample(head.case, tuple(_terms(case)), log_ratio, excess, noise))
    return found


def overall(found: Sequence[Sample]) -> float | None:
    return math.exp(_mean(found, [sample.log_ratio for sample in found])) if found else None


def growths(found: Sequence[Sample], least: float) -> Iterator[Growth]:
    """The slice that explains most, then the same among the cases that are left."""
    slices: dict[tuple[str, ...], list[Sample]] = defaultdict(list)
    for sample in found:
        for size in range(3):
            for terms in combinations(sample.terms, size):
                slices[terms].append(sample)
    for _ in range(_MOST_GROWTHS):
        slices = {terms: members for terms, members in slices.items() if _grew(terms, members, least)}
        if not slices:
            return
        terms = max(slices, key=lambda terms: _strength(slices[terms]) * 0.97 ** len(terms))
        members = sorted(slices[terms], key=lambda sample: -sample.excess)
        yield Growth(" and ".join(terms), overall(members) or 1, [sample.case for sample in members])
        taken = {sample.case for sample in members}
        slices = {key: [each for each in rest if each.case not in taken] for key, rest in slices.items()}


def _error(result: Result, prefix: str) -> float | None:
    inside = result.status in ("pass", "fail", "known") and set(result.failed_checks) <= {"lse", "contract"}
    error = result.metrics.get(f"{prefix}rms_error")
    return error if inside and error is not None and math.isfinite(error) else None


def _elements(case: Case, result: Result, prefix: str) -> float:
    """How many elements carry the error, at the least. A few large ones make its RMS a poor estimate."""
    rows = case.heads_kv * case.seqlen_k if prefix in ("dk_", "dv_") else case.heads_q * case.seqlen_q
    total = case.batch * rows * (case.head_dim if prefix in ("dq_", "dk_") else case.head_dim_v)
    rms, largest = result.metrics[f"{prefix}rms_error"], result.metrics.get(f"{prefix}max_error")
    return max(1.0, total * (rms / largest) ** 2) if rms and largest else total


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
