"""Real faults on a GPU, at 13 keys. Every spin ends by itself."""

import torch
import triton
import triton.language as tl
from unruly import _when_13


@triton.jit
def _store(pointer, offset):
    tl.store(pointer + offset, 1.0)


illegal_address = _when_13(lambda: _store[(1,)](torch.zeros(1, device="cuda"), 2**42))
spins = _when_13(lambda: torch.cuda._sleep(12 * 10**9))
out_of_memory = _when_13(lambda: torch.empty(2**42, dtype=torch.uint8, device="cuda"))
