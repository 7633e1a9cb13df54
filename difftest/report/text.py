"""The wording that the terminal and the page share."""

from collections.abc import Iterator

from ..results.records import Run
from ..results.summary import Summary
from ..text import first_few, plural
from ..triage.groups import Group


def reach(summary: Summary) -> str:
    """How far a run under --for came."""
    reached, own, drawn = summary.reach
    seeds = ", ".join(dict.fromkeys(str(run.seed) for run in summary.drawing))
    cases = f"reached {reached:,} of the suite's {plural(own, 'case')}"
    return f"{cases}, and drew {plural(drawn, 'new case')} (--seed {seeds})"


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
            yield f"{title} {first_few(names, 5)}"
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
