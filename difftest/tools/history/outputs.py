"""Writes a history as a page and as a summary for the terminal."""

import os
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from urllib.parse import quote, urlencode

from ...report.render import render
from ...results.store import REPORT, write_atomically, writing
from ...text import clip, first_few, plural, printable
from . import figures, wording
from .classify import State
from .findings import Finding
from .overview import History

_IN_FULL, _IN_A_LINE, _MOST_LINES = 3, 3, 8  # of the terminal's: findings of a state, and lines of a list


def write_page(history: History, out: Path) -> None:
    report = cache(partial(_report_address, out))

    def link(folder: Path, case: str = "", impl: str = "") -> str:
        """The address of a run's report or of a case in it, or nothing if the run has no report."""
        fragment = "#" + urlencode({"case": printable(case), "impl": printable(impl)}) if case else ""
        return report(folder) and report(folder) + fragment

    page = render(
        "history.html",
        folder=Path(__file__).parent,
        scripts=["history.js"],
        styles=["history.css"],
        history=history,
        State=State,
        wording=wording,
        figures=figures,
        first_few=first_few,
        link=link,
    )
    with writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(out, page)


def _report_address(page: Path, folder: Path) -> str:
    """Relative, so that the page can be published along with the runs."""
    if not os.path.isfile(folder / REPORT):
        return ""
    return quote(os.fsencode(os.path.relpath(folder / REPORT, page.parent)))


def terminal_text(history: History, out: Path) -> str:
    first, last = history.runs[0], history.runs[-1]
    lines = [f"{plural(len(history.runs), 'run')}, from {wording.time(first)} to {wording.time(last)} UTC"]
    lines += _at_most([*_left_out(history)]) + _at_most([*wording.warnings(history)])
    for state, findings in history.findings.items():
        if findings and state is not State.FIXED_EARLIER:
            cases = plural(history.cases(state), "case")
            lines += ["", f"{state.value}: {plural(len(findings), 'distinct failure')}, {cases}"]
            full = _IN_FULL * (state is State.NEW)
            for finding in findings[:full]:
                lines += _in_full(finding)
            lines += map(_in_a_line, findings[full : full + _IN_A_LINE])
            if more := len(findings[full + _IN_A_LINE :]):
                lines.append(f"  ... and {more:,} more")
    lines += ["", *_at_most([*wording.losses(history), *_accuracy(history)])]
    lines += [f"page: {out}", wording.title(history)]
    return "\n".join(map(printable, lines))


def _at_most(lines: list[str]) -> list[str]:
    more = [f"... and {len(lines) - _MOST_LINES:,} more"] * (len(lines) > _MOST_LINES)
    return [clip(line, 400) for line in lines[:_MOST_LINES]] + more


def _left_out(history: History) -> Iterator[str]:
    by_reason: dict[str, list[str]] = defaultdict(list)
    for path, reason in history.left_out.items():
        by_reason[reason].append(str(path))
    for reason, paths in by_reason.items():
        yield f"left out {first_few(paths, 3)}: {reason}"


def _title(finding: Finding) -> str:
    return f"  {finding.series.label}, {plural(len(finding.verdicts), 'case')}"


def _in_full(finding: Finding) -> Iterator[str]:
    yield f"{_title(finding)}: {clip(finding.headline, 400)}"
    if finding.condition:
        yield f"    when {finding.condition}"
    marks = (
        f"{label.lower()} in {wording.place(sample)}" for label, sample, _ in wording.milestones(finding)
    )
    yield f"    {'; '.join(marks)}"
    yield from (f"    {clip(remark, 400)}" for remark in wording.remarks(finding))
    yield from (f"    $ {command}" for command in (finding.replay, finding.bisect) if command)


def _in_a_line(finding: Finding) -> str:
    *_, (label, sample, _) = wording.milestones(finding)
    when = finding.verdict.reason or f"{label.lower()} in {wording.place(sample)}"
    return f"{_title(finding)}, {when}: {clip(finding.headline, 100)}"


def _accuracy(history: History) -> Iterator[str]:
    for series, steps in history.accuracy.items():
        if any(step.base for step in steps):
            jumps = [f"run {step.sample.number}" for step in reversed(steps) if step.notable]
            where = f", with a step of 10% or more in {first_few(jumps, 3)}" if jumps else ""
            yield f"{series.label}: {wording.drift_text(steps)}{where}"
