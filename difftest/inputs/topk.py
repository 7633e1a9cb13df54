"""The top-k indices of a case, and their lengths. Stored case ids depend on these values."""

import torch
from torch import Tensor

from .raw import RawInputs

# A row steps through its keys by one of these. All are above every length, and all but the second are prime.
_STEPS = (16777259, 28657019, 39916801, 47326693, 53471161, 67867979, 79999987, 98764321)
_LARGEST_TILE, _EDGE = 128, 64
_INT32_MAX = 2**31 - 1


def _row_numbers(t: RawInputs, rows: int) -> Tensor:
    """(B, rows, 1): numbers that count on through the batch, so that decode steps differ too."""
    return torch.arange(t.case.batch * rows, device=t.keys.device).view(-1, rows, 1) + t.case.seed


def _gaps(number: Tensor, slot: Tensor) -> Tensor:
    """Unused slots. In turn: the first tile, the last, every second, all, all but one slot, and none."""
    count = len(slot)
    size = min(_LARGEST_TILE, 1 << max(0, count.bit_length() - 2))
    tile, last = slot // size, (count - 1) // size
    kinds = [tile == 0, tile == last, tile % 2 == 1, slot >= 0, slot < count - 1, slot < 0]
    return torch.stack(kinds)[number[..., 0] % len(kinds)]


def lengths(t: RawInputs, shape: tuple[int, ...], pool: str = "") -> Tensor:
    """(B, Sq): any length, all the slots, one near a multiple of 64, or 0."""
    count = (t.case.extra_topk if pool else t.case.topk) or 0
    rows = 1 if t.case.topk_length == "seq" else shape[1]
    if (captured := t.captured.get(f"{pool}topk_length")) is not None:
        return captured[:, :rows].expand(shape).contiguous()
    number = _row_numbers(t, rows)[..., 0] + 3 * bool(pool)
    random = t.integers(f"{pool}topk_length", (shape[0], 1, rows, 1), 2**30)[:, 0, :, 0]
    edge = ((random // 3 % (count // _EDGE + 1)) * _EDGE + random % 3 - 1).clamp(1, count)
    length = torch.where(number % 5 == 2, edge, random % count + 1).masked_fill(number % 5 == 1, count)
    return length.masked_fill(number % 7 == 4, 0).expand(shape).int().contiguous()


def indices(t: RawInputs, shape: tuple[int, ...], pool: str = "") -> Tensor:
    """(B, Sq, topk). No row lists a key twice, nor one that its window holds or its causal mask hides.

    Beyond a row's `topk_length`, every slot holds a key, which the kernel must ignore.
    `pool` is "" or "extra_".
    """
    case, device, count = t.case, t.keys.device, shape[2]
    pairs = [(queries, case.extra_keys if pool else keys) for queries, keys in case.sequences]
    queries, keys = torch.tensor(pairs, device=device).view(-1, 1, 1, 2).unbind(-1)
    slot, row = torch.arange(count, device=device), t.rows[:, None]
    diagonal = row if case.top_left else row + keys - queries
    start, step, used = t.integers(f"{pool}topk", (1, *shape[:2], 3), 2**30)[0].split(1, -1)
    step = torch.tensor(_STEPS, device=device)[step % 8]
    listed = (start + slot * step) % keys.clamp(min=1)
    unused = slot >= keys // step.gcd(keys)  # From there on, the keys would repeat.
    if case.topk_slots == "mixed":
        # One slot in 8. Every fourth row also ends in unused slots, and every 16th has nothing else.
        unused = unused | (t.integers(f"{pool}unused", (1, *shape), 8)[0] == 0)
        unused |= (row % 4 == 1) & (slot > used % count) | (row % 16 == 6)
    elif case.topk_slots == "gaps":
        # The two pools have the same gaps in six rows, and other ones in the next six.
        number = _row_numbers(t, shape[1])
        unused = unused | _gaps(number + 2 * (number // 6 % 2 == 1) if pool else number, slot)
    elif case.topk_slots == "recent" and not pool:
        recent = (diagonal + 1 - count).clamp(min=0) + slot
        unused = (recent > diagonal) | (recent >= keys)
        listed = recent.where(~unused, listed)
    elif (captured := t.captured.get(f"{pool}indices")) is not None:
        unused = (captured < 0) | (captured >= keys)
        listed = captured.where(~unused, listed)
    ahead = listed - diagonal
    if case.causal:
        unused = unused | (ahead > 0)
    if case.window:
        unused = unused | (ahead >= -case.window[0]) & (ahead <= case.window[1])
    if case.topk_length:
        unused = torch.where(slot >= lengths(t, shape[:2], pool)[..., None], keys == 0, unused)
    return listed.masked_fill(unused, -1).int()


def out_of_range(listed: Tensor, limit: Tensor | int) -> Tensor:
    """Unused slots take turns to hold `limit`, the least invalid index; a larger one; 2^31 - 1; and -1."""
    turn = (listed < 0).cumsum(-1) % 4
    beyond = torch.where(turn < 3, limit + (turn == 2) * 77, _INT32_MAX)
    return torch.where((listed < 0) & (turn != 0), beyond, listed).int()
