"""Kernels from Triton, Gluon and nvcc, emulated on a Hopper GPU."""

import os
import re
import shutil

import pytest
from support import KERNELS, difftest, impl, results, run

pytestmark = pytest.mark.hopper
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
DECODE = "bf16-h64-hkv1-sq1-sk130-d512-sinks-kisv-kv_own"


def test_one_triton_function_runs_emulated_and_natively_in_one_process(project):
    cases = [f"bf16-sq128-sk{keys}-d64" for keys in (128, 384)]
    kernels = [impl(name, "in_triton") for name in ("blackwell", "native")]
    done = run(*(f"--case={case}" for case in cases), *kernels, device="cuda")
    assert "PASSED: 4 results checked (2 emulated)" in done.stdout, done.stdout


@pytest.mark.parametrize(
    ("fault", "words"),
    [("assumed_base", "assumes an allocation at column 0"), ("no_proxy_fence", "missing fence.proxy.async")],
)
def test_a_fault_planted_in_tritons_ptx_is_named_with_its_source_line(project, monkeypatch, fault, words):
    monkeypatch.setenv("PTX_FAULT", fault)
    run("--case", case := "bf16-sq128-sk384-d64", impl("triton", "ptx_faults"), device="cuda")
    (result,) = results().values()
    assert result["case"] == case
    assert re.search(rf"{words}[\s\S]*in_triton\.py:\d+[\s\S]*its numbers are right", result["diagnosis"])


def test_a_gluon_kernel_is_emulated(project):
    done = run("--case=bf16-sq1-sk1-d128", impl("one_key_in_gluon", "in_triton"), device="cuda")
    assert "PASSED: 1 result checked (1 emulated)" in done.stdout, done.stdout


def dsv4(**variables):
    path = f"{KERNELS}/careless:{os.environ.get('PYTHONPATH', '')}"
    difftest("run", "--case", DECODE, "--impl=dsv4", "--out=out", PYTHONPATH=path, **variables)
    result = results()[DECODE, "dsv4"]
    print(result.get("diagnosis"))
    return result


def hazards(result):
    return {x["data"]["hazard"] for x in result["failures"] + result["warnings"] if x["code"] == "protocol"}


@needs_nvcc
def test_a_careful_kernel_in_cuda_passes(project):
    result = dsv4(DSV4_FLAGS="-DCAREFUL -cudart=shared")
    assert (result["status"], result["mode"], result.get("warnings")) == ("pass", "emulated", None)


@needs_nvcc
@pytest.mark.parametrize("wrong", [False, True])
def test_a_careless_kernel_has_its_hazards_named_and_its_numbers_judged(project, wrong):
    result = dsv4(DSV4_FLAGS="-DWRONG" * wrong)
    assert hazards(result) == {"no_proxy_fence", "uncommitted", "first_warps_lanes"}
    assert (result["failed_checks"] == ["contract"]) != wrong
    assert re.search(r"at attention\.cu:\d+ from attention\.cu:\d+", result["diagnosis"])
    assert ("RoPE" if wrong else "its numbers are right") in result["diagnosis"]


@needs_nvcc
def test_a_build_with_no_ptx_is_never_a_pass(project):
    result = dsv4(DSV4_CODE="-gencode=arch=compute_100a,code=sm_100a")
    assert result["status"] == "error"
    assert "-gencode arch=compute_100a,code=compute_100a" in result["diagnosis"]


def test_a_fallback_to_sdpa_is_never_a_pass(project):
    (project / "falls_back.py").write_text(
        "import torch, difftest\n@difftest.implementation(arch='sm_100a')\ndef attention(q, k, v):\n"
        "    assert torch.cuda.get_device_capability() == (10, 0)\n"
        "    return torch.nn.functional.scaled_dot_product_attention(q, k, v)"
    )
    run("--case", case := "bf16-sq128-sk128-d64", "--impl=falls_back.py:attention", device="cuda")
    assert "launched a kernel for Hopper" in results()[case, "attention"]["diagnosis"]
