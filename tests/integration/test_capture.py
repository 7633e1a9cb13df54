"""Recording a model's attention calls, and replaying them."""

import itertools
from pathlib import Path

import pytest
import torch
from support import check, difftest, impl, statuses
from tiled import kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

from difftest import Case, assert_attention_close, capture, make_inputs
from difftest.errors import UsageError
from difftest.inputs.generate import generate
from difftest.spec.suite import load_suite

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def own_cache(project, monkeypatch):
    monkeypatch.setenv("DIFFTEST_CACHE", str(project / "cache"))
    torch.manual_seed(0)


def noise(rows=9, keys=14, dtype=torch.bfloat16):
    return torch.randn(2, 4, rows, 16).to(dtype), *torch.randn(2, 2, 2, keys, 16).to(dtype)


def captured():
    return load_suite("captures/suite.toml").cases


def test_a_replayed_case_is_the_call_that_was_made():
    bands = [None, *itertools.product((0, 3, 99), (0, 2, 99), (False, True), (False, True))]
    outputs = []
    with capture(limit=100):
        for band in bands:
            options = {"is_causal": True, "scale": 0.3}
            if band:
                left, right, top_left, additive = band
                ahead = torch.arange(14) - torch.arange(9)[:, None] - (0 if top_left else 5)
                seen = (ahead >= -left) & (ahead <= right)
                options = {"attn_mask": torch.where(seen, 0, -1e30).bfloat16() if additive else seen}
            outputs.append(sdpa(*noise(), enable_gqa=True, **options))
    for case, out in zip(captured(), outputs, strict=True):
        assert Case.parse(case.id) == case
        x = make_inputs(case, device=CPU)
        assert_attention_close(out, x.q, x.k, x.v, **x.keywords)


def test_any_other_mask_is_replayed_as_it_was():
    padding = torch.arange(14) < torch.tensor([14, 9])[: len(noise()[0]), None, None, None] - 2
    masks = [torch.randn(4, 9, 14).bfloat16(), torch.rand(9, 14) < 0.7, padding]
    with capture():
        outputs = [sdpa(*noise(), mask, enable_gqa=True) for mask in masks]
    assert [(case.mask, case.mask_dtype) for case in captured()] == [
        ("captured", x) for x in ("same", "bool", "bool")
    ]
    for case, out in zip(captured(), outputs, strict=True):
        problem = generate(case, CPU)
        assert_attention_close(out, problem.q, problem.k, problem.v, mask=problem.mask)


def test_another_kernel_records_itself_and_fp32_replays_in_each_dtype():
    (q, k, _), sinks = noise(dtype=torch.float32), torch.arange(4.0)
    with capture() as record:
        record(q, k, k, window=(4, 0), sinks=sinks)
        record(q, k, k, window=(4, 0), sinks=sinks)
    assert [case.dtype for case in captured()] == ["fp32", "bf16", "fp16"]
    problem = generate(captured()[0], CPU)
    assert (torch.equal(problem.q, q), torch.equal(problem.sinks, sinks), problem.k is problem.v) == (
        True,
    ) * 3
    assert check(kernel("lse"), captured()[1]).status == "pass"


def test_what_is_left_out_is_said_and_nothing_is_overwritten():
    with pytest.raises(RuntimeError, match="no attention call"), capture():
        torch.ones(1)
    with pytest.raises(RuntimeError, match="1 because mask must hold no NaN"), capture():
        sdpa(*noise(), torch.full((9, 14), torch.nan).bfloat16(), enable_gqa=True)
    with (  # noqa: PT031
        pytest.warns(UserWarning, match="2 because the limit"),
        capture(limit=1),
    ):
        for mask in (torch.rand(9, 14) < 0.5, None, None):
            sdpa(*noise(), mask, enable_gqa=True)
    with pytest.raises(FileExistsError), capture():
        pass
    assert len(captured()) == 1


def test_other_tensors_under_that_name_are_refused():
    with capture() as record:
        record(*noise())
    (case,), (file,) = captured(), Path("captures").glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-2] + b"xx")
    with pytest.raises(UsageError, match="other tensors"):
        generate(case, CPU)
    torch.save({"q": torch.ones(1)}, file)
    with pytest.raises(UsageError, match="damaged"):
        generate(case, CPU)
    file.unlink()
    done = difftest("run", "--case", case.id)
    assert (done.returncode, "was not found" in done.stderr) == (4, True)


def test_a_failure_that_needs_the_real_tensors_shrinks_to_a_script():
    q, k, v = noise(rows=20, keys=40)
    with capture() as record:
        record(q * 0 + 6, k / 4 + 6, v)  # Logits beyond the clamp, which noise does not reach.
    clamped = impl("logits_clamped", "faults")
    assert (
        difftest("run", "captures/suite.toml", clamped, "--impl=fp32", "--device=cpu", "--out=out").returncode
        == 1
    )
    assert sorted(statuses().values()) == ["fail", "pass"]
    done = difftest("shrink", "out", "--out=small")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "load_file" in Path("small/repro.py").read_text()
    assert "The script was run, and it fails." in done.stdout
