"""Right values in the wrong place: rows, heads or columns that are permuted or copied."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..inputs.storage import packed, unpacked
from ..oracle.checks import excess_error
from .evidence import Evidence, Finding, evenly_spaced

_MOST_ROWS, _MOST_PAIRS = 256, 2**24
_AXES = (
    ("wrong_batch", "batch entry", "the wrong batch entry is read or written"),
    ("heads_permuted", "head", "the heads of Q or of the output are permuted"),
    ("rows_permuted", "row", "the rows of Q or of the output are permuted"),
)


def _rule(places: list[int], origins: list[int], noun: str) -> str:
    """How each place's origin follows from it."""
    pairs = list(zip(places, origins, strict=True))
    if len(set(origins)) == 1 and len(set(places)) > 1:
        return f"each holds {noun} {origins[0]}"
    if len(set(places)) > 2:
        if len(masks := {a ^ b for a, b in pairs}) == 1:
            return f"{noun} i holds {noun} i ^ {masks.pop()}"
        if len(steps := {b - a for a, b in pairs}) == 1:
            return f"{noun} i holds {noun} i {'+' if (step := steps.pop()) > 0 else '-'} {abs(step)}"
    shown = list(dict.fromkeys(pairs))
    return ", ".join(f"{noun} {a} holds {noun} {b}" for a, b in shown[:3]) + ", ..." * bool(shown[3:])


def _origins(got: Tensor, right: Tensor, bound: Tensor) -> Tensor | None:
    """For each row of `got`, the row of `right` that it matches. Most must match no second row."""
    units = bound.amax(0).clamp(min=1e-300)
    distances = torch.cdist(got.double() / units, right / units).nan_to_num(torch.inf)
    best = distances.topk(min(2, len(right)), largest=False).indices
    fits = (excess_error(got[:, None].expand(-1, best.shape[1], -1), right[best]) <= bound[best]).all(-1)
    return best[:, 0] if fits[:, 0].all() and fits[:, 1:].sum() <= len(got) // 4 else None


def columns(evidence: Evidence) -> Iterator[Finding]:
    rows = evenly_spaced(evidence.wrong_rows.flatten().nonzero()[:, 0], 4 * _MOST_ROWS)
    got, right, bound = (x.flatten(0, 2)[rows].T for x in (evidence.got, evidence.right, evidence.bound))
    places = evidence.columns.nonzero()[:, 0]
    if len(right) < 2 or len(places) * len(rows) < 16 or not got.isfinite().all() or not got[places].any():
        return
    if len(rows) > 1 and (origins := _origins(got[places], right, bound)) is not None:
        rule = _rule(places.tolist(), origins.tolist(), "column")
        yield Finding("columns_permuted", f"the columns of the output are permuted: {rule}")


def rows(evidence: Evidence) -> Iterator[Finding]:
    shape = evidence.got.shape[:3]
    count = min(_MOST_ROWS, max(4, _MOST_PAIRS // shape.numel()))
    places = evenly_spaced(evidence.wrong_rows.flatten().nonzero()[:, 0], count)
    got, right, bound = (x.flatten(0, 2) for x in (evidence.got, evidence.right, evidence.bound))
    if evidence.of == "lse":
        yield from _lse(evidence)
    elif len(places) > 1 and got.shape[1] >= 4 and got[places].isfinite().all() and got[places].any(-1).all():
        if (origins := _origins(got[places], right, bound)) is None:
            return
        here, there = torch.unravel_index(places, shape), torch.unravel_index(origins, shape)
        moved = [axis for axis in range(3) if (here[axis] != there[axis]).sum() > len(places) // 4]
        if len(moved) != 1:
            first, origin = ([int(index[0]) for index in side] for side in (here, there))
            text = (
                f"rows are permuted across heads or batch entries: {first} holds {origin}; check the layout"
            )
            yield Finding("rows_permuted", text)
            return
        cause, noun, what = _AXES[moved[0]]
        yield Finding(cause, f"{what}: {_rule(here[moved[0]].tolist(), there[moved[0]].tolist(), noun)}")


def _lse(evidence: Evidence) -> Iterator[Finding]:
    """Misplaced LSEs. One number can match any row by chance, so only regular rules are tried."""
    got, right, bound, wrong = (
        x[..., 0] for x in (evidence.got, evidence.right, evidence.bound, evidence.wrong)
    )
    if wrong.sum() < 3:
        return
    batch, heads, length = got.shape
    row = torch.arange(length, device=got.device)
    for size in (length, evidence.tile_m, 64, 32):
        leaders = (row // size * size, (row // size * size + size - 1).clamp(max=length - 1))
        if length > 1 and size > 1 and torch.equal(got, got[..., leaders[0]]) and got.isfinite().any():
            span = "head" if size >= length else f"{size} rows"
            fit = [((got - right[..., i]).abs() <= bound[..., i]) | (got == right[..., i]) for i in leaders]
            whose = ": the first row's" if fit[0].all() else ": the last row's" if fit[1].all() else ""
            if whose or (size >= length and got.ne(0).any()):
                text = f"the LSE is the same in every row of each {span}{whose}"
                yield Finding("lse_same_in_every_row", text)
                return
    layouts = {
        "it is stored as (B, Sq, H)": lambda x: x.mT.reshape(batch, heads, length),
        "it is read as (B, Sq, H)": lambda x: x.reshape(batch, length, heads).mT,
        "every head holds the first head's": lambda x: x[:, :1].expand_as(x),
        "every batch entry holds the first one's": lambda x: x[:1].expand_as(x),
    }
    if (case := evidence.context.case) and case.packed:
        queries = [count for count, _ in case.sequences]
        layouts["it is stored as (total rows, H)"] = lambda x: unpacked(
            packed(x, queries).mT.reshape(1, heads, -1), queries, x.clone()
        )
    for words, move in layouts.items():
        if (((got - move(right)).abs() <= move(bound)) | (got == move(right))).all():
            yield Finding("lse_misplaced", f"the LSE has right values in the wrong places: {words}")
