"""What a list of cases covers."""

from collections import Counter
from collections.abc import Callable, Sequence

from .case import TILE, Case

FEATURES: dict[str, Callable[[Case], bool]] = {
    "MHA": lambda c: c.group == 1,
    "GQA": lambda c: c.group > 1 and c.heads_kv > 1,
    "MQA": lambda c: c.group > 1 and c.heads_kv == 1,
    "decode": lambda c: c.seqlen_q == 1,
    "heads packed into M": lambda c: c.seqlen_q < TILE // 2 <= c.seqlen_q * c.group,
    "partial Q tile": lambda c: c.seqlen_q % TILE != 0,
    "partial KV tile": lambda c: c.seqlen_k % TILE != 0,
    "Dv differs from D": lambda c: c.head_dim_v != c.head_dim,
    "scale": lambda c: c.scale is not None,
    "causal, bottom-right": lambda c: c.causal and not c.top_left,
    "causal, top-left": lambda c: c.causal and c.top_left,
    "window": lambda c: c.window is not None,
    "empty rows": lambda c: c.has_empty_rows,
    "sinks": lambda c: c.sinks,
    "softcap": lambda c: c.softcap is not None,
    "K is V": lambda c: c.k_is_v,
    "variable lengths": lambda c: c.lengths is not None,
    "packed": lambda c: c.packed,
    "paged KV": lambda c: c.page_size is not None,
    "split-KV": lambda c: c.splits is not None,
    "boolean mask": lambda c: c.mask is not None and c.mask_dtype == "bool",
    "additive mask": lambda c: c.mask is not None and c.mask_dtype != "bool",
    "top-k": lambda c: c.topk is not None,
    "backward": lambda c: c.backward is not None,
    "offsets past 2^32": lambda c: c.far is not None,
    "NaN in an input": lambda c: c.nan is not None,
    "shapes to refuse": lambda c: c.misshape is not None,
    "after another call": lambda c: c.after is not None,
    "many repeats": lambda c: c.repeats >= 100,
}
_FIELDS = ("dtype", "batch", "heads_q", "head_dim", "kv_tiles", "layout", "pattern")


def coverage(cases: Sequence[Case]) -> dict[str, dict[str, int]]:
    """For each topic, the number of cases that have each value."""
    topics = {"features": {name: sum(map(test, cases)) for name, test in FEATURES.items()}}
    for field in _FIELDS:
        counts = Counter(getattr(case, field) for case in cases)
        topics[field] = {str(value): counts[value] for value in sorted(counts)}
    return topics
