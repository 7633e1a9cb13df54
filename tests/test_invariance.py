"""The same bits alone and in a batch, and with the LSE on and off."""

import pytest
from support import check, difftest, impl, python
from variant_bits import other_path_without_lse, splits_when_alone, steady

from difftest import Case, implementation
from difftest.adapter.function import Implementation
from difftest.errors import UsageError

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
    with pytest.raises(NotImplementedError, match="needs a batch of 8"):
        check(only_alone, f"{ALONE}-batchinv")
    with pytest.raises(UsageError, match="return_lse"):
        Implementation(implementation(lse_invariant=True)(splits_when_alone))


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
