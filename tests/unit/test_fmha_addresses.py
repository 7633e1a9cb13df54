"""What FmhaKernel reads, with real addresses. The MLA kernels' indexing is compiled for the CPU."""

import random

import cutlass
import pytest
import torch
from cutlass import Int64, cute
from difftest.impls.fmha import FmhaKernel, attention, entries, launch, tensors
from difftest.impls.fmha.mla.problem import Problem
from difftest.impls.fmha.work import Output, Partials

MOST_TILES, INT_MAX = 8, 2**31 - 1


def walk(config, start, found):
    _, scalars, x = entries._read(start)
    problem = Problem.of(
        config, x, scalars.packed, scalars.left, scalars.right, scalars.top_left, scalars.splits
    )
    list_keys(
        config, problem, Output(None, None, None, None, None, Partials(None, None, scalars.splits)), found
    )


@cute.jit
def list_keys(config: cutlass.Constexpr, problem, output, found):
    """For each share, its sequence, its first token, and the two addresses of each key."""
    for index in cutlass.range(problem.shares.total):
        item = problem.item(config, output, problem.shares.at(index))
        found[index, 0, 0], found[index, 0, 1] = Int64(item.share.batch), Int64(item.token)
        for slot in cutlass.range((item.past_last_tile - item.first_tile) * 64):
            place = (item.first_tile + (slot >> 6), slot & 63)
            key = problem.key(config, item, *place, problem.entry(config, item, *place))
            found[index, 1 + slot, 0], found[index, 1 + slot, 1] = key


@cute.jit
def run(config: cutlass.Constexpr, start: cute.Pointer, found: cute.Tensor):
    walk(config, start, found)


@pytest.fixture
def calls(monkeypatch):
    """Lets CPU tensors through, and holds what would be launched on them."""
    found = []
    monkeypatch.setattr(entries, "call", lambda *given: found.append(given))
    monkeypatch.setattr(tensors, "check_query", lambda q: None)
    monkeypatch.setattr(launch, "_sms", lambda device: 132)
    monkeypatch.setattr(launch, "_plan", launch._plan.__wrapped__)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: None, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: 0, raising=False)
    return found


