"""The figures of the page's tables and charts."""

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from ..results.summary import Summary
from ..triage.groups import GroupedSummary


class PassRatios(NamedTuple):
    worst: float
    case: str
    median: float


def pass_ratios(summary: GroupedSummary) -> dict[str, dict[str, PassRatios]]:
    """For each implementation and check, error/bound among the passes."""
    seen: dict[str, dict[str, list[tuple[float, str]]]] = {name: defaultdict(list) for name in summary.counts}
    for result in summary.results:
        if result.status == "pass":
            for check, ratio in result.ratios.items():
                seen[result.impl][check].append((ratio or 0.0, result.case))
    return {
        name: {check: PassRatios(*max(each), median(r for r, _ in each)) for check, each in checks.items()}
        for name, checks in seen.items()
    }


@dataclass
class Pair:
    first: str
    second: str
    cases: int = 0
    not_finite: int = 0
    largest: tuple[float, str] = (-math.inf, "")  # difference of two elements, and its case
    lowest: tuple[float, str] = (math.inf, "")  # cosine, and its case


def pairs(summary: GroupedSummary) -> list[Pair]:
    """The least alike first."""
    found: dict[tuple[str, str], Pair] = {}
    for result in summary.results:
        for other, figures in result.differences.items():
            key = (other, result.impl) if other < result.impl else (result.impl, other)
            pair = found.get(key) or found.setdefault(key, Pair(*key))
            pair.cases += 1
            if (difference := figures.get("max_error")) is None:
                pair.not_finite += 1
            elif difference > pair.largest[0]:
                pair.largest = difference, result.case
            if (cosine := figures.get("cosine")) is not None and cosine < pair.lowest[0]:
                pair.lowest = cosine, result.case
    listed = (pair for pair in found.values() if {pair.first, pair.second} <= summary.counts.keys())
    return sorted(listed, key=lambda pair: (pair.lowest[0], pair.first, pair.second))


class Spread(NamedTuple):
    """The element errors, over their bound, of the cases with about one number of KV tiles."""

    bucket: int  # up to 2 ** bucket tiles
    passing: bool
    cases: int
    median: float
    worst: float

    @property
    def tiles(self) -> str:
        return str(2**self.bucket) if self.bucket < 2 else f"{2 ** (self.bucket - 1) + 1}-{2**self.bucket}"


def error_by_tiles(summary: GroupedSummary) -> dict[str, list[Spread]]:
    """Tiles are of each implementation's own size. An output that is not finite has an infinite error."""
    table = summary.table
    keys, readable = table.column("seqlen_k").tolist(), table.readable.tolist()
    tile_n = {info.name: info.tile_n or 128 for info in summary.run.impls}
    seen: dict[tuple[str, int, bool], list[float]] = defaultdict(list)
    for result in summary.results:
        ratio = result.ratios.get("element")
        if ratio is None and (
            "element" in result.failed_checks or result.metrics.get("max_error", 0) is None
        ):
            ratio = math.inf
        if ratio is not None and result.status != "inconclusive" and readable[row := table.rows[result.case]]:
            bucket = ((keys[row] - 1) // tile_n[result.impl]).bit_length()
            seen[result.impl, bucket, result.status == "pass"].append(ratio)
    spreads: dict[str, list[Spread]] = {name: [] for name in tile_n}
    for (name, bucket, passing), ratios in sorted(seen.items()):
        spreads[name].append(Spread(bucket, passing, len(ratios), median(ratios), max(ratios)))
    return {name: each for name, each in spreads.items() if each}


class Reason(NamedTuple):
    impl: str
    status: str
    text: str
    cases: int
    example: str


def reasons(summary: Summary, *statuses: str) -> list[Reason]:
    """Return why results have these statuses, commonest first."""
    cases: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for result in summary.results:
        if result.status in statuses:
            cases[result.impl, result.status, result.reason].append(result.case)
    found = (Reason(*key, len(each), each[0]) for key, each in cases.items())
    return sorted(found, key=lambda reason: -reason.cases)
