"""FmhaKernel's sm_90a path and split keys, on a Hopper GPU. The suites check far more shapes."""

import itertools
from pathlib import Path

import pytest
import torch
from cutlass import cute
from cutlass import torch as cute_torch
from difftest.impls.fmha import FmhaKernel, attention, entries
from difftest.impls.fmha.config import HEAD_DIMS
from support import copy_fmha_as_dsv4, python
from test_fmha_gpu import noise, view

from difftest import assert_attention_close
from difftest.toolchain.modes import choose_mode
from difftest.toolchain.session import Session

pytestmark = pytest.mark.hopper


@pytest.fixture(autouse=True)
def arch(request, monkeypatch):
    arch = getattr(request, "param", "sm_90a")
    monkeypatch.setattr(entries, "_compiled", {})
    torch.manual_seed(0)
    with Session(choose_mode(arch, (9, 0)), arch).active():
        yield arch


@pytest.mark.parametrize(("head_dim", "head_dim_v"), list(itertools.product(HEAD_DIMS, HEAD_DIMS)))
def test_one_compile_takes_any_length_mask_and_number_of_shares(head_dim, head_dim_v):
    shapes = [(1, 1, {}), (128, 512, {}), (70, 300, {"causal": True}), (200, 90, {"window": (9, 3)})]
    # The last has several shares for each CTA.
    for tokens, keys, options in [*shapes, (128, 256, {"scale": -0.1}), (8000, 400, {})]:
        q, k, v = noise(2, 6, tokens, head_dim), noise(2, 1, keys, head_dim), noise(2, 1, keys, head_dim_v)
        sinks = torch.randn(6, device="cuda")
        out, lse = attention(q, k, v, sinks=sinks, arch="sm_90a", **options)
        assert_attention_close(out, q, k, v, lse=lse, sinks=sinks, **options)
    assert len(entries._compiled) == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("head_dim", [64, 128])
def test_a_late_key_of_any_weight_ends_the_lazy_steps(head_dim, dtype):
    """Each head gives that key another logit, from unnoticed to beyond what float32 can exponentiate."""
    heights = torch.tensor([2, 5, 7, 9, 12, 20, 100, 5000], device="cuda")
    q, (k, v) = noise(1, 8, 64, head_dim).to(dtype), noise(2, 1, 1, 4096, head_dim).to(dtype)
    q[..., 0], k[..., 0] = heights[:, None], 0
    k[..., 3000, :], k[..., 3000, 0] = 0, head_dim**0.5
    for normalize, count in itertools.product((True, False), (1, 2)):
        out, lse = attention(q, k, v, normalize=normalize, num_splits=count, arch="sm_90a")
        assert_attention_close(out, q, k, v, lse=lse, normalized=normalize)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"], indirect=True)
@pytest.mark.parametrize("head_dim", [64, 512])
def test_splits_combine_even_if_some_are_empty(arch, head_dim):
    q, (k, v), sinks = noise(2, 8, 3, head_dim), noise(2, 2, 1, 2100, head_dim), torch.randn(8, device="cuda")
    for count, options in [(2, {}), (0, {}), (40, {"sinks": sinks}), (5, {"window": (200, 0)})]:
        for normalize in (True, False):
            out, lse = attention(q, k, v, num_splits=count, normalize=normalize, arch=arch, **options)
            assert_attention_close(out, q, k, v, lse=lse, normalized=normalize, **options)


def test_splits_run_on_a_stream_that_is_not_the_current_one():
    q, (k, v), stream = noise(1, 8, 1, 64), noise(2, 1, 1, 4096, 64), torch.cuda.Stream()
    out = torch.empty_like(q)
    torch.cuda.synchronize()
    FmhaKernel(64, normalize=True, num_splits=4, arch="sm_90a")(q, k, v, out, stream)
    stream.synchronize()
    assert_attention_close(out, q, k, v)


def test_the_compiled_form_runs_natively():
    q, (k, v) = noise(2, 4, 45, 128), noise(2, 2, 1, 1000, 128)
    out = torch.empty_like(q)
    arguments = (
        *(view(x.flatten(1, 2).permute(1, 2, 0)) for x in (q, k, v, out)),
        cute_torch.current_stream(),
    )
    cute.compile(FmhaKernel(128, num_query_heads=4, causal=True, arch="sm_90a"), *arguments)(*arguments)
    assert_attention_close(out, q, k, v, causal=True, normalized=False)


def test_a_stage_that_is_never_released_traps(project):
    hopper = copy_fmha_as_dsv4(project) / "hopper.py"
    hopper.write_text(hopper.read_text().replace("shared.kv_ring.release(release)", "pass"))
    Path("script.py").write_text(
        "import torch\nfrom dsv4.kernels.attention.fmha import attention\n"
        "attention(*torch.ones(3, 1, 1, 9, 64, dtype=torch.bfloat16, device='cuda'), arch='sm_90a')\n"
        "torch.cuda.synchronize()"
    )
    assert "CUDA error" in python("script.py").stderr
