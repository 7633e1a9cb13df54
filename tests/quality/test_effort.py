"""A sweep limits its searches for causes, and still names every fault."""

import pytest
import torch
from support import bench

from difftest.adapter.function import Implementation
from difftest.diagnosis import diagnose, effort
from difftest.results.records import NOT_SEARCHED


def attention(q, k, v, *, scale):
    """Each head dim has another fault: a factor, another scale, and one that no hypothesis fits."""
    dim = q.shape[-1]
    out = (q.float() @ k.float().mT * scale * (2 if dim == 32 else 1)).softmax(-1) @ v.float()
    return {16: 1.25 * out, 32: out, 64: out + torch.sin(37 * out)}[dim].to(q.dtype)


@pytest.fixture
def sweep(monkeypatch):
    """Checks cases with these head dims in turn, and returns the results and which got a full search."""
    monkeypatch.setattr(effort, "_FIRST_FAILURES", 2)
    monkeypatch.setattr(effort, "_SPARE_SEARCHES", 1)
    shared, searched, explain = effort.Effort(), [], diagnose._explain

    def counted(evidence):
        searched[-1] |= not evidence.context.effort.only
        return explain(evidence)

    def run(*dims):
        results = []
        for seed, dim in enumerate(dims):
            searched.append(False)
            case = f"bf16-sq8-sk40-d{dim}-seed{seed}"
            results.append(bench(case).check("k", Implementation(attention), effort=shared))
        return results, searched

    monkeypatch.setattr(diagnose, "_explain", counted)
    return run


def test_an_earlier_cause_is_confirmed_without_a_search_and_a_later_one_is_still_found(sweep):
    results, searched = sweep(16, 16, 16, 16, 32, 32, 16)
    assert [result.cause for result in results] == [*["gain"] * 4, *["wrong_scale"] * 2, "gain"]
    assert searched == [True, True, False, False, True, False, False]


def test_fruitless_searches_end_and_the_failure_says_so(sweep):
    results, searched = sweep(*[64] * 5)
    assert searched == [True, True, True, False, False]
    assert [result.headline == NOT_SEARCHED for result in results] == [not each for each in searched]
    assert all(result.status == "fail" and result.error_map for result in results)
