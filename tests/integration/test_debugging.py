"""A user gets a case into Python, sees what a kernel prints, and stops it in a debugger."""

import subprocess
import sys
from pathlib import Path

import faults
import pytest
import torch
from difftest.impls.eager import fp32
from safetensors.torch import load_file
from support import LATER, LUCKY, environment, results, run
from tiled import kernel

import difftest
from difftest.cli import main
from difftest.results.failures import Code

KERNEL = """
import ctypes

def attention(q, k, v, *, scale):
    print("from Python")
    ctypes.CDLL(None).printf(b"from C\\n")
    {}
    return ((q.float() @ k.float().mT * scale).softmax(-1) @ v.float()).to(q.dtype)
"""
FEATURES = [
    "causal-sinks-cap5",
    "len_holes-packed",
    "len_ragged-page16-spare_nan",
    "mask_bias",
    "topk8",
    "padded",
]


@pytest.mark.parametrize("dtype", ["bf16", "fp8"])
@pytest.mark.parametrize("feature", FEATURES)
def test_inputs_can_be_given_to_a_kernel_and_compared_with_the_reference(dtype, feature):
    x = difftest.make_inputs(f"{dtype}-b3-h4-hkv2-sq9-sk40-d16-{feature}", device="cpu")
    off = {"top_left": False, "window": None, "sinks": None, "softcap": None}
    given = {name: value for name, value in x.keywords.items() if not name.startswith("max_seqlen")}
    out, lse = fp32(x.q, x.k, x.v, **off | given)
    reference = difftest.compute_reference(x)
    assert (reference.out.shape, reference.bound.shape) == (out.shape, out.shape)
    assert ((out - reference.out).abs() <= reference.bound).all()
    assert not ((out * 1.5 - reference.out).abs() <= reference.bound).all()
    torch.testing.assert_close(lse.double(), reference.lse, atol=1e-4, rtol=1e-5)
    assert reference.row_max.shape == lse.shape
    assert (reference.row_max <= reference.lse).all()


def test_the_reference_follows_an_edit_to_the_inputs():
    x = difftest.make_inputs("bf16-sq4-sk8-d16", device="cpu")
    x.k[0, 0, 3] = 0
    x.scale = 0.5
    logits = x.q.double() @ x.k.double().mT * 0.5
    torch.testing.assert_close(difftest.compute_reference(x).row_max, logits.amax(-1))


def test_a_result_prints_its_diagnosis_and_shows_its_map():
    case = "bf16-sq128-sk256-d64"
    assert difftest.check_case(kernel(), case, device="cpu").status == "pass"
    result = difftest.check_case(faults.o_not_rescaled, difftest.Case.parse(case), device="cpu")
    assert (result.status, result.code) == ("fail", Code.BEYOND_BOUND)
    assert "O is not rescaled" in str(result)
    assert result._repr_html_().count("<rect") == sum(map(len, result.error_map["grid"]))


@pytest.mark.parametrize(
    ("function", "status", "words"),
    [
        (lambda q, k, v: (q, q, q), "fail", "a tuple of 3 values, and should return `out` or `(out, lse)`"),
        (lambda q, k, v: int("<b>"), "error", "ValueError"),
        (
            difftest.implementation(head_dims=[64])(lambda q, k, v: q),
            "unsupported",
            "does not take head dim 16",
        ),
    ],
)
def test_check_case_gives_the_status_that_a_sweep_would(function, status, words):
    result = difftest.check_case(function, LUCKY, device="cpu")
    assert (result.status, words in str(result), "<b>" in result._repr_html_()) == (status, True, False)


def test_the_version_is_printed(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out.startswith("difftest 0.")


def debug(typed, line, *words):
    Path("k.py").write_text(KERNEL.format(line))
    command = [
        sys.executable,
        "-m",
        "difftest",
        "run",
        "-s",
        "--impl=k.py:attention",
        "--device=cpu",
        "--out=out",
    ]
    return subprocess.run(
        [*command, *words],
        input=typed,
        capture_output=True,
        text=True,
        env=environment(),
        timeout=300,
        check=False,
    )


def test_with_s_prints_show_and_a_breakpoint_stops_the_clock(project):
    typed = "p tuple(k.shape)\n!import time; time.sleep(2.5)\nc\n"
    done = debug(typed, "breakpoint()", "--case", f"{LUCKY}-rep1", "--timeout=2")
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(text in done.stdout for text in ("from Python", "from C", "(1, 1, 12, 16)"))


def test_quitting_the_debugger_interrupts_the_run(project):
    done = debug("q\n", "breakpoint()", "--case", LUCKY, "--case", LATER)
    assert (done.returncode, "KeyboardInterrupt" in done.stdout + done.stderr) == (2, False)


def test_without_s_a_breakpoint_says_what_it_needs(project):
    Path("k.py").write_text(KERNEL.format("breakpoint()"))
    assert "from Python" not in run("--case", LUCKY, "--impl=k.py:attention").stdout
    assert "difftest run -s" in results()[LUCKY, "attention"]["diagnosis"]


def test_the_tensors_of_a_wrong_result_are_saved_in_the_kernels_layout(project):
    Path("k.py").write_text(
        "import difftest\nfrom difftest.impls.eager import fp32\n"
        "@difftest.implementation(layout='bshd')\n"
        "def attention(q, k, v, *, scale, causal, cu_seqlens_q, cu_seqlens_k):\n"
        "    off = dict(top_left=False, window=None, sinks=None, softcap=None)\n"
        "    out, _ = fp32(*(x.transpose(0, 1) for x in (q, k, v)), scale=scale, causal=False, **off,\n"
        "                  cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)\n"
        "    return out.transpose(0, 1)\n"
    )
    right, wrong = (f"bf16-b3-h2-sq9-sk40-d16{x}-len_ragged-packed" for x in ("", "-causal"))
    done = run("--case", right, "--case", wrong, "--impl=k.py:attention", "--save-tensors")
    assert (done.returncode, "tensors: out/tensors" in done.stdout) == (1, True)
    assert not results()[right, "attention"].get("tensors")
    saved, x = load_file(results()[wrong, "attention"]["tensors"]), difftest.make_inputs(wrong, device="cpu")
    assert torch.equal(saved["q"], x.q.transpose(0, 1))
    torch.testing.assert_close(saved["reference"], difftest.compute_reference(x).out.transpose(0, 1))
    assert ((saved["out"] - saved["reference"]).abs() > 10 * saved["bound"]).any()
