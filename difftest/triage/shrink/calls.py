"""One call as the script's `main` shows it: the case, what the kernel is given, and how."""

import json
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

from ...spec.case import Case
from ...spec.features import SPARES

_WIDTH, _SEQUENCES_SHOWN = 110, 12
_AXES = {"bhsd": "(batch, heads, rows, head dim)", "bshd": "(batch, rows, heads, head dim)"}
_PACKED_AXES = {"bhsd": "(heads, rows, head dim)", "bshd": "(rows, heads, head dim)"}
_SPARE_VALUES = {"junk": "large numbers", "zeros": "zeros", "nan": "NaN"}
_ALWAYS_SHOWN = ("dtype", "batch", "heads_q")
# These differ in the further calls that check an invariance.
_VARYING = ("return_lse", "max_seqlen_q", "max_seqlen_k")


def literal(value: object) -> str:
    plain = isinstance(value, str) and value.isascii()
    return json.dumps(value) if plain else repr(tuple(value) if isinstance(value, list) else value)


def call_text(call: Mapping[str, Any], variable: str, case_class: str) -> str:
    """Defines `attention` and `case`. The call is one of worker/recipe.py's."""
    case, keywords = call["case"], call["keywords"]
    invariant = any(
        getattr(case, key) or key in call["declared"] for key in ("batch_invariant", "lse_invariant")
    )
    passed = [name for name in keywords if name in call["tensors"] or (invariant and name in _VARYING)]
    options = [f"{name}={name if name in passed else literal(x)}" for name, x in keywords.items()]
    settings = [
        f"{field.name}={literal(x)}"
        for field in fields(Case)
        if (x := getattr(case, field.name)) != field.default or field.name in _ALWAYS_SHOWN
        if field.name not in ("after", "repeats")
    ]
    lines = [
        *_wrapped("    def attention(", ["q", "k", "v", *passed], "):"),
        *(f"        # {line}" for line in _description(call)),
        *_wrapped(f"        return {variable}(", ["q", "k", "v", *options], ")"),
        "",
        *_wrapped(f"    case = {case_class}(", settings, ")"),
    ]
    return "\n".join(lines)


def kernel_text(call: Mapping[str, Any], kernel_class: str) -> str:
    declared = (f"{key}={literal(x)}" for key, x in call["declared"].items())
    return f"{kernel_class}({', '.join(['attention', *declared])})"


def _description(call: Mapping[str, Any]) -> Iterator[str]:
    case, tensors = call["case"], call["tensors"]
    axes = (_PACKED_AXES if case.packed else _AXES)[call["declared"].get("layout", "bhsd")]
    yield f"The axes of q are {axes}."
    for name, (dtype, shape, strides, _) in tensors.items():
        form = f"{dtype.removeprefix('torch.')} {list(shape)}, strides {tuple(strides)}"
        yield f"{name}: {'the same tensor as k' if name == 'v' and case.k_is_v else form}"
    if case.lengths:
        shown = ", ".join(map(str, case.sequences[:_SEQUENCES_SHOWN]))
        yield f"The (queries, keys) of each sequence: {shown}{', ...' * (case.batch > _SEQUENCES_SHOWN)}"
    if case.cached:
        k, v = (_SPARE_VALUES[kind] for kind in SPARES[case.spare])
        yield f"The unused rows of the cache hold {k} in k, and {v} in v."
    if case.far:
        yield f"{case.far.partition('_')[0]} reaches past 2^32 elements, so its buffer takes gigabytes."
    if case.nan:
        yield f"One element of {case.nan} is NaN, which must reach the output."
    if case.misshape:
        yield f"A further call has shapes that do not fit ({case.misshape}), and must raise."
    if leaves := [name for name, (*_, requires_grad) in tensors.items() if requires_grad and name != "dout"]:
        leaves = [name for name in leaves if name != "v" or not case.k_is_v]
        yield f"The gradients come from torch.autograd.grad(out, [{', '.join(leaves)}], dout)."


def _wrapped(start: str, items: list[str], end: str) -> list[str]:
    if len(line := start + ", ".join(items) + end) <= _WIDTH:
        return [line]
    indent = " " * (len(start) - len(start.lstrip()))
    words = " ".join(f"{item},".replace(" ", "\0") for item in items)
    lines = textwrap.wrap(words, _WIDTH - len(indent) - 4, break_long_words=False, break_on_hyphens=False)
    return [start, *(f"{indent}    " + line.replace("\0", " ") for line in lines), indent + end]
