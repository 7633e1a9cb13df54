"""Wording that the terminal and the page share."""

import re
from collections.abc import Iterable, Iterator

from ..results.groups import Group
from ..results.records import Run
from ..results.summary import plural

# Controls, line and paragraph separators, marks that reorder or hide text, and lone surrogates.
# cards.js has the same list.
_HIDDEN = "\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069\ufeff\ud800-\udfff"
_IN_A_BLOCK, _IN_A_LINE = re.compile(f"[{_HIDDEN}]"), re.compile(f"[\t\n{_HIDDEN}]")
_NAMES_SHOWN = 5


def printable(text: str, *, lines: bool = False) -> str:
    """A kernel's message must not be able to move the cursor, recolour or reorder what is shown."""
    return (_IN_A_BLOCK if lines else _IN_A_LINE).sub(lambda match: ascii(match[0])[1:-1], text)


def clip(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]} ..."


def _listed(items: Iterable[str]) -> str:
    names = list(items)
    more = f" and {len(names) - _NAMES_SHOWN} more" if names[_NAMES_SHOWN:] else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more


def peer_lines(run: Run, group: Group) -> Iterator[str]:
    """What the other implementations did with a group's cases."""
    for title, outcome in (
        ("passed by", "passes"),
        ("failed alike by", "alike"),
        ("failed otherwise by", "otherwise"),
    ):
        counts = sorted(((getattr(peer, outcome), peer.impl) for peer in group.peers), key=lambda x: -x[0])
        names = [
            run.impl(name).label + (" on all" if count == len(group.results) else f" on {count:,}")
            for count, name in counts
            if count
        ]
        if names:
            yield f"{title} {_listed(names)}"
    if not group.peers:
        yield "no other implementation checked these cases"


def suspicion(group: Group) -> str:
    if not group.suspect:
        return ""
    which = "these cases" if group.suspect == len(group.results) else f"{group.suspect:,} of these cases"
    return f"every implementation that ran {which} fails alike: the case or the oracle is suspect"


def left_out(group: Group) -> str:
    return f"not counting {plural(group.left_out, 'other failure')}" if group.left_out else ""


def adopted(group: Group) -> str:
    if not group.unexplained:
        return ""
    return (
        f"diagnosed on {len(group.results) - len(group.unexplained):,}; "
        f"unexplained on {len(group.unexplained):,} more, which may be another fault"
    )
