import contextlib
import math
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import LATER, LUCKY, ROOT, THREE_CASES, UNLUCKY, impl, results, run, statuses, suite

from difftest import Case
from difftest.adapter.registry import BUILT_IN
from difftest.errors import UsageError
from difftest.results.failures import Code, Failure
from difftest.results.known_failures import consult, parse_entry, read_ledger
from difftest.results.records import Result
from difftest.spec.files import shipped
from difftest.spec.predicate import parse_predicate

CASE = Case.parse("bf16-h8-hkv2-sq65-sk200-d64-causal-win9_0")
ENTRY = {"impl": "mine", "when": "causal", "reason": "why"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("causal and seqlen_q % 64 == 1", True),
        ("not causal or group != 4", False),
        ("1 < kv_tiles <= 2 and dtype in ['bf16', 'fp16']", True),
        ("window and window_left < 10\n and scale > -1 and softcap == 0", True),
        ("seqlen_q % 0 == 0", False),
        ("dtype in ('bf16')", True),
        ("1", True),
    ],
)
def test_conditions(text, expected):
    assert parse_predicate(text)(CASE) is expected


words = [
    "causal",
    "dtype",
    "scale",
    "after",
    "'bf16'",
    "0",
    "9e999",
    "-",
    "*",
    "%",
    "<",
    "==",
    "in",
    "and",
    "not",
    *"()[],.",
]


@settings(derandomize=True, max_examples=500, deadline=None, database=None)
@given(st.lists(st.sampled_from(words), max_size=6).map(" ".join) | st.text(max_size=8))
def test_any_text_is_a_condition_or_a_usage_error(text):
    with contextlib.suppress(UsageError):
        assert parse_predicate(text)(CASE) in (True, False)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"when": "__import__('os').getcwd()"}, "is not allowed"),
        ({"when": "headdim == 64"}, "Did you mean 'head_dim'"),
        ({"when": "dtype == 'bf61'"}, "dtype is never 'bf61'"),
        ({"when": "causal and dtype > head_dim"}, "is not a condition"),
        ({"when": "backward == true"}, "Write `backward` or `not backward`"),
        ({"reason": " "}, "reason is missing"),
        ({"versions": "2.x"}, "is not a range"),
        ({"versions": ">=" + "9" * 5000}, "is not a range"),
        ({"status": "pass"}, "status = 'pass' is unknown"),
        ({"control": CASE.id}, "control is a case that `when` covers"),
    ],
)
def test_a_bad_entry_is_refused(change, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        parse_entry(ENTRY | change)


def test_an_entry_applies_to_its_versions_and_device_only():
    entry = parse_entry(ENTRY | {"versions": ">=2.11,<2.12", "device": "cuda"})
    assert entry.applies("mine", "2.11.0+cu130", "cuda")
    for other in (
        ("mine", "2.12.0", "cuda"),
        ("mine", None, "cuda"),
        ("mine", "2.11", "cpu"),
        ("x", "2.11", "cuda"),
    ):
        assert not entry.applies(*other)


def test_only_the_failure_that_an_entry_describes_is_excused():
    entries = [parse_entry(ENTRY | {"checks": "lse", "match": "LSE"})]

    def after(status, diagnosis, *checks):
        return consult(
            entries, CASE, Result(CASE.id, "mine", status, diagnosis, failed_checks=list(checks))
        ).status

    assert after("fail", "LSE wrong", "lse") == "known"
    assert after("fail", "LSE wrong", "lse", "element") == "fail"
    assert after("fail", "something else", "lse") == "fail"
    assert after("crash", "LSE") == "crash"


def test_known_cases_still_run_and_one_that_passes_is_reported(project):
    (project / "known.toml").write_text(
        '[[known]]\nimpl = "raises"\nwhen = "seqlen_k >= 13"\nstatus = "error"\nreason = "thirteen and up"'
    )
    done = run(*THREE_CASES, impl("raises"), "--ledger", "known.toml")
    assert done.returncode == 0
    assert statuses() == {(LUCKY, "raises"): "pass", (UNLUCKY, "raises"): "known", (LATER, "raises"): "pass"}
    assert results()[LATER, "raises"]["fixed"] == "thirteen and up"
    assert "raises now passes 1 case listed as known failures: thirteen and up" in done.stdout


def test_every_shipped_entry_has_a_version_range_and_a_control_that_a_suite_runs():
    tables = read_ledger(shipped("known.toml"))
    assert tables
    cases = {*suite("nightly"), *suite("hunt"), *suite(str(ROOT / "examples/vllm_sglang.toml"))}
    for entry in map(parse_entry, tables):
        assert entry.impl in BUILT_IN
        assert entry.versions
        assert entry.control in cases


@pytest.mark.parametrize(
    ("when", "options"),
    [
        ("seqlen_k % page_size != 0", "page16"),
        ("page_size < 32", "page16"),
        ("topk - 1 not in [0]", "topk4"),
        ("softcap <= 5", "cap2"),
        ("spare", "page16"),
        ("mask_dtype == 'bool'", "mask_random"),
    ],
)
def test_a_condition_on_a_feature_holds_for_no_case_without_it(when, options):
    holds, plain = parse_predicate(when), "bf16-sq8-sk40-d64"
    assert (holds(Case.parse(f"{plain}-{options}")), holds(Case.parse(plain))) == (True, False)


@pytest.mark.parametrize("match", ["] it gave nan for 0", "] got nan, expected 0"])
def test_a_match_may_quote_the_first_release(match):
    failure = Failure(
        Code.BEYOND_BOUND,
        "dq",
        {"elements": "dQ", "count": "1 of 8", "index": [0], "got": math.nan, "expected": 0},
    )
    entry = parse_entry({"impl": "k", "when": "true", "reason": "r", "match": match})
    assert entry.describes(Result.of("bf16-sq1-sk1-d8", "k", "fail", failure))
