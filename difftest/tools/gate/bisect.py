"""Finds the commit at which a case began to fail. `git bisect run` runs this module for each commit."""

import json
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ...errors import UsageError
from ...results.records import FAILING
from ...text import clip, first_line, printable
from .git import GIT, Repository, environment, git
from .side import Side, python_path

_POLL_SECONDS = 0.2
GOOD, BAD, SKIP = "good", "bad", "skip"
_EXIT_CODES, _ABORT = {GOOD: 0, BAD: 1, SKIP: 125}, 128  # as `git bisect run` reads them


class Outcome(NamedTuple):
    status: str  # a result's, or "doubted" if the commit's own source may not be what ran
    text: str
    detail: str = ""  # tells a failed or slow build from a kernel's fault

    @property
    def symptom(self) -> str:
        return f"{self.status} {self.detail}".strip()


@dataclass
class Job:
    repository: Repository
    scratch: Path
    impl: str
    words: list[str]  # for `difftest run`
    symptom: str = ""  # BAD's

    def outcome(self, commit: str) -> Outcome:
        """Each commit runs once, in a new worktree, so that nothing built for another is in its way."""
        kept = self.scratch / f"{commit}.json"
        if not kept.exists():
            kept.write_text(json.dumps(self._run(commit)))
        return Outcome(*json.loads(kept.read_text()))

    def verdict(self, outcome: Outcome) -> str:
        """A wrong result is always bad. So is BAD's own way to fail; other ways hide the answer."""
        if outcome.status == "pass":
            return GOOD
        return BAD if outcome.symptom in ("fail", self.symptom) else SKIP

    def announce(self, commit: str, verdict: str, outcome: Outcome) -> str:
        why = "" if verdict == GOOD else f" ({outcome.status}: {clip(first_line(outcome.text), 160)})"
        return printable(f"{verdict:<5} {clip(self.repository.describe(commit), 80)}{why}")

    def _run(self, commit: str) -> Outcome:
        repository = self.repository
        with tempfile.TemporaryDirectory(dir=self.scratch, ignore_cleanup_errors=True) as home:
            tree = repository.check_out(commit, Path(home, "tree", repository.root.name))
            side = Side("commit", repository, tree, repository.tracked)
            if (impl := side.impl(self.impl)) is None:
                return Outcome("unavailable", "it does not have the kernel's file")
            run, results = side.run([*self.words, f"--impl={impl}", "-n=0"])
        if run.doubts:
            return Outcome("doubted", " ".join(run.doubts))
        if len(run.impls) > 1:
            raise UsageError(f"--impl {self.impl} names {len(run.impls)} implementations. Name one.")
        if not results:
            raise UsageError(f"the run of {commit[:12]} did not finish.")
        (result,) = results
        # The shipped ledger must not hide the failure that is being looked for.
        status = result.known_as or result.status
        detail = ""
        if result.failures and status in ("error", "timeout"):
            detail = result.failures[0].data.get("type", result.code)
        return Outcome(status, (result.diagnosis or result.reason).replace(f"{tree.root}/", ""), detail)


def main() -> int:
    """Anything unforeseen stops the search, since git would read Python's exit code 1 as "bad"."""
    try:
        job = pickle.loads(Path(sys.argv[1]).read_bytes())
        commit = git(Path.cwd(), "rev-parse", "BISECT_HEAD")
        outcome = job.outcome(commit)
        verdict = job.verdict(outcome)
        with Path(job.scratch, "progress").open("a", encoding="utf-8") as progress:
            print(job.announce(commit, verdict, outcome), file=progress)
        return _EXIT_CODES[verdict]
    except BaseException as error:
        print(error if isinstance(error, UsageError) else repr(error), file=sys.stderr)
        return _ABORT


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
            [*GIT, "bisect", "run", sys.executable, "-P", "-m", __name__, saved],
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


if __name__ == "__main__":
    sys.exit(main())
