"""The time and memory of one check on a GPU, beside FlashAttention's: python benchmarks/check.py"""

import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from unittest.mock import patch

import torch
from flash_check import flash_check

from difftest import assert_attention_close

SHAPES = ((2, 4, 256, 64), (2, 8, 2048, 128), (1, 16, 8192, 128))


def measure(check: Callable[[], None], repeats: int) -> str:
    check()
    torch.cuda.reset_peak_memory_stats()
    before, times = torch.cuda.memory_allocated(), []
    for _ in range(repeats):
        torch.cuda.synchronize()
        started = time.perf_counter()
        check()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    memory = torch.cuda.max_memory_allocated() - before
    return f"{statistics.median(times) * 1e3:.2f} ms, {memory / 2**30:.2f} GiB"


def main() -> None:
    print(torch.cuda.get_device_name(), "\n| Shape | FlashAttention's | difftest | DIFFTEST_FUSED=0 |")
    for shape in SHAPES:
        q, k, v = (torch.randn(shape, dtype=torch.bfloat16, device="cuda") for _ in range(3))
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v)
        theirs = partial(flash_check, *(x.transpose(1, 2).contiguous() for x in (out, q, k, v)))
        ours = partial(assert_attention_close, out, q, k, v)
        cells = [measure(theirs, 15), measure(ours, 15)]
        with patch.dict(os.environ, DIFFTEST_FUSED="0"):
            cells.append(measure(ours, 3))
        print(f"| {shape} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
