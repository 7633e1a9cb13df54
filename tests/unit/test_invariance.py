"""The same bits alone and in a batch, and with the LSE on and off."""

from dataclasses import replace

import pytest
from difftest.impls.eager import fp32
from support import check, difftest, impl, python, suite
from variant_bits import other_path_without_lse, splits_when_alone, steady

from difftest import Case, implementation
from difftest.adapter.function import Implementation
from difftest.errors import UsageError
from difftest.spec.case import AFTER

ALONE, BATCH = "bf16-sq40-sk200-d32", "bf16-b3-sq40-sk200-d32"


@pytest.mark.parametrize("case", [ALONE, BATCH])
@pytest.mark.parametrize(
    ("function", "kind"), [(splits_when_alone, "batch"), (other_path_without_lse, "lse")]
)
def test_a_suite_or_an_implementation_turns_it_on(function, kind, case):
    assert check(function, case).status == "pass"
    declared = implementation(**{f"{kind}_invariant": True})(function)
    for result in (check(function, f"{case}-{kind}inv"), check(declared, case)):
        assert (result.status, result.cause, result.failed_checks) == (
            "fail",
            f"{kind}_variance",
            ["contract"],
        )
    assert check(steady, f"{case}-batchinv-lseinv").status == "pass"


def test_a_check_that_cannot_be_made_is_no_pass():
    assert "return_lse" in Implementation(splits_when_alone).declines(Case.parse(f"{ALONE}-lseinv"))
    only_alone = implementation(supports=lambda case: "takes one entry" if case.batch > 1 else None)(steady)
    result = check(only_alone, f"{ALONE}-batchinv")
    assert (result.status, "takes one entry" in result.reason) == ("unsupported", True)
    with pytest.raises(UsageError, match="return_lse"):
        Implementation(implementation(lse_invariant=True)(splits_when_alone))


@pytest.mark.parametrize(("case", "sizes"), [(ALONE, (1, 2)), (BATCH, (3, 4))])
def test_it_compares_with_a_batch_size_that_the_kernel_takes(case, sizes):
    def varies(q, k, v, *, scale):
        assert len(q) in sizes
        out = steady(q, k, v, scale=scale, return_lse=True)[0]
        return out if len(q) == sizes[0] else -out

    declare = implementation(batch_invariant=True, supports=lambda c: None if c.batch in sizes else "no")
    assert check(declare(steady), case).status == "pass"
    assert check(declare(varies), case).cause == "batch_variance"


@pytest.mark.parametrize("raises", [False, True])
def test_a_declared_invariance_that_cannot_be_checked_is_named_and_costs_no_case(raises):
    def alone(q, k, v, *, scale):
        if len(q) > 1:
            raise NotImplementedError("one entry")
        return steady(q, k, v, scale=scale, return_lse=True)

    supports = None if raises else lambda case: "one entry" if case.batch > 1 else None
    result = check(implementation(batch_invariant=True, supports=supports)(alone), ALONE)
    assert result.status == "pass"
    assert "one entry" in result.unchecked[0]


def test_the_digest_follows_the_bits():
    digests = [
        check(function, ALONE).digest for function in (steady, other_path_without_lse, splits_when_alone)
    ]
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize(
    ("name", "flag"), [("splits_when_alone", "batchinv"), ("other_path_without_lse", "lseinv")]
)
def test_it_shrinks_to_a_script_that_shows_it(project, name, flag):
    done = difftest("shrink", f"{BATCH}-{flag}", impl(name, "variant_bits"), "--device=cpu", "--out=small")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "has other bits" in python("small/repro.py").stderr


def test_every_further_call_that_a_case_asks_for_is_a_valid_case():
    for case in {*suite("pr"), *suite("hunt")}:
        for after in AFTER:
            if after != "mask" or case.mask:
                assert replace(case, after=after)._predecessor().after is None
        assert replace(case, batch=1, far=None, misshape=None).batch == 1


@pytest.mark.parametrize("after", AFTER)
def test_a_mask_at_the_dtypes_minimum_takes_every_earlier_call(after):
    assert check(fp32, f"bf16-h2-sq8-sk40-d16-mask_lowest-mtype_same-after_{after}").status == "pass"
