"""Case ids, such as `bf16-b2-h8-hkv1-sq128-sk257-d64-causal-rising`.

A field at its default is left out, so a new field changes no old id. Ids are stored by users:
add tokens to this table, and never change one.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import lru_cache
from itertools import compress
from operator import attrgetter, ne
from typing import TYPE_CHECKING, Any, NamedTuple

from ..errors import UsageError, shown
from .layouts import LAYOUTS
from .patterns import PATTERNS

if TYPE_CHECKING:
    from .case import Case


class Token(NamedTuple):
    field: str
    prefix: str
    regex: str
    read: Callable[[str], Any]
    write: Callable[[Any], str]
    default: Any


ALWAYS = object()


def _integer(field: str, prefix: str, default: object = ALWAYS) -> Token:
    return Token(field, prefix, "[0-9]{1,20}", int, str, default)


def _real(field: str, prefix: str) -> Token:
    # "-" separates tokens, so a minus sign is written "m". Adding 0.0 turns -0.0 into 0.0.
    return Token(
        field,
        prefix,
        r"m?[0-9]+(\.[0-9]+)?(e[m+]?[0-9]+)?",
        lambda text: float(text.replace("m", "-")),
        lambda value: repr(value + 0.0).removesuffix(".0").replace("-", "m"),
        None,
    )


def _flag(field: str, word: str) -> Token:
    return Token(field, word, "", lambda _: True, lambda _: "", False)


def _word(field: str, prefix: str, default: str | None = None) -> Token:
    return Token(field, f"{prefix}_", "[a-z0-9_]+", str, str, default)


TOKENS = (
    Token("dtype", "", "(bf|fp)[0-9]+", str, str, ALWAYS),
    _integer("batch", "b", 1),
    _integer("heads_q", "h", 1),
    _integer("heads_kv", "hkv", None),
    _integer("seqlen_q", "sq"),
    _integer("seqlen_k", "sk"),
    _integer("head_dim", "d"),
    _integer("head_dim_v", "dv", None),
    _real("scale", "scale"),
    _flag("causal", "causal"),
    Token(
        "window",
        "win",
        "[0-9]{1,20}_[0-9]{1,20}",
        lambda text: tuple(map(int, text.split("_"))),
        lambda sides: f"{sides[0]}_{sides[1]}",
        None,
    ),
    _flag("top_left", "topleft"),
    _flag("sinks", "sinks"),
    _real("softcap", "cap"),
    _flag("k_is_v", "kisv"),
    _word("lengths", "len"),
    _flag("packed", "packed"),
    _integer("page_size", "page", None),
    _word("spare", "spare", "junk"),
    _integer("splits", "split", None),
    _word("mask", "mask"),
    _word("mask_dtype", "mtype", "bool"),
    _word("mask_layout", "mlayout", "dense"),
    _integer("topk", "topk", None),
    Token(
        "backward",
        "bwd",
        "(_[a-z]+)?",
        lambda text: text[1:] or "qkv",
        lambda names: "" if names == "qkv" else f"_{names}",
        None,
    ),
    _word("far", "far"),
    _word("nan", "nan"),
    _word("misshape", "bad"),
    Token("layout", "", "|".join(LAYOUTS), str, str, "bhsd"),
    Token("pattern", "", "|".join(PATTERNS), str, str, "randn"),
    Token("capture", "rec", "[0-9a-f]{16}", str, str, None),
    Token("after", "after_", "[a-z]+", str, str, None),
    _flag("batch_invariant", "batchinv"),
    _flag("lse_invariant", "lseinv"),
    _integer("repeats", "rep", 2),
    _integer("seed", "seed", 0),
)
_FOLLOWS = {"heads_kv": "heads_q", "head_dim_v": "head_dim"}
_BY_FIELD = {token.field: token for token in TOKENS}
_FIELDS = list(_BY_FIELD)
_LEADERS = [(_FIELDS.index(field), _FIELDS.index(leader)) for field, leader in _FOLLOWS.items()]
_DEFAULTS = [token.default for token in TOKENS]
_values = attrgetter(*_FIELDS)
_REQUIRED = [token.field for token in TOKENS if token.default is ALWAYS]
_WORD = re.compile("|".join(f"{token.prefix}(?P<{token.field}>{token.regex})" for token in TOKENS))
_EXAMPLE = "An id looks like bf16-h8-hkv1-sq128-sk257-d64-causal; `difftest cases --ids SUITE` lists some."


def encode(case: Case) -> str:
    values, defaults = _values(case), list(_DEFAULTS)
    for place, leader in _LEADERS:
        defaults[place] = values[leader]
    given = compress(enumerate(values), map(ne, values, defaults))
    return "-".join([TOKENS[place].prefix + TOKENS[place].write(value) for place, value in given])


@lru_cache(maxsize=2**14)  # A report reads every id of a run, and they share most of their words.
def _read_word(word: str) -> tuple[str, Any]:
    match = _WORD.fullmatch(word)
    if match is None or match.lastgroup is None:
        raise UsageError(f"{shown(word)} is not part of an id. {_EXAMPLE}")
    return match.lastgroup, _BY_FIELD[match.lastgroup].read(match[match.lastgroup])


def decode(case_id: str) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for field, value in map(_read_word, case_id.split("-")):
        if field in fields:
            raise UsageError(f"{field} is given twice. Remove one.")
        fields[field] = value
    for field in _REQUIRED:
        if field not in fields:
            raise UsageError(f"{field} is missing. {_EXAMPLE}")
    return fields
