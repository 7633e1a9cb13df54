"""Value patterns. Each edits raw inputs whose q, k and v start as unit noise.

A pattern must give the same bits on every device, so it uses only indexing, comparisons and
single correctly rounded operations: no transcendentals, no float reductions, and no division of
a tensor by a number, which CUDA turns into a product. Stored case ids depend on these values:
add a pattern, and never change one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..inputs.raw import RawInputs

Pattern = Callable[["RawInputs"], None]
PATTERNS: dict[str, Pattern] = {}

LN2 = 0.6931471805599453
TILE = 128


def pattern(function: Pattern) -> Pattern:
    PATTERNS[function.__name__] = function
    return function


@pattern
def randn(t: RawInputs) -> None:
    """Unit noise, whose tails end at 3.5 sigma."""


@pattern
def outliers(t: RawInputs) -> None:
    """One element in 256 is 12 times larger. Of four sinks, one is near +100 and one near -100."""
    for name, tensor in (("q", t.q), ("k", t.k), ("v", t.v)):
        tensor[t.integers(f"outliers {name}", tensor.shape, 256) == 0] *= 12
    t.sinks[1::4] += 100
    t.sinks[2::4] -= 100


@pattern
def rising(t: RawInputs) -> None:
    """Logits step up by 9 (log2) every 128 keys: over the threshold of 8 at which lazy kernels rescale."""
    t.shift_logits((t.keys // TILE).float() * (9 * LN2))


@pattern
def rising_under(t: RawInputs) -> None:
    """Steps of 7 (log2): just under the threshold, so that every second tile rescales."""
    t.shift_logits((t.keys // TILE).float() * (7 * LN2))


@pattern
def rising_slow(t: RawInputs) -> None:
    """Steps of 1.5 (log2), so that earlier tiles still carry weight after a rescale."""
    t.shift_logits((t.keys // TILE).float() * (1.5 * LN2))


@pattern
def falling(t: RawInputs) -> None:
    """Steps down by 9 (log2), for kernels that walk the keys backward."""
    t.shift_logits((t.keys // TILE).float() * (-9 * LN2))


@pattern
def falling_under(t: RawInputs) -> None:
    """Steps down by 7 (log2)."""
    t.shift_logits((t.keys // TILE).float() * (-7 * LN2))


@pattern
def rows_differ(t: RawInputs) -> None:
    """Each row rises, falls or stays level by itself, so the rows of a warp disagree about rescaling."""
    t.shift_logits((t.keys // TILE).float() * (9 * LN2))
    t.q[..., :1] *= (t.integers("direction", t.q[..., :1].shape, 5) - 2).float() * 0.5


@pattern
def ramp_up(t: RawInputs) -> None:
    """Each key outscores the one before by 0.5, so keys hidden on the right outscore the visible ones."""
    t.shift_logits(t.keys.float() * 0.5)


@pattern
def ramp_down(t: RawInputs) -> None:
    """The reverse: keys hidden on the left of a window outscore the visible ones."""
    t.shift_logits(t.keys.float() * -0.5)


@pattern
def cliff(t: RawInputs) -> None:
    """The last eighth of the keys scores 20,000 more, which defeats a finite mask value."""
    t.shift_logits((t.keys * 8 >= len(t.keys) * 7).float() * 2e4)


@pattern
def low(t: RawInputs) -> None:
    """All logits near -200, where a padded key or a maximum that starts at 0 takes over."""
    t.shift_all(-200)


@pattern
def sunken(t: RawInputs) -> None:
    """All logits near -100, where exp gives a subnormal float32, and exp of minus the LSE overflows."""
    t.shift_all(-100)


@pattern
def very_low(t: RawInputs) -> None:
    """All logits near -20,000."""
    t.shift_all(-2e4)


@pattern
def abyss(t: RawInputs) -> None:
    """All logits near -100,000, below any finite mask value that fits fp16. Use few keys."""
    t.shift_all(-1e5)


@pattern
def lopsided(t: RawInputs) -> None:
    """q times 2^20 and k times 2^-20 (2^6 in fp16): plain logits, from inputs that need the dtype's range."""
    factor = 2.0 ** (6 if t.case.dtype == "fp16" else 20)
    t.q *= factor
    t.k *= 1 / factor


@pattern
def high(t: RawInputs) -> None:
    """All logits near +200, where exp overflows unless the maximum is subtracted."""
    t.shift_all(200)


@pattern
def sharp(t: RawInputs) -> None:
    """q and k times 5: a few keys take all the weight."""
    t.q *= 5
    t.k *= 5


