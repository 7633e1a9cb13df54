"""Making text fit to show."""

import re
from collections.abc import Sequence

# Controls, line and paragraph separators, marks that reorder or hide text, and lone surrogates.
# cards.js has the same list.
_HIDDEN = "\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069\ufeff\ud800-\udfff"
_IN_A_BLOCK, _IN_A_LINE = re.compile(f"[{_HIDDEN}]"), re.compile(f"[\t\n{_HIDDEN}]")


def printable(text: str, *, lines: bool = False) -> str:
    """A kernel's message must not be able to move the cursor, recolour or reorder what is shown."""
    return (_IN_A_BLOCK if lines else _IN_A_LINE).sub(lambda match: ascii(match[0])[1:-1], text)


def clip(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]} ..."


def first_line(text: str) -> str:
    return text.partition("\n")[0]


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def first_few(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
