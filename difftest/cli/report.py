"""Rebuild the report of a stored run, or merge several runs into a new one."""

import argparse
import gc
from pathlib import Path

from ..errors import UsageError
from ..report.page import write_page, write_run
from ..report.terminal import summary_text
from ..results.merge import merge
from ..results.store import contents, new_folder, read_folder
from ..results.summary import PASSED
from ..triage.groups import GroupedSummary


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", type=Path, nargs="+", metavar="DIR", help="the folder of a run")
    parser.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="merge into this new folder (default for several runs: a new folder in reports/)",
    )


def execute(arguments: argparse.Namespace) -> int:
    # Results hold no cycles, and looking for some among 100,000 takes longer than reading them.
    gc.disable()
    try:
        if arguments.out is None and len(arguments.folders) == 1:
            summary = GroupedSummary(*read_folder(arguments.folders[0]), whole=True)
            write_page(summary, arguments.folders[0])
            print(summary_text(summary, arguments.folders[0]))
            # `difftest report shards/*` must not pass because only one shard arrived.
            return summary.verdict[0] if summary.missing_shards else PASSED
        return _merge(arguments.folders, arguments.out or new_folder("merged-"))
    finally:
        gc.freeze()
        gc.enable()


def _merge(folders: list[Path], out: Path) -> int:
    if contents(out):
        raise UsageError(
            f"--out {out} holds a run or a report, and a merge replaces nothing. Name a new folder."
        )
    distinct = {folder.resolve(): folder for folder in folders}
    summary = GroupedSummary(*merge([(path.name, *read_folder(folder)) for path, folder in distinct.items()]))
    write_run(summary, out, expected={})
    print(summary_text(summary, out))
    return summary.verdict[0]
