"""One `difftest shrink`, from the first run of the kernel to the files that it leaves."""

import os
import shlex
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ...errors import UsageError
from ...results.records import FAILING
from ...results.summary import FAILED, INTERRUPTED, NOTHING_CHECKED, PASSED
from ...spec.case import Case
from ...text import plural, printable
from . import rerun, script
from .messages import account, label, passing_lines
from .origin import Stored, reproduce
from .runner import StepRunner
from .same_failure import FailureSignature
from .search import Failure, Rate, Search
from .suite_file import add_case

# A script that hangs is run only if it gives up within this many seconds.
_LONGEST_WAIT = 10
_FLAKY_SCRIPT_RUNS = 3


def say(text: str) -> None:
    print(printable(text), flush=True)


class Written(NamedTuple):
    path: Path
    python: list[str]  # the command that runs it, up to its name
    standalone: bool


@dataclass
class Job:
    runner: StepRunner
    case: Case
    stored: Stored | None
    budget: float
    out: Path
    overwrite: bool
    suite: Path | None
    sanitizer: tuple[str, str] | None  # the program, and its tool

    def run(self) -> int:
        """Returns the exit code."""
        self._check_machine()
        runner, started = self.runner, time.monotonic()
        say(f"Running {runner.subject.info.label} on {self.case.id}")
        if self._changed():
            say(f"The source or version of {runner.subject.info.name} has changed since the run.")
        start, rate = reproduce(runner, self.case, self.stored, self.budget / 10, say)
        if start.result.status not in FAILING:
            self._nothing_to_shrink(start, rate)
            return NOTHING_CHECKED
        say(f"{start.result.status.upper()}: {start.result.headline[:400]}")
        before = self.stored.result if self.stored else start.result
        if before.status in FAILING and not FailureSignature.of(before).resembles(
            FailureSignature.of(start.result)
        ):
            say(f"That is not how it failed in the run: {before.headline[:400]}")

        search = Search(runner, start, rate, self.budget, lambda steps: say(f"  {label(steps)}"))
        search.run()
        took = f"{plural(runner.runs, 'run')} in {time.monotonic() - started:.0f} s"
        if search.interrupted:
            took = f"Interrupted after {took}"
        elif search.cut_short:
            took = f"Out of time after {took}; a larger --budget may find a smaller case"
        print()
        for line in (f"{took}.", *account(runner, search)):
            say(line)

        written = self._write(search.best, search.rate, passing_lines(search))
        if search.interrupted:
            if self.suite:
                say(f"Not added to {self.suite}, since the search was interrupted.")
            return INTERRUPTED
        added = self._add(search.best)
        written, verified = self._verify(written, search)
        return PASSED if self._sanitize(written) and added and verified else FAILED

    def _check_machine(self) -> None:
        runner, info, path = self.runner, self.runner.subject.info, self.out / script.NAME
        if info.unavailable:
            raise UsageError(f"{info.name} cannot run here: {info.unavailable}")
        if runner.delay_seed and info.mode != "emulated":
            raise UsageError(
                f"--delay-seed acts on emulated kernels, and {info.name} is not one. Leave it out."
            )
        if self.sanitizer and runner.device != "cuda":
            raise UsageError("--sanitize checks CUDA kernels, and this is a run on the CPU. Leave it out.")
        if os.path.realpath(path) in map(os.path.realpath, runner.subject.files):
            raise UsageError(f"{path} is part of the kernel. Name another --out.")

    def _changed(self) -> bool:
        new = self.runner.subject.info
        old = self.stored.run.impl(self.stored.result.impl) if self.stored else new
        return (old.version, old.fingerprint) != (new.version, new.fingerprint)

    def _nothing_to_shrink(self, start: Failure, rate: Rate) -> None:
        result = start.result
        if result.status != "pass":
            say(f"NOTHING TO SHRINK: the case is {result.status}: {result.reason}")
        else:
            say(f"NOTHING TO SHRINK: the case passed in each of {rate.runs} fresh processes.")
            if self.stored is None:
                say("If it failed in a sweep, it may need an earlier call: name that run's folder too.")
            elif self._changed():
                say("The kernel has changed since that run, so the fault may be mended.")
            elif not self.stored.result.process:
                say("That run did not record its workers, so earlier calls cannot be replayed. Sweep again.")
            else:
                say("It may be a rare race: raise its repeats, by adding a word like -rep300 to its id.")
        # An overrun may leave the output right.
        if self.sanitizer and result.status in ("pass", "inconclusive"):
            self._sanitize(self._write(start, Rate(), []))

    def _write(self, failure: Failure, rate: Rate, passing: list[str], *, standalone: bool = True) -> Written:
        made = script.render(self.runner, failure, rate, passing, standalone=standalone)
        # Only a second attempt asks for a script that is not standalone, and it replaces the first.
        path = made.write(self.out, overwrite=self.overwrite or not standalone)
        # check_case starts the emulation itself.
        emulated = made.standalone and self.runner.subject.info.mode == "emulated"
        python = rerun.interpreter(emulated, self.runner.delay_seed)
        name = f"./{path}" if str(path).startswith("-") else str(path)
        say(f"Script: {shlex.join([*(python[2:] or ['python']), name])}")
        return Written(path, python, made.standalone)

    def _verify(self, written: Written, search: Search) -> tuple[Written, bool]:
        """Runs the script. Returns the one that stays, and whether nothing is known to be wrong with it."""
        limits, result = self.runner.limits, search.best.result
        if self.runner.subject.info.mode == "compiled":
            say("The script was not run: it needs a GPU.")
            return written, True
        if result.status == "timeout" and limits.run > _LONGEST_WAIT:
            say(f"The script was not run: it would hang for {limits.run:g} s.")
            return written, True
        tries = _FLAKY_SCRIPT_RUNS if search.tries > 1 else 1
        why = rerun.why_not_failing(written.python, written.path, limits.run + limits.compile, tries, result)
        if why and written.standalone:
            say(f"Stored tensors alone do not show the failure ({why}), so the script will call check_case.")
            other = self._write(search.best, search.rate, passing_lines(search), standalone=False)
            return self._verify(other, search)
        say(f"The script was run, and {f'DID NOT show the failure: {why}' if why else 'it fails.'}")
        return written, not why

    def _add(self, failure: Failure) -> bool:
        if self.suite is None:
            return True
        if failure.steps[1:]:
            say(f"NOT ADDED to {self.suite}: a suite cannot hold the earlier calls, and alone it passes.")
            return False
        try:
            new = add_case(self.suite, failure.steps[-1].case)
        except UsageError as error:
            say(f"NOT ADDED: {error}")
            return False
        say(f"Added to {self.suite}." if new else f"{self.suite} already has it.")
        return True

    def _sanitize(self, written: Written) -> bool:
        if self.sanitizer is None:
            return True
        limits = self.runner.limits
        findings = rerun.sanitize(*self.sanitizer, written.python, written.path, limits.run + limits.compile)
        say(f"compute-sanitizer {self.sanitizer[1]}: {findings.lines[0]}")
        for line in findings.lines[1:]:
            say(f"  {line[:400]}")
        return findings.ran
