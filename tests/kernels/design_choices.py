"""Right kernels that make the design choices of public ones. They share no code with difftest."""

import math

import torch

LOG2E = math.log2(math.e)


def _same(x):
    return x


def _rounded(x, dtype):
    return x.to(dtype).float()


def _blocks(x, rows, largest, quantize):
    """Quantises with one scale for each block of rows."""
    parts = [
        (part, part.abs().amax((-2, -1), keepdim=True).clamp(min=1e-30) / largest)
        for part in x.split(rows, -2)
    ]
    return torch.cat([quantize(part / scale) * scale for part, scale in parts], -2)


def _e4m3(x):
    return _rounded(x.clamp(-448, 448), torch.float8_e4m3fn)


def plain_qk(q, k, dtype):
    return q @ k.mT


def elementwise_qk(q, k, dtype):
    """As `tl.sum(q * k, 1)` in 16 bits: each thread adds 8 products, and a tree adds the threads' sums."""
    q, k = (
        torch.nn.functional.pad(x, (0, -x.shape[-1] % 8)).to(dtype).unflatten(-1, (-1, 8)) for x in (q, k)
    )
    rows = []
    for row in q.unbind(2):
        sums = sum((row[:, :, None] * k).unbind(-1))
        while sums.shape[-1] > 1:
            sums = torch.nn.functional.pad(sums, (0, sums.shape[-1] % 2))
            sums = sums[..., ::2] + sums[..., 1::2]
        rows.append(sums[..., 0].float())
    return torch.stack(rows, 2)


def int8_qk(q, k, dtype):
    """As SageAttention: K loses its mean, which comes back for the LSE."""
    mean = k.mean(2, keepdim=True)
    return _blocks(q, 128, 127, torch.round) @ _blocks(k - mean, 64, 127, torch.round).mT + q @ mean.mT


def fp8_qk(q, k, dtype):
    return _blocks(q, 1, 448, _e4m3) @ _blocks(k, 1, 448, _e4m3).mT


def plain_pv(acc, p, v, dtype):
    return acc + _rounded(p, dtype) @ v


def fp16_pv(acc, p, v, dtype):
    """As llama.cpp: an MMA of 16 keys into an accumulator in fp16."""
    acc = _rounded(acc, torch.half)
    for weights, values in zip(_rounded(p, torch.half).split(16, -1), v.split(16, -2), strict=True):
        acc = _rounded(acc + weights @ values, torch.half)
    return acc


def fp8_pv(acc, p, v, dtype):
    return acc + _e4m3(p * 256) / 256 @ _blocks(v, v.shape[-2], 448, _e4m3)


def e5m2_pv(acc, p, v, dtype):
    return acc + _rounded(p, torch.float8_e5m2) @ v


def hopper_pv(acc, p, v, dtype):
    """An MMA aligns 32 products and the sum so far to the largest of them, and cuts each to 14 bits."""
    for weights, values in zip(_rounded(p, dtype).split(32, -1), v.split(32, -2), strict=True):
        terms = torch.cat([weights[..., None] * values[:, :, None], acc[..., None, :]], -2)
        step = (terms.abs().amax(-2, keepdim=True).clamp(min=1e-30).log2().floor() - 13).exp2()
        acc = (((terms / step).trunc() * step).sum(-2).view(torch.int32) & -(1 << 10)).view(torch.float32)
    return acc


