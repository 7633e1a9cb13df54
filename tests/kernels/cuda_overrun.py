"""A kernel that reads just past the end of k. In torch's caching allocator, that is a valid address."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["offset"])
def read_past_k(k, offset, out):
    tl.store(out, tl.load(k + offset))


def attention(q, k, v, *, scale):
    stray = q.new_empty(1)
    read_past_k[(1,)](k, k.numel() + 1, stray)
    # With no matmul, the sanitizer need not load cuBLAS.
    p = ((q.float()[:, :, :, None] * k[:, :, None]).sum(-1) * scale).softmax(-1)
    out = (p[..., None] * v[:, :, None]).sum(-2)
    return out.to(q.dtype) + 0 * stray
