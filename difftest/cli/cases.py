"""List the cases of suites and what they cover, or, with no suite, the shipped suites."""

import argparse
import os
import textwrap
from pathlib import Path

from ..adapter import pin
from ..adapter.registry import resolve
from ..errors import UsageError
from ..flags import add_options
from ..report.terminal import columns
from ..runner.auto import choose_cases
from ..runner.plan import Plan
from ..runner.process import Limits
from ..spec.auto import AUTO, DESCRIPTION
from ..spec.auto.combinations import combinations_in
from ..spec.coverage import coverage
from ..spec.suite import Suite, load_suite, shipped_suites
from ..text import printable


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suites", nargs="*", metavar="SUITE", help="a shipped suite or FILE.toml")
    parser.add_argument("--ids", action="store_true", help="print the ids and nothing else")
    add_options(parser, "impl", "device", "seed")


def execute(arguments: argparse.Namespace) -> int:
    if not arguments.suites and not arguments.ids:
        suites = {name: load_suite(name) for name in shipped_suites()}
        rows = [[name, f"{len(suite.cases):,} cases", suite.description] for name, suite in suites.items()]
        print("\n".join(columns([*rows, [AUTO, "", DESCRIPTION]])))
    if AUTO not in arguments.suites and (arguments.impl or arguments.device or arguments.seed is not None):
        raise UsageError("--impl, --device and --seed choose the cases of auto. Name it, or leave them out.")
    names = arguments.suites or ["smoke"] * arguments.ids
    for suite in [_auto(arguments) if name == AUTO else load_suite(name) for name in names]:
        print("\n".join(case.id for case in suite.cases))
        if not arguments.ids:
            _describe(suite)
    return 0


def _auto(arguments: argparse.Namespace) -> Suite:
    specs = resolve(arguments.impl or [])
    if pin.VARIABLE in os.environ:
        specs = pin.keep_apart(specs)
    plan = Plan.of(specs, arguments.device, Limits())
    plan.lenient = pin.VARIABLE in os.environ
    return Suite(Path(AUTO), DESCRIPTION, [(AUTO, choose_cases(plan, arguments.seed or 0).cases)], [], [])


def _describe(suite: Suite) -> None:
    print("\n" + printable(f"{suite.path.stem}: {len(suite.cases):,} cases. {suite.description}"))
    if suite.variants:
        print(printable(f"{'variants':<13}{', '.join(suite.variants)}"))
    topics = {"sweeps": {name: len(cases) for name, cases in suite.sweeps}} | coverage(suite.cases)
    topics["not covered"] = {name: 0 for name, count in topics["features"].items() if not count}
    if suite.path.name == AUTO:
        topics["not covered"] = dict.fromkeys(combinations_in(suite.cases).absent(), 0)
    for topic, counts in topics.items():
        items = [f"{name} ({count:,})" for name, count in counts.items() if count] or list(counts)
        if items:
            text = printable(", ".join(items))
            print(textwrap.fill(text, 110, initial_indent=f"{topic:<13}", subsequent_indent=" " * 13))
