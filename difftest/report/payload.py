"""The matrix's data, as JSON that is deflated and in base64. That is small, and no text can break out.

The index has every result's status, ratio and group. The keys are for conditions. The rest of each result
is in chunks, which the page opens one at a time.
"""

import base64
import json
import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, zip_longest
from typing import Any, NamedTuple

import numpy as np

from ..results.merge import worst_results
from ..results.records import STATUSES, ImplInfo, Result
from ..results.store import encode_result
from ..results.summary import replay_options
from ..spec.case import KEYS
from ..spec.predicate_checks import NEVER_OFF
from ..text import clip
from ..triage.groups import GroupedSummary
from ..triage.terms import Column
from .case_keys import keys_json
from .features import Grid

_CHUNK = 100  # results
_MOST_PACKED = 4_500_000  # bytes; the rest of the page has its own limits, and all stays under 10 MB
_MOST_JSON = 11_000_000  # bytes of details before deflating, which bounds the time to build
_MOST_TEXT = 8_000  # characters of one diagnosis
_STATES = (*STATUSES, "missing", "not planned")
_LETTERS = {state: chr(ord("a") + number) for number, state in enumerate(_STATES)}


class Payload(NamedTuple):
    cells: str
    keys: str
    chunks: list[str]
    left_out: int  # results that are only in the index


def pack(summary: GroupedSummary, grid: Grid) -> Payload:
    results = worst_results(summary.results)
    shown = summary.run.available
    groups = {(r.case, r.impl): n for n, group in enumerate(summary.groups, 1) for r in group.results}

    def column(info: ImplInfo) -> dict[str, Any]:
        found = {case: results.get((case, info.name)) for case in summary.table.rows}
        states = (
            result.status if result else "missing" if case in summary.absent[info.name] else "not planned"
            for case, result in found.items()
        )
        return {
            "name": info.name,
            "label": info.label,
            "tiles": [info.tile_m, info.tile_n],
            "options": replay_options(summary.run, info.name, "fail"),
            "timeoutOptions": replay_options(summary.run, info.name, "timeout"),
            "states": "".join(map(_LETTERS.__getitem__, states)),
            "ratios": " ".join(map(_ratio, found.values())),
            "groups": [groups.get((case, info.name), 0) for case in found],
        }

    index: dict[str, Any] = {"cases": list(summary.table.rows), "states": _STATES, "chunk": _CHUNK}
    index["groups"] = [f"{summary.run.impl(g.impl).label}: {clip(g.headline, 200)}" for g in summary.groups]
    index["impls"] = list(map(column, shown))
    index["features"] = {feature.name: _bits(feature.flags) for feature in grid.features}
    index["switches"] = ["true", "false", *(name for name in KEYS if name not in NEVER_OFF)]
    cells, keys = _deflate(json.dumps(index, separators=(",", ":"))), _deflate(keys_json(summary.table))

    columns = {info.name: number for number, info in enumerate(shown)}
    ordered = [results[key] for key in dict.fromkeys(_by_interest(summary)) if key[1] in columns]
    chunks = list(_chunks(ordered, _MOST_PACKED - len(cells) - len(keys)))
    kept = ordered[: len(chunks) * _CHUNK]
    places = [summary.table.rows[result.case] * len(shown) + columns[result.impl] for result in kept]
    return Payload(cells, keys, [_deflate(json.dumps(places)), *chunks], len(ordered) - len(kept))


def _bits(flags: Column) -> str:
    return base64.b64encode(np.packbits(flags, bitorder="little").tobytes()).decode()


def _ratio(result: Result | None) -> str:
    """The worst error/bound, on its own side of 1. None if a check without one failed."""
    if result is None or not result.ratios:
        return ""
    worst = max([math.inf if ratio is None else ratio for ratio in result.ratios.values()])
    if worst > 1:
        return f"{max(worst, 1.01):.3g}"
    return "" if result.failed_checks else f"{worst:.2f}"


def _by_interest(summary: GroupedSummary) -> Iterator[tuple[str, str]]:
    """Each group's examples, then its smallest cases in turn with the others', then the rest."""
    groups = summary.groups
    ordered = chain(
        (result for group in groups for result in (group.example, *group.unexplained[:1])),
        filter(None, chain.from_iterable(zip_longest(*(group.results for group in groups)))),
        (result for result in summary.results if result.status != "pass"),
        summary.results,
    )
    return ((result.case, result.impl) for result in ordered)


def _chunks(results: Sequence[Result], bytes_left: int) -> Iterator[str]:
    json_bytes_left = _MOST_JSON
    for start in range(0, len(results), _CHUNK):
        text = f"[{','.join(map(_detail, results[start : start + _CHUNK]))}]"
        packed = _deflate(text)
        bytes_left, json_bytes_left = bytes_left - len(packed), json_bytes_left - len(text)
        if bytes_left < 0 or json_bytes_left < 0:
            return
        yield packed


def _detail(result: Result) -> str:
    long = len(result.diagnosis) > _MOST_TEXT
    return encode_result(replace(result, diagnosis=clip(result.diagnosis, _MOST_TEXT)) if long else result)


def _deflate(text: str) -> str:
    return base64.b64encode(zlib.compress(text.encode(), 3)).decode()
