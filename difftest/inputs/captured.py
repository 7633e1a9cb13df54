"""The tensors of a captured call. They are safetensors, which hold no code."""

import hashlib
from collections.abc import Sequence

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ..errors import UsageError
from ..spec import captures
from .raw import RawInputs


def digest(tensors: dict[str, Tensor]) -> str:
    state = hashlib.sha256()
    for name, x in sorted(tensors.items()):
        state.update(f"{name} {x.dtype} {list(x.shape)}".encode())
        state.update(x.contiguous().flatten().view(torch.uint8).numpy().data)
    return state.hexdigest()[:16]


def fill(raw: RawInputs, capture: str) -> None:
    """Copies a captured call into `raw`. A smaller case takes the leading part of each axis."""
    file = captures.find(capture)
    try:
        stored = load_file(file)
    except SafetensorError as error:
        raise UsageError(f"{file} is damaged ({error}). Capture it again.") from None
    if digest(stored) != capture:
        raise UsageError(f"{file} holds other tensors than its name says. Capture it again.")
    case = raw.case

    def leading(name: str, shape: Sequence[int]) -> Tensor:
        if name not in stored:
            raise UsageError(f"the case needs {name}, and {file} has none.")
        if any(wanted > size for wanted, size in zip(shape, stored[name].shape, strict=True)):
            has = list(stored[name].shape)
            raise UsageError(f"the case needs {name} of {list(shape)}, and {file} has {has}.")
        return stored[name][tuple(map(slice, shape))].to(raw.q.device)

    targets = {"q": raw.q, "sinks": raw.sinks}
    for name, x in (("k", raw.k), ("v", raw.v)):
        targets |= {name: x[:, :, case.extra_keys :], f"extra_{name}": x[:, :, : case.extra_keys]}
    for name in targets.keys() & stored.keys():
        targets[name].copy_(leading(name, targets[name].shape))
    rows = case.batch, case.seqlen_q
    if case.mask == "captured":
        if "mask" in stored:
            stored["mask"] = stored["mask"].expand(*stored["q"].shape[:3], -1)
        raw.mask = leading("mask", (case.batch, case.heads_q, case.seqlen_q, case.seqlen_k))
    if case.lengths == "captured":
        leading("lengths", (case.batch, 2))  # The case reads them itself.
    if case.alibi and "alibi_slopes" in stored:
        raw.captured["alibi_slopes"] = leading("alibi_slopes", (case.batch, case.heads_q))
    for pool, slots in (("", case.topk), ("extra_", case.extra_topk)):
        if slots and case.topk_slots == "captured":
            raw.captured[f"{pool}indices"] = leading(f"{pool}indices", (*rows, slots))
            raw.captured[f"{pool}topk_length"] = leading(f"{pool}topk_length", rows).clamp(max=slots)
