"""The short summary at the end of a run."""

import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..results.store import REPORT
from ..results.summary import PASSED, Summary, plural, replay_command

_FAILURES_SHOWN = 3
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")

Line = tuple[str, str]  # text, and pytest's names for its style


def printable(text: str) -> str:
    """A kernel's message must not be able to move the cursor or recolour the terminal."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def summary_lines(summary: Summary, folder: Path) -> list[Line]:
    code, sentence = summary.verdict
    lines = [*_table(summary), *_remarks(summary), *_failures(summary), ("", "")]
    if summary.missing:
        lines.append(
            (f"to complete it: {shlex.join(['difftest', 'run', '--resume', f'--out={folder}'])}", "")
        )
    lines += [(f"report: {folder / REPORT}", ""), (sentence, "bold green" if code == PASSED else "bold red")]
    return [(printable(text), style) for text, style in lines]


def _table(summary: Summary) -> Iterator[Line]:
    statuses = [status for status in summary.statuses if status != "unavailable"]
    rows = [
        [info.label, info.version or "", *(f"{summary.counts[info.name][status]:,}" for status in statuses)]
        for info in summary.run.impls
        if not info.unavailable
    ]
    if rows:
        yield from ((line, "") for line in columns([["", "version", *statuses], *rows]))


def _remarks(summary: Summary) -> Iterator[Line]:
    impls = summary.run.impls
    if absent := [info.name for info in impls if info.unavailable and not info.named]:
        yield f"unavailable (`difftest impls` has the remedies): {', '.join(absent)}", ""
    for info in impls:
        if info.unavailable and info.named:
            yield f"{info.name} is unavailable: {info.unavailable}", "red"
    declined = summary.reasons("unsupported").most_common()
    for info in impls:
        reasons = [f"{reason} ({count:,})" for (name, reason), count in declined if name == info.name]
        if info.named and reasons:
            yield f"{info.name} declined: {'; '.join(reasons[:4])}{'; ...' if reasons[4:] else ''}", "yellow"
    for (name, reason), count in summary.fixed.items():
        yield f"{name} now passes {plural(count, 'case')} in the ledger: {reason}", "yellow"
    if noted := [result for result in summary.results if result.notes]:
        example = f"{noted[0].impl} on {noted[0].case}: {noted[0].notes[0]}"
        yield (
            f"{plural(len(noted), 'result')} needed a second try; {example}",
            "yellow",
        )


def _failures(summary: Summary) -> Iterator[Line]:
    for name in summary.counts:
        failures = sorted(
            (r for r in summary.failures if r.impl == name), key=lambda r: (len(r.case), r.case)
        )
        for result in failures[:_FAILURES_SHOWN]:
            yield "", ""
            yield f"{result.status.upper()} {summary.run.impl(name).label} {result.case}", "red"
            yield from ((f"  {line[:400]}", "") for line in result.diagnosis.splitlines()[:6])
            yield f"  $ {replay_command(summary.run, result)}", ""
        if more := len(failures[_FAILURES_SHOWN:]):
            yield f"... and {more:,} more for {name}, in the report", "red"
