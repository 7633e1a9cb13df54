"""The serving kernel's logits. It applies the oracle's masks and biases to the keywords as it read them."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...oracle.logits import Modifiers, band_of, capped
from .sequences import Options, Sequence


def descale(options: Options, name: str, seq: Sequence) -> Tensor | float:
    """FP8's scale of q, k or v, for each query head."""
    if (scales := options.given[f"{name}_scale"]) is None:
        return 1.0
    head, count = torch.arange(len(seq.q), device=scales.device), scales.shape[1]
    owner = head % count if options.on("scales_by_query_head") else head // (len(head) // count)
    return scales[seq.number, owner, None, None]


def _modifiers(options: Options, seq: Sequence, **changes: Any) -> Modifiers:
    head, rows, keys = (torch.arange(n, device=seq.q.device) for n in (*seq.q.shape[:2], seq.k.shape[1]))
    given: dict[str, Any] = options.given | {"sequences": [(len(rows), seq.length)]} | changes
    if options.on("minus_one_is_last_key") and given["indices"] is not None:
        given["indices"] = given["indices"].where(given["indices"] >= 0, len(keys) - 1)
    band = band_of(given, len(rows), seq.length)._replace(shift=seq.shift)
    return Modifiers(given, seq.number, head[:, None], rows, keys, band)


def unmasked(options: Options, seq: Sequence) -> Tensor:
    """The (heads, rows, keys) logits after the softcap."""
    factor = descale(options, "q", seq) * descale(options, "k", seq)
    late = factor if options.on("descaled_after_softcap") else 1.0
    s = seq.q @ seq.k.mT * (factor / late * options.scale)
    if options.on("mask_before_softcap"):
        s = replace(_modifiers(options, seq), given={"mask": options.given["mask"]}).apply(s)
    return capped(s, options.given["softcap"]) * late


def masked(options: Options, seq: Sequence, s: Tensor) -> Tensor:
    """The logits `s` with the biases and the masks."""
    on, given = options.on, options.given
    at = _modifiers(options, seq, mask=None if on("mask_before_softcap") else given["mask"])
    if on("alibi_without_abs") and "alibi_slopes" in at.biases:
        s = s - 2 * at.biases["alibi_slopes"].float() * (
            at.keys > at.rows[:, None] + seq.length - len(at.rows)
        )
    s = s + at.apply(torch.zeros_like(s)) if on("k_tail_not_cleared") else at.apply(s)
    if on("mask_added_in_bf16") and given["mask"] is not None:
        s = s.bfloat16().float()
    if given["indices"] is None:
        return s
    # A kernel that gathers keys counts one as often as it meets it.
    inside = ~_modifiers(options, seq, indices=None).masks["window"] if given["window"] else None
    if inside is not None and on("topk_inside_window"):
        return s + (at.listed * inside).log()
    return s + (at.listed if inside is None else at.listed + inside).clamp(min=1).log()
