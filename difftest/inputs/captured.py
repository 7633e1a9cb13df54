"""The tensors of a captured call. They are safetensors, which hold no code."""

import hashlib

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
    mask, case = stored.pop("mask", None), raw.case
    for name, x in stored.items():
        target = getattr(raw, name)
        if any(wanted > size for wanted, size in zip(target.shape, x.shape, strict=True)):
            raise UsageError(
                f"the case needs {name} of {list(target.shape)}, and {file} has {list(x.shape)}."
            )
        target.copy_(x[tuple(map(slice, target.shape))])
    if case.mask == "captured":
        if mask is None:
            raise UsageError(f"the case needs a mask, and {file} has none.")
        whole = mask.to(raw.q.device).expand(*stored["q"].shape[:3], -1)
        raw.mask = whole[: case.batch, : case.heads_q, : case.seqlen_q, : case.seqlen_k]
