"""Hypotheses about a quantised cache, in any format: its scales, its RoPE columns, and a quantised Q."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from ..inputs.named_formats import E4M3, round_up
from .cache import Cache
from .evidence import Evidence, Hypothesis
from .model import Rows

# From a cache, a KV head and slots to the (slots, blocks) scales that the kernel applies to them.
Pick = Callable[[Cache, int, Tensor], Tensor]
_E4M3_MAX = 448.0


def _scales(rows: Rows, evidence: Evidence, name: str, pick: Pick) -> Tensor:
    found = [pick(evidence.caches[pool + name], rows.kv_head, x) for pool, x in evidence.slots(rows).items()]
    return torch.cat(found).masked_fill(rows.hidden.all(0)[:, None], 0)


def _rescaled(rows: Rows, evidence: Evidence, names: str, pick: Pick, source: str = "") -> Rows:
    """With other scales for these operands, which come from the same operand or else from `source`."""
    assert rows.problem.kv_format
    changed = {}
    for name in names:
        x, own = getattr(rows, name), _scales(rows, evidence, name, Cache.read_scales)
        factors = (_scales(rows, evidence, source or name, pick) / own).masked_fill(own == 0, 0)
        columns = evidence.caches[name].values.shape[3] - rows.problem.kv_format.rope
        factors = factors.repeat_interleave(columns // factors.shape[1], 1)[:, : x.shape[1]]
        changed[name] = torch.cat([x[:, :columns] * factors, x[:, columns:]], 1)
    return rows.but(**changed)


def _of_block(order: Callable[[Tensor, int], Tensor]) -> Pick:
    def pick(cache: Cache, head: int, slots: Tensor) -> Tensor:
        scales = cache.read_scales(head, slots)
        return scales[:, order(torch.arange(scales.shape[1], device=scales.device), scales.shape[1])]

    return pick


def _of_token(order: Callable[[Tensor, int], Tensor]) -> Pick:
    return lambda cache, head, slots: cache.read_scales(head, order(slots, cache.page_size))


def _in_memory(step: int) -> Pick:
    """The scale that is this many further on, where each token's follow those of the token before."""

    def pick(cache: Cache, head: int, slots: Tensor) -> Tensor:
        scales = torch.cat([cache.read_scales(head, slots + i) for i in (-1, 0, 1)], 1)
        return scales.roll(-step, 1).chunk(3, 1)[1]

    return pick


def _constant(cache: Cache, head: int, slots: Tensor, value: float) -> Tensor:
    return torch.full_like(cache.read_scales(head, slots), value)


