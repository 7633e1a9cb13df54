"""What the adapters of FlashMLA, FlashInfer and dsv4's production.py take, and say when they cannot run."""

import sys
from pathlib import Path

import pytest
import torch
from difftest.impls import dsv4_package, dsv4_production, flashinfer, flashmla
from support import difftest

from difftest import Case, Unavailable
from difftest.adapter.declaration import declaration_of
from difftest.adapter.support import Support
from difftest.inputs.format_check import check_format

MLA = "bf16-b2-h128-hkv1-sq2-sk300-d576-dv512-vink"
V4 = "bf16-b2-h128-hkv1-sq2-sk300-d512-kisv"
GQA = "bf16-b2-h8-hkv2-sk300-d128-page16"


def is_answer(reason, expected):
    return reason is None if expected is None else expected in (reason or "")


@pytest.mark.parametrize(
    ("case", "on_hopper", "on_blackwell"),
    [
        (f"{MLA}-causal-page64-len_ragged-replay_graph", None, "only on Hopper"),
        (f"{MLA}-page16", "pages of 64", "only on Hopper"),
        (f"{V4}-page64", "head dim 576", "only on Hopper"),  # FlashMLA would exit the process.
        (f"{MLA}-page64-sinks", "only with top-k", "only on Hopper"),
        (f"{V4}-sinks-kv_v4-page256-topk128-tlen_seq-xtopk512-xpage2", None, None),
        (f"{V4}-kv_v4-page64-topk64-xtopk96", "multiple of 64", "multiple of 64"),
        (f"{V4}-kv_v4-page64-topk64-tlen", "each sequence", "each sequence"),
        (f"{V4}-kv_v4-page64-topk64-oor", "only -1", "only -1"),
        (f"{V4}-kv_v4-page64-topk64-mixed", None, "batch stride"),
        (f"{MLA}-kv_v32-page64-topk64-tlen_seq", "V3.2", None),
        (f"{V4}-causal-packed-len_ragged-topk128-tlen-oor", None, None),
        (f"{V4}-topk64", "multiple of 128", None),
        (f"{V4}-topk1344", "multiple of 128", "multiple of 128"),
        (f"{MLA}-topk64", "multiple of 128", "multiple of 128"),
        (f"{V4}-page64-topk128-xtopk128", "second pool", "second pool"),
        (f"{V4}-topk128".replace("h128", "h32"), "64 or 128 heads", "64 or 128 heads"),
    ],
)
def test_flashmla_has_the_limits_of_each_architecture(monkeypatch, case, on_hopper, on_blackwell):
    for major, expected in ((9, on_hopper), (10, on_blackwell)):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda major=major: (major, 0))
        assert is_answer(Support(flashmla.flashmla).declines(Case.parse(case)), expected)


@pytest.mark.parametrize(
    ("case", "options", "expected"),
    [
        (f"{GQA}-sq5-causal-win9_0-cap5-packed-kv_fp8_token-replay_graph", {}, None),
        (f"{MLA}-causal-page1", {"fa3": True}, None),
        (f"{MLA}-page16-cap5", {}, "takes MLA with"),
        (MLA, {}, "only a paged cache"),
        (f"{GQA}-sq5-win9_2", {}, "only on the left"),
        (f"{GQA}-sq5-win9_4", {}, None),
        (f"{GQA}-sq1-kv_fp8_head", {}, "one KV head"),
        (f"{GQA}-sq1-kv_fp8_token", {"fa3": True}, "only in its fa2"),
        (f"{GQA}-sq1-padded", {}, "same strides"),
        (f"{GQA}-sq1-padded", {"tensor_cores": True}, None),
        (f"{GQA}-sq5-padded", {"fa3": True}, "same strides"),
        (f"{GQA}-sq1".replace("h8", "h10"), {}, "+tensor_cores"),
    ],
)
def test_flashinfer_has_the_limits_of_each_backend(case, options, expected):
    assert is_answer(Support(flashinfer.variant(**options)).declines(Case.parse(case)), expected)


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (f"{V4}-sinks", None),
        (f"{V4}-sinks-kv_own", None),
        (f"{V4}-causal", "`causal`"),
        (f"{V4}-kv_own".replace("sq2", "sq129"), "up to 128 queries"),
        (f"{V4}-kv_own".replace("d512", "d256"), "head dim 256"),
    ],
)
def test_dsv4s_production_entry_points_have_their_limits(case, expected):
    assert is_answer(Support(dsv4_production.dsv4).declines(Case.parse(case)), expected)


def test_dsv4s_cache_format_unpacks_what_it_packs():
    format = dsv4_production.MixedFP8()
    check_format(format, torch.bfloat16, torch.device("cpu"))
    data, scales, rope = format.pack(torch.zeros(1, 3, 1, 512, dtype=torch.bfloat16))
    assert (data.shape[-1], rope.shape[-1], scales.min()) == (448, 64, torch.tensor(1e-8))


@pytest.mark.parametrize(
    ("adapter", "module", "remedy"),
    [
        (flashmla.flashmla, "flash_mla", "FlashMLA"),
        (flashinfer.flashinfer, "flashinfer", "flashinfer-python"),
    ],
)
def test_a_missing_library_comes_with_its_remedy(monkeypatch, adapter, module, remedy):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(Unavailable, match=f"{module} fails to import.*{remedy}"):
        declaration_of(adapter).probe("cuda")


def test_dsv4_turns_to_production_only_in_a_package_with_no_fmha(project):
    (folder := Path("dsv4/kernels/attention")).mkdir(parents=True)
    (folder / "production.py").touch()
    assert dsv4_package.has_only_production()
    assert "dsv4_attention" in difftest("impls", "--impl=dsv4", "--device=cpu").stdout
    (folder / "fmha.py").touch()
    assert not dsv4_package.has_only_production()
