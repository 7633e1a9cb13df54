"""How much a case asks of a kernel, whatever the kernel really does."""

from ..case.model import MAX_WINDOW, Case


def _clamped_sum(first: int, count: int, top: int) -> int:
    """The sum of first, first + 1, ... over `count` terms, each held between 0 and `top`."""

    def positive(start: int) -> int:
        low, high = max(start, 0), max(start + count, 0)
        return (high * (high - 1) - low * (low - 1)) // 2

    return positive(first) - positive(first - top)


def _band(case: Case) -> tuple[int, int]:
    """Row 0 sees the keys from the first of these to before the second."""
    left, right = case.window or (MAX_WINDOW, MAX_WINDOW)
    diagonal = 0 if case.top_left else case.seqlen_k - case.seqlen_q
    return diagonal - left, diagonal + (0 if case.causal else right) + 1


def flops(case: Case) -> int:
    """Of the two products, over the visible keys."""
    start, stop = (_clamped_sum(edge, case.seqlen_q, case.seqlen_k) for edge in _band(case))
    return 2 * case.batch * case.heads_q * (stop - start) * (case.head_dim + case.head_dim_v)


def bytes_moved(case: Case) -> int:
    """Q, the output, and the rows of K and V that some query sees, once each."""
    start, stop = _band(case)
    keys = max(0, min(case.seqlen_k, stop + case.seqlen_q - 1) - max(0, start))
    heads_kv = 1 if case.layout == "stride0" else case.heads_kv
    shared = heads_kv * keys * (case.head_dim + (0 if case.k_is_v else case.head_dim_v))
    own = case.heads_q * case.seqlen_q * (case.head_dim + case.head_dim_v)
    return case.batch * (shared + own) * (4 if case.dtype == "fp32" else 2)
