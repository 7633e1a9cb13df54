"""A plain kernel for dense, paged, top-k and FP8 inputs, with a hook for each thing that it reads."""

import math

import torch


def _online(s, v, tile):
    """The usual loop, with no guard for a maximum that is still -inf."""
    peak, total, out = torch.full_like(s[..., :1], -math.inf), 0, 0
    for part, values in zip(s.split(tile, -1), v.split(tile, -2), strict=True):
        new = torch.maximum(peak, part.amax(-1, keepdim=True))
        p, rescale = (part - new).exp(), (peak - new).exp()
        peak, total, out = new, total * rescale + p.sum(-1, keepdim=True), out * rescale + p @ values
    return out / total


def kernel(
    of="kv",
    head=lambda h, group, count: h // group,
    entry=lambda b, count: b,
    page=lambda table, b, i: table[b, i],
    row=lambda j: j,
    sees=lambda i, j, left, right: (j >= i - left) & (j <= i + right),
    v_masked_by=None,
    listed=lambda indices: indices,
    length=lambda n: n,
    logits=lambda s: s,
    unscaled="",
    unguarded_tile=None,
):
    """`head`, `entry`, `page` and `row` apply to the operands in `of`. `sees` gets each row's diagonal.

    `v_masked_by` gives the row whose window zeroes each row's V.
    """

    def read(name, x, b, heads, keys, table):
        h, j, wrong = torch.arange(heads), torch.arange(keys), name in of
        group, size = heads // x.shape[1], x.shape[2]
        h, j = (head(h, group, x.shape[1]), row(j)) if wrong else (h // group, j)
        if table is None:
            return x[entry(b, len(x)) if wrong else b][h][:, j % size]
        i = j // size % table.shape[1]
        pages = page(table, b, i) if wrong else table[b, i]
        return x[pages.long().clamp(0, len(x) - 1), :, j % size].transpose(0, 1)[h]

    def attention(
        q,
        k,
        v,
        *,
        scale,
        causal,
        window=None,
        mask=None,
        indices=None,
        topk_length=None,
        page_table=None,
        seqlens_k=None,
        q_scale=None,
        k_scale=None,
        v_scale=None,
    ):
        outs, (_, heads, queries, _) = [], q.shape
        left, right = window or (2**30, 2**30)
        for b in range(len(q)):
            keys = k.shape[2] if seqlens_k is None else int(seqlens_k[b])
            x = {name: read(name, y.float(), b, heads, keys, page_table) for name, y in (("k", k), ("v", v))}
            x["q"] = q[b].float()
            for name, scales in zip("qkv", (q_scale, k_scale, v_scale), strict=True):
                if scales is not None and name not in unscaled:
                    x[name] = x[name] * scales[b].repeat_interleave(heads // k.shape[1])[:, None, None]
            s, values = logits(x["q"] @ x["k"].mT * scale), x["v"][:, None]
            diagonal = torch.arange(queries)[:, None] + keys - queries
            seen = sees(diagonal, torch.arange(keys), left, 0 if causal else right)
            s = s.masked_fill(~(seen if mask is None else seen & mask[b]), -math.inf)
            if v_masked_by:
                values = values * seen[v_masked_by(torch.arange(queries)), :, None]
            if indices is not None:
                at = listed(indices[b].long())
                if topk_length is not None:
                    at = at.where(torch.arange(at.shape[1]) < length(topk_length[b, :, None]), -1)
                s = s.gather(-1, at.clamp(min=0).expand(heads, -1, -1)).masked_fill(at < 0, -math.inf)
                values = x["v"][:, at.clamp(min=0)]
            s = s[:, :, None]
            out = _online(s, values, unguarded_tile) if unguarded_tile else s.softmax(-1) @ values
            outs.append(out.masked_fill((s == -math.inf).all(-1, keepdim=True), 0)[:, :, 0])
        return torch.stack(outs).to(q.dtype if q_scale is None else torch.bfloat16)

    return attention


def _flat(table, index):
    return table.flatten()[index.clamp(max=table.numel() - 1)]


def _band(first, last):
    """A kernel whose rows see the keys from `first(i, left)` to `last(i, right)`."""
    return kernel(sees=lambda i, j, left, right: (j >= first(i, left)) & (j <= last(i, right)))


def _left(first):
    return _band(first, lambda i, right: i + right)


DENSE, GQA = "bf16-sq8-sk192-d32", "bf16-h8-hkv4-sq4-sk40-d32"
PAGED, WINDOW = "bf16-b3-h2-hkv1-sq2-sk96-d32-page16", "bf16-sq72-sk230-d16-causal-win100_0"
RAGGED = "bf16-b3-h2-hkv1-sq2-sk200-d32-len_ragged-page16"
SECOND_HALF = "rows 32-63 of each 64 are read from rows 0-31"
# The kernel, its case, its cause, and words of its diagnosis.
NAMED = {
    "v_second_half": (
        kernel("v", row=lambda j: j & ~32),
        "bf16-sq1-sk64-d256-page16",
        "wrong_slot",
        f"{SECOND_HALF}, for V",
    ),
    "k_second_half": (kernel("k", row=lambda j: j & ~32), DENSE, "wrong_slot", f"{SECOND_HALF}, for K"),
    "first_rows_of_page": (
        kernel(row=lambda j: j - j % 16 + j % 4),
        RAGGED,
        "wrong_slot",
        "first 4 rows of each page of 16 are read in place of the others, for K and V",
    ),
    "odd_rows": (kernel(row=lambda j: j | 1), DENSE, "wrong_slot", "row 0 of each 2 is read from row 1"),
    "v_page_reversed": (
        kernel("v", row=lambda j: j ^ 15),
        PAGED,
        "wrong_slot",
        "in reverse order, for K, or the inverse for V",
    ),
    "pages_reversed_under_a_mask": (
        kernel(row=lambda j: j ^ 15),
        "bf16-sq20-sk48-d32-causal-page16",
        "wrong_slot",
        "in reverse order, for K and V",
    ),
    "v_one_row_on": (kernel("v", row=lambda j: j + 1), DENSE, "wrong_slot", "from row j + 1, for V"),
    "page_plus_one": (
        kernel(page=lambda t, b, i: t[b, i] + 1),
        PAGED,
        "wrong_page",
        "off by +1, for K and V",
    ),
    "v_page_minus_one": (kernel("v", page=lambda t, b, i: t[b, i] - 1), RAGGED, "wrong_page", "-1, for V"),
    "logical_page": (kernel(page=lambda t, b, i: i), PAGED, "wrong_page", "the page table is ignored"),
    "table_rows_swapped": (
        kernel(page=lambda t, b, i: t[2 - b, i]),
        RAGGED,
        "wrong_page",
        "entry 0 reads 2",
    ),
    "table_stride": (
        kernel(page=lambda t, b, i: _flat(t, b * 4 + i)),
        PAGED,
        "wrong_page",
        "a row stride of 4, and not 6",
    ),
    "table_transposed": (
        kernel("k", page=lambda t, b, i: _flat(t, i * 3 + b)),
        PAGED,
        "wrong_page",
        "transposed, for K",
    ),
    "table_as_int64": (
        kernel(page=lambda t, b, i: _flat(t, b * 6 + 2 * i)),
        PAGED,
        "wrong_page",
        "every second entry",
    ),
    "heads_reversed": (
        kernel(head=lambda h, group, count: count - 1 - h // group),
        GQA,
        "wrong_kv_head",
        "K and V (it fits: Q heads 0-1 read 3, Q heads 2-3 read 2,",
    ),
    "v_heads_paired": (
        kernel("v", head=lambda h, group, count: h // group ^ 1),
        f"{GQA}-page16",
        "wrong_kv_head",
        "for V (it fits: Q heads 0-1 read 1,",
    ),
    "gathered_odd_heads": (
        kernel("k", head=lambda h, group, count: h // group | 1),
        "bf16-h8-hkv4-sq2-sk9000-d16-topk32",
        "wrong_kv_head",
        "for K (it fits: Q heads 0-1 read 1,",
    ),
    "head_blocks_span_groups": (
        kernel(head=lambda h, group, count: h // 16 // -(-group // 16)),
        "fp16-h48-hkv2-sq1-sk40-d64-page16",
        "wrong_kv_head",
        "(it fits: Q heads 24-31 read 0)",
    ),
    "entries_reversed": (
        kernel(entry=lambda b, count: count - 1 - b),
        "bf16-b4-sq4-sk40-d32",
        "wrong_batch",
        "entry 0 reads 3",
    ),
    "window_wider": (_left(lambda i, left: i - left - 37), WINDOW, "wrong_window", "(137, 0) fits"),
    "window_wider_in_pages": (
        _left(lambda i, left: i - 2 * left),
        "bf16-b3-sq2-sk300-d32-causal-win40_0-len_ragged-page16",
        "wrong_window",
        "(80, 0) fits",
    ),
    "window_halved_on_both_sides": (
        _band(lambda i, left: i - left // 2, lambda i, right: i + right // 2),
        "bf16-sq20-sk120-d16-win60_24",
        "wrong_window",
        "(30, 12) fits, and it should be (60, 24)",
    ),
    "window_with_weightless_right_edge": (
        _left(lambda i, left: i - left // 3),
        "bf16-sq130-sk391-d16-win1000_1000-ramp_down",
        "wrong_window",
        "(333, 1000) fits",
    ),
    "window_moved": (
        _band(lambda i, left: i - left - 7, lambda i, right: i + right - 7),
        WINDOW,
        "wrong_window",
        "moved by -7 keys",
    ),
    "window_by_row_tiles": (
        _left(lambda i, left: -((left - i) // 32) * 32),
        WINDOW,
        "wrong_window",
        "rounded inward to tiles of 32 keys, at its left edge",
    ),
    "window_by_block": (
        _left(lambda i, left: (i[torch.arange(len(i)) // 64 * 64] - left) // 64 * 64),
        WINDOW,
        "wrong_window",
        "only skips whole tiles",
    ),
    "window_of_last_row": (
        _left(lambda i, left: i[-1] - left),
        "bf16-sq8-sk200-d32-causal-win50_0",
        "wrong_window",
        "last row",
    ),
    "v_masked_by_first_row": (
        kernel(v_masked_by=lambda i: i - i % 16),
        "fp16-b2-h2-sq20-sk70-d64-win9_9-page16",
        "wrong_window",
        "V is masked by the window of the first row of each block of 16,",
    ),
    "v_masked_by_last_row_of_packed_heads": (
        kernel(v_masked_by=lambda i: i - i % 5 + 4),
        "fp16-h3-hkv1-sq20-sk70-d32-causal-win9_0",
        "wrong_window",
        "the last row of each block of 5,",
    ),
    "window_unasked": (_left(lambda i, left: i - 63), "bf16-sq20-sk120-d16-causal", "mask_unasked", "63"),
    "diagonal_moved": (
        _band(lambda i, left: i - left, lambda i, right: i + 5),
        "bf16-sq20-sk120-d16-causal",
        "mask_alignment",
        "moved by +5 keys",
    ),
    "topk_length_in_eights": (
        kernel(length=lambda n: n + -n % 8),
        "bf16-sq12-sk200-d32-topk96-tlen",
        "topk_length",
        "rounded up to a tile of 8",
    ),
    "topk_length_in_64s": (
        kernel(length=lambda n: n + -n % 64),
        "bf16-b2-sq40-sk300-d32-page64-topk128-tlen",
        "topk_length",
        "rounded up to a tile of 64",
    ),
    "indices_from_one": (
        kernel(listed=lambda x: (x - 1).clamp(min=0).where(x >= 0, -1)),
        "bf16-sq4-sk300-d32-topk32",
        "topk_misread",
        "off by -1",
    ),
}
