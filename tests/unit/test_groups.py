"""Folding failures into groups, and the conditions that separate them from the passes."""

import random

import pytest
from stored import GRID, info, store, sweep, wrong
from support import suite

from difftest.cli import main
from difftest.results.records import Result
from difftest.spec.predicate import parse_predicate
from difftest.triage.groups import Peer, group_failures
from difftest.triage.terms import CaseTable


def failing(when, impl="mine", cases=GRID, **fields):
    holds = parse_predicate(when)
    return sweep(impl, lambda case: holds(case) and wrong(**fields), cases)


@pytest.mark.parametrize(
    "when",
    [
        "kv_tiles >= 2",
        "head_dim == 64 and kv_tiles >= 2",
        "causal and dtype == 'fp16' and seqlen_k % 128 != 0",
        "has_empty_rows",
        "group >= 2 and heads_kv >= 2",
        "'-scale' in id",
        "pattern in ['low', 'rising']",
        "head_dim == 128 or sinks",
    ],
)
def test_the_planted_condition_is_found(when):
    (group,) = group_failures(failing(when, cases=suite("pr")))
    assert (group.condition.text, group.condition.exact) == (when, True)


def test_every_term_means_what_the_ledger_takes_it_to_mean():
    cases = suite("pr")
    table = CaseTable(case.id for case in cases)
    few = table.select(case.id for case in cases[100:400:149])
    everything = table.select(table.rows)
    terms = {*table.terms(few, everything & ~few), *table.terms(everything & ~few, few)}
    assert len(terms) > 300
    for term in terms:
        holds = parse_predicate(term.text)
        assert table.select(case.id for case in cases if holds(case)) == term.cases, term.text


def test_only_passes_count_as_others():
    def outcome(case):
        if case.head_dim == 32:
            return {"status": "unsupported" if case.causal else "inconclusive"}
        return {"status": "crash"} if case.seqlen_q == 1 else case.kv_tiles >= 2 and wrong()

    crashes, group = group_failures(sweep("mine", outcome))
    assert str(group.condition) == "kv_tiles >= 2: 48 of 48 fail, 0 of 32 others"
    assert group.left_out == len(crashes.results) == 40


def test_a_condition_with_exceptions_says_so():
    results = failing("kv_tiles >= 2")
    for number in random.Random(0).sample([n for n, r in enumerate(results) if r.status == "fail"], 6):
        results[number] = Result(results[number].case, "mine", "pass")
    (group,) = group_failures(results)
    assert str(group.condition).startswith("kv_tiles >= 2: 102 of 108 fail, 0 of 72 others (not exact")


@pytest.mark.parametrize("seed", range(5))
def test_random_failures_get_no_condition(seed):
    unlucky = random.Random(seed).sample(suite("pr"), 40)
    (group,) = group_failures(sweep("mine", lambda case: case in unlucky and wrong(), suite("pr")))
    assert str(group.condition).startswith(f"40 of {len(suite('pr'))} fail (no simple condition")


def test_too_few_cases_or_no_pass_at_all_is_admitted():
    assert "coincidence" in str(group_failures(failing("causal", cases=GRID[:4]))[0].condition)
    assert str(group_failures(failing("true"))[0].condition) == "180 of 180 fail (no case passes)"


def test_an_unreadable_case_id_is_counted_outside_the_condition():
    (group,) = group_failures([*failing("not causal"), Result("fp8-from-the-future", "mine", **wrong())])
    assert (group.condition.text, group.condition.failing_outside) == ("not causal", 1)


def test_groups_come_worst_first_whatever_the_order_of_results():
    def outcome(case):
        if case.head_dim == 32:
            return {"status": "error", "diagnosis": f"ValueError: {case.seqlen_k} at {id(case):#x}"}
        if case.seqlen_k == 500:
            return {"status": "crash"} if case.causal else wrong("rare")
        return case.causal and wrong("common")

    results = sweep("mine", outcome)
    groups = group_failures(results)
    assert [group.kind.cause or group.kind.status for group in groups] == ["crash", "common", "rare", "error"]
    random.Random(0).shuffle(results)
    assert group_failures(results) == groups


