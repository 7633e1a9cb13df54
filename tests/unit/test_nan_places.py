"""A planted NaN can land on any element."""

import itertools
from dataclasses import replace

import pytest
import torch
from support import check

from difftest import Case, implementation
from difftest.adapter.auto import auto_cases
from difftest.adapter.function import Implementation
from difftest.inputs.arguments import Arguments
from difftest.inputs.generate import generate, outline
from difftest.tools.audit.planted import CORRECT, faulty

MLA = "bf16-b2-h4-hkv2-sq9-sk200-d192-dv128"


@pytest.mark.parametrize(
    ("words", "index"),
    [
        ("nan_k", [1, 1, 133, 64]),
        ("nan_k-nanat_first", [0, 0, 0, 0]),
        ("nan_q-nanat_last", [1, 3, 8, 191]),
        ("nan_v-nanat_last", [1, 1, 199, 127]),
        ("nan_k-nanat_random-seed5", [0, 1, 114, 124]),
    ],
)
def test_the_place_of_an_id_never_changes(words, index):
    case = Case.parse(f"{MLA}-{words}")
    given = Arguments(case, generate(case, torch.device("cpu")))
    assert getattr(given, case.nan).isnan().nonzero().tolist() == [index]


def test_seeds_reach_every_element():
    case = Case.parse("bf16-b2-h2-sq1-sk3-d4-nan_k-nanat_random")
    places = {outline(replace(case, seed=seed), "meta").nan[1] for seed in range(400)}
    assert places == set(itertools.product(*map(range, (2, 2, 3, 4))))


@pytest.mark.usefixtures("no_hypotheses")
def test_auto_finds_a_nan_that_is_lost_only_in_the_last_columns():
    @implementation(dtypes=["bf16"], head_dims=[64], supports=lambda case: "no" if case.batch > 2 else None)
    def dense(q, k, v, *, scale, causal): ...

    cases = [case for case in auto_cases(Implementation(dense)) if case.nan]
    assert {(case.nan, case.nan_at) for case in cases} == set(
        itertools.product("qkv", ("inner", "first", "last", "random"))
    )
    wrong = faulty("nan_lost_in_rope_columns")
    caught = [case for case in cases if check(wrong, case).cause == "nan_lost"]
    assert {case.nan_at for case in caught} == {"last", "random"}
    assert not [case.id for case in cases if check(CORRECT["serving"], case).status == "fail"]
