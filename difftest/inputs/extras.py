"""The inputs besides q, k and v: sinks, masks and quantisation scales.

Like the patterns, they use only exact operations, and stored case ids depend on their values.
"""

import math

import torch
from torch import Tensor

from ..spec.case import Case
from ..spec.features import MASK_LAYOUTS
from .raw import RawInputs, operand_dtype


def sink_logits(t: RawInputs, shape: tuple[int, ...]) -> Tensor:
    """float32, with values that survive a kernel's conversion to the input dtype."""
    sinks = t.sinks.to(operand_dtype(t.case, "out")).float()
    if t.case.inf_sinks and not (t.case.capture and sinks.isinf().any()):
        sinks[(1 - t.case.seed) % 3 :: 3], sinks[(2 - t.case.seed) % 3 :: 3] = math.inf, -math.inf
    return sinks


def mask_form(case: Case) -> tuple[tuple[int, ...], torch.dtype]:
    sizes = (case.batch, case.heads_q, case.seqlen_q, case.seqlen_k)
    shape = tuple(1 if axis in MASK_LAYOUTS[case.mask_layout] else size for axis, size in enumerate(sizes))
    dtypes = {"bool": torch.bool, "same": operand_dtype(case, "out"), "fp32": torch.float32}
    return shape, dtypes[case.mask_dtype]


def mask_values(t: RawInputs, shape: tuple[int, ...]) -> Tensor:
    """True, or a finite logit to add, where a key is visible. A logit is exact in the output's dtype."""
    dtype, exact_in = mask_form(t.case)[1], operand_dtype(t.case, "out")
    kind, (batch, heads, rows, keys) = t.case.mask, shape
    row, key = t.rows[-rows:, None], t.keys
    entry = torch.arange(batch, device=key.device).view(-1, 1, 1, 1)
    bias = torch.zeros(shape, device=key.device)
    if kind == "captured":
        bias += t.mask[:batch, :heads, -rows:].float()
        hidden = bias == -math.inf
    elif kind == "causal":
        hidden = key > row + (keys - len(t.rows))
    elif kind == "padding":  # on the left in even entries, and on the right in odd ones
        kept = (t.integers("mask", (batch, 1, 1, 1), keys) + 1).clamp(max=keys - keys // 2)
        hidden = torch.where(entry % 2 == 0, key < keys - kept, key >= kept)
    elif kind in ("random", "bias"):
        hidden = t.integers("mask", shape, 2 if kind == "random" else 8) == 0
        bias = t.normal("bias", shape) * 2 if kind == "bias" else bias
    else:  # blocks of 64 x 64, and the first 128 keys in every second group of 32 rows
        blocks = t.integers("mask", (batch, heads, len(t.rows) // 64 + 1, keys // 64 + 1), 3) == 0
        hidden = blocks[:, :, row // 64, key // 64] | ((row // 32 % 2 == 0) & (key < min(128, keys // 2)))
        # `blocks` has rows with no key. Under `lowest`, such a row would have no right answer in float32.
        hidden = (hidden | (row % 16 == 5) if kind == "blocks" else hidden) & (
            (key != keys - 1) | (row % 16 == 5) & (kind == "blocks")
        )
    if dtype == torch.bool:
        return ~hidden.expand(shape)
    fill = torch.finfo(dtype).min if kind == "lowest" else -math.inf
    return bias.clamp(min=torch.finfo(exact_in).min).to(exact_in).to(dtype).masked_fill(hidden, fill)


def quantized(t: RawInputs, name: str, x: Tensor, heads_kv: int) -> tuple[Tensor, Tensor]:
    """Returns x rounded to the operand's dtype times a scale for each (batch entry, KV head), and the scales.

    A scale has four significant bits, so its product with an FP8 value is exact in bf16.
    """
    dtype = operand_dtype(t.case, name)
    # 127 is float32's exponent bias. The largest value lands just under 2^8, which every FP8 dtype holds.
    bias = 127 - 8
    grouped = x.reshape(len(x), heads_kv, -1)
    exponent = torch.frexp(grouped.abs().amax(-1).clamp(min=2.0**-30)).exponent.long()
    random = t.integers(f"scale {name}", (len(x), heads_kv, 1, 1), 24)[..., 0, 0]
    scale = (((exponent + random // 8 + bias) << 23) + (random % 8 << 20)).int().view(torch.float32)
    values = (grouped / scale[..., None]).to(dtype).float() * scale[..., None]
    return values.view(x.shape), scale
