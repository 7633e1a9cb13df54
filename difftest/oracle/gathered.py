"""A top-k problem as many small dense ones, so that its cost does not grow with the cache."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..inputs.problem import Problem
from ..transfer import to_device
from .logits import band_of, listed_keys

# Below these, masking all the keys is as quick as gathering the listed ones.
_LEAST_KEYS, _KEYS_FOR_A_SLOT = 2048, 4
_GATHERED_ELEMENTS = {"cpu": 2**22, "cuda": 2**26}
# The fields that a gathered problem keeps, and those that it accounts for. Any other rules it out.
_KEPT = ("scale", "softcap", "sinks", "infinite_sinks", "quantized", "hopper_fp8")
_KNOWN = (
    *(*_KEPT, "q", "k", "v", "quantized_q", "causal", "top_left", "window", "sequences"),
    *("indices", "topk_length", "extra_keys", "extra_indices", "extra_topk_length"),
    *("kv_format", "k_source", "v_source", "q_scale", "k_scale", "v_scale"),
    *("lse_sink", "empty_lse", "dout", "nan"),
)


class Slots(NamedTuple):
    """Some queries, in order."""

    entry: Tensor
    row: Tensor
    keys: Tensor  # (queries, slots): ascending, with unused slots first, so that the last tile holds keys
    visible: Tensor


def _window_slots(problem: Problem) -> int:
    return problem.window[0] + 1 + (0 if problem.causal else problem.window[1]) if problem.window else 0


def _slot_count(problem: Problem) -> int:
    lists = (x.shape[-1] for x in (problem.indices, problem.extra_indices) if x is not None)
    return sum(lists, _window_slots(problem))


def worth_gathering(problem: Problem) -> bool:
    enough = max(_LEAST_KEYS, _KEYS_FOR_A_SLOT * _slot_count(problem))
    return problem.indices is not None and problem.k.shape[2] >= enough and problem.uses_only(_KNOWN)


def slots(problem: Problem, at_once: int) -> Iterator[tuple[int, Slots]]:
    """The keys of every query, for about this many slots at a time, with the number of the first query."""
    (batch, _, rows, _), device = problem.q.shape, problem.q.device
    lengths, step = to_device(problem.lengths, device), max(1, at_once // _slot_count(problem))
    for first in range(0, batch * rows, step):
        numbers = torch.arange(first, min(first + step, batch * rows), device=device)
        entry, row = numbers // rows, numbers % rows
        band = band_of(vars(problem), *lengths[entry, :, None].unbind(1))
        keys, diagonal = listed_keys(vars(problem), entry, row), row[:, None] + band.shift
        if problem.window:
            near = diagonal - band.left + torch.arange(_window_slots(problem), device=device)
            keys = torch.cat([keys, near.where((near >= 0) & (near < band.seqlen_k), -1)], 1)
        keys = keys.sort().values
        visible = (keys >= 0) & (keys < band.seqlen_k) & (row[:, None] < band.seqlen_q)
        visible &= keys.diff(prepend=keys[:, :1] - 1) != 0
        yield first, Slots(entry, row, keys, visible & (keys <= diagonal) if problem.causal else visible)


def gathered(problem: Problem) -> Iterator[Problem]:
    """Problems with a batch entry for each query, in order, and a key for each of its slots."""
    elements = _GATHERED_ELEMENTS.get(problem.q.device.type, _GATHERED_ELEMENTS["cpu"])
    for _, (entry, row, keys, visible) in slots(
        problem, elements // (problem.k.shape[1] * problem.k.shape[3])
    ):
        k = problem.k[entry[:, None], :, keys].transpose(1, 2)
        v = k if problem.v is problem.k else problem.v[entry[:, None], :, keys].transpose(1, 2)
        yield Problem(
            problem.q[entry, :, row, None],
            k,
            v,
            **{name: getattr(problem, name) for name in _KEPT},
            mask=visible[:, None, None],
            quantized_q=None if problem.quantized_q is None else problem.quantized_q[entry, :, row, None],
        )
