"""What the suites cannot ask of FmhaKernel's MLA kernels. On Hopper, the Blackwell one is emulated."""

import pytest
import torch
from difftest.impls.fmha import FmhaKernel, attention, entries
from test_fmha_gpu import noise

from difftest import assert_attention_close
from difftest.inputs.named_formats import V4
from difftest.toolchain.modes import NATIVE, choose_mode
from difftest.toolchain.session import Session

pytestmark = pytest.mark.gpu
OUTSIDE = [-(2**31), -7, 2**31 - 1]


@pytest.fixture(params=["sm_90a", "sm_100a"])
def arch(request, monkeypatch):
    capability = torch.cuda.get_device_capability()
    if capability[0] not in {"sm_90a": (9,), "sm_100a": (9, 10)}[request.param]:
        pytest.skip(f"cannot run {request.param}")
    monkeypatch.setattr(entries, "_compiled", {})
    torch.manual_seed(0)
    with Session(choose_mode(request.param, capability), request.param).active():
        yield request.param


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def some_slots(tokens, count, keys):
    return torch.rand(2, tokens, keys, device="cuda").topk(count).indices.int()


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("count", [1, 3])
def test_an_index_outside_the_cache_is_an_unused_slot(arch, fp8, count):
    q, k = noise(2, 70, 2, 512), V4().pack(noise(5, 61, 1, 512)) if fp8 else noise(5, 1, 61, 512)
    unused, stray = (indices := some_slots(2, 200, 305)).clone(), indices.clone()
    unused[..., 3:200:50], stray[..., 3:200:50] = -1, ints([*OUTSIDE, 305])
    options = {"extra_k": k, "num_splits": count, "arch": arch}
    expected = attention(q, k, k, indices=unused, extra_indices=unused[..., :0], **options)
    lengths = {"topk_length": ints([2**31 - 1, 201]), "extra_topk_length": ints([0, -5])}
    found = attention(q, k, k, indices=stray, extra_indices=stray, **lengths, **options)
    assert all(map(torch.equal, found, expected))
    assert found[0].isfinite().all()
    assert found[0].any(-1).all()


def test_a_page_outside_the_cache_holds_unused_slots(arch):
    q, k = noise(1, 16, 1, 576), noise(3, 1, 48, 576)
    table = ints([[2, *OUTSIDE, 3, 0]])
    out, lse = attention(q, k, k[..., :512], page_table=table, seqlens_k=ints([1000]), arch=arch)
    keys = torch.cat([k[2], k[0]], 1)[None]
    assert_attention_close(out, q, keys, keys[..., :512], lse=lse)


@pytest.mark.parametrize("arch", ["sm_90a"], indirect=True)
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("page_size", [16, 64, 150])  # At 150, multicast and gathered tiles alternate.
def test_paired_ctas_give_the_bits_of_single_ones(arch, page_size, count):
    q, k = noise(40, 512, 3, 576), noise(50, 2, page_size, 576)
    table = torch.randint(-1, 51, (40, 9), device="cuda").int()
    lengths = torch.randint(9 * page_size, (40,), device="cuda").int()
    for masks in ({}, {"causal": True}, {"window": (200, 1)}):
        options = {"page_table": table, "seqlens_k": lengths, "num_splits": count, "arch": arch, **masks}
        paired = attention(q, k, k[..., :512], **options)
        for first in range(0, 256, 64):
            heads = [*range(first, first + 64), *range(256 + first, 320 + first)]
            single = attention(q[:, heads], k, k[..., :512], **options)
            assert all(torch.equal(x[:, heads], y) for x, y in zip(paired, single, strict=True))


@pytest.mark.parametrize(("head_dim", "count"), [(64, 1), (512, 1), (512, 3)])
def test_a_sink_may_have_any_value(arch, head_dim, count):
    large = [1e4, 1.234567e12, 1e30, 3.3e38, torch.inf]
    sinks = torch.tensor([*large, *(-x for x in large)], device="cuda")
    q, k, options = noise(1, 10, 2, head_dim), noise(1, 1, 300, head_dim), {"num_splits": count, "arch": arch}
    (out, lse), (plain, plain_lse) = attention(q, k, k, sinks=sinks, **options), attention(q, k, k, **options)
    assert not out[:, :5].any()
    torch.testing.assert_close(lse[0, :5], sinks[:5, None].expand(5, 2))
    assert torch.equal(out[:, 5:], plain[:, 5:])
    assert torch.equal(lse[:, 5:], plain_lse[:, 5:])


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_torch_compile_keeps_the_bits_as_shapes_change(arch, mode):
    if Session.current.mode != NATIVE:
        pytest.skip("an emulated launch checks its hazards on the host")
    k, cache, kernel = V4().pack(noise(8, 64, 1, 512)), noise(2, 1, 700, 576), FmhaKernel(576, arch=arch)

    def step(q, wide_q, indices):
        dense = q.new_empty(q.shape)
        kernel(wide_q, cache, cache[..., :512], dense)
        out, lse = attention(q * 2, k, k, indices=indices, num_splits=0, arch=arch)
        return out + 1, lse, dense

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, mode=mode)
    for tokens in (2, 2, 2, 3, 5):
        given = noise(2, 64, tokens, 512), noise(2, 64, tokens, 576), some_slots(tokens, 256, 512)
        assert all(map(torch.equal, compiled(*given), step(*given)))
