"""Show which failures are new, fixed or flaky over several stored runs, and how accuracy changed."""

import argparse
import gc
import os
from pathlib import Path

from ..errors import UsageError
from ..results.store import REPORT, RUN
from ..results.summary import FAILED, NOTHING_CHECKED, PASSED
from ..tools.history.classify import State
from ..tools.history.outputs import terminal_text, write_page
from ..tools.history.overview import read_history


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders", type=Path, nargs="+", metavar="DIR", help="the folder of a run, or a folder of runs"
    )
    parser.add_argument(
        "--out", type=Path, default="history.html", metavar="FILE", help="the page (default: history.html)"
    )


def execute(arguments: argparse.Namespace) -> int:
    _check_out(arguments.out)
    # Results hold no cycles, and looking for some takes longer than reading them.
    gc.disable()
    try:
        history = read_history(arguments.folders)
        write_page(history, arguments.out)
        print(terminal_text(history, arguments.out))
        if history.findings[State.NEW]:
            return FAILED
        return NOTHING_CHECKED if history.runs[-1].followed_by else PASSED
    finally:
        gc.freeze()
        gc.enable()


def _check_out(out: Path) -> None:
    if out.suffix != ".html" or (os.path.exists(out) and not os.path.isfile(out)):
        raise UsageError(f"--out {out}: name a file that ends in .html.")
    if out.name == REPORT and os.path.exists(out.with_name(RUN)):
        raise UsageError(f"--out {out} is the report of a run. Name another file.")
