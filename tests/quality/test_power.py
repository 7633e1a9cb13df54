"""`pr` catches planted faults and passes correct kernels."""

import contextlib
from collections import Counter

import faults
import feature_faults
import pytest
from difftest.impls import eager, sdpa
from support import bench, check, suite
from tiled import kernel
from variants import VARIANTS

from difftest import Case, implementation
from difftest.adapter.function import Implementation
from difftest.tools.audit import serving
from difftest.tools.audit.planted import FAULTS, NEEDS, SERVING, has_a_feature
from difftest.tools.audit.sweep import outputs_of


@pytest.mark.usefixtures("no_hypotheses")
@pytest.mark.parametrize("name", faults.FAULTS)
def test_pr_catches_the_fault(name):
    case, failing_check = faults.FAULTS[name]
    assert Case.parse(case) in suite("pr")
    result = check(getattr(faults, name), case)
    assert result.status == "fail"
    assert failing_check in result.failed_checks
    without_the_fault = kernel(*name.split("__")[:-1])
    assert check(without_the_fault, case).status == "pass"


@pytest.mark.parametrize("part", range(8))
def test_pr_passes_correct_kernels(part):
    kernels = VARIANTS | {"fp32": eager.fp32, "math": sdpa.math, "flash": sdpa.flash}
    impls = {name: Implementation(function) for name, function in kernels.items()}
    for impl in impls.values():
        impl.probe("cpu")
    cases, checked = suite("pr")[part::8], dict.fromkeys(impls, 0)
    for case in cases:
        shared = bench(case, details=False)
        for name, impl in impls.items():
            if impl.declines(case):
                continue
            with contextlib.suppress(NotImplementedError):  # torch's flash kernel has limits on a CPU.
                # The variants differ only in their arithmetic, so one of them shows the conduct of all.
                if name in VARIANTS and name != "plain" and not (case.batch_invariant or case.lse_invariant):
                    checker, outputs = shared.oracle(impl.declared), outputs_of(shared, impl)
                    assert not checker(outputs).failures, (name, case.id)
                else:
                    assert shared.check(name, impl).status == "pass", (name, case.id)
                checked[name] += 1
    assert min(checked.values()) > len(cases) / 2


@pytest.mark.parametrize("kind", NEEDS)
def test_the_faults_of_a_feature_are_caught(kind):
    benches, checks = {}, Counter()
    for name in (name for name in FAULTS if FAULTS[name] == kind):
        case = Case.parse(feature_faults.CASES[name])
        assert case in suite("pr") or case.misshape
        if case not in benches:
            benches[case] = bench(case, details=False)
        result = benches[case].check(name, Implementation(getattr(feature_faults, name)))
        assert result.status == "fail", name
        checks.update(check for check, ratio in result.ratios.items() if ratio > 1)
    if kind == "the backward pass":
        assert set(checks) == {"dq", "dk", "dv", "dsinks"}
        assert min(checks.values()) >= 5


def test_feature_cases_pass_correct_kernels():
    cases = [*filter(has_a_feature, suite("pr")), *map(Case.parse, feature_faults.CASES.values())]
    impls, checked = {name: Implementation(function) for name, function in SERVING.items()}, set()
    for case in dict.fromkeys(cases):
        shared = bench(case)
        for name, impl in impls.items():
            if not impl.declines(case):
                result = shared.check(name, impl)
                assert result.status == "pass", (name, case.id, result.diagnosis or result.reason)
                checked.add(name)
    assert checked == set(SERVING)


def test_a_dq_that_varies_passes_only_if_that_is_declared():
    case = "fp32-sq16-sk600-d16-bwd-rep4"
    undeclared = implementation(dtypes="fp32", backward=True)(serving.kernel("dq_atomics", tile_n=64))
    assert check(SERVING["dq_atomics"], case).status == "pass"
    assert "nondeterministic=['dq']" in check(undeclared, case).diagnosis


def test_a_lazy_kernel_that_never_rescales_passes_on_plain_noise():
    assert check(faults.lazy__o_not_rescaled, "bf16-sq128-sk512-d64").status == "pass"
