"""Each model of a public bug is wrong on its recorded case, and only because of its fault."""

import pytest
import torch
from listed_bugs import LISTED
from public_bugs import HELD_OUT

import difftest

BUGS = {name: bug for name, bug in (HELD_OUT | LISTED).items() if bug.case}
# Its case fills a pool of 10 GB, which takes a minute.
FAR = BUGS.pop("page_offset_wraps")


@pytest.mark.usefixtures("no_hypotheses")
@pytest.mark.parametrize("name", BUGS)
def test_a_model_fails_where_the_right_kernel_passes(name):
    bug = BUGS[name]
    right, wrong = (difftest.check_case(kernel, bug.case, device="cpu") for kernel in (bug.right, bug.kernel))
    assert (right.status, wrong.status) == ("pass", "fail"), f"{right}\n{wrong}"


def test_the_model_with_a_far_case_is_wrong_only_on_a_far_page():
    q, pages = torch.ones(1, 8, 1, 128).bfloat16(), torch.arange(2.0).view(2, 1, 1, 1)
    keywords = {
        "scale": 1.0,
        "causal": False,
        "page_table": torch.tensor([[1]]),
        "seqlens_k": torch.tensor([16]),
    }
    for stride, read in ((2**30 - 1, 1), (2**30, 0)):
        pool = torch.empty_strided((2, 1, 16, 128), (stride, 2048, 128, 1), dtype=q.dtype).copy_(pages)
        assert FAR.right(q, pool, pool, **keywords).eq(1).all()
        assert FAR.kernel(q, pool, pool, **keywords).eq(read).all()


def test_no_report_is_counted_twice():
    reports = [bug.report for bug in (*HELD_OUT.values(), *LISTED.values())]
    assert len(set(reports)) == len(reports)
