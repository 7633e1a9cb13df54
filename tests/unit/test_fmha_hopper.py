"""FmhaKernel's sm_90a path, and split keys on both paths, with no GPU."""

import dataclasses
import itertools
import re

import cutlass
import pytest
import torch
from cuda.bindings.driver import CUstream
from cutlass import Int32, cute
from difftest.impls.fmha import FmhaKernel, attention, entries, softmax, splits, wgmma
from difftest.impls.fmha.config import HEAD_DIMS, for_hopper
from difftest.impls.fmha.rows import Rows
from difftest.impls.fmha.shares import Place, Share, Shares
from difftest.impls.fmha.work import Output, Partials

from difftest.emulation.assemble import lowered_module
from difftest.toolchain.absent_gpu import absent_gpu
from difftest.toolchain.session import Session


class Recorded(Session):
    def __init__(self, arch):
        super().__init__("compiled", arch)
        self.programs = []

    def edit(self, ptx):
        self.programs.append(ptx)
        return ptx


@pytest.fixture
def session(request, monkeypatch):
    monkeypatch.setattr(entries, "_compiled", {})
    session = Recorded(getattr(request, "param", "sm_90a"))
    with absent_gpu(), session.active():
        yield session


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="cuda")


@pytest.mark.parametrize("head_dim", HEAD_DIMS)
def test_each_head_dim_compiles_for_sm_90a_and_every_wait_is_bounded(session, head_dim):
    x = empty(3, 1, 1, 128, head_dim, dtype=torch.float16 if head_dim == 128 else torch.bfloat16)
    attention(*x, arch="sm_90a")
    (ptx,) = session.programs
    assert all(word in ptx for word in (".target sm_90a", "wgmma.mma_async", "cp.async.bulk.tensor.4d"))
    assert ("st.async" in ptx) == (head_dim == 512)
    assert ptx.count("mbarrier.try_wait") == 2 * ptx.count("trap;") > 0


@cute.jit
def in_a_users_function(kernel: cutlass.Constexpr, x: cute.Tensor, o: cute.Tensor, stream: CUstream):
    kernel.__call__(x, x, x, o, stream)


def test_a_users_jit_function_can_launch_it(session):
    matrices = [cute.runtime.from_dlpack(empty(128, 64, 1)) for _ in range(2)]
    cute.compile(in_a_users_function, FmhaKernel(64, arch="sm_90a"), *matrices, CUstream(0))
    assert "wgmma.mma_async" in session.programs[0]


def test_the_scripts_matrices_compile_for_sm_90a_and_take_no_splits(session):
    matrices = [cute.runtime.from_dlpack(empty(128, 64, 1)) for _ in range(4)]
    cute.compile(FmhaKernel(64, arch="sm_90a"), *matrices, CUstream(0))
    assert "wgmma.mma_async" in session.programs[0]
    with pytest.raises(Exception, match="num_splits = 2 needs a workspace"):
        cute.compile(FmhaKernel(64, arch="sm_90a", num_splits=2), *matrices, CUstream(0))


@pytest.mark.parametrize("session", ["sm_100a"], indirect=True)
def test_the_hopper_path_never_stands_in_for_the_blackwell_one(session):
    with pytest.raises(Exception, match="does not run under `difftest exec`"):
        attention(*empty(3, 1, 1, 8, 64), arch="sm_90a")


@pytest.mark.parametrize("session", ["sm_90a", "sm_100a"], indirect=True)
def test_any_number_of_splits_takes_one_compile_of_two_kernels(session):
    for count in (2, 200, 0):
        attention(empty(2, 8, 1, 64), *empty(2, 2, 9000, 64), num_splits=count, arch=session.arch)
    assert (len(session.programs), session.launches) == (1, 3)
    kernels = session.programs[0].split(".entry")[1:]
    assert sorted(bool(re.search(r"wgmma|tcgen05", ptx)) for ptx in kernels) == [False, True]
    if session.arch == "sm_100a":
        assert all(lowered_module(ptx).cubin.startswith(b"\x7fELF") for ptx in session.programs)


def test_splits_are_chosen_only_where_the_gpu_would_idle():
    assert [splits.choose(ctas, 8192, 132) for ctas in (1, 64, 128, 4096)] == [8, 2, 1, 1]
    assert [splits.choose(1, keys, 132) for keys in (-5, 128, 2**20)] == [1, 1, 132]


def test_every_hopper_configuration_fits():
    for config in (for_hopper(*dims, 132) for dims in itertools.product(HEAD_DIMS, HEAD_DIMS)):
        barriers = 2 * (config.stages + config.q_stages) + 3 * 4 * config.groups * config.paired
        assert config.shared_bytes + 8 * barriers <= 227 * 1024
        # A warpgroup that asks for more registers than the CTA began with waits for ever.
        at_first = 512 // (1 + config.groups) // 8 * 8
        assert config.load_registers + config.groups * config.mma_registers <= (1 + config.groups) * at_first


@pytest.mark.parametrize("changes", [{"turns": True}, {"ctas": 131}, {"tile_n": 80}])
def test_a_configuration_that_would_deadlock_or_lose_keys_is_refused(changes):
    with pytest.raises(ValueError, match="cannot work"):
        dataclasses.replace(for_hopper(512, 512, 132), **changes)