def test_messages_that_all_differ_are_pooled():
    letters = str.maketrans("0123456789", "ghijklmnop")
    groups = group_failures(
        sweep("mine", lambda c: {"status": "error", "diagnosis": c.id.translate(letters)})
    )
    assert len(groups) < 15
    assert sum(len(group.results) for group in groups) == len(GRID)
    assert groups[0].headline.startswith("assorted")


def test_a_few_unexplained_failures_join_the_diagnosis_whose_condition_they_meet():
    def outcome(case):
        if case.kv_tiles >= 2 and case.head_dim == 64:
            return wrong("unexplained" if case.seqlen_q == 1 and case.causal else "o_not_rescaled")
        return case.seqlen_k == 64 and case.head_dim == 128 and wrong("unexplained")

    diagnosed, apart = group_failures(sweep("mine", outcome))
    assert (len(diagnosed.results), len(diagnosed.unexplained), len(apart.results)) == (36, 6, 12)
    assert (diagnosed.headline, diagnosed.condition.exact) == ("it is o_not_rescaled", True)


def test_unexplained_failures_of_another_check_stay_apart():
    def outcome(case):
        return case.causal and (wrong("unexplained", ["lse"]) if case is GRID[1] else wrong())

    assert [len(group.results) for group in group_failures(sweep("mine", outcome))] == [89, 1]


def test_peers_are_counted_on_the_cases_of_the_group():
    partial = sweep("partial", lambda case: case.dtype == "fp16" and {"status": "unsupported"})
    (group,) = group_failures(failing("causal") + sweep("fp32") + partial)
    assert group.peers == [Peer("fp32", 90, 0, 0), Peer("partial", 45, 0, 0)]


@pytest.mark.parametrize(
    ("others", "suspect"),
    [
        ([], 0),
        (failing("causal", "fa4"), 90),
        (failing("causal and dtype == 'fp16'", "fa4"), 45),
        (failing("causal", "fa4") + sweep("flex", lambda _: {"status": "unsupported"}), 90),
        (failing("causal", "fa4") + sweep("fp32"), 0),
        (failing("causal", "fa4", cause="wrong_scale"), 0),
        (failing("causal", "fa4", status="known"), 0),
        (failing("causal", "fmha+smem_p"), 0),
        (failing("causal", "alias"), 0),
    ],
)
def test_the_oracle_is_suspect_only_if_independent_implementations_all_fail_alike(others, suspect):
    groups = group_failures(failing("causal", "fmha") + others, [info("alias", argument="alias=fmha")])
    assert next(group for group in groups if group.impl == "fmha").suspect == suspect


def test_the_terminal_shows_groups_and_stays_short(project, capsys):
    results = failing("kv_tiles >= 2 and head_dim == 64", "a") + sweep("fp32")
    results += [r for n in range(20) for r in failing("seqlen_q == 1 and seqlen_k == 64", f"b{n}")]
    main(["report", store("out", results)])
    text = capsys.readouterr().out
    assert "FAIL a, 36 cases: it is o_not_rescaled\n  in rows 128-199\n" in text
    assert "when head_dim == 64 and kv_tiles >= 2: 36 of 36 fail, 0 of 144 others\n" in text
    assert "$ difftest shrink --case bf16-sq1-sk129-d64 --impl a --device cpu\n" in text
    assert (text.count("$ difftest run"), "and 11 more distinct failures" in text) == (3, True)


def test_a_group_is_headed_by_its_commonest_diagnosis():
    results = failing("causal", cause="precision", diagnosis="q is scaled and rounded")
    (before,) = group_failures(results)
    before.example.diagnosis = "a wider bound would pass"
    (group,) = group_failures(results)
    assert group.headline == "q is scaled and rounded"
