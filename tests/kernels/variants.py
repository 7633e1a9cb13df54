"""Correct kernels that round in different ways. None may fail, or be inconclusive, on any case."""

import torch
from tiled import kernel

import difftest

everything = difftest.implementation(dtypes=("bf16", "fp16", "fp32"))


def _normalise_then_round(q, k, v, *, scale, causal):
    k, v = (x.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    s = q.float() @ k.mT * scale
    if causal:
        seen = torch.ones(s.shape[2:], dtype=torch.bool, device=q.device).tril(s.shape[3] - s.shape[2])
        s = s.masked_fill(~seen, -torch.inf)
    return (s.softmax(-1).nan_to_num().to(q.dtype).float() @ v).to(q.dtype)


VARIANTS = {
    "plain": everything(kernel("lse")),
    "narrow_tiles": everything(kernel("lse", "reciprocal", tile_m=192, tile_n=48)),
    "exp2": everything(kernel("lse", "exp2", "q_scaled_in_fp32", tile_n=256)),
    "lazy": everything(kernel("lse", "lazy")),
    "backward": everything(kernel("lse", "lazy", "backward")),
    "split": everything(kernel("lse", "split")),
    "p_in_fp32": everything(kernel("lse", "p_in_fp32")),
    "sum_of_rounded_p": everything(kernel("lse", "sum_of_rounded_p")),
    "exp_cubic": kernel("lse", "exp_cubic"),
    "normalise_then_round": _normalise_then_round,
    "unnormalized": difftest.implementation(normalized=False)(kernel("lse", "lazy", "unnormalized")),
    "declared_prescale": difftest.implementation(numerics="prescale_q")(
        kernel("lse", "q_scaled_and_rounded")
    ),
    "declared_base_2": difftest.implementation(lse_base=2)(kernel("lse", "lse_base_2")),
}
globals().update(VARIANTS)
