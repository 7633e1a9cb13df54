"""List the cases of suites and what they cover, or, with no suite, the shipped suites."""

import argparse
import textwrap

from ..report.terminal import columns
from ..spec.coverage import coverage
from ..spec.suite import Suite, load_suite, shipped_suites
from ..text import printable


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suites", nargs="*", metavar="SUITE", help="a shipped suite or FILE.toml")
    parser.add_argument("--ids", action="store_true", help="print the ids and nothing else")


def execute(arguments: argparse.Namespace) -> int:
    if not arguments.suites and not arguments.ids:
        suites = {name: load_suite(name) for name in shipped_suites()}
        rows = [[name, f"{len(suite.cases):,} cases", suite.description] for name, suite in suites.items()]
        print("\n".join(columns(rows)))
    for suite in [load_suite(name) for name in arguments.suites or ["smoke"] * arguments.ids]:
        print("\n".join(case.id for case in suite.cases))
        if not arguments.ids:
            _describe(suite)
    return 0


def _describe(suite: Suite) -> None:
    print("\n" + printable(f"{suite.path.stem}: {len(suite.cases):,} cases. {suite.description}"))
    if suite.variants:
        print(printable(f"{'variants':<13}{', '.join(suite.variants)}"))
    topics = {"sweeps": {name: len(cases) for name, cases in suite.sweeps}} | coverage(suite.cases)
    topics["not covered"] = {name: 0 for name, count in topics["features"].items() if not count}
    for topic, counts in topics.items():
        items = [f"{name} ({count:,})" for name, count in counts.items() if count] or list(counts)
        if items:
            text = printable(", ".join(items))
            print(textwrap.fill(text, 110, initial_indent=f"{topic:<13}", subsequent_indent=" " * 13))
