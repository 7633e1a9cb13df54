"""`difftest audit` tells a weak suite from a strong one."""

import re
from pathlib import Path

import faults
import feature_faults
import pytest
from support import difftest

from difftest import Case
from difftest.tools.audit.planted import FAULTS
from difftest.tools.audit.sweep import ALLCLOSE, COSINE, FLASH, OURS, RULES, audit_case


def test_each_planted_fault_has_a_recorded_case():
    assert sorted(FAULTS) == sorted([*faults.FAULTS, *feature_faults.CASES])


def test_each_rule_fails_a_gross_fault_and_only_ours_a_subtle_one():
    names = ("o_not_rescaled", "lse__lse_base_2", "p_truncated", "plain")
    found = audit_case(Case.parse(faults.FAULTS["p_truncated"][0]), {name: set() for name in names})
    assert found["o_not_rescaled"] >= {OURS, ALLCLOSE, FLASH}
    assert (found["lse__lse_base_2"], found["p_truncated"], found["plain"]) == ({OURS}, {OURS}, set())
    assert (
        COSINE in audit_case(Case.parse("bf16-sq64-sk256-d64"), {"o_not_rescaled": set()})["o_not_rescaled"]
    )


@pytest.mark.parametrize(
    "name", ["k_starts_at_q_offset", "mask_scaled", "k_scale_ignored", "dsinks_sign", "nan_logits_masked"]
)
def test_the_usual_rules_know_the_features_and_see_the_gradients(name):
    found = audit_case(Case.parse(feature_faults.CASES[name]), {name: set(), "serving": set()})
    assert found[name] >= set(RULES) - {ALLCLOSE}
    assert found["serving"] <= {ALLCLOSE}


def test_faults_of_features_that_a_suite_lacks_are_left_out(project):
    Path("topk.toml").write_text(
        f"cases = {[feature_faults.CASES[name] for name in ('last_slots_dropped', 'topk_drops_window')]}"
    )
    done = difftest("audit", "topk.toml", "-n", 1)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(
        r"faults left out, for want of a case: .*; additive masks; ALiBi; .*; FP8; ", done.stdout
    )
    assert re.search(r"all faults +9 +9 ", done.stdout)


def test_a_suite_of_one_tile_is_told_that_it_misses_the_rescale(project):
    Path("weak.toml").write_text('cases = ["bf16-sq16-sk128-d16", "fp16-h2-sq16-sk100-d16-causal"]')
    done = difftest("audit", "weak.toml", "-n", 1)
    assert done.returncode == 1, done.stderr
    assert re.search(r"missed, the online softmax: o_not_rescaled,", done.stdout)
    assert "causal_top_left" not in done.stdout
    assert "missed, splits" not in done.stdout
    assert re.search(r"correct kernels \(false alarms\) +10 +0 ", done.stdout)
