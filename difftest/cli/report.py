"""Rebuild the report of a stored run, and print its summary."""

import argparse
from pathlib import Path

from ..errors import UsageError
from ..report.terminal import summary_lines
from ..results.store import read_results, read_run
from ..results.summary import Summary


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="the folder of a run")


def execute(arguments: argparse.Namespace) -> int:
    from ..report.page import write_page

    folder = arguments.folder
    summary = Summary(read_run(folder), read_results(folder))
    if strangers := {result.impl for result in summary.results} - {info.name for info in summary.run.impls}:
        raise UsageError(
            f"{folder} has results for {', '.join(sorted(strangers))}, which its run.json does not list."
        )
    write_page(summary, folder)
    print("\n".join(text for text, _ in summary_lines(summary, folder)))
    return 0
