"""Hypotheses about what is read: heads, batch entries, strides, channels and the order of keys."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from .context import dense_strides, restrided
from .evidence import Evidence, Hypothesis
from .model import Rows

Choice = Callable[[Rows], tuple[int, int]]


def read_from(rows: Rows, names: str, choose: Choice) -> Rows:
    batch, head = choose(rows)
    tensors = {name: getattr(rows.problem, "multiplied_q" if name == "q" else name) for name in names}
    heads = {name: (rows.head if name == "q" else head) % x.shape[1] for name, x in tensors.items()}
    return _with(rows, {name: x[batch % len(x), heads[name]] for name, x in tensors.items()})


def _with(rows: Rows, read: dict[str, Tensor]) -> Rows:
    return rows.but(
        **{name: x[rows.positions] if name == "q" else rows.select(x) for name, x in read.items()}
    )


def heads_and_batch(evidence: Evidence) -> Iterator[Hypothesis]:
    batch, heads_kv = evidence.problem.k.shape[:2]
    heads: dict[str, Choice] = {
        "h % Hkv, not h // group": lambda rows: (rows.batch, rows.head),
        "always the first": lambda rows: (rows.batch, 0),
        "always the last": lambda rows: (rows.batch, -1),
        "the next one": lambda rows: (rows.batch, rows.kv_head + 1),
        "the one before": lambda rows: (rows.batch, rows.kv_head - 1),
        "h // Hkv, not h // group": lambda rows: (rows.batch, rows.head // heads_kv),
    }
    entries: dict[str, Choice] = {
        "always the first": lambda rows: (0, rows.kv_head),
        "always the last": lambda rows: (-1, rows.kv_head),
        "the next one": lambda rows: (rows.batch + 1, rows.kv_head),
        "the one before": lambda rows: (rows.batch - 1, rows.kv_head),
    }
    for cause, what, choices, groups in (
        ("wrong_kv_head", "KV head", heads, ("kv", "k", "v") if heads_kv > 1 else ()),
        ("wrong_batch", "batch entry", entries, ("kv", "k", "v", "q") if batch > 1 else ()),
    ):
        for names in groups:
            for words, choose in choices.items():
                text = f"the wrong {what} is read for {' and '.join(names.upper())} (it fits: {words})"
                yield Hypothesis(cause, text, read_from, names=names, choose=choose)


def _restrided(rows: Rows, tensors: dict[str, Tensor]) -> Rows:
    heads = {"q": rows.head, "k": rows.kv_head, "v": rows.kv_head}
    return _with(rows, {name: x[rows.batch, heads[name]].to(rows.q.device) for name, x in tensors.items()})


def strides(evidence: Evidence) -> Iterator[Hypothesis]:
    given = dict(zip("qkv", evidence.strided, strict=False))
    mistakes: dict[str, Callable[[Tensor], tuple[int, ...]]] = {
        "as if dense, in the order BHSD": partial(dense_strides, order=(0, 1, 2, 3)),
        "as if dense, in the order BSHD": partial(dense_strides, order=(0, 2, 1, 3)),
        **{
            f"with the strides of {name.upper()}": partial(lambda _, y: y.stride(), y=y)
            for name, y in given.items()
        },
    }
    for words, strides_for in mistakes.items():
        found = {name: restrided(x, strides_for(x)) for name, x in given.items()}
        views = {name: x for name, x in found.items() if x is not None}
        for names in dict.fromkeys(("q", "k", "v", "kv", "qkv")):
            if set(names) <= views.keys():
                text = f"the strides of {' and '.join(names.upper())} are ignored: it is read {words}"
                yield Hypothesis("wrong_strides", text, _restrided, tensors={n: views[n] for n in names})


def _first_channels(rows: Rows, count: int) -> Rows:
    return rows.but(q=rows.q[:, :count], k=rows.k[:, :count])


def reordered(rows: Rows, name: str, order: Callable[[Tensor], Tensor]) -> Rows:
    keys = order(rows.keys)
    return rows.but(**{name: getattr(rows, name)[keys.where((keys >= 0) & (keys < len(keys)), rows.keys)]})


def _v_from_k(rows: Rows, start: int) -> Rows:
    return rows.but(v=rows.k[:, start : start + rows.v.shape[1]])


def contents(evidence: Evidence) -> Iterator[Hypothesis]:
    keys, head_dim, head_dim_v = evidence.keys, evidence.problem.k.shape[3], evidence.problem.v.shape[3]
    counts = {*(2**n for n in range(4, 10)), *((head_dim - 1) // step * step for step in (1, 8, 16, 32, 64))}
    for count in sorted(count for count in counts if 0 < count < head_dim):
        text = f"Q K' uses only the first {count} of the {head_dim} channels"
        yield Hypothesis("channels_dropped", text, _first_channels, count=count)
    tile = evidence.tile_n
    for name in "vk" if keys > tile else "":
        for words, order in (
            ("always the first", lambda j: j % tile),
            ("the one before", lambda j: j - tile),
            ("the one two before", lambda j: j - 2 * tile),
            ("the next one", lambda j: j + tile),
        ):
            text = f"the wrong tile of {name.upper()} is used: {words} (tiles of {tile} keys)"
            yield Hypothesis("wrong_tile", text, reordered, name=name, order=order)
    for bit in (bit for bit in (1, 2, 4, 8, 16, 32, 64) if bit < keys):
        text = f"the keys are permuted between P and V: P's column j meets V's row j ^ {bit}"
        yield Hypothesis(
            "keys_permuted", text, reordered, name="v", order=partial(torch.bitwise_xor, other=bit)
        )
    if head_dim >= head_dim_v:
        yield Hypothesis("wrong_tensor", "K is read in place of V", _v_from_k, start=0)
    if head_dim > head_dim_v:
        text = f"V is taken from the last {head_dim_v} columns of K"
        yield Hypothesis("wrong_tensor", text, _v_from_k, start=head_dim - head_dim_v)
