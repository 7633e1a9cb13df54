"""Triton's kernels on a CPU, in its interpreter."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest
from support import impl, results, run, statuses

from difftest import Case, Unavailable, implementation
from difftest.adapter import interpreter
from difftest.adapter.function import Implementation
from difftest.errors import UsageError

needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
FP16, BF16 = "fp16-sq3-sk12-d16", "bf16-sq3-sk12-d16"


@pytest.fixture
def interpreting(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    if find_spec("triton"):
        try:
            interpreter.require_working()
        except Unavailable as reason:
            pytest.skip(str(reason))


def probe(**options):
    return Implementation(implementation(**options)(lambda q, k, v: v)).probe("cpu")


@needs_triton
def test_a_kernel_is_judged_in_fp16_skipped_in_bf16_and_labelled(project, interpreting):
    kernels = [impl(name, "triton_attention") for name in ("declared", "plain", "wrong")]
    done = run("--case", FP16, "--case", BF16, *kernels, "-n0")
    assert statuses() == {
        **{(BF16, name): "unsupported" for name in ("declared", "plain", "wrong")},
        **{(FP16, "declared"): "pass", (FP16, "plain"): "pass", (FP16, "wrong"): "fail"},
    }, done.stdout
    assert {result["backend"] for (case, _), result in results().items() if case == FP16} == {"interpreted"}
    versions = {
        each["name"]: each["version"] for each in json.loads(Path("out/run.json").read_text())["impls"]
    }
    assert versions == {"declared": "1.2+interpreted", "plain": "interpreted", "wrong": "interpreted"}


def test_without_the_variable_a_gpu_is_needed(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(Unavailable, match=r"needs an NVIDIA GPU.*or TRITON_INTERPRET=1"):
        probe(devices="cuda", interpretable=True)


def test_the_variable_does_nothing_for_other_kernels(interpreting):
    assert probe(probe=lambda device: "1.2") == "1.2"
    with pytest.raises(Unavailable, match="needs an NVIDIA GPU"):
        probe(devices="cuda")


def test_a_blackwell_kernel_is_never_interpreted(interpreting):
    with pytest.raises(Unavailable, match="unset TRITON_INTERPRET"):
        probe(arch="sm_100a")
    with pytest.raises(UsageError, match="built for no arch"):
        implementation(arch="sm_100a", interpretable=True)


@pytest.mark.parametrize(
    ("case", "reason"), [("fp8-sq3-sk12-d16", "only in fp16"), ("fp16-h8-sq999-sk999-d16", "too large")]
)
def test_what_the_interpreter_cannot_judge_is_skipped(case, reason):
    assert reason in interpreter.declines(Case.parse(case))


DECODE = ["b2-h4-hkv2-sq1-sk70-d64-cap5-len_ragged-page16", "h4-hkv1-sq1-sk70-d64-win20_0-page16-spare_nan"]
EXTEND = ["b3-h2-sq20-sk70-d64-causal-win9_0-sinks-len_ragged-packed-page16", *DECODE]
SERVING = {
    "vllm": EXTEND,
    "vllm-decode": DECODE,
    "vllm-prefill": ["b2-h2-sq40-sk40-d64-win9_5-sinks-packed"],
    "sglang-decode": DECODE,
    "sglang-extend": EXTEND,
}


@needs_triton
@pytest.mark.parametrize("name", SERVING)
def test_a_serving_library_is_called_by_its_own_convention(project, interpreting, name):
    if not find_spec(library := name.partition("-")[0]):
        pytest.skip(f"needs {library}")
    done = run(*(f"--case=fp16-{case}" for case in SERVING[name]), f"--impl={name}", "-n0")
    assert list(statuses().values()) == ["pass"] * len(SERVING[name]), done.stdout
