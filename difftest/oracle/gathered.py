"""A top-k problem as many small dense ones, so that its cost does not grow with the cache."""

from collections.abc import Iterator

import torch

from ..inputs.problem import Problem
from .logits import band_of, listed_keys

# Below these, masking all the keys is as quick as gathering the listed ones.
_LEAST_KEYS, _KEYS_FOR_A_SLOT = 2048, 4
_GATHERED_ELEMENTS = {"cpu": 2**22, "cuda": 2**26}
# The fields that a gathered problem keeps, and those that it accounts for. Any other rules it out.
_KEPT = ("scale", "softcap", "sinks", "infinite_sinks")
_KNOWN = (
    *(*_KEPT, "q", "k", "v", "quantized_q", "causal", "top_left", "sequences", "lse_sink", "empty_lse"),
    *("indices", "topk_length", "extra_keys", "extra_indices", "extra_topk_length"),
    *("kv_format", "k_source", "v_source"),
)


def _slots(problem: Problem) -> int:
    return sum(x.shape[-1] for x in (problem.indices, problem.extra_indices) if x is not None)


def worth_gathering(problem: Problem) -> bool:
    enough = max(_LEAST_KEYS, _KEYS_FOR_A_SLOT * _slots(problem))
    return problem.indices is not None and problem.k.shape[2] >= enough and problem.uses_only(_KNOWN)


def gathered(problem: Problem) -> Iterator[Problem]:
    """Problems with a batch entry for each query, in order, and a key for each of its slots."""
    (batch, _, rows, _), (_, heads_kv, _, head_dim), device = (
        problem.q.shape,
        problem.k.shape,
        problem.q.device,
    )
    lengths = torch.tensor(problem.lengths, device=device)
    step = _GATHERED_ELEMENTS.get(device.type, _GATHERED_ELEMENTS["cpu"]) // (
        _slots(problem) * heads_kv * head_dim
    )
    for numbers in torch.arange(batch * rows, device=device).split(max(1, step)):
        entry, row = numbers // rows, numbers % rows
        band = band_of(vars(problem), *lengths[entry, :, None].unbind(1))
        # In the order of the keys, with unused slots first, so that the last tile holds keys.
        keys = listed_keys(vars(problem), entry, row).sort().values
        visible = (keys >= 0) & (keys < band.seqlen_k) & (row[:, None] < band.seqlen_q)
        visible &= (keys <= row[:, None] + band.shift + band.right) & (
            keys.diff(prepend=keys[:, :1] - 1) != 0
        )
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
