"""The checks on a kernel's conduct, on the CPU and on a GPU."""

import pytest
import torch
from support import bench, check
from tiled import kernel
from torch import empty_like

import difftest
from difftest.adapter.declaration import Declaration
from difftest.adapter.function import Implementation

CASE = "bf16-h2-sq20-sk50-d16"
good = kernel()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def test_a_kernel_that_writes_nothing_does_not_inherit_the_answer(device):
    shared = bench(CASE, device)
    for _ in range(3):
        assert shared.check("good", Implementation(good)).status == "pass"
        result = shared.check("idle", Implementation(lambda q, k, v: empty_like(q)))
        assert "left unwritten, or made from unwritten memory: 640 of 640" in result.diagnosis


def test_a_buffer_that_a_kernel_keeps_is_poisoned_after_each_call(device):
    kept = []

    def writes_once(q, k, v, *, scale):
        kept.append(kept[0] if kept else good(q, k, v, scale=scale, causal=False))
        return kept[-1]

    assert "changed between 2 identical calls" in check(writes_once, CASE, device).diagnosis


def test_scratch_that_was_never_cleared_shows(device):
    def accumulates(q, k, v, *, scale):
        return q.new_empty(q.shape).add_(good(q, k, v, scale=scale, causal=False))

    assert check(accumulates, CASE, device).status == "fail"


def test_a_write_past_the_output_shows(device):
    assert "past the end of the output" in check(kernel("writes_past_output"), CASE, device).diagnosis


def test_a_read_past_the_keys_shows(device):
    def reads_on(q, k, v, *, scale):
        beyond = v.as_strided((1,), (1,), v.storage_offset() + v.numel())
        return good(q, k, v, scale=scale, causal=False) + 0 * beyond

    assert "NaN" in check(reads_on, CASE, device).diagnosis


def test_each_kernel_has_its_own_inputs():
    shared = bench(CASE)
    assert "changed its input q" in shared.check("bad", Implementation(kernel("q_modified"))).diagnosis
    assert shared.check("good", Implementation(good)).status == "pass"


@pytest.mark.parametrize("victim", ["reference", "inputs"])
def test_a_stray_write_into_our_memory_blames_no_later_kernel(victim):
    shared = bench(CASE)
    shared.check("first", Implementation(good))
    (exact,) = (oracle.exact for oracle in shared._oracles.values())
    (exact.reference.out if victim == "reference" else shared.problem(Declaration()).v).add_(1)
    assert shared.check("second", Implementation(good)).status == "pass"


def test_a_nondeterministic_kernel_must_say_so_and_be_right_every_time():
    def cycling(*kernels):
        calls = iter(range(10**6))
        return lambda q, k, v, *, scale: kernels[next(calls) % len(kernels)](
            q, k, v, scale=scale, causal=False
        )

    declare, other = difftest.implementation(deterministic=False), kernel("p_in_fp32")
    assert check(cycling(good, other), CASE).failed_checks == ["contract"]
    assert check(declare(cycling(good, other)), f"{CASE}-rep5").status == "pass"
    once_wrong = cycling(good, good, kernel("padding_scores_zero"), good, good)
    assert "element" in check(declare(once_wrong), f"{CASE}-rep5").failed_checks


def test_an_output_may_be_a_view_of_an_input():
    assert check(lambda q, k, v: v.expand_as(q), "bf16-sq4-sk1-d16").status == "pass"


def test_inference_mode_is_no_fault():
    assert check(torch.inference_mode()(good), CASE).status == "pass"


@pytest.mark.parametrize("returned", [None, (), "text", (torch.ones(1), 2, 3), torch.ones(3)])
def test_anything_but_the_output_is_a_fault_of_form(returned):
    assert check(lambda q, k, v: returned, CASE).failed_checks == ["form"]


def test_differences_between_implementations_are_recorded():
    shared = bench(CASE)
    shared.check("a", Implementation(good))
    assert shared.check("b", Implementation(good)).differences["a"]["max_error"] == 0
    result = shared.check("c", Implementation(kernel("p_in_fp32")))
    assert 0 < result.differences["a"]["rms_error"] < 0.01
    assert 0.9999 < result.metrics["cosine"] <= 1
