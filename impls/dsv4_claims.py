"""What the user's own FmhaKernel is taken to support: `[tool.difftest.dsv4]` in their pyproject.toml."""

import math
import re
import reprlib
import tomllib
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from difftest import Case

TILE = 128
FEATURES = ("scale", "causal", "top_left", "window", "sinks")
_DTYPES = {"bf16": "bf16", "bfloat16": "bf16", "fp16": "fp16", "float16": "fp16"}
_BASES = {"e": math.e, "2": 2, "10": 10}
_TABLE = "[tool.difftest.dsv4]"
# tomllib needs memory for the square of a key's parts, and Python refuses to print a huge number.
_TOO_LONG = re.compile(r"""(?:\.[ \t]*(?:[\w-]+|"[^"\n]*"|'[^'\n]*')[ \t]*){100}|\b0[xob]\w{255}|\b\d{257}""")


@dataclass(frozen=True)
class Claims:
    dtypes: tuple[str, ...] = ("bf16",)
    head_dims: tuple[int, ...] = (64,)
    features: tuple[str, ...] = ()
    any_length: bool = False
    lse_base: float = math.e

    def declines(self, case: Case, rows: int) -> str | None:
        """`rows` is the M of one call."""
        if case.heads_kv > 1:
            return "takes one KV head"
        if case.head_dim_v != case.head_dim:
            return "takes one head dim for K and V"
        if case.head_dim not in self.head_dims:
            return f"{case.head_dim} is not among the head_dims in {_TABLE}"
        for feature in FEATURES:
            needed = case.scale is not None if feature == "scale" else getattr(case, feature)
            if needed and feature not in self.features:
                return f"`{feature}` is not among the features in {_TABLE}"
        if not self.any_length and (rows % TILE or case.seqlen_k % TILE):
            return f"takes whole tiles, unless {_TABLE} sets any_length"
        return None


def read_claims(folder: Path) -> Claims:
    """From the nearest pyproject.toml."""
    path = next((path for up in (folder, *folder.parents) if (path := up / "pyproject.toml").is_file()), None)
    if path is None:
        return Claims()
    try:
        if _TOO_LONG.search(text := path.read_text(encoding="utf-8-sig")):
            raise ValueError("a key has over 100 dotted parts, or a number over 256 characters; shorten it")
        table: Any = tomllib.loads(text)
        for key in ("tool", "difftest", "dsv4"):
            if key == "dsv4" and (others := [name for name in table if name != key]):
                raise ValueError(f"[tool.difftest] has {others[0]!r}, which is unknown; write dsv4")
            if not isinstance(table := table.get(key, {}), dict):
                raise ValueError(f"{key} must be a table")
        return Claims(**{key: _read(key, value) for key, value in table.items()})
    except RecursionError:
        raise ValueError(f"{path}: its brackets are nested too deeply; flatten them") from None
    except ValueError as error:
        raise ValueError(f"{path}, {_TABLE}: {error}") from None


def _read(key: str, value: Any) -> Any:
    items = value if isinstance(value, list) else [value]
    words = [str(item).lower() for item in items]
    match key:
        case "dtypes" if words and set(words) <= _DTYPES.keys():
            return tuple(_DTYPES[word] for word in words)
        case "head_dims" if items and all(type(item) is int and item > 0 for item in items):
            return tuple(items)
        case "features" if set(words) <= set(FEATURES):
            return tuple(words)
        case "any_length" if isinstance(value, bool):
            return value
        case "lse_base" if str(value) in _BASES:
            return _BASES[str(value)]
    remedies = {
        "dtypes": "bf16, fp16 or both",
        "head_dims": "whole numbers",
        "features": f"any of {', '.join(FEATURES)}",
        "any_length": "true or false",
        "lse_base": '"e", 2 or 10',
    }
    if key not in remedies:
        raise ValueError(f"the key {key!r} is unknown; use {', '.join(f.name for f in fields(Claims))}")
    raise ValueError(f"{key} = {reprlib.repr(value)} is not valid; use {remedies[key]}")
