"""What is fixed when a dense kernel is compiled, and how it divides shared memory, TMEM and registers."""

import functools
from dataclasses import dataclass

HEAD_DIMS = (64, 128, 256, 512)
TILE_M = TILE_N = 128
# TMEM has 512 columns, of which S takes 128. On Hopper, it is half a thread's registers.
WIDEST_PV_TILE = 256
# K and V share one ring of stages. A stage holds this many elements: a slice of a tile along the MMA's K.
STAGE = TILE_N * 64
_TMEM_COLUMNS = 512
_SHARED_BYTES = 226 * 1024  # of 227 KiB, which leaves room for the barriers
_HOPPER_SM_FLOPS = 6.6e12  # what the dense kernel gets from one SM in a second, while others idle
_PAIR_SPEED, _EAGER_SPEED = 1.6, 0.85  # in such SMs: of a pair of CTAs, and of one with no lazy rescale


@dataclass(frozen=True)
class Config:
    """Of the dense Blackwell kernel."""

    head_dim: int
    pv_n_tile: int
    use_smem_p: bool

    arch = "sm_100a"

    @property
    def k_slices(self) -> int:
        """Stages for one tile of K, each with all its keys and 64 of its columns."""
        return TILE_N * self.head_dim // STAGE

    @property
    def v_slices(self) -> int:
        """Stages for one tile of V, each with all its columns and some of its keys."""
        return TILE_N * self.pv_n_tile // STAGE

    @property
    def q_tiles(self) -> int:
        """Two, if TMEM holds S and O for both, and the ring holds more than the K and V that they share."""
        room = (_SHARED_BYTES - 2 * self._q_and_p_bytes) // (2 * STAGE)
        return (
            2
            if 2 * (TILE_N + self.pv_n_tile) <= _TMEM_COLUMNS and room > self.k_slices + self.v_slices
            else 1
        )

    @property
    def tile_m(self) -> int:
        return self.q_tiles * TILE_M

    @property
    def stages(self) -> int:
        """Two tiles of each, if they fit beside Q and P. There are always enough to hold O at the end."""
        room = (_SHARED_BYTES - self.q_tiles * self._q_and_p_bytes) // (2 * STAGE)
        return min(2 * (self.k_slices + self.v_slices), room)

    @property
    def _q_and_p_bytes(self) -> int:
        return 2 * TILE_M * (self.head_dim + TILE_N * self.use_smem_p)

    @property
    def shared_bytes(self) -> int:
        return self.q_tiles * self._q_and_p_bytes + 2 * STAGE * self.stages

    # For each Q tile, TMEM holds S, then O, then P at two elements to a column.
    o_column = TILE_N

    @property
    def p_overwrites_s(self) -> bool:
        return not self.use_smem_p and self.q_tiles * (TILE_N + self.pv_n_tile + TILE_N // 2) > _TMEM_COLUMNS

    @property
    def p_column(self) -> int:
        return 0 if self.p_overwrites_s else self.o_column + self.pv_n_tile

    @property
    def tile_columns(self) -> int:
        used = self.o_column + self.pv_n_tile + (0 if self.use_smem_p or self.p_overwrites_s else TILE_N // 2)
        return 1 << (used - 1).bit_length()

    @property
    def tmem_columns(self) -> int:
        return self.q_tiles * self.tile_columns


@dataclass(frozen=True)
class HopperConfig:
    """`for_hopper` fills it in, and benchmarks/fmha_tuning.py times other choices."""

    head_dim: int
    pv_n_tile: int
    ctas: int  # the most that are launched
    groups: int  # warpgroups that do MMAs
    tile_n: int  # keys in a tile of S
    slice_width: int  # columns of K in a stage of the ring
    q_stages: int
    turns: bool  # the warpgroups start their MMAs in turn
    paired: bool  # two CTAs have a PV tile each, and each makes half of P for both

    arch = "sm_90a"

    def __post_init__(self) -> None:
        """A choice that breaks one of these would deadlock, or divide a tile wrongly."""
        rules = {
            "a slice is whole swizzles, and divides both head dims": self.slice_width % 64 == 0
            and self.head_dim % self.slice_width == self.pv_n_tile % self.slice_width == 0,
            "a slice of V is whole MMAs": self.tile_n % (16 * self.v_slices) == 0,
            "the ring holds what a warpgroup holds": self.stages > self.v_slices,
            "turns need a ring that holds a turn, and no pair": not self.turns
            or (self.stages >= self.k_slices + self.v_slices and not self.paired),
            "pairs need an even number of CTAs": not self.paired or self.ctas % 2 == 0,
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise ValueError(f"{self} cannot work: {broken[0]}.")

    @property
    def second_p(self) -> bool:
        """There are registers to make the next P while a PV reads the last."""
        return self.groups == 2

    @property
    def cluster(self) -> int:
        return 1 + self.paired

    @property
    def span(self) -> int:
        """Keys in a KV tile."""
        return self.cluster * self.tile_n

    @property
    def tile_m(self) -> int:
        return 64 * self.groups

    def kv_bytes_per_second(self, normalize: bool) -> float:
        """What a CTA or a pair reads while its MMAs set the pace: each byte takes a FLOP for each row."""
        return (
            (_PAIR_SPEED if self.paired else 1 if normalize else _EAGER_SPEED)
            * _HOPPER_SM_FLOPS
            / self.tile_m
        )

    @property
    def k_slices(self) -> int:
        return self.head_dim // self.slice_width

    @property
    def v_slices(self) -> int:
        """Each has all the PV tile's columns, and some of its keys."""
        return self.pv_n_tile // self.slice_width

    @property
    def q_bytes(self) -> int:
        return 2 * self.tile_m * self.head_dim

    @property
    def stage_bytes(self) -> int:
        return 2 * self.tile_n * self.slice_width

    @property
    def _other_bytes(self) -> int:
        """Q, and a pair's mailboxes: P, and two words for each thread."""
        return self.q_stages * self.q_bytes + self.paired * self.tile_m * (2 * self.tile_n + 16)

    @property
    def stages(self) -> int:
        return (_SHARED_BYTES - self._other_bytes) // self.stage_bytes

    @property
    def shared_bytes(self) -> int:
        return self._other_bytes + self.stages * self.stage_bytes

    # An SM has 512 registers for each thread of a warpgroup. The loading one gives up most of its own.
    @property
    def load_registers(self) -> int:
        return 24 if self.groups == 2 else 32

    @property
    def mma_registers(self) -> int:
        return (512 - self.load_registers) // self.groups // 8 * 8


@functools.cache
def for_hopper(head_dim: int, head_dim_v: int, sms: int) -> HopperConfig:
    pv_n_tile, paired = min(head_dim_v, WIDEST_PV_TILE), head_dim == head_dim_v > WIDEST_PV_TILE
    narrow, square = max(head_dim, pv_n_tile) <= 128, head_dim == pv_n_tile
    return HopperConfig(
        head_dim,
        pv_n_tile,
        ctas=sms - sms % 2 if paired else sms,
        # At head dim 64 a softmax lasts as long as its MMAs, so it takes two other warpgroups to hide it.
        groups=3 if head_dim == pv_n_tile == 64 else 2,
        # A wide O or Q leaves fewer registers for S, or less shared memory for the ring.
        tile_n=TILE_N if narrow else 80 if square else 64,
        slice_width=head_dim if square else min(head_dim, pv_n_tile, 128),
        q_stages=2 if head_dim <= 128 else 1,
        turns=narrow or square,
        paired=paired,
    )
