"""FmhaKernel on a GPU: natively on Blackwell, and emulated on Hopper. The suites check far more shapes."""

from pathlib import Path

import pytest
import torch
from cutlass import Float32, cute
from cutlass import torch as cute_torch
from difftest.impls.fmha import FmhaKernel, attention, entries, tmem
from difftest.impls.fmha.blackwell import Blackwell
from support import copy_fmha_as_dsv4, difftest, results, run, statuses

from difftest import Case, assert_attention_close
from difftest.toolchain.modes import choose_mode
from difftest.toolchain.session import Session

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def session(monkeypatch):
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("needs Hopper or Blackwell")
    monkeypatch.setattr(entries, "_compiled", {})
    torch.manual_seed(0)
    with Session(choose_mode("sm_100a", torch.cuda.get_device_capability()), "sm_100a").active():
        yield


def noise(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def view(x):
    return cute_torch.from_dlpack(x).mark_layout_dynamic(leading_dim=cute_torch.get_leading_dim(x))


@pytest.mark.parametrize("head_dim", [64, 256])
def test_o_survives_a_load_modify_and_store_in_tmem(monkeypatch, head_dim):
    inputs = [(noise(1, 1, 128, head_dim), *noise(2, 1, keys, head_dim)) for keys in (128, 256)]
    plain = [attention(*qkv, normalize=False)[0] for qkv in inputs]
    store = Blackwell._store

    def scale_then_store(self, atom, o, place, base, *rest):
        factor = Float32(1 << cute.arch.thread_idx()[0] % 5)
        tmem.scale(base + self.config.o_column, self.config.pv_n_tile, factor)
        tmem.publish()
        store(self, atom, o, place, base, *rest)

    monkeypatch.setattr(Blackwell, "_store", scale_then_store)
    entries._compiled.clear()
    factors = 2 ** (torch.arange(128, device="cuda")[:, None] % 5)
    for qkv, before in zip(inputs, plain, strict=True):
        assert_attention_close(before, qkv[0], qkv[1][:, None], qkv[2][:, None], normalized=False)
        assert torch.equal(attention(*qkv, normalize=False)[0], before * factors)


def test_lengths_masks_and_packing_share_one_compile():
    for tokens, keys, options in [(1, 1, {}), (70, 300, {"causal": True}), (200, 90, {"window": (9, 3)})]:
        for q in (noise(2, 6, tokens, 64), noise(2, tokens, 6, 64).transpose(1, 2)):
            (k, v), sinks = noise(2, 2, 1, keys, 64), torch.randn(6, device="cuda")
            out, lse = attention(q, k, v, sinks=sinks, **options)
            assert_attention_close(out, q, k, v, lse=lse, sinks=sinks, **options)
    assert len(entries._compiled) == 1


def test_the_compiled_form_takes_any_length_and_packed_heads():
    kernel, compiled = FmhaKernel(128, 128, num_query_heads=4, causal=True), None
    for tokens, keys in [(32, 128), (45, 1000)]:
        q, (k, v), sinks = noise(2, 4, tokens, 128), noise(2, 2, 1, keys, 128), torch.randn(4, device="cuda")
        out, lse = torch.empty_like(q), torch.empty(2, 4, tokens, 1, device="cuda")
        *matrices, lse_view = (view(x.flatten(1, 2).permute(1, 2, 0)) for x in (q, k, v, out, lse))
        arguments = (*matrices, cute_torch.current_stream(), lse_view, view(sinks))
        compiled = compiled or cute.compile(kernel, *arguments)
        compiled(*arguments)
        assert_attention_close(out, q, k, v, lse=lse[..., 0], causal=True, sinks=sinks, normalized=False)


def test_the_compiled_form_refuses_a_stride_that_tma_would_truncate():
    q, k, out = noise(128, 68, 1)[:, :64], noise(128, 64, 1), torch.zeros_like(noise(128, 64, 1))
    with pytest.raises(Exception, match=r"(?i)invalid"):
        FmhaKernel(64)(*map(view, (q, k, k, out)))
    assert not out.any()


def test_without_the_rescale_one_tile_passes_and_two_fail(project):
    package = copy_fmha_as_dsv4(
        project, "tmem.scale(base + config.o_column, config.pv_n_tile, factor)", "pass"
    )
    Path("s.toml").write_text('[[sweep]]\nkv_tiles = [1, 2, 4]\npattern = ["randn", "rising"]')
    assert run("s.toml", "--impl=dsv4", "--impl=dsv4+direct", "-n", 0, device="cuda").returncode == 1
    assert len(results()) == 12
    for (case, name), result in results().items():
        # Normalised output has a lazy rescale, which noise never sets off.
        rescales = Case.parse(case).kv_tiles > 1 and (name == "dsv4" or "rising" in case)
        assert result["status"] == ("fail" if rescales else "pass")
        assert result.get("cause") == (None if result["status"] == "pass" else "o_not_rescaled")
        assert str(package) in result["backend"]


@pytest.mark.parametrize(("base", "status"), [('"e"', "pass"), ("2", "fail")])
def test_a_table_widens_what_dsv4_claims(project, base, status):
    copy_fmha_as_dsv4(project)
    Path("pyproject.toml").write_text(
        f'[tool.difftest.dsv4]\nhead_dims = 512\nany_length = true\nlse_base = {base}\ndtypes = "fp16"\n'
        'features = ["scale", "causal", "window", "sinks"]'
    )
    cases = ["fp16-b2-h2-hkv1-sq70-sk300-d512-scale0.1-causal-win127_0-sinks", "fp16-h64-hkv1-sq1-sk129-d512"]
    run(*(f"--case={case}" for case in cases), "--impl=dsv4", "--impl=dsv4+direct", "-n", 0, device="cuda")
    assert list(statuses().values()) == [status] * 4


def test_exec_supplies_the_kernel_and_says_so(project):
    Path("script.py").write_text(
        "import torch\nfrom dsv4.kernels.attention.fmha import FmhaKernel\n"
        "q, k, o = torch.ones(3, 1, 1, 9, 64, dtype=torch.bfloat16, device='cuda')\n"
        "FmhaKernel(64, 9)(q, k[0], k[0], o)\nassert (o == 9).all()"
    )
    done = difftest("exec", "script.py")
    assert (done.returncode, "difftest's own FmhaKernel stands in" in done.stderr) == (0, True), done.stderr
