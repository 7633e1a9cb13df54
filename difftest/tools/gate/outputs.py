"""A comparison as Markdown, JUnit, a page and lines for a terminal."""

import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from xml.etree import ElementTree

import jinja2

from ...report.render import JINJA, render
from ...results.store import write_atomically
from ...text import clip, plural, printable
from . import plots
from .findings import BLOCKING, OLD_FAILURE, Comparison, Finding, Table

MARKDOWN, JUNIT, PAGE = FILES = "gate.md", "gate.xml", "gate.html"
_HERE = Path(__file__).parent
_MOST_BYTES = 59_000  # GitHub takes 65,536 characters in a comment.
_SHOWN, _ROWS_SHOWN = 12, 4


def write_outputs(comparison: Comparison, folder: Path) -> None:
    write_atomically(folder / MARKDOWN, markdown(comparison))
    write_atomically(folder / JUNIT, junit(comparison))
    page = render(
        "gate.html", folder=_HERE, styles=["gate.css"], found=comparison, blocking=BLOCKING, plots=plots
    )
    write_atomically(folder / PAGE, page)


def markdown(comparison: Comparison) -> str:
    """Text that is not ours goes only in code, where nothing is a link, a mention or markup."""
    template = _markdown_template()
    for most in (20, 10, 5, 2, 1):
        text = template.render(found=comparison, most=most, blocking=BLOCKING, plural=plural)
        if len(text.encode()) < _MOST_BYTES:
            return text
    return f"## difftest gate: {comparison.sentence}\n\nThe details are in `{PAGE}`.\n"


@cache
def _markdown_template() -> jinja2.Template:
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(_HERE), **JINJA)
    environment.filters.update(code=_code, cell=_cell, fenced=_fenced, wrapped=_wrapped)
    return environment.get_template("gate.md.jinja")


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str, most: int = 300) -> str:
    # Some parsers give up on a code span that has a long run of backticks.
    text = re.sub("`{9,}", "`" * 8, clip(printable(text), most)).strip() or "?"
    ticks = _ticks(text, 1)
    return f"{ticks} {text} {ticks}" if "`" in text else f"`{text}`"


def _cell(text: str, most: int = 120) -> str:
    """A table is split at its bars before code is looked for."""
    return _code(text.replace("|", "\\x7c"), most)


def _fenced(text: str) -> str:
    text = re.sub("`{9,}", "`" * 8, printable(text, lines=True))
    return f"{_ticks(text, 3)}text\n{text}\n{_ticks(text, 3)}"


def _wrapped(text: str) -> str:
    return textwrap.fill(clip(printable(text), 1200), 100, break_on_hyphens=False, subsequent_indent="  ")


def junit(comparison: Comparison) -> str:
    """A test for the verdict, and one for each case and implementation."""
    suite = ElementTree.Element("testsuite", name="difftest gate")

    def add(impl: str, name: str, outcome: str = "", message: str = "", body: str = "") -> None:
        test = ElementTree.SubElement(suite, "testcase", classname=_xml(impl), name=_xml(name))
        if outcome:
            ElementTree.SubElement(test, outcome, message=_xml(message)).text = _xml(body, lines=True)

    outcome = "error" if comparison.refusals else "failure" if comparison.blocks else ""
    add("difftest", "gate", outcome, comparison.sentence, "\n".join(comparison.refusals))
    by_case: dict[tuple[str, str], list[Finding]] = defaultdict(list, {key: [] for key in comparison.passed})
    for finding in comparison.findings:
        for case in finding.cases:
            by_case[finding.impl, case].append(finding)
    for skip in comparison.skips:
        for case in skip.cases:
            if (skip.impl, case) not in by_case:
                add(skip.impl, case, "skipped", f"{skip.status} on both sides", clip(skip.reason, 400))
    passed = set(comparison.passed)
    groups = (finding.group for finding in comparison.findings if finding.group)
    diagnoses = {(r.impl, r.case): r.diagnosis for group in groups for r in group.results}
    for key, findings in sorted(by_case.items()):
        if blocks := [finding for finding in findings if finding.kind in BLOCKING]:
            message = "; ".join(f"{finding.kind}: {finding.text}" for finding in blocks)
            add(*key, "failure", message, clip(diagnoses.get(key, blocks[0].detail), 2000))
        elif key not in passed:
            kind = findings[0].kind
            add(*key, "skipped", kind if kind == OLD_FAILURE else findings[0].text)
        else:
            add(*key)
    suite.set("tests", str(len(suite)))
    for total, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(total, str(len(suite.findall(f"testcase/{tag}"))))
    root = ElementTree.Element("testsuites")
    root.append(suite)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def _xml(text: str, *, lines: bool = False) -> str:
    return printable(text, lines=lines).replace("\ufffe", "\\ufffe").replace("\uffff", "\\uffff")


def terminal_lines(comparison: Comparison) -> Iterator[str]:
    for origin in comparison.origins:
        words = " ".join(filter(None, (origin.commit[:12], clip(origin.subject, 100))))
        details = ", ".join(filter(None, (clip(origin.name, 200), origin.state)))
        yield printable(f"{origin.side}: {words} ({details})" if words else f"{origin.side}: {details}")
    for finding in comparison.findings[:_SHOWN]:
        yield from map(printable, _finding_lines(finding))
    if more := len(comparison.findings[_SHOWN:]):
        yield f"... and {plural(more, 'more finding')}, in the report"
    if comparison.skips:
        yield f"{plural(comparison.skipped, 'result')} skipped on both sides:"
    for impl, status, reason, cases in comparison.skips[:_SHOWN]:
        yield printable(
            f"  {impl}, {plural(len(cases), 'case')}, {status}: {clip(reason, 200)}".removesuffix(": ")
        )
    if more := len(comparison.skips[_SHOWN:]):
        yield f"  ... and {plural(more, 'more reason')}, in the report"
    yield from (printable(f"note: {clip(note, 1200)}") for note in comparison.notes)


def _finding_lines(finding: Finding) -> Iterator[str]:
    blocks = finding.kind in BLOCKING
    yield f"{finding.kind.upper() if blocks else finding.kind} {finding.impl}, {finding.size}: {finding.text}"
    if finding.detail:
        yield f"  because {clip(finding.detail, 400)}"
    if finding.when or finding.counts:
        yield "  " + ": ".join(filter(None, (finding.when and f"when {finding.when}", finding.counts)))
    if blocks and finding.cases:
        yield from _table_lines(finding.table)
    elif finding.cases:
        yield f"  such as {finding.cases[0]}"
    yield from (f"  $ {command}" for command in (finding.command, finding.replay) if command)


def _table_lines(table: Table) -> Iterator[str]:
    """The case comes last, since its id may be long."""
    lines = [[*table.columns, f"Case (base -> head{table.of and f', of {table.of}'})"]]
    lines += [[*map(" -> ".join, row.cells), clip(row.case, 200)] for row in table.rows[:_ROWS_SHOWN]]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        yield "    " + "   ".join(map(str.ljust, line, widths)).rstrip()
