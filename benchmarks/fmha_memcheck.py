"""Calls for compute-sanitizer to watch, on Hopper, with indices, pages and lengths outside the cache:

export PYTORCH_NO_CUDA_MEMORY_CACHING=1
compute-sanitizer --report-api-errors no --error-exitcode 1 python benchmarks/fmha_memcheck.py

Without torch's caching, each tensor is an allocation of its own, so a read past its end is seen. The API
errors are those of cuda-python, which asks the driver for functions that it may lack.
"""

import itertools
import random
from collections.abc import Iterator
from typing import Any

import torch
from difftest.impls.fmha import attention
from torch import Tensor

from difftest.inputs.named_formats import V4


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def hostile(size: int, *shape: int) -> Tensor:
    outside = torch.tensor([-1, -(2**31), size, size + 1, 2**31 - 1])[torch.randint(5, shape)]
    return torch.randint(size, shape).where(torch.rand(shape) < 0.8, outside).int()


def on_gpu(x: Any) -> Any:
    """It keeps the strides of V4's padded pages."""
    return (
        torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda").copy_(x)
        if isinstance(x, Tensor)
        else x
    )


def calls() -> Iterator[dict[str, Any]]:
    for batch, heads, tokens in [(1, 1, 1), (3, 70, 2), (2, 16, 75), (2, 128, 3)]:
        for head_dim, keys in itertools.product((64, 128, 256, 512), (1, 333)):
            k, v = noise(2, batch, 1, keys, head_dim)
            yield {"q": noise(batch, heads, tokens, head_dim), "k": k, "v": v, "causal": keys > 1}
        for (head_dim, fp8), size in itertools.product(
            [(512, True), (512, False), (576, False)], (1, 61, 150)
        ):
            k, extra = (
                V4().pack(noise(5, size, 1, 512)) if fp8 else noise(5, 1, size, head_dim) for _ in "ab"
            )
            given, rows = {"q": noise(batch, heads, tokens, head_dim), "k": k}, (batch, tokens)
            yield given | {
                "page_table": hostile(5, batch, 4),
                "seqlens_k": hostile(4 * size, batch),
                "causal": True,
            }
            first = {"indices": hostile(5 * size, *rows, 130), "topk_length": hostile(131, *rows)}
            yield given | first | {"extra_k": extra, "extra_indices": hostile(5 * size, *rows, 67)}


def main() -> None:
    torch.manual_seed(0)
    count, choose = 0, random.Random(0).choice
    for call in calls():
        given = {name: on_gpu(x) for name, x in call.items()}
        sinks = torch.randn(call["q"].shape[1]).cuda()
        for splits in (1, choose([2, 9])):
            out, _ = attention(**{"v": given["k"]} | given, sinks=sinks, num_splits=splits, arch="sm_90a")
            count += 1
            if not out.cpu().isfinite().all():
                raise SystemExit(f"Call {count} gave NaN or infinity.")
    print(f"{count} calls")


if __name__ == "__main__":
    main()
