"""Words for where in an output something is wrong, in a kernel author's terms."""

from torch import Tensor

from ..spec.case import TILE

_AXES = ("batch entries", "heads", "rows", "columns")
_BY_CHANCE = 1e-7


def _runs(indices: list[int]) -> list[str]:
    runs: list[list[int]] = []
    for index in indices:
        if runs and runs[-1][1] == index - 1:
            runs[-1][1] = index
        else:
            runs.append([index, index])
    return [str(a) if a == b else f"{a}-{b}" for a, b in runs]


def _periodic(indices: list[int], size: int, tile: int | None) -> str | None:
    """The narrowest band that recurs, unless scattered errors could form it by chance."""
    bands: list[tuple[int, int, int, int, int]] = []
    for period in dict.fromkeys((tile or 128, 256, 128, 64, 32, 16, 8, 4, 2)):
        offsets = [index % period for index in indices]
        low, high = min(offsets), max(offsets)
        repeats = len({index // period for index in indices})
        share = sum(low <= index % period <= high for index in range(indices[0], indices[-1] + 1))
        regular = len(indices) > 3 and len(indices) == sum(low <= i % period <= high for i in range(size))
        if repeats > 1 and (regular or (share / (indices[-1] - indices[0] + 1)) ** len(indices) < _BY_CHANCE):
            bands.append((share, len(bands), low, high, period))
    if not bands:
        return None
    _, _, low, high, period = min(bands)
    return f"{low if low == high else f'{low}-{high}'} of each {'tile' if period == tile else period}"


def _describe(name: str, indices: list[int], size: int, tile: int | None) -> str:
    runs = _runs(indices)
    if name in _AXES[:2] and size > 2 and indices == list(range(1, size)):
        return f"{name} after the first"
    if band := len(runs) > 1 and _periodic(indices, size, tile):
        return {"0 of each 2": f"even {name}", "1 of each 2": f"odd {name}"}.get(band, f"{name} {band}")
    if len(runs) > 2 and indices[-1] - indices[0] > 0.9 * size:
        return "" if len(indices) > 0.9 * size else f"{len(indices):,} of the {size:,} {name}"
    text = ",".join(runs) if len(runs) <= 4 else f"{indices[0]}-{indices[-1]} ({len(indices):,} of them)"
    if tile and size > tile and indices[0] // tile == (size - 1) // tile:
        text += " (the last, partial tile)" if size % tile else " (the last tile)"
    elif tile and size > 2 * tile and runs == [f"{tile}-{size - 1}"]:
        text += " (every tile after the first)"
    return f"{name.replace('ies', 'y').removesuffix('s') if len(indices) == 1 else name} {text}"


def place(bad: Tensor, tile_m: int = TILE) -> str:
    """Such as "heads after the first; rows 96-127 of each tile". A wholly wrong axis is left out."""
    parts = []
    for axis, name in enumerate(_AXES[: bad.dim()] if bad.dim() > 1 else ["heads"]):
        hit = bad.movedim(axis, 0).reshape(bad.shape[axis], -1).any(1)
        if not hit.all():
            indices = hit.nonzero().flatten().tolist()
            parts.append(_describe(name, indices, len(hit), tile_m if name == "rows" else None))
    return "; ".join(filter(None, parts))


def count(bad: Tensor) -> str:
    return f"{int(bad.sum()):,} of {bad.numel():,}"


def locate(bad: Tensor) -> str:
    return f"{count(bad)}, in {where}" if (where := place(bad)) else count(bad)
