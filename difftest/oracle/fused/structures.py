"""What the host and the kernels pass to each other. The kernels' header is written from this."""

import ctypes

_INTEGERS = (
    "dtype heads_kv group seqlen_q seqlen_k head_dim head_dim_v left right top_left normalized cut "
    "first_head first_row rows first_key width slots cached"
)
_REALS = "scale softcap rounding exp tanh underflow"

# Records of doubles, which the host sees as the columns of a tensor.
WEIGHED = "visible magnitude error lse factor sum before_cut ties lost p_sink sink_error".split()  # noqa: SIM905
ROW = ["lse", "lse_bound", "flags"]
CHECKED = ["malformed", "element", "bias", "averaged", "lse", "flags", "distinct"]
APART = ["most", "squares", "ab", "aa", "bb"]
_FLAGS = "EMPTY AVERAGED NONZERO HAS_CUT CUT_DIFFERS ZEROS_FAIL GAIN_FAILS CUT_FAILS OVERFLOWED"
FLAGS = {name: 1 << bit for bit, name in enumerate(_FLAGS.split())}
# The fused bounds differ from torch's by less than this factor; tests/unit/test_fused.py holds them to it.
CLEAR = 0.8


class Block(ctypes.Structure):
    """A problem, and the heads, rows and keys of it that one launch covers."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in _INTEGERS.split()),
        *((name, ctypes.c_double) for name in _REALS.split()),
    )


def header() -> str:
    records = {"Weighed": WEIGHED, "Row": ROW, "Checked": CHECKED, "Apart": APART}
    lines = [
        "#pragma once",
        f"struct Block {{ i64 {', '.join(_INTEGERS.split())}; double {', '.join(_REALS.split())}; }};",
        *(f"struct {name} {{ double {', '.join(fields)}; }};" for name, fields in records.items()),
        f"constexpr double CLEAR = {CLEAR};",
        *(f"constexpr unsigned {name} = {value};" for name, value in FLAGS.items()),
    ]
    return "\n".join(lines)
