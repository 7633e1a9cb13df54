"""The options of one call, and the values that each may have."""

from typing import Any, NamedTuple

from . import splits
from .config import HEAD_DIMS
from .mla.config import HEAD_DIM_V, MLA_HEAD_DIM
from .rows import MOST_ROWS
from .softmax import LOG2E

_ARCHS = ("sm_100a", "sm_90a")


class Settings(NamedTuple):
    """`FmhaKernel` describes each."""

    head_dim: int
    head_dim_v: int
    scale: float | None
    causal: bool
    top_left: bool
    window: tuple[int, int] | None
    use_smem_p: bool
    normalize: bool
    pack_heads: bool
    num_splits: int
    arch: str

    @property
    def scale_log2(self) -> float:
        return float(self.head_dim**-0.5 if self.scale is None else self.scale) * LOG2E

    @property
    def sides(self) -> tuple[int, int]:
        """How many keys a token sees to the left and to the right of its diagonal."""
        left, right = self.window or (MOST_ROWS, MOST_ROWS)
        return min(left, MOST_ROWS), 0 if self.causal else min(right, MOST_ROWS)

    def reach(self, tokens: Any, keys: Any) -> tuple[Any, Any]:
        """Token t sees the keys from t + the first of these to t + the second."""
        (left, right), diagonal = self.sides, 0 if self.top_left else keys - tokens
        return diagonal - left, diagonal + right

    def check(self) -> None:
        if not isinstance(self.head_dim, int) or self.head_dim not in (*HEAD_DIMS, MLA_HEAD_DIM):
            raise self._refusal("head_dim", "Use 64, 128, 256, 512 or 576.")
        if not isinstance(self.head_dim_v, int) or self.head_dim_v not in HEAD_DIMS:
            raise self._refusal("head_dim_v", "Use 64, 128, 256 or 512.")
        if self.head_dim == MLA_HEAD_DIM and self.head_dim_v != HEAD_DIM_V:
            raise self._refusal("head_dim_v", "Use 512 with a head dim of 576.")
        if self.scale is not None and not (isinstance(self.scale, int | float) and abs(self.scale) <= 1e38):
            raise self._refusal("scale", "Use a finite number, of up to 1e38.")
        sides = (0, 0) if self.window is None else self.window
        if not (isinstance(sides, tuple) and len(sides) == 2 and all(counts(x, 0) for x in sides)):
            raise self._refusal("window", "Use (left, right), each 0 or more.")
        if not counts(self.num_splits, 0) or self.num_splits > splits.MOST:
            raise self._refusal("num_splits", f"Use 1 to {splits.MOST}, or 0.")
        if self.arch not in _ARCHS:
            raise self._refusal("arch", 'Use "sm_100a" or "sm_90a".')
        if self.use_smem_p and self.arch == "sm_90a":
            raise self._refusal("use_smem_p", "On sm_90a, P stays in registers.")

    def _refusal(self, name: str, remedy: str) -> ValueError:
        return ValueError(f"{name} = {getattr(self, name)!r} is not supported. {remedy}")


def counts(value: object, least: int) -> bool:
    return isinstance(value, int) and value >= least
