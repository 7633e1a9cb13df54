"""Dirty shared memory and load from another stream, against small CUDA kernels and their right twins."""

import functools
import time

import pytest
import torch
from support import KERNELS, check

from difftest.check import interference
from difftest.oracle.fused.launch import Kernels
from difftest.toolchain.modes import EMULATED
from difftest.toolchain.session import Session

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("no_hypotheses")]
CASE = "fp32-h64-sq1-sk1-d32"
GPU = torch.device("cuda", 0)


@functools.cache
def kernels():
    return Kernels(GPU, (KERNELS / "delicate.cu").read_text())


def reads_a_whole_tile(fixed, shared=2**14):
    kernels().set_attribute("reads_a_whole_tile", "MAX_DYNAMIC_SHARED_SIZE_BYTES", shared)

    def attention(q, k, v):
        out = torch.empty_like(q)
        kernels()("reads_a_whole_tile", q.shape[1], 32, v, out, shared // 4, int(fixed), shared=shared)
        return out

    return attention


def overwrites_the_row_sum(fixed):
    def attention(q, k, v):
        out = torch.empty_like(q)
        kernels()("overwrites_the_row_sum", q.shape[1], 64, v, out, int(fixed))
        return out

    return attention


def all_shared_memory():
    return kernels().device_attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")


def test_every_sm_is_dirtied():
    """With no launch in between, unlike a checked call, in which the output is poisoned."""
    sms = kernels().device_attribute("MULTIPROCESSOR_COUNT")
    v = torch.ones(1, sms, 1, 32, device=GPU)
    clears, reads = (reads_a_whole_tile(fixed, all_shared_memory()) for fixed in (True, False))
    built = interference.Interference(GPU)
    clears(v, v, v)
    before = reads(v, v, v)
    built.dirty_shared_memory()
    after = reads(v, v, v)
    assert (int(before.isnan().sum()), int(after.isnan().sum())) == (0, v.numel())


@pytest.mark.parametrize("size", ["small", "all"])
def test_a_read_of_unwritten_shared_memory_shows(size):
    shared = all_shared_memory() if size == "all" else 2**14
    right = check(reads_a_whole_tile(True, shared), CASE, "cuda")
    assert (right.status, right.undisturbed) == ("pass", ""), right.diagnosis
    # Another process on the GPU may clean it in time, in some calls.
    results = [check(reads_a_whole_tile(False, shared), CASE, "cuda") for _ in range(10)]
    assert any("NaN or infinity" in result.diagnosis for result in results)


def test_a_race_that_needs_a_delayed_warp_shows_under_load():
    racy = overwrites_the_row_sum(fixed=False)
    quiet = check(racy, CASE, "cuda")
    assert quiet.status == "pass", quiet.diagnosis
    loaded = check(racy, f"{CASE}-rep41", "cuda")
    assert loaded.cause == "race"
    assert "only under load from another stream, in the last 20" in loaded.diagnosis


def test_right_kernels_pass_under_load():
    """The second needs a whole SM, and so has to wait for the load to leave one."""
    for right in (overwrites_the_row_sum(fixed=True), reads_a_whole_tile(True, all_shared_memory())):
        result = check(right, f"{CASE}-rep41", "cuda")
        assert result.status == "pass", result.diagnosis


def test_a_load_ends_by_itself_within_milliseconds():
    load = interference.Interference(GPU).loader()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for seed in range(100):
        with load(seed):
            pass
    torch.cuda.synchronize()
    assert 0.5e-3 < (time.perf_counter() - start) / 100 < 10e-3


@pytest.mark.hopper
def test_the_emulation_takes_neither_for_a_kernel_under_test():
    """A script under `difftest exec` may check a kernel within a session."""
    session = Session(EMULATED, "sm_100a")
    with session.active():
        built = interference.Interference(GPU)
        with built.loader()(1):
            built.dirty_shared_memory()
    assert (session.launches, session.native, session.fault) == (0, [], None)
