"""The suite `auto` spends its cases on what a kernel takes."""

import functools
import itertools

import pytest

from difftest import Case, implementation
from difftest.adapter.auto import auto_cases
from difftest.adapter.function import Implementation
from difftest.errors import UsageError
from difftest.spec.auto.classes import Sizes, axes
from difftest.spec.auto.combinations import Combinations, combinations_in, members
from difftest.spec.auto.search import size_rank
from difftest.spec.case import FIELDS
from difftest.spec.patterns import PATTERNS
from difftest.spec.suite import load_suite


def only_paged_decode(case):
    return None if case.page_size and case.seqlen_q == 1 and case.head_dim == case.head_dim_v == 256 else "no"


@implementation(supports=only_paged_decode)
def paged_decode(q, k, v, *, scale, page_table, seqlens_k): ...


@functools.cache
def decode_cases():
    return auto_cases(Implementation(paged_decode))


def triples(cases):
    table = Combinations()
    return {triple for case in cases for triple in itertools.combinations(members(table.of(case)), 3)}


def test_a_narrow_kernel_gets_hundreds_of_cases_that_it_takes_small_ones_first():
    cases = decode_cases()
    assert len(cases) > 100
    assert not any(map(Implementation(paged_decode).declines, cases))
    assert all(Case.parse(case.id) == case for case in cases)
    assert list(map(size_rank, cases)) == sorted(map(size_rank, cases))
    assert {"scale": 0} in [{"scale": case.scale} for case in cases]


def test_long_plain_cases_give_weight_to_a_last_key_that_no_split_or_tile_divides():
    tails = [case for case in decode_cases() if case.pattern == "needles" and not case.lengths]
    assert {8209, 65_543} <= {case.seqlen_k for case in tails}


def test_it_has_each_combination_of_a_grid_that_the_kernel_takes():
    grid = itertools.product(
        ("bf16", "fp16"),
        (1, 3, 20),
        (1, 16, 48, 128, 256),
        (7, 64, 256, 300, 2000),
        (None, "holes"),
        (1, 3, 64),
    )
    names = ("dtype", "batch", "page_size", "seqlen_k", "lengths", "heads_q")
    cases = [Case(seqlen_q=1, head_dim=256, heads_kv=1, **dict(zip(names, row, strict=True))) for row in grid]
    assert triples(cases) <= triples(decode_cases())
    assert combinations_in(cases).count() == len(triples(cases))


def test_a_second_kernel_reuses_the_cases_of_the_first():
    again = auto_cases(Implementation(paged_decode), seed=1, others=decode_cases())
    assert len(set(again) - set(decode_cases())) < 10


def test_declared_sizes_are_tried_and_a_supports_that_raises_hides_nothing():
    def supports(case):
        return (
            "no"
            if case.lengths or case.layout != "bhsd" or case.batch > 1
            else 1 / (case.seqlen_q - 1) and None
        )

    @implementation(dtypes=["fp16"], head_dims=[88], tile_n=176, supports=supports)
    def kernel(q, k, v): ...

    cases = auto_cases(Implementation(kernel))
    assert {case.head_dim for case in cases} == {88}
    assert {case.seqlen_k for case in cases} & {175, 176, 177}
    assert any(case.seqlen_q == 1 for case in cases)


def test_every_pattern_is_in_a_class_and_every_change_names_fields():
    changes = [change for axis in axes(Sizes()) for each in axis.classes for change in each.changes]
    assert {change["pattern"] for change in changes if "pattern" in change} == set(PATTERNS)
    assert {name for change in changes for name in change} <= set(FIELDS)


def test_a_suite_file_cannot_include_it(project):
    (project / "s.toml").write_text('include = ["auto"]')
    with pytest.raises(UsageError, match="auto depends on the kernel"):
        load_suite("s.toml")