@pytest.fixture
def keys_read(calls):
    """A function like `attention`, on CPU tensors. It returns the keys of each (sequence, first token)."""
    compiled, found = {}, torch.empty(64, 1 + 64 * MOST_TILES, 2, dtype=torch.int64)

    def read(*arguments, **keywords):
        attention(*arguments, **keywords)
        variant, _, addresses, planned = calls.pop()
        words = torch.tensor([*addresses, *planned[entries.HEAD.size // 8 :]])
        start = cute.runtime.make_ptr(Int64, words.data_ptr(), cutlass.AddressSpace.generic)
        view = cute.runtime.from_dlpack(found.zero_())
        if variant.config not in compiled:
            compiled[variant.config] = cute.compile(run, variant.config, start, view)
        compiled[variant.config](start, view)
        keys = {}
        for place, *slots in found.tolist():
            keys.setdefault(tuple(place), []).extend(tuple(key) for key in slots if key != [0, 0])
        return {place: sorted(each) for place, each in keys.items() if each}

    return read


def hostile(rng, shape, size):
    """Mostly below `size`, with every kind of value that lies outside it."""
    outside = [-1, -2, -(2**31), size, size + 1, INT_MAX]
    values = [
        rng.randrange(size) if rng.random() < 0.8 else rng.choice(outside) for _ in range(shape.numel())
    ]
    return torch.tensor(values, dtype=torch.int32).view(shape)


def test_top_k_reads_just_the_listed_keys_that_lie_in_their_pool(keys_read):
    rng, q = random.Random(0), torch.empty(2, 16, 3, 512, dtype=torch.bfloat16)
    for _ in range(40):
        pools, expected = [], {}
        for _ in range(2):
            pages, size, slots = rng.choice([1, 5]), rng.choice([1, 2, 61, 64]), rng.choice([1, 64, 100, 200])
            cache = torch.empty(pages, 576 * (size + 2), dtype=torch.uint8)[:, : 584 * size].view(
                pages, size, 1, 584
            )
            indices = hostile(rng, torch.Size([2, 3, slots]), pages * size)
            lengths = hostile(rng, torch.Size(rng.choice([[2], [2, 3]])), slots + 1)
            pools.append((cache, indices, lengths))
            for b in range(2):
                for t in range(3):
                    listed = indices[b, t, : max(0, int(lengths.view(2, -1).expand(2, 3)[b, t]))].tolist()
                    for page, row in (divmod(i, size) for i in listed if 0 <= i < pages * size):
                        first = cache[page].data_ptr()
                        expected.setdefault((b, t), []).append(
                            (first + 576 * row, first + 576 * size + 8 * row)
                        )
        (k, indices, lengths), second = pools
        extra = dict(zip(("extra_k", "extra_indices", "extra_topk_length"), second, strict=True))
        read = keys_read(
            q, k, k, indices=indices, topk_length=lengths, num_splits=rng.choice([1, 3, 10]), **extra
        )
        assert read == {place: sorted(each) for place, each in expected.items()}


def test_pages_are_read_just_where_the_length_the_masks_and_the_cache_allow(keys_read):
    rng, q = random.Random(1), torch.empty(3, 16, 2, 576, dtype=torch.bfloat16)
    for _ in range(60):
        size, left = rng.choice([1, 16, 61]), rng.choice([0, 70, 2**29])
        k = torch.empty(6, 1, size, 576, dtype=torch.bfloat16)
        table, lengths = hostile(rng, torch.Size([3, 7]), 6), hostile(rng, torch.Size([3]), 7 * size + 1)
        expected = {}
        for b, length in enumerate(lengths.clamp(max=2**29).tolist()):
            places = (divmod(key, size) for key in range(max(length - 2 - left, 0), min(length, 7 * size)))
            if each := [(k[table[b, i], 0, row].data_ptr(), 0) for i, row in places if 0 <= table[b, i] < 6]:
                expected[b, 0] = sorted(each)
        options = {"causal": True, "window": (left, 0), "num_splits": rng.choice([1, 3, 10])}
        assert keys_read(q, k, k[..., :512], page_table=table, seqlens_k=lengths, **options) == expected


def test_torch_compile_launches_what_an_eager_call_does(calls):
    cache, kernel = torch.zeros(2, 1, 700, 576, dtype=torch.bfloat16), FmhaKernel(576, window=[5, 0])
    pool = torch.empty(8, 64, 1, 584, dtype=torch.uint8)

    def step(q, indices):
        out, cache[:, :, 5] = q.new_empty(*q.shape[:3], 512), q[:, :1, 0]
        kernel(q, cache, cache[..., :512], out)
        doubled = cache * 2  # Inductor would make this twice, if it were passed as both K and V.
        sparse = attention(out, pool, pool, indices=indices, num_splits=0)
        return *sparse, *attention(q, doubled, doubled)

    compiled = torch.compile(step, fullgraph=True)
    for tokens in (2, 3):
        given = (
            torch.zeros(2, 64, tokens, 576, dtype=torch.bfloat16),
            torch.zeros(2, tokens, 256, dtype=torch.int32),
        )
        calls.clear()
        assert [x.shape for x in compiled(*given)] == [x.shape for x in step(*given)]
        launched = [(variant, bytes(words)) for variant, _, _, words in calls]
        assert (len(launched), set(launched[:3])) == (6, set(launched[3:]))


def test_an_address_that_a_copy_would_fault_on_is_named(calls):
    memory = torch.empty(2 * 512 + 4, dtype=torch.bfloat16)
    q, k = memory[:512].view(1, 1, 1, 512), memory[516:].view(1, 1, 1, 512)
    with pytest.raises(ValueError, match=r"^k does not start at a multiple of 16"):
        attention(q, k, k)
    with pytest.raises(ValueError, match=r"^o overlaps"):
        FmhaKernel(512)(q, q, q, q)
    assert not calls


H100, H200 = 3.15e12, 4.5e12  # bytes in a second


@pytest.mark.parametrize(
    ("bandwidth", "batch", "keys", "head_dim", "split"),
    [
        (H100, 64, 8192, 128, False),
        (H100, 64, 8192, 64, True),
        (H100, 32, 4096, 512, True),
        (H200, 64, 2048, 128, True),
        (H200, 64, 8192, 128, True),
    ],
)
def test_a_decode_that_fills_the_memory_bus_is_not_split(
    calls, monkeypatch, bandwidth, batch, keys, head_dim, split
):
    """Each choice was the faster of the two on that GPU."""
    monkeypatch.setattr(launch, "_bandwidth", lambda device: bandwidth)
    shapes = [(128, 1), (1, keys), (1, keys)]
    q, k, v = (torch.empty(batch, *shape, head_dim, dtype=torch.bfloat16) for shape in shapes)
    attention(q, k, v, arch="sm_90a", num_splits=0)
    assert calls.pop()[0].split == split


def test_keys_that_a_batch_shares_count_once_against_the_bandwidth(calls, monkeypatch):
    monkeypatch.setattr(launch, "_bandwidth", lambda device: H100)
    q, k = (torch.empty(*shape, 128, dtype=torch.bfloat16) for shape in [(64, 128, 1), (1, 8192)])
    attention(q, k.expand(64, -1, -1), k.expand(64, -1, -1), arch="sm_90a", num_splits=0)
    assert calls.pop()[0].split


def test_an_unnormalised_decode_is_too_slow_to_fill_the_memory_bus(calls, monkeypatch):
    monkeypatch.setattr(launch, "_bandwidth", lambda device: H100)
    q, k = (torch.empty(64, *shape, 128, dtype=torch.bfloat16) for shape in [(128, 1), (1, 8192)])
    attention(q, k, k, arch="sm_90a", num_splits=0, normalize=False)
    assert calls.pop()[0].split