def _logits(q, k, scale, causal, qk, dtype):
    s = qk(q.float(), k.float().repeat_interleave(q.shape[1] // k.shape[1], 1), dtype) * scale
    seen = torch.ones(s.shape[2:], dtype=torch.bool).tril(s.shape[3] - s.shape[2] if causal else s.shape[3])
    return s.masked_fill(~seen, -math.inf)


def _split(s, v, pv, dtype):
    peak = s.new_full((*s.shape[:3], 1), -math.inf)
    total, acc = torch.zeros_like(peak), s.new_zeros(*s.shape[:3], v.shape[3])
    for logits, values in zip(s.split(64, -1), v.split(64, -2), strict=True):
        new = peak.maximum(logits.amax(-1, keepdim=True))
        base = new.nan_to_num(neginf=0.0)
        alpha, p, peak = (peak - base).exp(), (logits - base).exp(), new
        total, acc = total * alpha + p.sum(-1, keepdim=True), pv(acc * alpha, p, values, dtype)
    return acc / total.clamp(min=1e-30), peak + total.log()


def kernel(qk=plain_qk, pv=plain_pv, splits=1, lse=_same, empty=0.0):
    def attention(q, k, v, *, scale, causal, q_scale=None, k_scale=None, v_scale=None):
        dtype, group = q.dtype, q.shape[1] // k.shape[1]
        output = torch.bfloat16 if dtype.itemsize == 1 else dtype
        q_scale, k_scale, v_scale = (
            1 if x is None else x.repeat_interleave(group, 1)[..., None, None]
            for x in (q_scale, k_scale, v_scale)
        )
        s = _logits(q, k, scale * q_scale * k_scale, causal, qk, dtype)
        v, size = v.float().repeat_interleave(group, 1), -(-s.shape[3] // splits // 16) * 16
        parts = [_split(*pair, pv, dtype) for pair in zip(s.split(size, -1), v.split(size, -2), strict=True)]
        outs, lses = (torch.stack(x) for x in zip(*parts, strict=True))
        outs, total = _rounded(outs, output) if splits > 1 else outs, lses.logsumexp(0)
        out = (lses.softmax(0).nan_to_num() * outs).sum(0) * v_scale
        return out.masked_fill(total == -math.inf, empty).to(output), lse(total[..., 0])

    return attention


class _Tutorial(torch.autograd.Function):
    """As Triton's tutorial: the backward pass takes P and dQ from a K that is scaled and rounded."""

    @staticmethod
    def forward(ctx, q, k, v, scale, causal):
        out, lse = kernel()(q, k, v, scale=scale, causal=causal)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.scale, ctx.causal = scale, causal
        return out

    @staticmethod
    def backward(ctx, dout):
        q, k, v, out, lse = ctx.saved_tensors
        dtype, group, dout = q.dtype, q.shape[1] // k.shape[1], dout.float()
        scaled = k * (ctx.scale * LOG2E)
        s = _logits(q, scaled, 1.0, ctx.causal, plain_qk, dtype)
        p = (s - lse.nan_to_num(neginf=0.0)[..., None] * LOG2E).exp2()
        scaled, v = (x.float().repeat_interleave(group, 1) for x in (scaled, v))
        ds = _rounded(p * (dout @ v.mT - (dout * out).sum(-1, keepdim=True)), dtype)
        dk, dv = (
            x.unflatten(1, (-1, group)).sum(2).to(dtype)
            for x in (ds.mT @ q.float() * ctx.scale, _rounded(p, dtype).mT @ dout)
        )
        return (ds @ scaled / LOG2E).to(dtype), dk, dv, None, None


def tutorial(q, k, v, *, scale, causal):
    return _Tutorial.apply(q, k, v, scale, causal)


def _input_dtype_lse(q, k, v, *, scale, causal):
    out, lse = kernel()(q, k, v, scale=scale, causal=causal)
    return out, lse.to(q.dtype)


# For each name in `numerics`: its kernel, the decorator's other options, and a case that needs the name.
CHOICES = {
    "round_lse": (_input_dtype_lse, {}, "bf16-h2-sq40-sk300-d64"),
    "round_partials": (kernel(splits=2), {}, "bf16-b2-h4-hkv2-sq5-sk2000-d64-scale0.03-v_offset"),
    "accumulate_fp16": (kernel(pv=fp16_pv), {"dtypes": "fp16"}, "fp16-h2-sq64-sk2048-d64-v_offset"),
    "accumulate_14_bits": (kernel(pv=hopper_pv), {"dtypes": "fp8"}, "fp8-sq16-sk4096-d64-v_offset"),
    "round_products": (kernel(qk=elementwise_qk), {}, "bf16-h4-sq4-sk300-d128-sharp"),
    "quantize_qk_int8": (kernel(qk=int8_qk), {}, "fp16-h2-sq130-sk300-d64"),
    "quantize_qk_fp8": (kernel(qk=fp8_qk), {}, "bf16-h2-sq130-sk300-d64"),
    "quantize_pv_fp8": (kernel(pv=fp8_pv), {}, "bf16-h2-sq130-sk300-d64"),
    "backward_prescale_k": (tutorial, {"backward": True}, "fp16-h2-sq128-sk128-d64-bwd-sharp"),
}
