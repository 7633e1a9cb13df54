"""The test file that a kernel author would write. sweep.py runs it."""

import json
import os
from functools import cache
from pathlib import Path

import pytest
import torch
from flash_check import flash_check

from difftest import Case
from difftest.adapter.function import Implementation
from difftest.adapter.load import load_function
from difftest.adapter.registry import resolve

PLAN = json.loads(Path(os.environ["SWEEP_PLAN"]).read_text())


@cache
def loaded(name):
    return Implementation(load_function(resolve([name])[0]))


@pytest.mark.parametrize("name", PLAN["impls"])
@pytest.mark.parametrize("case_id", PLAN["cases"])
def test_output(case_id, name):
    case, impl = Case.parse(case_id), loaded(name)
    torch.manual_seed(case.seed)
    q, k, v = (
        torch.randn(case.batch, length, case.heads_q, case.head_dim, dtype=torch.bfloat16, device="cuda")
        for length in (case.seqlen_q, case.seqlen_k, case.seqlen_k)
    )

    def ordered(x):
        return x if impl.declared.layout == "bshd" else x.transpose(1, 2)

    options = impl.keywords({"scale": case.softmax_scale, "causal": case.causal, "return_lse": True})
    out = impl.function(*map(ordered, (q, k, v)), **options)
    flash_check(ordered(out[0] if isinstance(out, tuple) else out), q, k, v, case.causal)
