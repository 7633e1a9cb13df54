"""Online softmax in plain torch. It stands in for your kernel in docs/gate.md."""

import torch
from torch import Tensor

TILE = 128


def attention(q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool) -> Tensor:
    """q is (B, Hq, Sq, D), k is (B, Hkv, Sk, D) and v is (B, Hkv, Sk, Dv)."""
    batch, heads, queries, _ = q.shape
    kv_heads, keys = k.shape[1:3]
    # The query heads that share a KV head become more rows.
    rows = q.float().reshape(batch, kv_heads, -1, q.shape[-1])
    diagonal = torch.arange(keys - queries, keys, device=q.device).repeat(heads // kv_heads)[:, None]
    row_max = rows.new_full((*rows.shape[:3], 1), torch.finfo(torch.float32).min)
    row_sum = torch.zeros_like(row_max)
    out = rows.new_zeros(*rows.shape[:3], v.shape[-1])
    for start in range(0, keys, TILE):
        end = min(start + TILE, keys)
        logits = rows @ k[:, :, start:end].float().mT * scale
        if causal:
            logits.masked_fill_(torch.arange(start, end, device=q.device) > diagonal, -torch.inf)
        new_max = row_max.maximum(logits.amax(-1, keepdim=True))
        rescale, weights = (row_max - new_max).exp(), (logits - new_max).exp()
        row_sum = row_sum * rescale + weights.sum(-1, keepdim=True)
        out = out * rescale + weights @ v[:, :, start:end].float()
        row_max = new_max
    return (out / row_sum.clamp(min=1)).reshape(batch, heads, queries, -1).to(q.dtype)
