"""`difftest init` declares what it can reproduce, and never a choice that only widens the bound."""

from contextlib import closing

import pytest
from support import KERNELS

from difftest import Case
from difftest.adapter.registry import resolve
from difftest.runner.process import Limits
from difftest.tools.init import probes, summary
from difftest.tools.init.decorator import write_decorator
from difftest.tools.init.examine import examine, imprecision, search
from difftest.tools.init.findings import Bug, Findings
from difftest.tools.init.trials import Trials


def trials_of(name):
    return closing(Trials(resolve([f"{KERNELS / 'conventions.py'}:{name}"])[0], "cpu", Limits()))


@pytest.fixture(scope="module")
def trials():
    with trials_of("by_head_dim") as trials:
        yield trials


def after(trials, case):
    found = Findings(trials, Case.parse(case), {"layout": "bhsd"})
    found.check("a plain case", found.base)
    return found


def test_a_rounded_lse_is_found_beside_other_conventions(trials):
    decorator = write_decorator(after(trials, "bf16-h2-sq32-sk64-d16-scale0.2-sharp"))
    assert decorator == '@difftest.implementation(lse_base=2, numerics=["prescale_q", "round_lse"])'


def test_a_float32_lse_that_is_slightly_wrong_is_a_bug(trials):
    found = after(trials, "bf16-h2-sq32-sk64-d24")
    assert write_decorator(found) == "@difftest.implementation()"
    bug = imprecision(found)
    lines = list(summary.imprecision(found, bug) if bug else summary.bugs(found))
    assert lines[0].startswith("PROBABLE BUG")


@pytest.mark.parametrize(("head_dim", "choice"), [(32, "quantize_qk_int8"), (40, "accumulate_fp16")])
def test_a_choice_that_widens_the_bound_is_named_and_left_to_the_author(trials, head_dim, choice):
    found = after(trials, f"fp16-h2-sq128-sk256-d{head_dim}")
    assert write_decorator(found) == "@difftest.implementation()"
    text = " ".join(" ".join(summary.imprecision(found, imprecision(found))).split())
    assert "That is a bug, unless you chose it" in text
    assert f'add numerics=["{choice}"]' in text


def test_a_keyword_of_another_name_is_pointed_out(trials):
    lines = summary.observations(after(trials, "bf16-sq8-sk8-d64"))
    assert "`is_causal` is never passed: rename it `causal`" in "\n".join(lines)


def test_the_interpreter_takes_no_dtype_out_of_the_decorator(trials, monkeypatch):
    monkeypatch.setattr(trials, "interpreted", True)
    found = after(trials, "fp16-sq8-sk8-d64")
    probes.dtypes(found)
    assert "bf16" in found.options["dtypes"]
    assert "bf16 stays in, but the interpreter cannot try it" in found.seen["dtypes"]


def test_nan_is_a_convention_only_in_rows_that_see_no_key():
    with trials_of("nan_rows_by_head_dim") as trials:
        right, wrong = (after(trials, f"bf16-sq16-sk8-d{dim}-causal") for dim in (16, 24))
        probes.lse(right)
    assert write_decorator(right) == "@difftest.implementation(undefined_empty_rows=True)"
    assert "not checked for a row with no key" in right.seen["LSE"]
    assert wrong.bugs
    assert write_decorator(wrong) == "@difftest.implementation()"


def test_an_lse_with_other_axes_is_reported_in_the_kernels_own_layout():
    with trials_of("lse_by_row") as trials:
        trials.declared |= {"head_dims": [64], "dtypes": ["bf16"]}  # for a shorter search
        found = examine(trials, search(trials, may_use_cpu=False), ["cpu"])
        text = "\n".join(summary.bugs(found))
    assert found.options["layout"] == "bshd"
    assert text.startswith("NEEDS A WRAPPER")
    assert "the LSE has shape (1, 128, 2), and should have (1, 2, 128)" in text


def test_no_choice_is_offered_beside_a_bug(trials):
    found = after(trials, "fp16-h2-sq128-sk256-d40")
    found.bugs.append(Bug("a partial tile", found.base, found.options, "fail"))
    text = " ".join(summary.imprecision(found, imprecision(found)))
    assert "Fix that one first" in text
    assert "add numerics" not in text
