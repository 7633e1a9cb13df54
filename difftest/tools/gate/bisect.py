"""Finds the commit at which a case began to fail, with `git bisect run` in a worktree."""

import os
import pickle
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ...errors import UsageError
from ...results.records import FAILING
from . import step
from .git import GIT, Repository, environment, git
from .side import python_path
from .step import BAD, GOOD, Job, Outcome

_POLL_SECONDS = 0.2


def bisect(
    repository: Repository, good: str, bad: str, impl: str, words: Sequence[str]
) -> dict[str, Outcome]:
    """The commits that may be the first bad one, oldest first. All but the last were skipped."""
    good, bad = repository.commit(good), repository.commit(bad)
    if not git(repository.root, "rev-list", "-1", f"{good}..{bad}"):
        raise UsageError("BAD has no commit that GOOD lacks. Name the older revision first.")
    with repository.scratch() as scratch:
        job = Job(repository, scratch, impl, list(words))
        _check_ends(job, good, bad)
        place = scratch / "search"
        git(repository.root, "worktree", "add", "--quiet", "--detach", "--no-checkout", place, bad)
        git(place, "bisect", "start", "--no-checkout", bad, good, "--")
        complaint = "" if _candidates(place) == [bad] and _descends(place, good, bad) else _drive(job, place)
        if not re.search(r"(?m)^# (possible )?first '?bad'? commit: ", git(place, "bisect", "log")):
            raise UsageError(f"git bisect stopped: {complaint}")
        return {commit: job.outcome(commit) for commit in _candidates(place)}


def _check_ends(job: Job, good: str, bad: str) -> None:
    for name, commit, verdict, allowed in (("BAD", bad, BAD, FAILING), ("GOOD", good, GOOD, ("pass",))):
        outcome = job.outcome(commit)
        if outcome.status == "doubted":
            raise UsageError(outcome.text)
        if outcome.status not in allowed:
            wanted = "fail" if verdict == BAD else "pass"
            found = ": ".join(filter(None, outcome))
            raise UsageError(f"{name} must {wanted} the case, and at {commit[:12]} the result is {found}")
        job.symptom = job.symptom or outcome.symptom
        print(job.announce(commit, verdict, outcome), flush=True)


def _descends(place: Path, good: str, bad: str) -> bool:
    return not git(place, "rev-list", "-1", f"{bad}..{good}")


def _candidates(place: Path) -> list[str]:
    listed = git(place, "rev-list", "--reverse", "refs/bisect/bad", "--not", "--glob=refs/bisect/good-*")
    return listed.split()


def _drive(job: Job, place: Path) -> str:
    """Shows each step as it ends, and returns what git complained of."""
    saved, progress, errors = (job.scratch / name for name in ("job", "progress", "errors"))
    saved.write_bytes(pickle.dumps(job))
    progress.touch()
    with errors.open("wb") as log, progress.open(encoding="utf-8") as steps:
        child = subprocess.Popen(
            [*GIT, "bisect", "run", sys.executable, "-P", "-m", step.__name__, saved],
            cwd=place,
            env={**environment(), **python_path(), "LANGUAGE": "C"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=log,
            process_group=0,
        )
        try:
            while child.returncode is None:
                with suppress(subprocess.TimeoutExpired):
                    child.wait(_POLL_SECONDS)
                print(steps.read(), end="", flush=True)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
    return errors.read_text(errors="replace").strip()[-2000:]
