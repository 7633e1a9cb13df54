"""An extreme input is named as the cause only if the kernel is right without it."""

import pytest
import torch
from support import check


def eager(fault):
    def attention(q, k, v, *, scale, causal, sinks=None, mask=None):
        s = (q[..., None, :] * k[:, :, None]).sum(-1).float() if fault == "fp16" else q.float() @ k.float().mT
        hidden = torch.ones(s.shape[2:], dtype=torch.bool).triu(k.shape[2] - q.shape[2] + 1) & causal
        if fault == "mask_first":
            s = s.masked_fill(hidden, -torch.inf) * scale
        else:
            s = (s * scale).masked_fill(hidden, -torch.inf)
        if mask is not None:
            s = s + (mask.flip(-1) * 3 if fault == "fp32_mask" and mask.dtype != q.dtype else mask)
        if sinks is not None:
            s = torch.cat([s, sinks[:, None, None].expand(*s.shape[:3], 1)], -1)
        out = (s.softmax(-1)[..., : k.shape[2]] @ v.float()).to(q.dtype)
        return out * torch.nan if fault == "always" else out

    return attention


FAULTS = [
    ("mask_first", "bf16-sq8-sk40-d32-scale0-causal", "wrong_scale", "a scale of 0 gives NaN"),
    ("mask_first", "bf16-sq8-sk40-d32-scalem0.125-causal", "wrong_scale", "a scale of -0.125 gives NaN"),
    (None, "fp16-sq5-sk40-d64-sinks-infsinks-seed1", "sink", "a sink of +inf gives NaN"),
    ("fp16", "fp16-sq2-sk9-d16-very_low", "overflow", "q.k overflows fp16 before it is scaled"),
    ("fp32_mask", "bf16-h2-sq8-sk40-d32-mask_bias-mtype_fp32", "mask_misread", "misread in float32"),
]


@pytest.mark.parametrize(("fault", "case", "cause", "words"), FAULTS)
def test_an_extreme_is_named(fault, case, cause, words):
    result = check(eager(fault), case)
    assert result.cause == cause, result.diagnosis
    assert words in result.diagnosis


@pytest.mark.parametrize("case", [case for _, case, _, _ in FAULTS])
def test_a_kernel_that_always_gives_nan_does_not_blame_the_input(case):
    assert check(eager("always"), case).cause == "unexplained"


def test_an_lse_that_overflows_fp16_is_named():
    def attention(q, k, v, *, scale):
        s = q.float() @ k.float().mT * scale
        return (s.softmax(-1) @ v.float()).half(), s.logsumexp(-1).half().float()

    assert check(attention, "fp16-sq8-sk40-d64-scale1-abyss").headline.startswith("the LSE overflows fp16")
