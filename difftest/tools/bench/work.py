"""How much a case asks of a kernel, whatever the kernel really does."""

from ...spec.case import MAX_WINDOW, Case
from ...spec.dtypes import DTYPES


def _clamped_sum(first: int, count: int, top: int) -> int:
    """The sum of first, first + 1, ... over `count` terms, each held between 0 and `top`."""

    def positive(start: int) -> int:
        low, high = max(start, 0), max(start + count, 0)
        return (high * (high - 1) - low * (low - 1)) // 2

    return positive(first) - positive(first - top)


def _band(case: Case, queries: int, keys: int) -> tuple[int, int]:
    """Row 0 sees the keys from the first of these to before the second."""
    left, right = case.window or (MAX_WINDOW, MAX_WINDOW)
    diagonal = 0 if case.top_left else keys - queries
    return diagonal - left, diagonal + (0 if case.causal else right) + 1


def _logits(case: Case, queries: int, keys: int) -> int:
    start, stop = (_clamped_sum(edge, queries, keys) for edge in _band(case, queries, keys))
    if not case.topk:
        return stop - start
    second_pool = queries * min(case.extra_keys, case.extra_topk or 0)
    return min(queries * keys, queries * case.topk + (stop - start) * bool(case.window)) + second_pool


def _keys_read(case: Case, queries: int, keys: int) -> int:
    if case.topk:
        return min(keys + case.extra_keys, _logits(case, queries, keys))
    start, stop = _band(case, queries, keys)
    return max(0, min(keys, stop + queries - 1) - max(0, start)) if queries else 0


def flops(case: Case) -> int:
    """Of the two products, or the five of a backward pass. A mask tensor and unused top-k slots save none."""
    widths = 3 * case.head_dim + 2 * case.head_dim_v if case.backward else case.head_dim + case.head_dim_v
    return 2 * case.heads_q * widths * sum(_logits(case, *lengths) for lengths in case.sequences)


def bytes_moved(case: Case) -> int:
    """Q, the output, and the rows of K and V that some query sees, once each, and their gradients."""
    heads_kv = 1 if case.layout == "stride0" else case.heads_kv
    keys = heads_kv * sum(_keys_read(case, *lengths) for lengths in case.sequences)
    rows = case.heads_q * sum(queries for queries, _ in case.sequences)
    size = DTYPES[case.dtype].itemsize("kv")
    dims = (case.head_dim,) if case.shares_kv else (case.head_dim, case.head_dim_v)
    inputs = rows * case.head_dim * size + keys * sum(_token_bytes(case, dim, size) for dim in dims)
    return (inputs + rows * case.head_dim_v * max(size, 2)) * (2 if case.backward else 1)


def _token_bytes(case: Case, dim: int, itemsize: int) -> int:
    """Of one head's K or V. A kernel's own format counts as a byte for each value."""
    formats = {"v32": 656, "v4": 584, "fp8_token": dim + 4, "mxfp8": dim + dim // 32, "nvfp4": dim // 16 * 9}
    return formats.get(case.kv_format, dim) if case.kv_format else dim * itemsize
