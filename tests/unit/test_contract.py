"""The checks on a kernel's conduct, on the CPU and on a GPU."""

import copy

import pytest
import torch
from support import bench, check
from tiled import kernel
from torch import empty_like

import difftest
from difftest.adapter.declaration import Declaration
from difftest.adapter.function import Implementation
from difftest.check.poison import Allocations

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


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64])
def test_a_counter_that_was_never_cleared_shows(device, dtype):
    def counting(clears):
        def attention(q, k, v, *, scale):
            right, out = good(q, k, v, scale=scale, causal=False), empty_like(q)
            counter = q.new_empty(1, dtype=dtype)
            first = int(counter.zero_() if clears else counter)
            out[:, first:] = right[:, first:]
            return out

        return attention

    assert "left unwritten" in check(counting(clears=False), CASE, device).diagnosis
    assert check(counting(clears=True), CASE, device).status == "pass"


@pytest.mark.parametrize("size", [4, 7])
@pytest.mark.parametrize("read_as", [torch.float32, torch.bfloat16, torch.float16])
def test_a_workspace_of_bytes_and_its_guard_band_hold_nan(device, size, read_as):
    with Allocations(torch.device(device)).poisoned():
        workspace = torch.empty(size, dtype=torch.uint8, device=device)
    assert workspace.shape == (size,)
    assert workspace.as_strided((4096,), (1,)).view(read_as).isnan().all()


def test_new_fp8_is_nan_and_a_new_bool_is_a_valid_true():
    with Allocations(torch.device("cpu")).poisoned():
        floats = [torch.empty(3, dtype=dtype) for dtype in (torch.float8_e4m3fn, torch.float8_e5m2)]
        flags = torch.empty(3, dtype=torch.bool)
    assert all(x.float().isnan().all() for x in floats)
    assert flags.view(torch.uint8).tolist() == [1, 1, 1]


@pytest.mark.parametrize("beyond", [0, 4])
def test_an_output_in_a_workspace_of_bytes_has_its_guard_band(device, beyond):
    def attention(q, k, v, *, scale):
        workspace = q.new_empty(q.nbytes + 1, dtype=torch.uint8)
        workspace.as_strided((len(workspace) + beyond,), (1,)).zero_()
        return workspace[:-1].view(q.dtype).view(q.shape).copy_(good(q, k, v, scale=scale, causal=False))

    assert check(attention, CASE, device).cause == ("stray_write" if beyond else "")


def test_poison_changes_no_result_of_torchs_integer_operators(device):
    def results():
        x = torch.tensor([3, 1, 3, 0, 2], device=device)
        grown = x.new_empty(1).resize_(5).copy_(x)
        with torch.random.fork_rng():
            torch.set_rng_state(torch.get_rng_state().clone())
            drawn = torch.randperm(5, device=device)
        found = [*x.sort(stable=True), *x.unique(return_counts=True), x.nonzero(), x.bincount(), x[x > 1]]
        found += [x.repeat_interleave(x), x.cumsum(0, dtype=torch.int32), x.new_zeros(3), x.bool().all()]
        return [each.tolist() for each in (*found, grown, drawn, copy.deepcopy(x.byte()))]

    with Allocations(torch.device(device)).poisoned():
        poisoned = results()
    assert poisoned == results()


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
