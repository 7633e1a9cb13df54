"""A GPU that torch cannot use must not give a green run on the CPU."""

import os
import shutil
import subprocess

import pytest
import torch
from support import LUCKY, difftest

from difftest.runner.gpus import why_unusable

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="this machine's GPU works")
TOO_OLD = "CUDA initialization: The NVIDIA driver on your system is too old (found version 11040)"


@pytest.fixture
def nvidia_smi(project, monkeypatch):
    def install(output):
        (project / "nvidia-smi").write_text(f"#!/bin/sh\necho '{output}'")
        (project / "nvidia-smi").chmod(0o755)

    monkeypatch.setenv("PATH", f"{project}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return install


def test_it_is_a_usage_error_unless_the_cpu_is_asked_for(nvidia_smi):
    nvidia_smi("GPU 0: NVIDIA B200 (UUID: GPU-0)")
    done = difftest("run", "--case", LUCKY, "--impl=fp32")
    assert done.returncode == 4
    assert "has a GPU that torch" in done.stderr
    assert "--device cpu" in done.stderr
    assert difftest("run", "--case", LUCKY, "--impl=fp32", "--device=cpu").returncode == 0


def test_the_cause_is_named(nvidia_smi, monkeypatch):
    nvidia_smi("No devices were found")
    assert why_unusable("13.0", []) is None
    assert why_unusable("13.0", [f"{TOO_OLD}. (Triggered internally at x.cpp)"]) == TOO_OLD
    nvidia_smi("Failed to initialize NVML: Driver/library version mismatch")
    assert "version mismatch" in why_unusable("13.0", [])
    nvidia_smi("GPU 0: NVIDIA B200")
    assert why_unusable(None, []) == "it is a build without CUDA"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    assert "CUDA_VISIBLE_DEVICES=7" in why_unusable("13.0", [])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert why_unusable("13.0", []) is None


@pytest.mark.parametrize(("status", "cause"), [(803, "CUDA error 803"), (34, None), (100, None)])
def test_a_driver_that_fails_to_start_counts_but_a_stub_does_not(
    nvidia_smi, monkeypatch, project, status, cause
):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    source = f'extern "C" int cuInit(int) {{ return {status}; }}'
    subprocess.run(["g++", "-shared", "-xc++", "-", "-olibcuda.so.1"], input=source.encode(), check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{project}:{os.environ.get('LD_LIBRARY_PATH', '')}")
    why = why_unusable("13.0", [])
    assert why is None if cause is None else cause in why
