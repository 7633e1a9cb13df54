"""TMA for the KV tiles of a dense cache that are 64 used rows of one page, which nearly all of them are."""

from typing import NamedTuple

import cutlass
from cutlass import Int16, Int32, cute
from cutlass.cute.nvgpu import cpasync, warpgroup

from ..views import View, as_matrices
from .config import SLICE_BYTES, TILE, MlaConfig


def _slices(dtype: type[cutlass.Numeric], count: int) -> cute.ComposedLayout:
    atom = warpgroup.make_smem_layout_atom(warpgroup.SmemLayoutAtomKind.K_SW128, dtype)
    return cute.tile_to_shape(atom, (TILE, TILE, count), order=(0, 1, 2))


class TmaCache(NamedTuple):
    atom: cute.CopyAtom
    coordinates: cute.Tensor  # (rows, columns, KV heads, pages)

    @classmethod
    def of(cls, config: MlaConfig, dtype: type[cutlass.Numeric], cache: View) -> "TmaCache":
        kind = cpasync.CopyBulkTensorTileG2SMulticastOp if config.paired else cpasync.CopyBulkTensorTileG2SOp
        box = cute.select(_slices(dtype, 1), mode=[0, 1]), (TILE, TILE)
        return cls(*cpasync.make_tiled_tma_atom(kind(), as_matrices(dtype, cache), *box, config.cluster))

    def copy(
        self,
        config: MlaConfig,
        place: tuple[Int32, ...],
        stage: cute.Pointer,
        slices: range,
        barrier: cute.Pointer,
    ) -> None:
        """One warp of each CTA starts to copy these slices of the tile at (page, KV head, first row)."""
        (page, head, row), layout = place, _slices(stage.dtype, slices.stop)
        shared = cute.make_tensor(cute.recast_ptr(stage, layout.inner), layout.outer)
        rows = cute.domain_offset((row, 0), self.coordinates[None, None, head, page])
        both = (cute.group_modes(x, 0, 2) for x in (shared, cute.local_tile(rows, (TILE, TILE), (0, None))))
        rank = cute.arch.block_idx_in_cluster() if config.paired else 0
        target, source = cpasync.tma_partition(self.atom, rank, cute.make_layout(config.cluster), *both)
        receivers = {"mcast_mask": Int16(0b11)} if config.paired else {}
        with cute.arch.elect_one():
            cute.arch.mbarrier_expect_tx(barrier, len(slices) * SLICE_BYTES)
        for i in slices:
            cute.copy(self.atom, source[None, i], target[None, i], tma_bar_ptr=barrier, **receivers)
