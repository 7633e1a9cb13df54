"""The serving kernel's logits: scales, the softcap, the causal mask and window, a mask tensor and top-k."""

import math

import torch
from torch import Tensor

from .sequences import Entry, Options
from .tiled import LOG2E

_SLOTS = 64  # the indices that are gathered at once


def descale(options: Options, name: str, entry: Entry) -> Tensor | float:
    """FP8's scale of q, k or v, for each query head."""
    on = options.on
    if options.descales is None or on(f"{name}_scale_ignored"):
        return 1.0
    scales = options.descales["qkv".index("k" if on("v_takes_k_scale") and name == "v" else name)]
    scales = scales[0 if on("scales_of_first_entry") else entry.number]
    head = torch.arange(len(entry.q), device=scales.device)
    owner = head % len(scales) if on("scales_by_query_head") else head // (len(head) // len(scales))
    if on("scales_in_powers_of_two"):
        scales = scales.log2().round().exp2()
    return scales[owner, None, None]


def capped(options: Options, entry: Entry) -> Tensor:
    """(heads, rows, keys), before any mask."""
    on, cap = options.on, options.softcap
    factor = descale(options, "q", entry) * descale(options, "k", entry)
    late = factor if on("descaled_after_softcap") else 1.0
    s = entry.q @ entry.k.mT * (factor / late * options.scale)
    if on("mask_before_softcap"):
        s = _with_tensor(options, entry, s)
    return (torch.tanh(s / cap) * cap if cap else s) * late


def masked(options: Options, entry: Entry, s: Tensor) -> Tensor:
    on, window = options.on, options.window
    row, key = (torch.arange(size, device=s.device) for size in s.shape[1:])
    if not on("mask_before_softcap"):
        s = _with_tensor(options, entry, s)
    ahead = key - row[:, None] - entry.shift
    # How often each key counts.
    times = ((ahead >= -window[0]) & (ahead <= window[1]) if window else torch.ones_like(ahead)).float()
    if options.indices is not None:
        listed = _listed(options, options.indices, entry.number, len(key))
        if on("topk_inside_window"):
            times = times * listed
        else:
            times = times + listed if window and not on("topk_drops_window") else listed
    if options.causal and not (on("mask_replaces_causal") and options.mask is not None):
        times = times * (ahead <= 0)
    times = times * (key < entry.length)
    s = s + times.log()
    return s if on("k_tail_not_cleared") else s.masked_fill(times == 0, -math.inf)


def _listed(options: Options, indices: Tensor, number: int, keys: int) -> Tensor:
    on = options.on
    slots = indices[0 if on("indices_of_first_entry") else number].long()
    if on("indices_of_first_row"):
        slots = slots[:1].expand_as(slots)
    used = slots >= 0
    if on("stops_at_minus_one"):
        used = used.cummin(-1).values
    if on("key_zero_is_unused"):
        used = slots > 0
    if on("last_slots_dropped") and slots.shape[1] > _SLOTS:
        used[:, slots.shape[1] // _SLOTS * _SLOTS :] = False
    if on("minus_one_is_first_key") or on("minus_one_is_last_key"):
        slots, used = slots.where(used, 0 if on("minus_one_is_first_key") else keys - 1), used | True
    times = torch.zeros(len(slots), keys + 1, device=slots.device)
    return times.scatter_add_(-1, slots.clamp(0, keys), used.float())[:, :keys]


def _with_tensor(options: Options, entry: Entry, s: Tensor) -> Tensor:
    on, mask = options.on, options.mask
    if mask is None or on("mask_tensor_ignored"):
        return s
    if on("mask_rows_assumed_dense") and mask.stride(2):
        mask = mask.as_strided(mask.shape, (*mask.stride()[:2], mask.shape[3], 1))
    if on("fp32_mask_read_as_bf16") and mask.dtype == torch.float32 and mask.stride(3) == 1:
        halves = torch.empty(0, dtype=torch.bfloat16, device=mask.device).set_(mask.untyped_storage())
        mask = halves.as_strided(mask.shape, mask.stride(), 2 * int(mask.storage_offset()))
    mask = mask[0 if on("mask_of_first_entry") else entry.number]
    mask = (mask[:1] if on("mask_of_first_head") else mask)[..., : s.shape[2]]
    if mask.dtype == torch.bool and on("boolean_mask_inverted"):
        mask = ~mask
    if mask.dtype == torch.bool and not on("boolean_mask_added"):
        mask = torch.where(mask, 0, -math.inf)
    # Pages may hold more rows than the mask has columns.
    bias = torch.nn.functional.pad(mask.float(), (0, s.shape[2] - mask.shape[2]))
    if on("masked_rows_average"):
        bias = bias.clamp(min=-1e30)
    if on("mask_scaled") or on("mask_without_log2e"):
        bias = bias * (abs(options.scale) if on("mask_scaled") else 1 / LOG2E)
    return (s + bias).bfloat16().float() if on("mask_added_in_bf16") else s + bias
