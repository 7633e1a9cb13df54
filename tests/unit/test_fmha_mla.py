"""FmhaKernel's MLA kernels and its caches, with no GPU."""

import array
import ctypes
import itertools

import pytest
import torch
from cutlass import cute
from difftest.impls import fmha_adapter, fmha_sm90_adapter
from difftest.impls.fmha import FmhaKernel, attention, entries, splits
from difftest.impls.fmha.mla.config import MlaConfig
from support import suite
from test_fmha_hopper import empty, session  # noqa: F401

from difftest.adapter.function import Implementation
from difftest.emulation.assemble import lowered_module

pytestmark = pytest.mark.usefixtures("session")
ARCHS = ["sm_90a", "sm_100a"]


def ints(*shape):
    return empty(*shape, dtype=torch.int32)


def v4(pages=4, size=64):
    return empty(pages, size, 1, 584, dtype=torch.uint8)


def sparse_decode(**changes):
    cache = v4()
    given = {"q": empty(2, 64, 3, 512), "k": cache, "v": cache, "indices": ints(2, 3, 128)}
    return given | {"topk_length": ints(2), "extra_k": v4(9, 2), "extra_indices": ints(2, 3, 500)} | changes


def dense_decode(**changes):
    cache = empty(9, 1, 61, 576)
    given = {"q": empty(2, 16, 3, 576), "k": cache, "v": cache[..., :512]}
    return given | {"page_table": ints(2, 4), "seqlens_k": ints(2)} | changes


@pytest.fixture
def launches(monkeypatch):
    """What would be launched. Nothing is compiled."""
    found = []
    monkeypatch.setattr(entries, "call", lambda *given: found.append(given))
    return found


@pytest.mark.parametrize("session", ARCHS, indirect=True)
@pytest.mark.parametrize("make", [sparse_decode, dense_decode])
def test_caches_compile_and_every_wait_is_bounded(session, make):  # noqa: F811
    out, lse = attention(**make(), num_splits=2, arch=session.arch)
    assert (out.shape[2:], lse.shape) == ((3, 512), out.shape[:3])
    (ptx,) = session.programs
    assert ("e4m3x2" in ptx) == (make is sparse_decode)
    assert ptx.count("mbarrier.try_wait") == 2 * ptx.count("trap;") > 0
    if session.arch == "sm_100a":
        assert lowered_module(ptx).cubin.startswith(b"\x7fELF")


@pytest.mark.parametrize("adapter", [fmha_adapter.fmha, fmha_sm90_adapter.fmha_sm90])
def test_no_case_of_dsv4_is_declined_but_for_a_kernels_own_format(adapter):
    declined = [case for case in suite("dsv4") if Implementation(adapter).declines(case)]
    assert {case.kv_format for case in declined} == {"own"}


@pytest.mark.parametrize("arch", ARCHS)
def test_decode_loads_k_once_only_if_it_is_v(launches, arch):
    q, both = empty(2, 128, 1, 512), empty(2, 2, 1, 900, 512)
    for v in (both[0], both[1], both[0].clone(), both[0, :, :, :1].expand_as(both[0])):
        attention(q, both[0], v, arch=arch)
    assert [getattr(variant.config, "v_in_k", False) for variant, *_ in launches] == [
        True,
        False,
        False,
        False,
    ]


def test_ctas_are_paired_only_where_neighbours_have_the_same_keys(launches):
    def paired(call, heads, tokens, arch="sm_90a", **options):
        given = call(q=empty(2, heads, tokens, call()["q"].shape[3]))
        attention(**given, **options, arch=arch)
        return launches[-1][0].config.paired

    assert all(paired(dense_decode, *shape, causal=True) for shape in [(128, 1), (128, 64), (256, 3)])
    assert not any(paired(dense_decode, *shape, causal=True) for shape in [(64, 2), (192, 2), (128, 65)])
    assert not paired(dense_decode, 128, 1, pack_heads=False)
    assert not paired(dense_decode, 128, 1, arch="sm_100a")
    assert not paired(sparse_decode, 128, 3)


def test_paired_ctas_compile_to_multicast(session):  # noqa: F811
    attention(**dense_decode(q=empty(2, 128, 3, 576)), arch="sm_90a")
    assert "multicast::cluster" in session.programs[0]


