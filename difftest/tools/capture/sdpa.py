"""Intercepts calls of torch's scaled_dot_product_attention, and records them in the adapters' convention."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...errors import WriteError
from .describe import HIDDEN
from .recorder import Recorder

_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def _band(mask: Tensor, rows: int, keys: int) -> dict[str, Any] | None:
    """The options that give this mask, if it is causal or a window. More kernels take those."""
    if mask.dtype != torch.bool:
        if not ((mask == 0) | (mask <= HIDDEN)).all():
            return None
        mask = mask == 0
    mask = mask.cpu().expand(*mask.shape[:-2], rows, keys).reshape(-1, rows, keys)
    if mask.all():
        return {}
    for top_left in (False, True) if mask.any() else ():
        ahead = torch.arange(keys) - torch.arange(rows)[:, None] - (0 if top_left else keys - rows)
        seen = ahead[mask.any(0)]
        left, right = -int(seen.min()), int(seen.max())
        if min(left, right) >= 0 and (mask == (ahead >= -left) & (ahead <= right)).all():
            only_causal = right == 0 and -left == int(ahead.min())
            return {
                "causal": right == 0,
                "top_left": top_left,
                "window": None if only_causal else (left, right),
            }
    return None


class SdpaInterceptor(TorchFunctionMode):
    def __init__(self, record: Recorder) -> None:
        super().__init__()
        self._record = record

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        returned = func(*args, **(kwargs or {}))
        if func is torch.nn.functional.scaled_dot_product_attention:
            try:
                self._record_call(dict(zip(_ARGUMENTS, args, strict=False)) | (kwargs or {}), returned.dtype)
            except WriteError:
                raise
            except ValueError as error:
                self._record.skipped[str(error)] += 1
        return returned

    def _record_call(self, given: dict[str, Any], dtype: torch.dtype) -> None:
        """`dtype` is the output's, to which autocast has cast the inputs."""
        q, k, v = (given[name] for name in _ARGUMENTS[:3])
        if any(x.is_nested or x.dim() not in (3, 4) for x in (q, k, v)):
            raise ValueError("its tensors are nested, or have other than 3 or 4 dimensions")
        options: dict[str, Any] = {"causal": bool(given.get("is_causal")), "top_left": True}
        if (mask := given.get("attn_mask")) is not None and not self._record.full:
            if options["causal"] or type(mask) is not Tensor:
                raise ValueError("its mask is no plain tensor, or comes with is_causal")
            band = _band(mask, q.shape[-2], k.shape[-2])
            options = {"mask": mask} if band is None else band
        q, k, v = (x.to(dtype) if x.dim() == 4 else x.to(dtype)[None] for x in (q, k, v))
        self._record(q, k, v, scale=given.get("scale"), **options)