@pattern
def v_offset(t: RawInputs) -> None:
    """V is small noise on a column offset of 2 to 4, so that a wrong row sum or a bias shows."""
    columns = t.integers("offset", (1, 1, 1, t.v.shape[-1]), 1024).float() * 2.0**-9 + 2
    t.v = t.v * 0.25 + columns


@pattern
def v_scaled(t: RawInputs) -> None:
    """V's columns are scaled from 2^-30 to 2^30 (2^-8 to 2^8 in fp16)."""
    top = 8 if t.case.dtype == "fp16" else 30
    width = t.v.shape[-1]
    t.v *= t.v.new_tensor([2.0 ** (2 * top * c // max(1, width - 1) - top) for c in range(width)])


@pattern
def onehot(t: RawInputs) -> None:
    """One key scores 8 more than the rest, and V is one-hot, so that the output shows P itself."""
    t.shift_logits((t.keys == len(t.keys) // 3).float() * 8)
    t.v.zero_()
    t.v[:, :, t.keys, t.keys % t.v.shape[-1]] = 1


@pattern
def needles(t: RawInputs) -> None:
    """Keys that are 4 times some query, spread over the tiles: a lost tile shows at any length."""
    batch, heads, length, dim = t.k.shape
    queries = t.q.reshape(batch, heads, -1, dim)
    tiles = -(-length // TILE)
    count = min(tiles, queries.shape[2])
    # The last key of evenly spaced tiles. The last rows get them, since a causal mask hides least there.
    places = ((t.keys[:count] + 1) * tiles // count * TILE).clamp(max=length) - 1
    t.k[:, :, places] = queries[:, :, -count:] * 4


@pattern
def beacons(t: RawInputs) -> None:
    """One key in every tile scores about 24 with every 128th query. So any 128 rows need every tile."""
    batch, heads, length, dim = t.k.shape
    queries = t.q.reshape(batch, heads, -1, dim)
    kinds = t.rows.new_ones(queries.shape[2]).cumsum(0).sub(1) % TILE
    # A kind of query owns every second channel. The rest stay noise, so that its keys' values differ.
    owned = (kinds[:, None] + t.rows.new_ones(dim).cumsum(0)) % 2 == 1
    t.q = queries[:, :, kinds].where(owned, queries * 0.25).reshape(t.q.shape)
    tiles = t.keys[: -(-length // TILE)]
    places, kind = (tiles * TILE + tiles * 37 % TILE).clamp(max=length - 1), tiles % min(TILE, len(kinds))
    lever = 48 / ((t.case.softmax_scale or dim**-0.5) * dim)
    t.k[:, :, places] = (queries[:, :, kind] * lever).where(owned[kind], t.k[:, :, places])


@pattern
def uniform(t: RawInputs) -> None:
    """q is 0: every logit ties, and the output is the mean of the visible values."""
    t.q.zero_()


@pattern
def near_ties(t: RawInputs) -> None:
    """Keys that differ by about one rounding."""
    t.k = t.k[:, :, :1] + t.k * 2.0**-7


@pattern
def two_levels(t: RawInputs) -> None:
    """Only two different keys."""
    t.k = t.k[:, :, t.keys % 2]


@pattern
def repeated_keys(t: RawInputs) -> None:
    """Seven keys and their values, over and over."""
    t.k, t.v = t.k[:, :, t.keys % 7], t.v[:, :, t.keys % 7]


@pattern
def integers(t: RawInputs) -> None:
    """Small integers."""
    t.q, t.k, t.v = t.q.round(), t.k.round(), t.v.round()


@pattern
def q_is_k(t: RawInputs) -> None:
    """Each query equals a key, as in self-attention with no projection."""
    rows = t.rows % len(t.keys)
    t.q = t.k[:, :, rows].repeat_interleave(t.q.shape[1] // t.k.shape[1], dim=1)


@pattern
def rank_one_v(t: RawInputs) -> None:
    """Every value is a multiple of one vector, so the errors of a row's columns move together."""
    t.v = t.v[:, :, :1] * t.v[..., -1:]


@pattern
def constant_v(t: RawInputs) -> None:
    """Every key has the same value, which must come out unchanged."""
    t.v = t.v[:, :, t.keys * 0]


@pattern
def heavy_tails(t: RawInputs) -> None:
    """Cubes of noise."""
    t.q, t.k, t.v = (x * x * x * 0.25 for x in (t.q, t.k, t.v))
