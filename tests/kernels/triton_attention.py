"""Attention in Triton with one program for each query. Import it with TRITON_INTERPRET=1."""

import triton
import triton.language as tl

import difftest


@triton.jit
def _kernel(q, k, v, out, scale, queries, keys, DIM: tl.constexpr, KEYS: tl.constexpr):
    row, columns, rows = tl.program_id(0), tl.arange(0, DIM), tl.arange(0, KEYS)
    tile, seen = (row // queries * keys + rows[:, None]) * DIM + columns, rows[:, None] < keys
    query = tl.load(q + row * DIM + columns).to(tl.float32)
    logits = tl.where(rows < keys, tl.sum(query * tl.load(k + tile, seen, 0.0), 1) * scale, -float("inf"))
    p = tl.exp(logits - tl.max(logits))
    tl.store(out + row * DIM + columns, tl.sum(p[:, None] * tl.load(v + tile, seen, 0.0), 0) / tl.sum(p))


def plain(q, k, v, *, scale):
    out, (batch, heads, queries, dim), keys = q.new_empty(q.shape), q.shape, k.shape[2]
    _kernel[(batch * heads * queries,)](q, k, v, out, scale, queries, keys, dim, triton.next_power_of_2(keys))
    return out


@difftest.implementation(devices="cuda", interpretable=True, probe=lambda device: "1.2")
def declared(q, k, v, *, scale):
    return plain(q, k, v, scale=scale)


@difftest.implementation(devices="cuda", interpretable=True)
def wrong(q, k, v, *, scale):
    return plain(q, k, v, scale=scale * 2)
