"""The host's time for one call, beside FlashMLA's, on Hopper: python benchmarks/fmha_call.py

Each figure is the median over bursts of calls, which are too short to fill the GPU's queue. Both libraries
allocate their outputs in the call, and FlashMLA's decode reuses its plan.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import flash_mla
import torch
from difftest.impls.fmha import attention
from torch import Tensor

from difftest.inputs.named_formats import V4

BURSTS, CALLS = 100, 30
Call = Callable[[], object]


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def slots(*shape: int) -> Tensor:
    return torch.randint(64 * 64, shape, dtype=torch.int32, device="cuda")


def calls() -> Iterator[tuple[str, Call, Call]]:
    ours, sinks = partial(attention, arch="sm_90a", num_splits=0), torch.randn(64, device="cuda")

    def theirs(q: Tensor, k: Tensor, table: Tensor | None, lengths: Tensor | None, **more: object) -> Call:
        plan = flash_mla.get_mla_metadata()[0]
        return partial(flash_mla.flash_mla_with_kvcache, q, k, table, lengths, 512, plan, **more)

    q, (k, extra) = noise(8, 1, 64, 512), (V4().pack(noise(64, 64, 1, 512)) for _ in range(2))
    window, top = slots(8, 1, 128), slots(8, 1, 512)
    second = {"extra_k_cache": extra, "extra_indices_in_kvcache": top}
    yield (
        "Sparse FP8 decode",
        partial(ours, q.transpose(1, 2), k, k, sinks=sinks, indices=window, extra_k=extra, extra_indices=top),
        theirs(q, k, None, None, is_fp8_kvcache=True, attn_sink=sinks, indices=window, **second),
    )

    q, k, top = noise(8, 64, 512), noise(64 * 64, 1, 512), slots(8, 1, 128)
    keys = k.transpose(0, 1)
    yield (
        "Sparse prefill",
        partial(
            ours, q.transpose(0, 1)[None], keys, keys, sinks=sinks, indices=top.transpose(0, 1), num_splits=1
        ),
        partial(flash_mla.flash_mla_sparse_fwd, q, k, top, 512**-0.5, attn_sink=sinks),
    )

    q, k = noise(8, 1, 64, 576), noise(64, 64, 1, 576)
    table = torch.arange(64, dtype=torch.int32, device="cuda").view(8, 8)
    lengths, keys = torch.full_like(table[:, 0], 512), k.transpose(1, 2)
    yield (
        "Dense MLA decode",
        partial(ours, q.transpose(1, 2), keys, keys[..., :512], page_table=table, seqlens_k=lengths),
        theirs(q, k, table, lengths),
    )


def burst(call: Call) -> float:
    """Microseconds for each call."""
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - started) / CALLS * 1e6


def main() -> None:
    for name, *both in calls():
        ours, theirs = map(statistics.median, zip(*(map(burst, both) for _ in range(BURSTS)), strict=True))
        print(f"{name}: {ours:.1f} us, and FlashMLA {theirs:.1f} us. Ratio {ours / theirs:.2f}")


if __name__ == "__main__":
    main()
