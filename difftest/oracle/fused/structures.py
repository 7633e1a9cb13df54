"""What the host and the kernels pass to each other. The kernels' header is written from this."""

import ctypes
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

DTYPES = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2, torch.float64: 3, torch.bool: 4}
# The fused bounds exceed torch's by less than this factor; tests/unit/test_fused.py holds them to it.
CLEAR = 0.8
_FLAGS = "EMPTY AVERAGED NONZERO HAS_CUT CUT_DIFFERS ZEROS_FAIL GAIN_FAILS CUT_FAILS OVERFLOWED"
FLAGS = {name: 1 << bit for bit, name in enumerate(_FLAGS.split())}


class Form(IntEnum):
    """What a copy of an operand holds for each x, rounded to bf16."""

    SIZE = 0  # |x|
    SQUARE = 1
    SIGN = 2
    FIRST = 3  # x
    SECOND = 4  # x - FIRST
    COARSE = 5  # x, rounded to a grid that its row's largest element sets
    LOW = 6  # x - COARSE
    LOWER = 7  # x - COARSE - LOW
    EARLY_FIRST = 8  # These two are 0 in the last tile of keys.
    EARLY_SECOND = 9


_declarations: list[str] = []
_CTYPES: dict[str, Any] = {"i64": ctypes.c_int64, "double": ctypes.c_double}


def _record(name: str, fields: str) -> list[str]:
    """Declares a structure of doubles, which the host sees as the columns of a tensor."""
    _declarations.append(f"struct {name} {{ double {', '.join(fields.split())}; }};")
    return fields.split()


def _structure(name: str, members: dict[str, str]) -> Any:
    """Declares a structure that a kernel takes by value, from the names of its members by their C type."""
    typed = [(kind, member) for kind, names in members.items() for member in names.split()]
    _declarations.append(f"struct {name} {{ {' '.join(f'{kind} {member};' for kind, member in typed)} }};")
    fields = [(member, ctypes.c_void_p if "*" in kind else _CTYPES[kind]) for kind, member in typed]
    _CTYPES[name] = type(name, (ctypes.Structure,), {"_fields_": fields})
    return _CTYPES[name]


# A row's sums over its keys, in units of its largest weight unless they are of t.
WEIGHED = _record(
    "Weighed",
    "visible magnitude noise error peak sum before_cut ties lost lost_without_sink counted "
    "own_logit_error own_error",
)
# `lse` counts a sink, and `returned_lse` is as the kernel declares it. `own_error` is the reference's.
ROW = _record(
    "Row",
    "lse lse_bound returned_lse returned_lse_bound row_max row_max_bound error magnitude "
    "own_error own_logit_error",
)
ROW_GRADIENT = _record("RowGradient", "lse delta delta_error weight_error steady error")
# Each `most_` or `least_` figure holds wherever the right values are within the reference's own error.
CHECKED = _record(
    "Checked",
    "malformed element most_element lse most_lse max_logits most_max_logits flags distinct "
    "averaged bias least_bias most_bias squares",
)
APART = _record("Apart", "most squares ab aa bb")

# A problem, and the heads, rows and keys of it that one launch covers. With `gathered_keys`, each of the
# problem's queries is a batch entry here, whose keys are its slots.
Block = _structure(
    "Block",
    {
        "i64": "dtype heads_kv group seqlen_q seqlen_k head_dim head_dim_v columns "
        "left right causal windowed top_left normalized cut fp8_p lse_sink counts "
        "mask_dtype mask_batch mask_head mask_row mask_key slots "
        "first_query entry_queries entry_keys pieces distinct_slots "
        "first_head heads first_row rows first_key width cached",
        "double": "scale softcap empty_lse rounding exp tanh underflow block narrow accumulator partials lse "
        "out_rounding out_underflow product_error sum_error unit factor logit_error least_normal",
        "const i64 *": "sequences listed gathered_keys",
        "const double *": "sinks",
        "const float *": "slopes",
        "const void *": "mask",
    },
)
# A block's (rows, heads, width) tensors. See `weigh_row` and `differentiate`.
WEIGHTS = "lows weights tiny tied tiny_tied squared counted"
Planes = _structure("Planes", {"u16 *": WEIGHTS})
GRADIENT_PLANES = (
    "p p_low p_squared tiny ds ds_low weight weight_squared random floor copied of_dk of_dk_squared"
)
GradientPlanes = _structure("GradientPlanes", {"u16 *": GRADIENT_PLANES})
# A (heads, count, rows, columns) tensor of partial results, with its first three strides.
Parts = _structure("Parts", {"const void *": "data", "i64": "dtype count head part row"})
Products = _structure(
    "Products", {"Parts": "early low late moments tied tiny tiny_tied squared counted ranges tiny_ranges"}
)
Results = _structure(
    "Results",
    {
        "double *": "out",
        "float *": "bound deviation rms own_error",
        "void *": "truncated",
        "Row *": "rows",
        "unsigned *": "flags tally",
    },
)


def pointer(x: Tensor | None) -> int | None:
    return None if x is None else x.data_ptr()


def parts(x: Tensor) -> Any:
    """`x` may lack the second axis."""
    count, strides = (x.shape[1], x.stride()[:3]) if x.dim() == 4 else (1, (x.stride(0), 0, x.stride(1)))
    return Parts(x.data_ptr(), DTYPES[x.dtype], count, *strides)


def header() -> str:
    constants = FLAGS | {form.name: form.value for form in Form}
    lines = [
        "#pragma once",
        *_declarations,
        f"constexpr double CLEAR = {CLEAR};",
        *(f"constexpr unsigned {name} = {value};" for name, value in constants.items()),
    ]
    return "\n".join(lines)
