"""Undecorated kernels for `difftest init`: right ones with other conventions, and wrong ones."""

import math
import os
import signal
import time

import torch


def attend(q, k, v, scale, causal=False, top_left=False, sinks=None, shift=0):
    group = q.shape[1] // k.shape[1]
    k, v = (x.float().repeat_interleave(group, 1) for x in (k, v))
    s = q.float() @ k.mT * scale
    if causal:
        diagonal = shift + (0 if top_left else k.shape[2] - q.shape[2])
        s = s.masked_fill(torch.ones_like(s, dtype=torch.bool).triu(diagonal + 1), -math.inf)
    lse = s.logsumexp(-1)
    p = s.softmax(-1).nan_to_num()
    if sinks is not None:
        p = p * torch.sigmoid(lse - sinks[:, None])[..., None]
    return (p @ v).to(q.dtype), lse


def flash_style(q, k, v, *, scale, causal, sinks):
    assert q.dtype != torch.float32, "only 16-bit inputs"
    if q.shape[3] not in (64, 128) or v.shape[3] != q.shape[3]:
        raise ValueError("unsupported head dim")
    assert all(x.is_contiguous() for x in (q, k, v))
    out, lse = attend(*(x.transpose(1, 2) for x in (q, k, v)), scale, causal, sinks=sinks)
    return out.transpose(1, 2), (lse / math.log(2)).masked_fill(lse.isneginf(), math.inf)


def top_left_prescaled(q, k, v, *, scale, causal):
    assert q.shape[3] == v.shape[3] == 64
    return attend(q * scale, k, v, 1.0, causal, top_left=True)


def whole_tiles(q, k, v, *, scale):
    assert q.shape[3] == v.shape[3] == 64
    assert q.shape[2] % 32 == 0
    assert k.shape[2] % 64 == 0
    s = q.float() @ k.float().mT * scale
    return ((s - s.amax(-1, keepdim=True)).exp() @ v.float()).to(q.dtype)


def paged_256(q, k, v, *, scale, page_table, seqlens_k):
    assert q.shape[3] == v.shape[3] == 256
    assert k.shape[2] == 64
    k, v = (x[page_table].transpose(1, 2).flatten(2, 3) for x in (k, v))
    parts = [attend(q[[i]], k[[i], :, :n], v[[i], :, :n], scale)[0] for i, n in enumerate(seqlens_k.tolist())]
    return torch.cat(parts)


def bad_head_dims(q, k, v, *, scale):
    assert q.shape[3] in (32, 64, 96, 128, 256)
    if q.shape[3] == 32:
        os.kill(os.getpid(), signal.SIGKILL)
    if q.shape[3] == 256:
        time.sleep(60)
    out, lse = attend(q, k, v, scale)
    # Base 2 is a convention only if it holds at every head dim.
    return out, lse / math.log(2) if q.shape[3] == 96 else lse


def mask_off_by_one(q, k, v, *, scale, causal):
    assert q.shape[3] == 64
    return attend(q, k, v, scale, causal, shift=1)


def scale_squared(q, k, v, *, scale):
    out, _ = attend(*(x.transpose(1, 2) for x in (q, k, v)), scale**2)
    return out.transpose(1, 2)


def cpu_only(q, k, v, *, scale):
    assert q.is_cpu
    return attend(q, k, v, scale)


def by_head_dim(q, k, v, *, scale, is_causal=False):
    """Another kernel at each head dim, so that tests can share one worker."""
    out, lse = attend(q, k, v, scale)
    match q.shape[3]:
        case 16:  # three conventions at once
            out, lse = attend(q * scale, k, v, 1.0)
            return out, (lse / math.log(2)).to(q.dtype)
        case 24:
            return out, lse * 1.0015
        case 32:  # as SageAttention
            steps = (x.float().abs().max() / 127 for x in (q, k))
            q8, k8 = ((x / step).round() * step for x, step in zip((q, k), steps, strict=True))
            return attend(q8, k8, v, scale)[0].to(q.dtype)
        case 40:
            return out.bfloat16().to(q.dtype)
    return out, lse


def nan_rows_by_head_dim(q, k, v, *, scale, causal):
    out, lse = attend(q, k, v, scale, causal)
    rows = lse.isneginf()
    if q.shape[3] == 24:  # and the first row that does see a key
        rows = rows | rows.roll(1, -1)
    return out.masked_fill(rows[..., None], math.nan), lse


def lse_by_row(q, k, v, *, scale):
    out, lse = attend(*(x.transpose(1, 2) for x in (q, k, v)), scale)
    return out.transpose(1, 2), lse.transpose(1, 2)