def test_every_configuration_fits_and_loads_each_slice_once():
    for head_dim, v_in_k in [(512, True), (576, True), *((size, False) for size in (64, 128, 256, 512))]:
        config = MlaConfig("sm_100a", head_dim, v_in_k, False, False, False, 132)
        assert config.shared_bytes <= 224 * 1024
        slices = sorted(itertools.chain.from_iterable(part.slices for part in config.parts))
        assert slices == list(range((head_dim + 512 * (not v_in_k)) // 64))


def test_splits_fill_an_idle_gpu_and_leave_a_full_one_alone():
    assert [splits.choose_by_tiles(ctas, 18, 132) for ctas in (16, 128, 256, 8192)] == [8, 1, 1, 1]
    assert [splits.choose_by_tiles(1, tiles, 132) for tiles in (-3, 0, 1)] == [1, 1, 1]


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("indices", lambda: sparse_decode(indices=empty(2, 3, 128, dtype=torch.int64))),
        ("indices", lambda: sparse_decode(indices=ints(2, 128))),
        ("indices", lambda: sparse_decode(indices=[1, 2])),
        (
            "indices",
            lambda: {"indices": ints(1, 8, 4)} | dict(zip("qkv", empty(3, 1, 1, 8, 128), strict=True)),
        ),
        ("topk_length", lambda: dense_decode(topk_length=ints(2))),
        ("extra_k", lambda: sparse_decode(extra_indices=None)),
        ("extra_k", lambda: sparse_decode(extra_k=empty(9, 1, 2, 512))),
        ("extra_k", lambda: sparse_decode(extra_k=v4(9, 61))),
        ("extra_indices", lambda: sparse_decode(extra_k=None)),
        ("causal", lambda: sparse_decode(causal=True)),
        ("window", lambda: sparse_decode(window=(127, 0))),
        ("page_table", lambda: sparse_decode(page_table=ints(2, 4), seqlens_k=ints(2))),
        ("page_table", lambda: dense_decode(seqlens_k=None)),
        ("page_table", lambda: dense_decode(v=empty(9, 1, 61, 512))),
        ("seqlens_k", lambda: dense_decode(seqlens_k=torch.empty(2, dtype=torch.int32, device="cpu"))),
        ("k", lambda: sparse_decode(q=empty(2, 64, 3, 512, dtype=torch.float16))),
        ("k", lambda: sparse_decode(**dict.fromkeys("kv", empty(4, 64, 1, 656, dtype=torch.uint8)))),
        ("k", lambda: sparse_decode(**dict.fromkeys("kv", v4()[:, ::2]))),
        ("k", lambda: sparse_decode(k=None)),
        ("k", lambda: sparse_decode(**dict.fromkeys("kv", v4().view(torch.float8_e4m3fn)))),
        ("k", lambda: dense_decode(q=empty(2, 64, 1, 576), **dict.fromkeys("kv", empty(9, 64, 1, 576)))),
        (r"topk_length has shape \(3,\),", lambda: sparse_decode(topk_length=ints(3))),
        ("scale", lambda: dense_decode(scale=1e39)),
        ("page_table", lambda: dense_decode(page_table=ints(2, 0))),
        ("scale", lambda: dense_decode(scale=[0.5])),
        ("q", lambda: sparse_decode(q=empty(2, 1, 2**25, 512))),
        ("v", lambda: sparse_decode(v=None)),
    ],
)
def test_an_argument_that_it_cannot_take_is_named(launches, name, make):
    with pytest.raises((TypeError, ValueError), match=f"^{name} "):
        attention(**make())
    assert not launches


def test_cute_tensors_refuse_a_cache_by_name():
    matrices = [cute.runtime.from_dlpack(empty(128, 512, 1)) for _ in range(4)]
    with pytest.raises(ValueError, match=r"^indices is not supported with CuTe"):
        FmhaKernel(512)(*matrices, indices=ints(1, 1, 4))


def test_a_call_puts_its_stream_and_addresses_before_a_copy_of_the_plans_words(monkeypatch):
    def host_code(places):
        start, stream = (ctypes.c_int64.from_address(place).value for place in places)
        seen.append((stream, list((ctypes.c_int64 * 16).from_address(start))))

    seen, addresses = [], [2**46 + i for i in range(14)]
    words = array.array("q", [0] * (entries.HEAD.size // 8) + [-7, 9])
    monkeypatch.setitem(entries._compiled, "variant", host_code)
    entries.call("variant", 5, addresses, words)
    assert seen == [(5, [*addresses, -7, 9])]
    assert not any(words[:-2])


def test_a_changed_option_or_stride_is_not_served_the_last_plan(launches):
    kernel, (q, k, v, o) = FmhaKernel(64), empty(4, 1, 2, 8, 64)
    kernel(q, k, v, o)
    kernel(q, k, v, o)
    kernel.scale = 0.5
    kernel(q, k, v, o)
    kernel(q, k, empty(1, 8, 2, 64).transpose(1, 2), o)
    first, again, *others = (bytes(words) for *_, words in launches)
    assert first == again
    assert len({first, *others}) == 3
