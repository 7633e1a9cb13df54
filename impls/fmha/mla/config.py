"""What is fixed when an MLA kernel is compiled, and how it divides shared memory."""

from dataclasses import dataclass
from typing import NamedTuple

HEAD_DIM_V, MLA_HEAD_DIM = 512, 576
TILE = 64  # rows of Q, keys in a KV tile, and columns in a slice of either
SLICE_BYTES = 2 * TILE * TILE
HALF = HEAD_DIM_V // 2  # columns of V in one MMA
# A page of V4's cache holds each token's 448 e4m3 and 64 bf16, and then each token's 7 scales and a pad byte.
V4_ROW_BYTES, V4_SCALE_BYTES, V4_FP8_SLICES = 576, 8, 7
V4_TOKEN_BYTES = V4_ROW_BYTES + V4_SCALE_BYTES


def whole_tiles(count: int) -> int:
    return -(-count // TILE) * TILE


class Part(NamedTuple):
    """Slices of a KV tile that are filled and released together, so that loads can start early."""

    slices: range  # in a stage
    is_k: bool
    v_half: int | None  # which half of V its first four slices are


@dataclass(frozen=True)
class MlaConfig:
    arch: str
    head_dim: int
    v_in_k: bool  # If not, which only Blackwell takes, V has its own slices.
    sparse: bool  # the keys are listed by top-k indices
    fp8: bool  # the cache has V4's format
    use_smem_p: bool
    sms: int
    paired: bool = False  # Two CTAs that have the same keys each load half of a tile, for both.

    @property
    def uses_tma(self) -> bool:
        """Only where it could be timed: on Blackwell, every row is gathered."""
        return self.arch == "sm_90a" and not (self.sparse or self.fp8)

    @property
    def cluster(self) -> int:
        return 1 + self.paired

    @property
    def k_slices(self) -> int:
        return self.head_dim // TILE

    @property
    def parts(self) -> list[Part]:
        """In the order in which they are loaded."""
        k, half = self.k_slices, HALF // TILE
        if self.v_in_k:
            return [Part(range(half, k), True, 1), Part(range(half), True, 0)]
        keys = [Part(range(first, min(first + half, k)), True, None) for first in range(0, k, half)]
        return keys + [Part(range(k + i * half, k + (i + 1) * half), False, i) for i in range(2)]

    def part_with(self, v_half: int) -> int:
        return [part.v_half for part in self.parts].index(v_half)

    @property
    def stages(self) -> int:
        return 2 if self.v_in_k else 1

    @property
    def stage_slices(self) -> int:
        return sum(len(part.slices) for part in self.parts)

    @property
    def shared_bytes(self) -> int:
        """Of Q, the stages and P."""
        return (self.k_slices + self.stages * self.stage_slices + 1) * SLICE_BYTES
