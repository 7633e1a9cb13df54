"""The time and memory of one check on a GPU, beside FlashAttention's: python benchmarks/check.py"""

import os
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from unittest.mock import patch

import torch
from flash_check import flash_check, flash_check_both
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

from difftest import assert_attention_close
from difftest.inputs.problem import Problem
from difftest.oracle.fused.oracle import Oracle

SHAPES = ((2, 4, 256, 64), (2, 8, 2048, 128), (1, 16, 8192, 128))
Check = Callable[[], object]


def measure(check: Check, repeats: int = 9) -> tuple[float, float]:
    """Returns the median milliseconds, and the GiB of extra memory."""
    check()
    torch.cuda.reset_peak_memory_stats()
    before, times = torch.cuda.memory_allocated(), []
    for _ in range(repeats):
        torch.cuda.synchronize()
        started = time.perf_counter()
        check()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return statistics.median(times) * 1e3, (torch.cuda.max_memory_allocated() - before) / 2**30


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def heads_last(*tensors: Tensor) -> list[Tensor]:
    return [x.detach().transpose(1, 2).contiguous() for x in tensors]


def dense(q: Tensor, k: Tensor, v: Tensor) -> Check:
    rows = q.reshape(len(q), k.shape[1], -1, q.shape[3])
    return partial(assert_attention_close, sdpa(rows, k, v).reshape(q.shape), q, k, v)


def backward(q: Tensor, k: Tensor, v: Tensor) -> tuple[Check, Check]:
    """`assert_attention_close` takes no gradients, so this is the oracle as a sweep calls it."""
    leaves, dout = [x.detach().requires_grad_() for x in (q, k, v)], normal(*q.shape)
    out = sdpa(*leaves)
    outputs = {
        "out": out.detach(),
        **dict(zip(("dq", "dk", "dv"), torch.autograd.grad(out, leaves, dout), strict=True)),
    }

    def ours() -> None:
        oracle = Oracle(Problem(q, k, v, q.shape[3] ** -0.5, dout=dout), frozenset(), True, 128)
        assert not oracle(outputs).failures
        assert "zeros" not in oracle.blind_spots(list(outputs))

    out, *gradients = heads_last(*outputs.values())
    return ours, partial(flash_check_both, out, gradients, *heads_last(dout, q, k, v))


def topk(batch: int, queries: int, slots: int, keys: int) -> tuple[Check, Check]:
    """DeepSeek-V4's 128 heads of 512, and the same queries over a dense cache of as many keys as slots."""
    q, cache = normal(batch, 128, queries, 512), normal(batch, 1, keys, 512)
    indices = torch.rand(batch, queries, keys, device="cuda").topk(slots).indices.int()
    listed = cache[torch.arange(batch, device="cuda")[:, None, None], 0, indices.long()]
    out = sdpa(q.transpose(1, 2), listed, listed).transpose(1, 2).contiguous()
    few = cache[:, :, :slots].contiguous()
    return partial(assert_attention_close, out, q, cache, cache, indices=indices), dense(q, few, few)


def comparisons() -> Iterator[tuple[str, Check, str, Check]]:
    for shape in SHAPES:
        q, k, v = (normal(*shape) for _ in range(3))
        plain = dense(q, k, v)
        yield str(shape), plain, "FlashAttention's", partial(flash_check, *heads_last(sdpa(q, k, v), q, k, v))
    yield "The same", plain, "DIFFTEST_FUSED=0", patch.dict(os.environ, DIFFTEST_FUSED="0")(lambda: plain())
    for name, mask in (("A boolean mask", normal(8192, 8192) > 0), ("An additive mask", normal(8192, 8192))):
        yield name, partial(assert_attention_close, sdpa(q, k, v, mask), q, k, v, mask=mask), "dense", plain
    narrow = [x.to(torch.float8_e4m3fn) for x in (q, k, v)]
    yield (
        "FP8",
        partial(assert_attention_close, sdpa(*(x.bfloat16() for x in narrow)), *narrow),
        "dense",
        plain,
    )
    yield "fp16", dense(q.half(), k.half(), v.half()), "dense", plain
    ours, theirs = backward(q, k, v)
    yield "Forward and backward", ours, "FlashAttention's", theirs
    for name, sizes in (
        ("prefill", (1, 1024, 512, 32768)),
        ("prefill", (1, 1024, 1024, 32768)),
        ("decode", (128, 1, 1024, 32768)),
    ):
        ours, theirs = topk(*sizes)
        yield f"Top-{sizes[2]} {name}", ours, "dense", theirs


def main() -> None:
    print(torch.cuda.get_device_name())
    for name, ours, peer, theirs in comparisons():
        (a, a_memory), (b, b_memory) = measure(ours), measure(theirs, 5)
        print(f"{name}: {a:.2f} ms, {a_memory:.2f} GiB; {peer}: {b:.2f} ms, {b_memory:.2f} GiB; {a / b:.2f}")


if __name__ == "__main__":
    main()
