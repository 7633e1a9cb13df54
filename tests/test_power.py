"""`pr` catches planted faults and passes correct kernels."""

import faults
import pytest
from difftest.impls import eager, sdpa
from support import bench, check, suite
from tiled import kernel
from variants import VARIANTS

from difftest import Case
from difftest.adapter.function import Implementation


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
    cases, checked = suite("pr")[part::8], dict.fromkeys(impls, 0)
    for case in cases:
        shared = bench(case)
        for name, impl in impls.items():
            if not impl.declines(case) and (name != "flash" or case.head_dim == case.head_dim_v):
                result = shared.check(name, impl)
                assert result.status == "pass", (name, case.id, result.diagnosis or result.reason)
                checked[name] += 1
    assert min(checked.values()) > len(cases) / 2


def test_a_lazy_kernel_that_never_rescales_passes_on_plain_noise():
    assert check(faults.lazy__o_not_rescaled, "bf16-sq128-sk512-d64").status == "pass"
