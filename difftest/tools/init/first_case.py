"""Finds one case that a kernel gets right, whatever it needs: pages, a head dim, a dtype or a shape."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice, product
from typing import Any

from ...errors import UsageError
from ...results.records import Result
from ...spec.case import KEYWORDS, Case
from .conventions import LAYOUTS, WRONG_FORM, closest, distance, value_of
from .trials import Options, Trials, is_right

Fields = dict[str, Any]  # of a `Case`

# With Sq != Sk and few heads, a kernel of the other layout raises and does not give wrong numbers.
_SHAPES: list[Fields] = [
    {"seqlen_q": 128, "seqlen_k": 256},
    {"seqlen_q": 128, "seqlen_k": 128},
    {"seqlen_q": 1, "seqlen_k": 256},
    {"seqlen_q": 256, "seqlen_k": 256},
    {"seqlen_q": 128, "seqlen_k": 128, "causal": True},
]
_HEADS: list[Fields] = [{"heads_q": 2}, {"heads_q": 16, "heads_kv": 1}]
_MLA: Fields = {"heads_q": 64, "heads_kv": 1, "seqlen_q": 1, "seqlen_k": 256, "head_dim_v": 512}
_MLA_DIMS = [_MLA | {"head_dim": 576, "v_in_k": True}, _MLA | {"head_dim": 512, "k_is_v": True}]
_NEEDS: list[Fields] = [
    {},
    {"page_size": 64},
    {"packed": True},
    {"lengths": "ragged"},
    {"sinks": True},
    {"topk": 128},
    {"topk": 128, "page_size": 64},
    {"page_size": 64, "packed": True},
    *({"page_size": size} for size in (16, 256, 128, 32, 1)),
]
_MOST_CASES, _MOST_WRONG = 600, 5
# A head dim is given up once it has cost this much. A hang takes the whole timeout.
_COSTS, _MOST_COST = {"crash": 1, "timeout": 4}, 8


@dataclass
class Search:
    """`case` passes under `options`, or is the one to diagnose. It is None if no call gave an output."""

    options: Options
    case: Case | None = None
    right: bool = False
    wrong: list[Case] = field(default_factory=list)  # gave an output, which no convention explains
    no_output: list[Result] = field(default_factory=list)


def find_first_case(trials: Trials, options: Options) -> Search:
    search, nearest, costs = Search(options), float("inf"), Counter[int]()
    layouts = sorted(LAYOUTS, key=lambda layout: layout != value_of(options, "layout"))
    for differences, case in islice(_candidates(trials), _MOST_CASES):
        if differences > 1 and len(search.wrong) >= _MOST_WRONG:
            break
        for layout in layouts if costs[case.head_dim] < _MOST_COST else ():
            fitted = closest(trials, case, options | {"layout": layout})
            if is_right(result := trials.run(case, fitted)):
                search.options, search.case, search.right = fitted, case, True
                return search
            if result.status != "fail":
                search.no_output.append(result)
                costs[case.head_dim] += _COSTS.get(result.status, 0)
                continue
            # The first is the plainest, and so the one to diagnose, unless its output has the wrong form.
            may_replace = search.case in (None, case) or (
                nearest == WRONG_FORM and not _only_the_lse_has_a_wrong_form(trials, search)
            )
            if distance(result) < nearest and may_replace:
                search.options, search.case, nearest = fitted, case, distance(result)
            search.wrong += [case] * (case not in search.wrong)
    return search


def _only_the_lse_has_a_wrong_form(trials: Trials, search: Search) -> bool:
    """If so, the output's shape fits this layout, and wrong numbers in the other one say nothing."""
    assert search.case
    return any(x.tensor == "lse" for x in trials.run(search.case, search.options, diagnose=True).failures)


def _candidates(trials: Trials) -> Iterator[tuple[int, Case]]:
    """The usual case first, then those that differ from it in one way, then in two, and so on."""
    declared = trials.declared
    usual = (64, 128, 256, 32, 512, 96, 16)
    dims = sorted(declared.get("head_dims", usual), key=lambda dim: dim not in usual[:3])
    axes: list[list[Fields]] = [
        [{"kv_format": name} for name in declared.get("kv_formats", [None])],
        [{"dtype": name} for name in declared.get("dtypes", ("bf16", "fp16", "fp32", "fp8"))],
        [fields for fields in _NEEDS if _has_keywords(trials, Case(**_SHAPES[0], head_dim=64, **fields))],
        _SHAPES,
        _HEADS,
        [*({"head_dim": dim} for dim in dims[:16]), *_MLA_DIMS, {"head_dim": 192, "head_dim_v": 128}],
    ]
    choices = product(*(range(len(axis)) for axis in axes))
    seen = set()
    for choice in sorted(choices, key=lambda indices: (sum(map(bool, indices)), sum(indices), indices)):
        with suppress(UsageError):  # These fields do not go together.
            case = Case(**{k: x for axis, i in zip(axes, choice, strict=True) for k, x in axis[i].items()})
            if case not in seen and _has_keywords(trials, case):
                seen.add(case)
                yield sum(map(bool, choice)), case


def _has_keywords(trials: Trials, case: Case) -> bool:
    taken = set(trials.info.features)
    if case.topk and "physical_indices" in taken:
        return True  # These stand in for other keywords, which the worker knows.
    return all(name in taken for name, needed in KEYWORDS.items() if needed(case))
