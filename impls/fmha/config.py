"""What is fixed when the kernel is compiled, and how it divides shared memory and TMEM."""

from dataclasses import dataclass

HEAD_DIMS = (64, 128, 256, 512)
TILE_M = TILE_N = 128
# K and V share one ring of stages. A stage holds this many elements: a slice of a tile along the MMA's K.
STAGE = TILE_N * 64
_SHARED_BYTES = 226 * 1024  # of 227 KiB, which leaves room for the barriers


@dataclass(frozen=True)
class Config:
    head_dim: int
    pv_n_tile: int
    use_smem_p: bool

    @property
    def k_slices(self) -> int:
        """Stages for one tile of K, each with all its keys and 64 of its columns."""
        return TILE_N * self.head_dim // STAGE

    @property
    def v_slices(self) -> int:
        """Stages for one tile of V, each with all its columns and some of its keys."""
        return TILE_N * self.pv_n_tile // STAGE

    @property
    def stages(self) -> int:
        """Two tiles of each, if they fit beside Q and P. There are always enough to hold O at the end."""
        return min(2 * (self.k_slices + self.v_slices), (_SHARED_BYTES - self._q_and_p_bytes) // (2 * STAGE))

    @property
    def _q_and_p_bytes(self) -> int:
        return 2 * TILE_M * (self.head_dim + TILE_N * self.use_smem_p)

    @property
    def shared_bytes(self) -> int:
        return self._q_and_p_bytes + 2 * STAGE * self.stages

    # TMEM holds S, then O, then P at two elements to a column. Nothing overlaps.
    o_column = TILE_N

    @property
    def p_column(self) -> int:
        return self.o_column + self.pv_n_tile

    @property
    def tmem_columns(self) -> int:
        used = self.p_column + (0 if self.use_smem_p else TILE_N // 2)
        return 1 << (used - 1).bit_length()
