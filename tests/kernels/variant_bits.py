"""Kernels that are right in every call, but whose bits depend on how they are called."""

import torch
from tiled import kernel

wide, narrow = kernel("lse"), kernel("lse", tile_n=32)


def steady(q, k, v, *, scale, return_lse):
    out, lse = zip(
        *(
            wide(*one, scale=scale, causal=False)
            for one in zip(q[:, None], k[:, None], v[:, None], strict=True)
        ),
        strict=True,
    )
    return torch.cat(out), torch.cat(lse) if return_lse else None


def splits_when_alone(q, k, v, *, scale):
    return (narrow if len(q) == 1 else wide)(q, k, v, scale=scale, causal=False)


def other_path_without_lse(q, k, v, *, scale, return_lse):
    return (
        wide(q, k, v, scale=scale, causal=False)
        if return_lse
        else narrow(q, k, v, scale=scale, causal=False)[0]
    )
