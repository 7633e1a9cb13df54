"""Sparse attention with DeepSeek's conventions. It gathers by physical index, and reads V4's bytes itself."""

import math

import torch

import difftest

E4M3 = torch.float8_e4m3fn


def v4_tokens(cache, index):
    """Each token by its address in the pool, as a CUDA kernel finds it."""
    size, pool = cache.shape[1], cache.flatten(1)
    page, slot = (index // size)[..., None], (index % size)[..., None]
    token = pool[page, slot * 576 + torch.arange(576, device=index.device)]
    exponents = pool[page, size * 576 + slot * 8 + torch.arange(7, device=index.device)].float() - 127
    nope = token[..., :448].view(E4M3).float() * exponents.exp2().repeat_interleave(64, -1)
    return torch.cat([nope, token[..., 448:].view(torch.bfloat16).float()], -1)


def attend(q, pools, scale, sinks, head_dim_v, tokens):
    """q is (..., H, D), and each pool (cache, indices, lengths). Returns out, LSE and max logits."""
    keys, valid = [], []
    for cache, indices, lengths in pools:
        slots = (cache[0] if isinstance(cache, tuple) else cache).shape[:-1].numel()
        used = (indices >= 0) & (indices < slots)
        if lengths is not None:
            used &= torch.arange(indices.shape[-1], device=q.device) < lengths[..., None]
        keys.append(tokens(cache, indices.long() * used).masked_fill(~used[..., None], 0))
        valid.append(used)
    k = torch.cat(keys, -2)
    s = (q.float() @ k.mT * scale).masked_fill(~torch.cat(valid, -1)[..., None, :], -math.inf)
    lse = s.logsumexp(-1)
    total = lse if sinks is None else torch.logaddexp(lse, sinks)
    p = (s - total.nan_to_num(neginf=0, posinf=math.inf)[..., None]).exp()
    out = p.bfloat16().float() @ k[..., :head_dim_v]
    return out.bfloat16(), lse.masked_fill(lse.isneginf(), math.inf), s.amax(-1)


def only_sparse(case):
    return None if case.topk and case.shares_kv and case.heads_kv == 1 else "takes only sparse MLA"


DECLARED = {
    "dtypes": ["bf16"],
    "layout": "bshd",
    "supports": only_sparse,
    "lse_sink": False,
    "empty_lse": math.inf,
    "max_logits": True,
    "out_of_range_indices": True,
}


def run(
    q,
    k,
    v,
    *,
    scale,
    sinks,
    physical_indices,
    topk_length,
    extra_k,
    extra_indices,
    extra_topk_length,
    kv_format,
    cu_seqlens_q,
    cu_seqlens_k,
):
    pools = [(k, physical_indices, topk_length)]
    pools += [(extra_k, extra_indices, extra_topk_length)] * (extra_k is not None)
    tokens = (
        v4_tokens if kv_format else lambda cache, index: cache.reshape(-1, cache.shape[-1])[index].float()
    )
    out, lse, peak = attend(q, pools, scale, sinks, 512 if kv_format else v.shape[-1], tokens)
    return out, lse.mT, peak.mT


sparse = difftest.implementation(**DECLARED, kv_formats=[None, "v4"], cuda_graph=True)(run)


class ThreeTensors(difftest.KVFormat):
    """e4m3, a float32 scale for each token, and bf16 RoPE."""

    rope = 64

    def pack(self, x):
        scale = x[..., :448].float().abs().amax(-1).clamp(min=2.0**-30 * 448) / 448
        return (x[..., :448] / scale[..., None]).to(E4M3), scale, x[..., 448:].contiguous()

    def unpack(self, packed):
        nope, scale, rope = packed
        return torch.cat([nope.float() * scale[..., None], rope.float()], -1)


def own_format(format=None, quantizes_q=False, **declared):
    def attention(q, k, v, *, scale, sinks, physical_indices, topk_length):
        if quantizes_q:
            inverse = 448 / q[..., :448].float().abs().amax(-1, keepdim=True)
            q = torch.cat([(q[..., :448] * inverse).to(E4M3).float() / inverse, q[..., 448:].float()], -1)
        pools = [(k, physical_indices, topk_length)]
        out, lse, peak = attend(
            q, pools, scale, sinks, 512, lambda x, i: ThreeTensors().unpack(x).flatten(0, 2)[i]
        )
        return out, lse.mT, peak.mT

    return difftest.implementation(**DECLARED | declared, kv_formats=[format or ThreeTensors()])(attention)
