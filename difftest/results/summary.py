"""The verdict on a run, from its stored results alone."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from .records import CHECKED, FAILING, STATUSES, Result, Run

PASSED, FAILED, INTERRUPTED, BAD_USAGE, NOTHING_CHECKED = 0, 1, 2, 4, 5
DEFAULT_TIMEOUT = 60.0


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def replay_command(run: Run, result: Result) -> str:
    info = run.impl(result.impl)
    argument = info.argument
    words = ["difftest", "run", "--case", result.case]
    words += [f"--impl={argument}"] if argument.startswith("-") else ["--impl", argument]
    words += ["--compile-only"] if info.mode == "compiled" else ["--device", run.device]
    if info.mode == "emulated" and run.delay_seed:
        words += ["--delay-seed", str(run.delay_seed)]
    if result.status == "timeout" and run.timeout not in (None, DEFAULT_TIMEOUT):
        words += ["--timeout", f"{run.timeout:g}"]
    return shlex.join(words)


@dataclass
class Summary:
    run: Run
    results: Sequence[Result]

    @cached_property
    def counts(self) -> dict[str, Counter[str]]:
        """For each implementation, its results by status."""
        counts: dict[str, Counter[str]] = {info.name: Counter() for info in self.run.impls}
        for result in self.results:
            counts[result.impl][result.status] += 1
        return counts

    @cached_property
    def statuses(self) -> list[str]:
        """Those that occur."""
        return [status for status in STATUSES if any(count[status] for count in self.counts.values())]

    @cached_property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.status in FAILING]

    @cached_property
    def missing(self) -> int:
        return len(self.run.cases) * len(self.run.impls) - len({(r.case, r.impl) for r in self.results})

    def checked(self, impl: str) -> int:
        return sum(self.counts[impl][status] for status in CHECKED)

    def reasons(self, status: str) -> Counter[tuple[str, str]]:
        return Counter((result.impl, result.reason) for result in self.results if result.status == status)

    @cached_property
    def fixed(self) -> Counter[tuple[str, str]]:
        return Counter((result.impl, result.fixed) for result in self.results if result.fixed)

    @cached_property
    def verdict(self) -> tuple[int, str]:
        """The exit code, and a sentence."""
        named = [info for info in self.run.impls if info.named]
        checked = sum(map(self.checked, self.counts))
        unfinished = f"{plural(self.missing, 'result')} missing"
        if self.failures:
            tail = f", with {unfinished}" if self.missing else ""
            return FAILED, f"FAILED: {len(self.failures):,} of {plural(len(self.results), 'result')}{tail}"
        if absent := [info.name for info in named if self.counts[info.name]["unavailable"]]:
            return FAILED, f"FAILED: {', '.join(absent)} cannot run here"
        if self.missing:
            return INTERRUPTED, f"INCOMPLETE: {unfinished}"
        if self.run.compile_only:
            built = [name for name, count in self.counts.items() if count["compiled"]]
            if idle := [info.name for info in named if info.name not in built] or ["anything"] * (not built):
                return NOTHING_CHECKED, f"NOTHING COMPILED for {', '.join(idle)}"
            return PASSED, f"COMPILED ONLY: {', '.join(built)} built; no number was checked"
        if idle := [info.label for info in named if not self.checked(info.name)]:
            return NOTHING_CHECKED, f"NOTHING CHECKED for {', '.join(idle)}"
        if not checked:
            return NOTHING_CHECKED, "NOTHING CHECKED"
        known = sum(count["known"] for count in self.counts.values())
        tail = f", of which {plural(known, 'known failure')}" if known else ""
        if emulated := sum(self.checked(info.name) for info in self.run.impls if info.mode == "emulated"):
            tail += f" ({emulated:,} emulated)"
        return PASSED, f"PASSED: {plural(checked, 'result')} checked{tail}"
