"""Hypotheses about address arithmetic: the index into a page table, and the row within a page or a tile."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from ..oracle.logits import capped
from .cache import Address
from .evidence import Evidence, Hypothesis, best_few
from .model import Rows
from .sources import reordered
from .storage import for_k_and_v, read_at

Order = Callable[[Tensor], Tensor]  # from keys to the rows that are read for them
_PERIODS = (2, 4, 8, 16, 32, 64, 128, 256)
_EVERY_STRIDE_UP_TO = 16
_OPERANDS = ("kv", "k", "v")


def _strides(evidence: Evidence, width: int, size: int) -> list[int]:
    """Row strides that a kernel may assume for the page table."""
    pages = [-(-keys // size) for _, keys in evidence.problem.lengths]
    likely = {width - 1, width + 1, width // 2, 2 * width, len(pages), max(pages), pages[0]}
    likely |= {width + -width % step for step in _PERIODS}
    return sorted((likely | set(range(min(2 * width, _EVERY_STRIDE_UP_TO) + 1))) - {0, width})


def pages(evidence: Evidence) -> Iterator[Hypothesis]:
    if not (evidence.context.gets("page_table") and evidence.caches.readable):
        return
    right, size = evidence.caches.right_address, evidence.caches["k"].page_size
    table = evidence.context.buffers["page_table"][0, 0].long().to(evidence.problem.q.device)
    entries, width = table.shape

    def indexed(batch: int, key: Tensor, row: int = width, column: int = 1) -> tuple[Tensor, Tensor]:
        return table.flatten()[(batch * row + key // size * column).clamp(max=table.numel() - 1)], key % size

    def moved(batch: int, key: Tensor, step: int) -> tuple[Tensor, Tensor]:
        return right(batch, key)[0] + step, key % size

    def sized(batch: int, key: Tensor, other: int) -> tuple[Tensor, Tensor]:
        return right(batch, key // other * size)[0], key % size

    mistakes: dict[str, Address] = {
        "the page table is ignored: a sequence's page i is page i of the pool": (
            lambda batch, key: (key // size, key % size)
        ),
        "a sequence's first page is read in place of every other": lambda batch, key: right(
            batch, key % size
        ),
        "the page table is read as if transposed": partial(indexed, row=1, column=entries),
        "every second entry of the page table is read": partial(indexed, column=2),
        "every second entry of the page table is read, as if it held 64-bit integers": partial(
            indexed, row=2 * width, column=2
        ),
    }
    for step in (1, -1):
        mistakes[f"the page number from the table is off by {step:+}"] = partial(moved, step=step)
    for stride in _strides(evidence, width, size) if entries > 1 else ():
        text = f"the page table is read with a row stride of {stride}, and not {width}"
        mistakes[text] = partial(indexed, row=stride)
    for other in (other for other in _PERIODS[2:] if other != size):
        mistakes[f"the page table is indexed by key // {other}, and not by key // {size}"] = partial(
            sized, other=other
        )
    yield from for_k_and_v(evidence, "wrong_page", mistakes)


def _within(keys: Tensor, period: int, order: Order) -> Tensor:
    return keys - keys % period + order(keys % period) % period


def _orders(keys: int, page_size: int | None) -> Iterator[tuple[str, Order, Order | None]]:
    """Words for each order, the order, and its inverse if it has one."""
    up, down = (partial(Tensor.add, other=step) for step in (1, -1))
    yield "key j is read from row j + 1", up, down
    yield "key j is read from row j - 1", down, up
    for period in (x for x in dict.fromkeys((page_size or 2, *_PERIODS)) if 1 < x < 2 * keys):
        half, each = period // 2, f"of each {'page of ' * (period == page_size)}{period}"
        low, high = (f"rows {a}-{b}" if a < b else f"row {a}" for a, b in ((0, half - 1), (half, period - 1)))
        verb, swap = "are" if period > 2 else "is", partial(Tensor.add, other=half)
        orders: dict[str, tuple[Order, Order | None]] = {}
        if period % 2 == 0:
            orders |= {
                f"{high} {each} {verb} read from {low}": (partial(Tensor.remainder, other=half), None),
                f"{low} {each} {verb} read from {high}": (partial(lambda i, n: i % n + n, n=half), None),
                f"{low} and {high} {each} are swapped": (swap, swap),
            }
        if period > 2:
            orders[f"the rows {each} are read in reverse order"] = Tensor.bitwise_not, Tensor.bitwise_not
            orders[f"the rows {each} are rotated: row i is read from row i + 1"] = up, down
            orders[f"the rows {each} are rotated: row i is read from row i - 1"] = down, up
        for count in (count for count in (1, *_PERIODS) if count < half and period >= 16):
            first = f"the first {count} rows {each} are" if count > 1 else f"the first row {each} is"
            orders[f"{first} read in place of the others"] = partial(Tensor.remainder, other=count), None
        for words, (order, inverse) in orders.items():
            within = partial(_within, period=period)
            yield words, partial(within, order=order), inverse and partial(within, order=inverse)


def _in_cache(rows: Rows, names: str, order: Order, evidence: Evidence) -> Rows:
    right = evidence.caches.right_address
    return read_at(rows, evidence, names, lambda batch, key: right(batch, order(key).clamp(min=0)))


def _or_in_place(rows: Rows, names: str, order: Order) -> Rows:
    for name in names:
        rows = reordered(rows, name, order)
    return rows


def _wrapped(rows: Rows, names: str, order: Order) -> Rows:
    return _or_in_place(rows, names, lambda key: order(key) % max(1, rows.band.seqlen_k))


def _misfits(evidence: Evidence, rows: Rows, stored: Rows, orders: list[Order]) -> Tensor:
    """(orders, operands): roughly the error that each leaves in these rows, in one pass over K and V.

    `stored` has the rows of K and V that an order can reach.
    """
    sources = torch.stack([order(rows.keys) for order in orders]) % len(stored.k)
    own = rows.keys.expand_as(sources)
    logits = capped(rows.q.double() @ stored.k.T * rows.scale, rows.softcap)
    bias = sum(rows.biases.values(), torch.zeros_like(logits[:, : len(rows.k)]))
    bias = bias.masked_fill(rows.hidden, -math.inf)[:, None]
    got, found = evidence.at(rows, evidence.got).double()[:, None], []
    for names in _OPERANDS:
        of_k, of_v = (sources if name in names else own for name in "kv")
        p = (logits[:, of_k] + bias).softmax(-1).nan_to_num(0.0)
        out = p.new_zeros(*p.shape[:2], len(stored.v)).scatter_add_(-1, of_v.expand_as(p), p) @ stored.v
        # A free factor stands for a sink, or for an output that is not normalised.
        factor = (out * got).sum(-1, keepdim=True) / out.square().sum(-1, keepdim=True)
        found.append((factor.nan_to_num(0.0) * out - got).norm(dim=(0, 2)))
    return torch.stack(found, 1)


def slots(evidence: Evidence) -> Iterator[Hypothesis]:
    case, probe, caches = evidence.context.case, evidence.probe, evidence.caches
    if probe is None or evidence.of != "output":
        return
    stored = rows = evidence.rows(probe.batch, probe.head, probe.positions[-2:])
    # What is read past a sequence's end: the key's own row, the sequence's start, or what the buffer holds.
    reads: list[Callable[..., Rows]] = [_or_in_place, _wrapped]
    if caches.readable and case and (case.cached or case.packed):
        reads = [partial(_in_cache, evidence=evidence)]
        stored = read_at(rows, evidence, "kv", caches.right_address, evidence.keys + _PERIODS[-1])
        stored = stored.but(k=stored.k.nan_to_num(0.0), v=stored.v.nan_to_num(0.0))
    orders = list(_orders(evidence.keys, case.page_size if case else None))
    for index in best_few(_misfits(evidence, rows, stored, [order for _, order, _ in orders]).flatten()):
        (words, order, inverse), names = orders[index // len(_OPERANDS)], _OPERANDS[index % len(_OPERANDS)]
        for read in reads:
            text, other = f"{words}, for {' and '.join(names.upper())}", {"k": "v", "v": "k"}.get(names)
            # Unless a mask tells them apart, to permute K is to permute V the other way.
            mirrors = [Hypothesis("", "", x, names=other, order=inverse) for x in reads if inverse and other]
            if other and any(map(evidence.test, mirrors)):
                text += f", or the inverse for {other.upper()}: this case cannot tell which"
            found = Hypothesis("wrong_slot", text, read, names=names, order=order)
            # Permuting both shows only at an edge, as many other faults do, so every row must fit.
            if other or not inverse or ((finding := evidence.test(found)) and not finding.partial):
                yield found
