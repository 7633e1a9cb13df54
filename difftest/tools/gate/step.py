"""Judges one commit on one case. `git bisect run` runs it as: python -m difftest.tools.gate.step JOB."""

import json
import pickle
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ...errors import UsageError
from ...text import clip, first_line, printable
from .git import Repository, git
from .side import Side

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


if __name__ == "__main__":
    sys.exit(main())
