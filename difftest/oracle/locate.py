"""Words for where in an output something is wrong."""

from torch import Tensor

_AXES = ("batch", "heads", "rows", "columns")


def _runs(indices: list[int]) -> str:
    runs: list[list[int]] = []
    for index in indices:
        if runs and runs[-1][1] == index - 1:
            runs[-1][1] = index
        else:
            runs.append([index, index])
    if len(runs) > 4:
        return f"{len(indices)} within {indices[0]}-{indices[-1]}"
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in runs)


def locate(bad: Tensor) -> str:
    """Such as "96 of 8,192 (heads 1; rows 125-127)". An axis that is hit throughout is left out."""
    parts = []
    for axis, name in enumerate(_AXES[: bad.dim()]):
        hit = bad.movedim(axis, 0).flatten(1).any(1)
        if not hit.all():
            parts.append(f"{name} {_runs(hit.nonzero().flatten().tolist())}")
    return f"{int(bad.sum()):,} of {bad.numel():,}" + (f" ({'; '.join(parts)})" if parts else "")
