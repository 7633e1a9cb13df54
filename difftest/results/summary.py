"""The verdict on a run, from its stored results alone."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import PurePath
from typing import NamedTuple

from ..text import plural
from .records import FAILING, STATUSES, Result, Run

PASSED, FAILED, INTERRUPTED, BAD_USAGE, NOTHING_CHECKED = 0, 1, 2, 4, 5
DEFAULT_TIMEOUT = 60.0


def shell_word(word: str) -> str:
    """Quote a word for a shell. What cannot be shown is spelt out, so that it survives being copied."""
    if word.isprintable():
        return shlex.quote(word)
    data = word.encode(errors="replace")
    return "$'" + "".join(chr(b) if 32 <= b < 127 and b not in b"'\\" else f"\\x{b:02x}" for b in data) + "'"


def replay_options(run: Run, impl: str, status: str) -> str:
    """What follows `--case ID` in the commands that replay and shrink such a result."""
    origin = run.origin(impl)
    info = origin.impl(impl)
    argument = info.argument
    words = [f"--impl={argument}"] if argument.startswith("-") else ["--impl", argument]
    words += ["--compile-only"] if info.mode == "compiled" else ["--device", origin.device]
    if info.mode == "emulated" and origin.delay_seed:
        words += ["--delay-seed", str(origin.delay_seed)]
    if info.mode == "emulated" and origin.strict_hazards:
        words += ["--strict-hazards"]
    if status == "timeout" and origin.timeout not in (None, DEFAULT_TIMEOUT):
        words += ["--timeout", f"{origin.timeout:g}"]
    return " ".join(map(shell_word, words))


def replay_command(run: Run, result: Result, verb: str = "run") -> str:
    options = replay_options(run, result.impl, result.status)
    return f"difftest {verb} --case {shell_word(result.case)} {options}"


class Reach(NamedTuple):
    """How far a run under --for came."""

    reached: int  # of the suites' own cases
    own: int
    drawn: int


@dataclass
class Summary:
    run: Run
    results: Sequence[Result]
    whole: bool = False  # whether one shard is judged as all of its suite, and so as incomplete

    @cached_property
    def counts(self) -> dict[str, Counter[str]]:
        """For each implementation, its results by status."""
        counts: dict[str, Counter[str]] = {info.name: Counter() for info in self.run.impls}
        for result in self.results:
            counts[result.impl][result.status] += 1
        return counts

    @cached_property
    def statuses(self) -> list[str]:
        """Those that occur among the available implementations."""
        totals = sum(self.counts.values(), Counter[str]())
        return [status for status in STATUSES if totals[status] and status != "unavailable"]

    @cached_property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.status in FAILING]

    @cached_property
    def absent(self) -> dict[str, set[str]]:
        """For each implementation, the cases that were planned for it and have no result."""
        parts = self.run.parts
        for_all = set(self.run.cases).difference(*(part.cases for part in parts))
        absent = {info.name: set(for_all) for info in self.run.impls}
        for part in parts:
            for info in part.impls:
                absent[info.name].update(part.cases)
        for result in self.results:
            absent[result.impl].discard(result.case)
        return absent

    @cached_property
    def missing(self) -> int:
        return sum(map(len, self.absent.values()))

    @cached_property
    def missing_shards(self) -> list[str]:
        """Such as "shard 2/4 of pr". Each implementation needs every shard."""
        seen: dict[tuple[str, str, int, str], set[int]] = defaultdict(set)
        for part in self.run.parts or [self.run] * self.whole:
            if part.shard:
                index, count = map(int, part.shard.split("/"))
                for info in part.available:
                    seen[_suites(part), part.shard_of, count, info.name].add(index)
        lacking: dict[str, list[str]] = defaultdict(list)
        for (suites, digest, count, name), indices in seen.items():
            if any(key[0] == suites and key[1] != digest for key in seen):
                suites = f"{suites} (as it was with hash {digest or 'unknown'})".lstrip()
            if total := count - len(indices):
                first = islice((f"{i}/{count}" for i in range(1, count + 1) if i not in indices), 4)
                listed = ", ".join(first) + (f" and {total - 4:,} more" if total > 4 else "")
                lacking[f"shard{'s' * (total > 1)} {listed}{f' of {suites}' if suites else ''}"].append(name)
        everyone = len(self.run.available)
        return [
            text if len(names) == everyone else f"{text} for {', '.join(names)}"
            for text, names in lacking.items()
        ]

    @property
    def gaps(self) -> str:
        return " and ".join([plural(self.missing, "result")] * bool(self.missing) + self.missing_shards)

    @cached_property
    def drawing(self) -> list[Run]:
        """The runs that had --for: this one, or some of a merge."""
        return [run for run in self.run.parts or [self.run] if run.duration]

    @cached_property
    def reach(self) -> Reach:
        own = {case for run in self.drawing for case in run.suite_cases}
        ran = {case for run in self.drawing for case in run.cases}
        return Reach(len(ran & own), len(own), len(ran - own))

    @cached_property
    def checked(self) -> Counter[str]:
        return Counter(result.impl for result in self.results if result.checked)

    @cached_property
    def deselected(self) -> int:
        """How many cases pytest left out, and no merged run has."""
        runs = self.run.parts or [self.run]
        return len({case for run in runs for case in run.deselected}.difference(self.run.cases))

    @property
    def other_shards(self) -> bool:
        return bool(self.run.shard and int(self.run.shard.partition("/")[2]) > 1)

    @cached_property
    def fixed(self) -> Counter[tuple[str, str]]:
        return Counter((result.impl, result.fixed) for result in self.results if result.fixed)

    @cached_property
    def verdict(self) -> tuple[int, str]:
        """The exit code, and a sentence."""
        named = [info for info in self.run.impls if info.named]
        checked = self.checked.total()
        if self.failures:
            tail = f", with {self.gaps} missing" if self.gaps else ""
            return FAILED, f"FAILED: {len(self.failures):,} of {plural(len(self.results), 'result')}{tail}"
        if absent := [info.name for info in named if self.counts[info.name]["unavailable"]]:
            return FAILED, f"FAILED: {', '.join(absent)} cannot run here"
        if self.gaps:
            return INTERRUPTED, f"INCOMPLETE: {self.gaps} missing"
        if any(run.cut_short for run in self.drawing):
            which = "one of the merged runs " * bool(self.run.parts)
            return INTERRUPTED, (
                f"INCOMPLETE: {which}stopped before its time was up, with {plural(checked, 'result')} checked"
            )
        if empty := self._empty_part():
            return empty
        if self.run.compile_only:
            built = [name for name, count in self.counts.items() if count["compiled"]]
            if idle := [info.name for info in named if info.name not in built] or ["anything"] * (not built):
                return NOTHING_CHECKED, f"NOTHING COMPILED for {', '.join(idle)}"
            return PASSED, f"COMPILED ONLY: {', '.join(built)} built; no number was checked"
        if idle := [info.label for info in named if not self.checked[info.name]]:
            return NOTHING_CHECKED, f"NOTHING CHECKED for {', '.join(idle)}"
        if not checked:
            return NOTHING_CHECKED, "NOTHING CHECKED"
        known = sum(result.checked for result in self.results if result.status == "known")
        tail = f", of which {plural(known, 'known failure')}" if known else ""
        if emulated := sum(self.checked[info.name] for info in self.run.impls if info.mode == "emulated"):
            tail += f" ({emulated:,} emulated)"
        if self.reach.reached < self.reach.own:
            tail += f"; time ran out after {self.reach.reached:,} of the suite's {self.reach.own:,} cases"
        if self.deselected:
            tail += f"; {plural(self.deselected, 'case')} deselected"
        if self.other_shards:
            tail += f"; shard {self.run.shard} only"
        return PASSED, f"PASSED: {plural(checked, 'result')} checked{tail}"

    def _empty_part(self) -> tuple[int, str] | None:
        """The verdict on a merged run that checked nothing, which the others must not hide."""
        wholes: dict[object, list[Run]] = defaultdict(list)
        for number, part in enumerate(self.run.parts):
            names = tuple(info.name for info in part.impls)
            wholes[(_suites(part), names) if part.shard else number].append(part)
        for shards in wholes.values():
            cases = {case for shard in shards for case in shard.cases}
            run = replace(shards[0], cases=list(cases))
            impls = {info.name for info in run.impls}
            results = [r for r in self.results if r.impl in impls and r.case in cases]
            code, sentence = Summary(run, results).verdict
            if code != PASSED:
                return code, f"{sentence} in one of the merged runs"
        return None


def _suites(run: Run) -> str:
    """Without their folders, which differ between the machines that run shards."""
    return ", ".join(PurePath(suite).stem for suite in run.suites)
