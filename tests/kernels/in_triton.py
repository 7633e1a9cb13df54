"""Attention in Triton, whose products become tcgen05 MMAs on Blackwell, and a copy in Gluon."""

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.blackwell import mbarrier

import difftest


@triton.autotune([triton.Config({"TILE": tile}) for tile in (128, 64)], key=[])
@triton.jit
def _attention(q, k, v, out, scale, keys, D: tl.constexpr, TILE: tl.constexpr):
    cells = tl.arange(0, 128)[:, None] * D + tl.arange(0, D)[None, :]
    queries = tl.load(q + cells)
    largest, total = tl.full([128], float("-inf"), tl.float32), tl.zeros([128], tl.float32)
    o = tl.zeros([128, D], tl.float32)
    for start in range(0, keys, TILE):
        tile = (start + tl.arange(0, TILE))[:, None] * D + tl.arange(0, D)[None, :]
        logits = tl.dot(queries, tl.load(k + tile).T) * scale
        new = tl.maximum(largest, tl.max(logits, 1))
        p, rescale = tl.exp(logits - new[:, None]), tl.exp(largest - new)
        o = tl.dot(p.to(queries.dtype), tl.load(v + tile), o * rescale[:, None])
        largest, total = new, total * rescale + tl.sum(p, 1)
    tl.store(out + cells, o / total[:, None])


def _one_tile(case):
    fits = (case.batch, case.heads_q, case.seqlen_q, case.seqlen_k % 128) == (1, 1, 128, 0)
    return None if fits else "takes one tile of queries, and whole tiles of keys"


def _call(q, k, v, *, scale):
    out = torch.empty_like(q)
    _attention[(1,)](q, k, v, out, scale, k.shape[2], q.shape[3])
    return out


_OPTIONS = {"head_dims": [64], "contiguous": True, "supports": _one_tile}
blackwell = difftest.implementation(name="blackwell", arch="sm_100a", **_OPTIONS)(_call)
native = difftest.implementation(name="native", devices="cuda", **_OPTIONS)(_call)


@gluon.jit
def _after_a_barrier(source, out):
    barrier = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(barrier, count=1)
    mbarrier.arrive(barrier, count=1)
    mbarrier.wait(barrier, phase=0)
    cells = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    gl.store(out + cells, gl.load(source + cells))


@difftest.implementation(arch="sm_100a", head_dims=[128], contiguous=True)
def one_key_in_gluon(q, k, v):
    out = torch.empty_like(q)
    _after_a_barrier[(1,)](v, out)
    return out
