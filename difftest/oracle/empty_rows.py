"""The rows that see no key, for a kernel that leaves them undefined."""

import torch
from torch import Tensor

from ..inputs.conventions import NO_KEY
from ..inputs.outputs import OutputStorage
from ..inputs.problem import Problem
from .logits import modifiers_of

_LOGITS = 2**24


def empty_rows(problem: Problem) -> Tensor:
    """(B, Hq, Sq) flags."""
    (batch, heads, rows, _), device = problem.q.shape, problem.q.device
    distinct = torch.arange(1 if problem.mask is None else heads, device=device)[:, None]
    empty = torch.zeros(batch, heads, rows, dtype=torch.bool, device=device)
    step = max(1, _LOGITS // (len(distinct) * problem.k.shape[2]))
    for entry in range(batch):
        for part in torch.arange(rows, device=device).split(step):
            if (hidden := modifiers_of(problem, entry, distinct, part).hidden) is not None:
                empty[entry, :, part] = hidden.all(-1)
    return empty


class EmptyRowFiller:
    """Writes the right values over those rows of a kernel's results, so that no check sees them."""

    def __init__(self, stored: OutputStorage) -> None:
        problem = stored.problem
        self._empty = stored.view("lse", stored.store("lse", empty_rows(problem)))
        self._lse = problem.lse_of_no_key[:, None]

    def __call__(self, views: dict[str, Tensor]) -> None:
        """A result of the wrong form is left for the check of its form."""
        empty = self._empty
        for name in filter(views.__contains__, ("out", "dq", "lse", "max_logits")):
            x, wide = views[name], name in ("out", "dq")
            if not isinstance(x, Tensor) or not x.is_floating_point() or x.device != empty.device:
                continue
            if x.shape[: -1 if wide else None] == empty.shape:
                right = self._lse.to(x.dtype) if name == "lse" else 0 if wide else NO_KEY
                filled = torch.where(empty[..., None] if wide else empty, right, x.detach())
                if 0 in x.stride():  # A broadcast result cannot be written to.
                    views[name] = filled
                    continue
                with torch.inference_mode():  # In place, since the contract's checks follow its memory.
                    x.copy_(filled)