def scales(evidence: Evidence) -> Iterator[Hypothesis]:
    caches = evidence.caches
    if not ((format := evidence.problem.kv_format) and caches.readable):
        return
    # Scales are found as if the largest code were 448. With another, a true scale of 1 has another value.
    picks: list[tuple[str, Pick]] = [
        ("the scales of {} are ignored", partial(_constant, value=largest / _E4M3_MAX))
        for largest in (_E4M3_MAX, 127.0, 6.0)
    ]
    blocks: dict[str, Pick] = {
        "always the first": _of_block(lambda j, n: 0 * j),
        "always the last": _of_block(lambda j, n: 0 * j + n - 1),
        "the next one": _of_block(lambda j, n: (j + 1) % n),
        "the one before": _of_block(lambda j, n: (j - 1) % n),
        "the next one, but for the last": _of_block(lambda j, n: (j + 1).clamp(max=n - 1)),
        "the one before, but for the first": _of_block(lambda j, n: (j - 1).clamp(min=0)),
        "the last block alone takes the one before": _of_block(lambda j, n: j.clamp(max=max(0, n - 2))),
        "the first block alone takes the next one": _of_block(lambda j, n: j.clamp(min=min(1, n - 1))),
        "the next one in memory": _in_memory(1),
        "the one before in memory": _in_memory(-1),
        "the other of its pair": _of_block(lambda j, n: (j ^ 1).clamp(max=n - 1)),
        "in reverse order": _of_block(lambda j, n: n - 1 - j),
        "as if blocks were twice as wide": _of_block(lambda j, n: j // 2),
    }
    tokens: dict[str, Pick] = {
        "the next one": _of_token(lambda i, size: i + 1),
        "the one before": _of_token(lambda i, size: i - 1),
        "the next one in its page": _of_token(lambda i, size: i - i % size + (i + 1) % size),
        "the one before in its page": _of_token(lambda i, size: i - i % size + (i - 1) % size),
        "the other of its pair": _of_token(lambda i, size: i ^ 1),
        "the first of its page or sequence": _of_token(lambda i, size: i - i % size),
        "that of the same offset in page or sequence 0": _of_token(lambda i, size: i % size),
        "the first of the cache": _of_token(lambda i, size: 0 * i),
    }
    heads: dict[str, Pick] = {"always the first": lambda cache, head, slots: cache.read_scales(0, slots)}
    for noun, choices in (("block", blocks if format.block else {}), ("token", tokens), ("head", heads)):
        for words, pick in choices.items():
            picks.append((f"a scale of {{}} comes from the wrong {noun} (it fits: {words})", pick))
    shared = caches["k"] is caches["v"]
    for (text, pick), names in itertools.product(picks, ("kv", "k", "v")):
        whose = "the cache" if shared and names == "kv" else " and ".join(names.upper())
        yield Hypothesis(
            "cache_scale", text.format(whose), _rescaled, evidence=evidence, names=names, pick=pick
        )
    if not shared and evidence.problem.k.shape == evidence.problem.v.shape:
        for name, source in ("vk", "kv"):
            apply = partial(_rescaled, evidence=evidence, names=name, pick=Cache.read_scales, source=source)
            yield Hypothesis("cache_scale", f"{name.upper()} gets the scales of {source.upper()}", apply)


def _transposed(cache: Cache, head: int, slots: Tensor, tokens: int, stored: bool) -> Tensor:
    """The scales if those of so many tokens are `stored`, or else read, block by block."""
    token, blocks = slots % cache.page_size % tokens, cache.read_scales(head, slots[:1]).shape[1]
    columns = []
    for block in range(blocks):
        at = token * blocks + block if stored else block * tokens + token
        other, column = (at % tokens, at // tokens) if stored else (at // blocks, at % blocks)
        columns.append(cache.read_scales(head, slots - token + other).gather(1, column[:, None]))
    return torch.cat(columns, 1)


def interleaved_scales(evidence: Evidence) -> Iterator[Hypothesis]:
    caches, format = evidence.caches, evidence.problem.kv_format
    if not (format and format.block and caches.readable):
        return
    size = caches["k"].page_size
    counts = [x for x in dict.fromkeys((4, size, 2, 8, 16, 32)) if 1 < x <= size]
    for tokens, stored, names in itertools.product(counts, (True, False), ("kv", "k", "v")):
        layouts = f"{tokens} tokens at a time", "token by token"
        text = "the scales of {} are transposed, as if stored {} and read {}"
        text = text.format(" and ".join(names.upper()), *layouts[:: 1 if stored else -1])
        pick = partial(_transposed, tokens=tokens, stored=stored)
        yield Hypothesis("cache_scale", text, _rescaled, evidence=evidence, names=names, pick=pick)


def _with_rope(rows: Rows, names: str, start: int, change: Callable[[Rows, Tensor], Tensor]) -> Rows:
    operands = {name: x for name in names if (x := getattr(rows, name)).shape[1] == rows.k.shape[1]}
    return rows.but(
        **{n: torch.cat([x[:, :start], change(rows, x[:, start:])], 1) for n, x in operands.items()}
    )


def _bytes_as_fp8(rows: Rows, x: Tensor) -> Tensor:
    return x.to(rows.problem.q.dtype).contiguous().view(E4M3)[:, : x.shape[1]].double()


def rope(evidence: Evidence) -> Iterator[Hypothesis]:
    problem, case = evidence.problem, evidence.context.case
    dim, count = problem.k.shape[3], problem.kv_format.rope if problem.kv_format else 0
    changes: dict[str, Callable[[Rows, Tensor], Tensor]] = {"is dropped": lambda rows, x: 0 * x}
    if count:
        changes["is read as FP8, though it has 16 bits"] = _bytes_as_fp8
    elif case and case.v_in_k:
        count = dim - case.head_dim_v
    if problem.kv_format and evidence.caches.readable:
        changes["is multiplied by the last block's scale, though it is not quantised"] = lambda rows, x: (
            x * _scales(rows, evidence, "k", Cache.read_scales)[:, -1:]
        )
    for (words, change), names in itertools.product(changes.items(), ("kv", "k", "v") if count else ()):
        where = "" if names == "kv" else f" in {names.upper()}"
        text = f"the RoPE part (the last {count} columns){where} {words}"
        yield Hypothesis("rope", text, _with_rope, names=names, start=dim - count, change=change)


def _quantized_q(rows: Rows, block: int, rope: int, rounded: bool, form: int) -> Rows:
    """Q in e4m3. Three `form`s of the division round ties in different ways."""
    q = rows.problem.q[rows.batch, rows.head, rows.positions].float()
    columns = q.shape[1] - rope
    x = q[:, :columns].unflatten(1, (-1, block or columns))
    amax = x.abs().amax(-1, keepdim=True).clamp(min=2.0**-60)
    scale = round_up(amax / _E4M3_MAX, 1) if rounded else amax / _E4M3_MAX
    codes = (x / scale, x * (1 / scale), x * (amax.new_tensor(_E4M3_MAX) / amax))[form]
    x = codes.clamp(-_E4M3_MAX, _E4M3_MAX).to(E4M3).float() * scale
    return rows.but(q=torch.cat([x.flatten(1), q[:, columns:]], 1))


def quantized_q(evidence: Evidence) -> Iterator[Hypothesis]:
    problem, dim = evidence.problem, evidence.problem.q.shape[3]
    if problem.quantized:
        return
    if problem.quantized_q is not None:
        text = "Q is not quantised, though it declares a q_format; if that is intended, leave q_format out"
        yield Hypothesis("precision", text, lambda x: x.but(q=problem.q[x.batch, x.head, x.positions]))
    own = (problem.kv_format.block or 0, problem.kv_format.rope) if problem.kv_format else (0, 0)
    names = {(0, 0, False): '"fp8_token"', (32, 0, True): '"mxfp8"'}
    for (block, rope), rounded in itertools.product(
        dict.fromkeys([(0, 0), (0, own[1]), own, (32, 0)]), (False, True)
    ):
        if dim <= rope or (dim - rope) % (block or 1):
            continue
        scale = f"a {'power-of-two ' * rounded}scale for each {f'{block} columns' if block else 'row'}"
        declare = names.get((block, rope, rounded), "a KVFormat that does this")
        text = (
            f"precision is lost: it quantises Q{f' but for its last {rope} columns' * bool(rope)} to e4m3, "
            f"with {scale}; if that is intended, declare q_format as {declare}"
        )
        for form in range(1 if rounded else 3):
            yield Hypothesis(
                "precision", text, _quantized_q, block=block, rope=rope, rounded=rounded, form=form
            )
