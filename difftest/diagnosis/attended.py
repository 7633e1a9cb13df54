"""Words for the keys that a wrong row misses, should not see, or weights wrongly."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .evidence import Evidence
from .model import Rows
from .slots import SlotRows
from .weights import ELSEWHERE, Weights, measure_weights

# Below this error/bound, an extra rounding is likelier than a wrong key.
_GROSS = 4
_SHOWN = 4
ONE_HOT = "with a one-hot V"


def _runs(indices: Tensor) -> list[tuple[int, int]]:
    """The first and the last of each run of ascending indices."""
    breaks = indices.diff() != 1
    firsts, lasts = indices[pad(breaks, (1, 0), value=True)], indices[pad(breaks, (0, 1), value=True)]
    return list(zip(firsts.tolist(), lasts.tolist(), strict=True))


def _listed(noun: str, indices: Tensor) -> str:
    runs = [str(a) if a == b else f"{a}-{b}" for a, b in _runs(indices)]
    more = f" and {len(runs) - _SHOWN} more ranges" * (len(runs) > _SHOWN + 1)
    return f"{noun}{'s' * (len(indices) > 1)} {', '.join(runs[:_SHOWN] if more else runs)}{more}"


def _place(evidence: Evidence, row: Rows, keys: Tensor) -> str:
    """Where the keys lie: in the row's top-k slots, in pages, or in tiles."""
    case, problem = evidence.context.case, evidence.problem
    if problem.indices is not None and not problem.extra_keys:
        listed = problem.indices[row.batch, int(row.positions)]
        if torch.isin(keys, listed).all():
            return _listed("top-k slot", torch.isin(listed, keys).nonzero()[:, 0])
    if problem.indices is not None or not case:
        return ""
    size, noun = (case.page_size, "page") if case.page_size else (evidence.tile_n, "KV tile")
    if row.band.seqlen_k <= size:
        return ""
    blocks, offsets = (keys // size).unique(), (keys % size).unique()
    place = "the sequence's " * (noun == "page") + _listed(noun, blocks)
    in_each = len(offsets) < size and len(keys) == len(blocks) * len(offsets)
    return f"{_listed('row', offsets)} of {place}" if in_each else f"in {place}"


def _common_factor(weights: Weights) -> float:
    """The factor that most weights share, as they do if the row sum has other keys, or else 1."""
    clear = (weights.right > 4 * weights.bound) & (weights.got > 0)
    if not clear.any():  # The keys that should have had all the weight are missing.
        clear = (weights.right > 0) & (weights.got > 0)
    if not clear.any():
        return 1.0
    ratios = (weights.got / weights.right)[clear].sort().values
    width = 1 + (weights.bound / weights.right)[clear].median()
    counts = torch.searchsorted(ratios, ratios * width) - torch.arange(len(ratios), device=ratios.device)
    first, count = int(counts.argmax()), int(counts.max())
    return float(ratios[first + count // 2]) if count >= max(len(ratios) / 3, min(2, len(ratios))) else 1.0


def _lines(evidence: Evidence, row: Rows, weights: Weights) -> list[str]:
    group_of, got, right, bound, visible, elsewhere = weights
    factor, sizes = _common_factor(weights), group_of.bincount()
    keys = torch.arange(len(group_of), device=got.device)
    seen = torch.isin(keys, (row.listed if isinstance(row, SlotRows) else row.keys)[~row.hidden[0]])
    # A smaller factor shrinks a weight's relative error, and not what underflows.
    allowed = 2 * bound * max(1.0, factor)
    differs = (got - factor * right).abs() > allowed
    unweighted = (visible > 0) & (got == 0)
    # A run of keys with no weight is missing if any of them should have one that shows.
    run = (~unweighted[group_of] & seen).cumsum(0)
    missing = unweighted[group_of] & seen & torch.isin(run, run[(unweighted & differs)[group_of] & seen])
    extra, wrong = (visible == 0) & differs, (visible > 0) & (got != 0) & differs

    if 2 * wrong.sum() > (visible > 0).sum() and missing.any() and len(_runs(keys[missing])) > _SHOWN:
        # Among weights that are mostly wrong, scattered zeros are those that underflow.
        wrong, missing = wrong | unweighted & differs, torch.zeros_like(missing)

    def line(words: str, flags: Tensor, detail: str = "") -> list[str]:
        if not flags.any():
            return []
        some = "some of " * (words != "missing" and bool((sizes[group_of[flags]] > 1).any()))
        place = _place(evidence, row, keys[flags])
        return [f"  {words}: {some}{_listed('key', keys[flags])}{f' ({place})' * bool(place)}{detail}"]

    ratios = (got / (factor * right))[wrong]
    alike = len(ratios) and 0 < ratios.max() < 1.1 * ratios.min()
    lines = [
        *line("missing", missing),
        *line("extra", extra[group_of], f", with a weight of {float(got[extra].sum()):.2g}"),
        *line(
            "weighted wrongly", wrong[group_of], f", by a factor of {ratios.median():.2g}" if alike else ""
        ),
    ]
    for words, weight in zip(ELSEWHERE, elsewhere.tolist(), strict=True):
        lines += [f"  extra: V of {words}, with a weight of {weight:.2g}"] * (weight > bound.min())
    if not lines and weights.wrong.any() and factor != 1:
        return [f"  every weight is {factor:.3g} times the right one"]
    return lines


def names_keys(lines: list[str]) -> bool:
    """Whether these lines of `attended` say that keys are missing or extra."""
    return any(line.startswith(("  missing:", "  extra:")) for line in lines)


def attended(evidence: Evidence) -> list[str]:
    """What the worst finite row attends to, or nothing if that cannot be told."""
    if evidence.of != "output" or (probe := evidence.probe) is None:
        return []
    worst = evidence.at(probe, evidence.severity).argmax()
    row = evidence.rows(probe.batch, probe.head, probe.positions[worst, None])
    if evidence.at(row, evidence.ratios).max() < _GROSS or not (weights := measure_weights(evidence, row)):
        return []
    start = f"{ONE_HOT}, row {int(row.positions)} of head {row.head} in batch entry {row.batch}"
    if not (weights.wrong.any() or weights.elsewhere.any()):
        return [f"{start} gives every key the right weight"]
    lines = _lines(evidence, row, weights)
    return [f"{start} shows its weights:", *lines] if lines else []
