"""Which GPUs, versions and implementations a ledger speaks of."""

import re

import pytest
from support import UNLUCKY, run

from difftest import Case
from difftest.adapter.declaration import declaration_of
from difftest.adapter.load import known_failure_tables, load_function
from difftest.adapter.registry import resolve
from difftest.errors import UsageError
from difftest.results.known_failures import parse_entry
from difftest.results.records import ImplInfo, Run
from difftest.runner.discovery import Discovery, Subject
from difftest.runner.known import check_names, untested
from difftest.runner.plan import Plan
from difftest.runner.process import Limits

ENTRY = {"impl": "mine", "when": "causal", "reason": "why"}


def subject(name, version=None, argument="fp32"):
    (spec,) = resolve([argument])
    known = known_failure_tables(spec, declaration_of(load_function(spec)))
    return Subject(spec, ImplInfo(name, argument, True, version), [], known=known)


@pytest.mark.parametrize(
    ("gpu", "covered"),
    [("9.0", {"9.0"}), ("sm_90a", {"9.0"}), ("10.x", {"10.0", "10.3"}), (["SM103", "9.x"], {"9.0", "10.3"})],
)
def test_an_entry_applies_to_its_gpus_only(gpu, covered):
    entry = parse_entry(ENTRY | {"gpu": gpu})
    assert {
        each for each in ("", "9.0", "10.0", "10.3") if entry.applies("mine", None, "cuda", each)
    } == covered


@pytest.mark.parametrize(
    "change", [{"gpu": "H100"}, {"gpu": 9}, {"gpu": []}, {"gpu": "9.0", "device": "cpu"}]
)
def test_a_bad_gpu_is_refused(change):
    with pytest.raises(UsageError, match="gpu"):
        parse_entry(ENTRY | change)


@pytest.mark.parametrize(("capability", "excused"), [("9.0", True), ("10.0", False)])
def test_a_bug_of_fa4s_hopper_kernel_excuses_nothing_on_blackwell(capability, excused):
    plan = Plan(Run("", "", {}, []), [], Limits(), [], lenient=False)
    plan.adopt(Discovery("cuda", {"compute capability": capability}, [], [subject("fa4", "4.0.0b43", "fa4")]))
    case = Case.parse("bf16-h2-sq70-sk150-d64-dv128-causal-bwd-seed2")
    assert any(entry.when(case) for entry in plan.known_failures()["fa4"]) is excused


@pytest.mark.parametrize(
    ("version", "device", "capability", "expected"),
    [
        ("2.11.0+cu130", "cuda", "9.0", ""),
        ("2.9.1", "cuda", "9.0", ""),
        ("2.13.0+cpu", "cpu", "", ""),
        ("2.13.0+cu130", "cuda", "9.0", "is newer than the ledger knows (<=2.11.0)"),
        ("2.11.0", "cuda", "10.0", "was never run on compute capability 10.0"),
    ],
)
def test_a_library_beyond_the_shipped_ledger_is_recognised(version, device, capability, expected):
    assert untested(subject("sdpa-flash", version, "sdpa-flash"), [], device, capability) == expected


def test_a_failing_library_that_is_newer_than_the_ledger_is_named(project):
    (project / "k.py").write_text(
        "import difftest\n@difftest.implementation(probe=lambda _: '2.1')\ndef lib(q, k, v): return q * 0"
    )
    (project / "known.toml").write_text('[[known]]\nimpl="lib"\nversions="<2"\nwhen="true"\nreason="old"')
    done = run("--case", UNLUCKY, "--impl=k.py:lib", "--ledger=known.toml")
    assert done.returncode == 1
    assert "lib 2.1 is newer than the ledger knows (<2)" in done.stdout


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("atention", "attention"),
        ("attnetion", "attention"),
        ("Attention", "attention"),
        ("sdpa_flash", "sdpa-flash"),
        ("sdpa-flsh", "sdpa-flash"),
        ("attn-fwd", "attn_fwd"),
    ],
)
def test_a_misspelt_impl_is_refused(written, meant):
    with pytest.raises(UsageError, match=re.escape(f"Did you mean {meant!r}?")):
        check_names([{"impl": written}], [subject("attention"), subject("attn_fwd")], strict=True)


@pytest.mark.parametrize(
    "other", ["attention_v2", "attn_bwd", "mla", "decode", "fa3", "fmha+smem_p", "kernel2"]
)
def test_a_ledger_may_serve_kernels_that_are_not_in_the_run(other):
    present = map(subject, ("attention", "attn_fwd", "mha", "kernel1"))
    assert check_names([{"impl": other}], list(present), strict=True) == [other]


def test_a_misspelt_impl_stops_the_run(project):
    (project / "known.toml").write_text('[[known]]\nimpl="sdpa-mth"\nwhen="true"\nreason="typo"')
    done = run("--case", UNLUCKY, "--impl=sdpa-math", "--ledger=known.toml")
    assert (done.returncode, "Did you mean 'sdpa-math'?" in done.stderr) == (4, True)