def test_a_threads_rows_and_columns_are_where_cute_puts_them(session, monkeypatch):
    monkeypatch.setattr(wgmma, "remainder", int.__mod__)
    compared = []

    def compare():
        qk, pv = (wgmma.make(cutlass.BFloat16, 128, 3, for_pv) for for_pv in (False, True))
        offsets = cute.make_tensor(0, cute.make_layout((192, 128), stride=(128, 1)))
        for thread in (0, 6, 37, 129, 383):
            s, p = qk.get_slice(thread).partition_C(offsets), pv.get_slice(thread).partition_A(offsets)
            registers = cute.make_tensor(0, cute.make_layout(64))
            for half, i in itertools.product(wgmma.HALVES, range(32)):
                ours = wgmma.row_of(thread, half) * 128 + wgmma.first_column(thread) + i // 2 * 8 + i % 2
                in_memory = wgmma.part(offsets[wgmma.row_of(thread, half), None], thread)[i]
                register = wgmma.row(registers, half)[i]
                compared.append({ours, in_memory, s[register], p[register]})

    @cute.jit
    def trace():
        compare()

    cute.compile(trace)
    assert [len(places) for places in compared] == [1] * 320


@cute.jit
def shares(found: cute.Tensor, sizes: tuple, tile_m: Int32, height: cutlass.Constexpr):
    zero, rows = Int32(0), Rows.of(sizes[0], sizes[1], sizes[2] != 0, *sizes[3:])
    output = Output(None, None, None, None, None, Partials(None, None, Int32(found.shape[0])))
    for index in cutlass.range(found.shape[0]):
        share = Share(zero, tile_m, index, zero, zero, zero)
        place = Place.of(share, tile_m * height, (tile_m + 1) * height, rows, output, 128)
        found[index, 0], found[index, 1] = place.first_tile, place.tiles


@pytest.mark.parametrize("by_token", [False, True])
@pytest.mark.parametrize("height", [128, 192])
def test_the_splits_walk_every_visible_key_once(height, by_token):
    def view(x):
        return cute.runtime.from_dlpack(x).mark_layout_dynamic(leading_dim=1)

    compiled = cute.compile(
        shares, view(torch.zeros(2, 2, dtype=torch.int32)), (Int32(1),) * 6, Int32(0), height
    )
    masks = [{}, {"causal": True}, {"causal": True, "top_left": True}, {"window": (300, 5)}]
    for tokens, keys, mask, count in itertools.product((1, 70, 500), (1, 128, 1111), masks, (1, 3, 20)):
        first, last = FmhaKernel(64, **mask)._settings().reach(tokens, keys)
        rows, found = (
            tuple(map(Int32, (tokens, 3, by_token, keys, first, last))),
            torch.zeros(count, 2, dtype=torch.int32),
        )
        for tile_m, tile in enumerate(torch.arange(3 * tokens).split(height)):
            compiled(view(found), rows, Int32(tile_m))
            walked = [t for start, n in found.tolist() for t in range(start, start + n) if t * 128 < keys]
            distance = torch.arange(keys) - (tile // 3 if by_token else tile % tokens)[:, None]
            needed = ((distance >= first) & (distance <= last)).any(0).nonzero().flatten() // 128
            assert len(walked) == len(set(walked))
            assert set(needed.tolist()) <= set(walked)
            assert found[:, 1].min() >= 1


@cute.jit
def list_shares(found: cute.Tensor, counts: tuple, equal: Int32, kv_bytes: cutlass.Int64):
    shares = Shares.of(Share(*counts), equal != 0, kv_bytes)
    for index in cutlass.range(shares.total):
        share = shares.at(index)
        for i in cutlass.range_constexpr(6):
            found[index, i] = share[i]


def test_each_share_comes_once_and_the_longest_of_a_section_first():
    def view(x):
        return cute.runtime.from_dlpack(x).mark_layout_dynamic(leading_dim=1)

    sample = view(torch.zeros(2, 6, dtype=torch.int32))
    compiled = cute.compile(list_shares, sample, (Int32(1),) * 6, Int32(0), cutlass.Int64(0))
    shapes = [(1, 1, 1, 1, 1, 1), (2, 5, 3, 6, 2, 7), (1, 9, 1, 4, 4, 5)]
    for counts, equal, size in itertools.product(shapes, (0, 1), (0, 2**10, 10 * 2**20, 2**40)):
        pv_tiles, tiles_m, count, matrices, kv_heads, batch = counts
        expected = [
            [pv, m, split, matrix, matrix * kv_heads // matrices, entry]
            for pv, m, split, matrix, entry in itertools.product(
                *map(range, (pv_tiles, tiles_m, count, matrices, batch))
            )
        ]
        found = torch.full((len(expected), 6), -1, dtype=torch.int32)
        compiled(view(found), tuple(map(Int32, counts)), Int32(equal), cutlass.Int64(size))
        assert sorted(found.tolist()) == sorted(expected)
        if not equal and size <= 2**10:
            assert found[:, 1].tolist() == sorted(found[:, 1].tolist(), reverse=True)


@cute.jit
def hide(logits: cute.Tensor, start: Int32, stop: Int32):
    softmax.keep(logits, wgmma.elements_before(start), wgmma.elements_before(stop))


def test_a_mask_keeps_just_the_columns_in_its_range():
    logits = torch.zeros(44)
    view, columns = cute.runtime.from_dlpack(logits), torch.arange(44) // 2 * 8 + torch.arange(44) % 2
    compiled = cute.compile(hide, view, Int32(0), Int32(0))
    edges = [-(2**29), -9, -1, *range(11), *range(119, 131), 169, 170, 2**29]
    for start, stop in itertools.product(edges, edges):
        logits.zero_()
        compiled(view, Int32(start), Int32(stop))
        assert torch.equal(logits == 0, (columns >= start) & (columns < stop)), (start, stop)
