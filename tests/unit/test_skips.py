"""What the page says would lift a skip."""

import pytest
from stored import info, sweep

from difftest import Case, implementation
from difftest.adapter.support import Support
from difftest.report.skips import remedy, skips
from difftest.results.records import Run
from difftest.results.summary import Summary


def attention(q, k, v, *, scale, sink=None, page_table=None, seqlens_k=None):
    raise AssertionError("It is only asked what it supports.")


@pytest.mark.parametrize(
    ("options", "case", "words"),
    [
        ({}, "bf16-causal", "add that keyword"),
        ({}, "bf16-sinks", "Rename that parameter"),
        ({}, "fp8e5m2", "`dtypes`"),
        ({}, "bf16-kv_fp8_head", "`kv_formats`"),
        ({}, "bf16-bwd", "set that option"),
        ({}, "bf16-bhds", "set that option"),
        ({"head_dims": [128]}, "bf16", "`head_dims`"),
        ({"contiguous": True}, "bf16-padded", "`contiguous=True`"),
        ({"requires": ["page_table"]}, "bf16", "`requires`"),
        ({"deterministic": False}, "bf16-b2-batchinv", "`deterministic=False`"),
        ({"supports": lambda case: "is shy"}, "bf16", "`supports`"),
    ],
)
def test_each_kind_of_skip_has_its_own_remedy(options, case, words):
    reason = Support(implementation(**options)(attention)).declines(Case.parse(f"{case}-sq4-sk4-d64"))
    assert words in remedy(reason)


def test_reasons_that_differ_in_a_size_are_one_line():
    results = sweep("k", lambda case: {"status": "unsupported", "reason": f"no head dim {case.head_dim}"})
    (row,) = skips(Summary(Run("", "cpu", {}, [info("k")]), results))
    assert [(reason.text, reason.cases) for reason in row.reasons] == [("no head dim 32/64/128", 180)]
