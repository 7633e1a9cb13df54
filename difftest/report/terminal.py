"""The short summary at the end of a run."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..results.store import REPORT
from ..results.summary import PASSED, replay_command
from ..text import clip, plural, printable
from ..triage.groups import GroupedSummary
from . import figures
from .auto import auto_lines
from .caveats import not_checked, warnings
from .text import adopted, left_out, peer_lines, reach, suspicion

_GROUPS_SHOWN, _GROUPS_NAMED = 3, 10

Line = tuple[str, str]  # text, and pytest's names for its style


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def summary_lines(summary: GroupedSummary, folder: Path) -> list[Line]:
    code, sentence = summary.verdict
    lines = [*_table(summary), *_remarks(summary), *_groups(summary), ("", ""), *_reach(summary)]
    if summary.missing_shards or (summary.run.parts and summary.missing):
        lines.append(("to complete it: run or resume what is missing, and merge again", ""))
    elif summary.missing and not summary.drawing:
        command = shlex.join(["difftest", "run", "--resume", f"--out={folder}"])
        lines.append((f"to complete it: {command}", ""))
    for place in dict.fromkeys(Path(result.tensors).parent for result in summary.results if result.tensors):
        lines.append((f"tensors: {place}", ""))
    lines += [(f"report: {folder / REPORT}", ""), (sentence, "bold green" if code == PASSED else "bold red")]
    return [(printable(text), style) for text, style in lines]


def summary_text(summary: GroupedSummary, folder: Path) -> str:
    return "\n".join(text for text, _ in summary_lines(summary, folder))


def _reach(summary: GroupedSummary) -> Iterator[Line]:
    if summary.drawing:
        yield reach(summary), "yellow" if summary.reach.reached < summary.reach.own else ""


def _table(summary: GroupedSummary) -> Iterator[Line]:
    statuses = summary.statuses
    rows = [
        [info.label, info.version or "", *(f"{summary.counts[info.name][status]:,}" for status in statuses)]
        for info in summary.run.available
    ]
    if rows:
        yield from ((line, "") for line in columns([["", "version", *statuses], *rows]))


def _remarks(summary: GroupedSummary) -> Iterator[Line]:
    impls = summary.run.impls
    if absent := [info.name for info in impls if info.unavailable and not info.named]:
        yield f"unavailable (`difftest impls` has the remedies): {', '.join(absent)}", ""
    for info in impls:
        if info.unavailable and info.named:
            yield f"{info.name} is unavailable: {info.unavailable}", "red"
    stems = Counter(info.name.partition("@")[0] for info in impls if summary.run.parts)
    if apart := [info.name for info in impls if stems[info.name.partition("@")[0]] > 1]:
        yield f"kept apart, as their source, version, mode or machine differs: {', '.join(apart)}", "yellow"
    unsupported = figures.reasons(summary, "unsupported")
    for info in impls:
        reasons = [f"{each.text} ({each.cases:,})" for each in unsupported if each.impl == info.name]
        if info.named and reasons:
            yield f"{info.name} skipped: {'; '.join(reasons[:12])}{'; ...' * (len(reasons) > 12)}", "yellow"
    for (name, reason), count in summary.fixed.items():
        yield f"{name} now passes {plural(count, 'case')} listed as known failures: {reason}", "yellow"
    yield from ((text, "") for text in auto_lines(summary))
    yield from ((f"not checked: {text}", "yellow") for text in not_checked(summary))
    yield from ((text, "yellow") for text in warnings(summary))
    builds = ((x.impl, x.reason.partition("; ")[2]) for x in summary.results if x.status == "compiled")
    yield from ((f"{name}: {note}", "yellow") for name, note in dict(x for x in builds if x[1]).items())
    if noted := [result for result in summary.results if result.notes]:
        example = f"{noted[0].impl} on {noted[0].case}: {noted[0].notes[0]}"
        yield f"{plural(len(noted), 'result')} ran more than once; {example}", "yellow"


def _groups(summary: GroupedSummary) -> Iterator[Line]:
    """The worst in full, the next in a line each."""
    run, groups = summary.run, summary.groups
    for rank, group in enumerate(groups[:_GROUPS_NAMED]):
        label = run.impl(group.impl).label
        title = f"{group.kind.status.upper()} {label}, {plural(len(group.results), 'case')}"
        if rank <= _GROUPS_SHOWN:
            yield "", ""
        if rank >= _GROUPS_SHOWN:
            yield f"{title}: {clip(group.headline, 120)}", "red"
            continue
        yield f"{title}: {clip(group.headline, 400)}", "red"
        when = "when " if group.condition.narrows else ""
        lines = [
            *(clip(line, 400) for line in group.example.diagnosis.splitlines()[1:6]),
            "; ".join(filter(None, [f"{when}{group.condition}", left_out(group)])),
            adopted(group),
            "; ".join(peer_lines(run, group)),
        ]
        yield from ((f"  {line}", "") for line in lines if line)
        if group.suspect:
            yield f"  {suspicion(group)}", "yellow"
        yield from ((f"  $ {replay_command(run, group.example, verb)}", "") for verb in ("run", "shrink"))
    if more := len(groups[_GROUPS_NAMED:]):
        yield f"... and {plural(more, 'more distinct failure')}, in the report", "red"
