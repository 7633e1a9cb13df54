"""Where each side of a gate came from: its commit, and the folder of its run."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from ...errors import UsageError
from ...results.records import Run
from ...results.store import REPORT
from .git import git


class Origin(NamedTuple):
    side: str  # "base" or "head"
    name: str  # the revision or the folder, as the user gave it; empty if it only repeats the commit
    commit: str
    subject: str
    state: str  # in our own words
    dirty: bool
    started: str
    report: str  # the address of the run's page, from the gate's; empty if it has none


def describe(side: str, name: str, run: Run, folder: Path, out: Path) -> Origin:
    """`folder` holds the run, and `out` the gate's page."""
    recorded = {info.commit for info in run.impls} - {""}
    commits = {run.revision} if run.revision else recorded
    dirty = not run.revision and any(info.dirty for info in run.impls)
    if len(commits) == 1:
        (commit,) = commits
        state = "with uncommitted changes" if dirty else "clean"
    else:
        commit = ""
        state = f"from {len(commits):,} commits" if commits else "no commit recorded"
        state += ", with uncommitted changes" * dirty
    page = folder.resolve() / REPORT
    report = quote(os.fsencode(os.path.relpath(page, out.resolve()))) if os.path.isfile(page) else ""
    repeats = len(name) >= 7 and commit.startswith(name)
    return Origin(side, "" if repeats else name, commit, _subject(commit), state, dirty, run.started, report)


def _subject(commit: str) -> str:
    """Empty unless the current folder's repository has the commit. A partial clone must not fetch it."""
    if re.fullmatch("[0-9a-f]{40,64}", commit):
        with suppress(UsageError):
            return git(Path(), "log", "-1", "--format=%s", commit, "--", variables={"GIT_NO_LAZY_FETCH": "1"})
    return ""
