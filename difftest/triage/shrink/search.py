"""The search for the simplest calls that fail as the first did."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...results.records import FAILING, Result
from ...spec.case import AFTER, TILE
from . import moves
from .runner import Step, StepRunner, Steps
from .same_failure import NUMBERS, UNEXPLAINED, FailureSignature

# Runs in fresh processes that show a failure to be steady, or else measure its rate.
_STEADY_RUNS, _FLAKY_RUNS, _SAMPLING_SECONDS = 10, 40, 3.0
_MISS, _MOST_TRIES = 0.02, 60
# While searching, a call has hung once it takes this many times the longest that returned.
_PATIENCE = 10
_LEAST_SECONDS = {"timeout": 1.0, "other": 10.0}
_KEPT_FOR_NEIGHBOURS = 0.2


class Failure(NamedTuple):
    steps: Steps
    result: Result


@dataclass
class Rate:
    hits: int = 0
    runs: int = 0

    @property
    def flaky(self) -> bool:
        return self.hits < self.runs

    def tries(self, miss: float) -> int:
        """Returns how many runs make the chance of never seeing the failure as small as `miss`."""
        return math.ceil(math.log(miss) / math.log(1 - (self.hits + 0.5) / (self.runs + 2)))


class _OutOfTime(Exception):
    pass


class Search:
    """`best` has always failed in a fresh process, however the search ends."""

    def __init__(
        self, runner: StepRunner, start: Failure, rate: Rate, budget: float, announce: Callable[[Steps], None]
    ) -> None:
        self.start = self.best = start
        self.rate, self.rated = rate, start.steps  # `rate` is that of `rated`
        self.passing: list[Steps] = []
        self.culprits: Steps = ()  # the calls of the sweep that led to the failure
        self.cut_short = self.interrupted = False
        self._runner, self._budget, self._announce = runner, budget, announce
        self._signatures = [FailureSignature.of(start.result)]
        self._hang = start.result.status == "timeout"
        info = runner.subject.info
        self._tiles = info.tile_m or TILE, info.tile_n or TILE
        self._unconfirmed: list[Failure] = []
        self._visited, self._fresh, self.tries = {start.steps}, True, 1
        self._misses: dict[tuple[Steps, bool], Result] = {}
        self._deadline = time.monotonic() + budget * (1 - _KEPT_FOR_NEIGHBOURS)

    def run(self) -> None:
        try:
            try:
                self._shrink()
            except _OutOfTime:
                self.cut_short = True
                self._confirm(self._runner.limits.run)
            self._deadline = max(self._deadline, time.monotonic()) + self._budget * _KEPT_FOR_NEIGHBOURS
            with suppress(_OutOfTime):
                self._find_passing()
        except KeyboardInterrupt:
            self.interrupted = True
            with suppress(KeyboardInterrupt):
                self._confirm(self._short_timeout)
        if not self.passing:
            passed = [steps for (steps, _), result in self._misses.items() if result.status == "pass"]
            self.passing = sorted(passed, key=self._distance)[:1]

    def _shrink(self) -> None:
        self._measure()
        self._drop_earlier_calls()
        self._recognise()
        # One process saves starting CUDA and compiling for each run, but may remember earlier runs.
        self._fresh = len(self._steps) > 1 or self._steps[-1].case.after is not None
        while True:
            self._descend()
            misled = not self._confirm(self._runner.limits.run)
            steady = self.tries == 1
            self._measure()
            if not (misled or (steady and self.tries > 1) or self._a_neighbour_fails()):
                return

    @property
    def _steps(self) -> Steps:
        return (self._unconfirmed[-1] if self._unconfirmed else self.best).steps

    @property
    def _short_timeout(self) -> float:
        least = _LEAST_SECONDS["timeout" if self._hang else "other"]
        return min(self._runner.limits.run, max(least, round(_PATIENCE * self._runner.longest_call)))

    def _once(self, steps: Steps) -> Result:
        if time.monotonic() > self._deadline:
            raise _OutOfTime
        return self._runner.run(steps, fresh=self._fresh, timeout=self._short_timeout)

    def _alike(self, result: Result) -> bool:
        return result.status in FAILING and any(
            s.covers(FailureSignature.of(result)) for s in self._signatures
        )

    def _try(self, steps: Steps) -> Result:
        """Returns a failure like the original if any try gives one, and a pass only if all tries pass."""
        if miss := self._misses.get((steps, self._fresh)):
            return miss
        results = []
        for _ in range(self.tries):
            results.append(self._once(steps))
            if self._alike(results[-1]):
                return results[-1]
            if results[-1].status not in ("pass", "fail", self.start.result.status):
                break
        miss = next((result for result in results if result.status != "pass"), results[0])
        self._misses[steps, self._fresh] = miss
        return miss

    def _offer(self, steps: Steps) -> bool:
        if steps in self._visited or not self._alike(result := self._try(steps)):
            return False
        # One lucky hit would let a flaky failure drift to cases where it almost never shows.
        if self.tries > 1 and not self._alike(self._try(steps)):
            return False
        self._visited.add(steps)
        if self._fresh and not self._hang:
            self.best = Failure(steps, result)
        else:
            self._unconfirmed.append(Failure(steps, result))
        self._announce(steps)
        return True

    def _confirm(self, timeout: float) -> bool:
        """Go back to the last that fails in a fresh process. Returns whether that was the very last."""
        self._fresh, last = True, self._steps
        while self._unconfirmed:
            steps = self._unconfirmed[-1].steps
            for _ in range(self.tries):
                if self._alike(result := self._runner.run(steps, fresh=True, timeout=timeout)):
                    self.best, self._unconfirmed = Failure(steps, result), []
                    return steps == last
            self._misses[steps, True] = result
            self._visited.discard(self._unconfirmed.pop().steps)
        return self.best.steps == last

    def _measure(self) -> None:
        """Estimate how often the best fails, and from that how often a candidate must be tried."""
        steps, started, took = self.best.steps, time.monotonic(), self.best.result.seconds or 0
        if steps != self.rated:
            self.rate, self.rated = Rate(), steps
        rate = self.rate
        while rate.runs < (_FLAKY_RUNS if rate.flaky else 2 if self._hang else _STEADY_RUNS):
            allowed = max(_SAMPLING_SECONDS, self._budget / 10) if rate.flaky else _SAMPLING_SECONDS
            if rate.runs > (steps != self.start.steps) and time.monotonic() - started + took > allowed:
                break
            result = self._once(steps)
            if steps == self.start.steps and result.status in FAILING and not self._alike(result):
                self._signatures.append(FailureSignature.of(result))  # A race can fail in several ways.
            rate.hits, rate.runs = rate.hits + self._alike(result), rate.runs + 1
        if rate.flaky:
            if self.tries == 1:
                self._misses.clear()
            self.tries = max(2, min(_MOST_TRIES, rate.tries(_MISS)))

    def _recognise(self) -> None:
        """An unexplained failure takes the cause that most cases close to it have, if there is one."""
        first, case = self._signatures[0], self._steps[-1].case
        if first.cause != UNEXPLAINED or first.symptom not in NUMBERS:
            return
        batch = case.batch if case.packed or case.cached else 1
        close: list[moves.Changes] = [
            {"batch": batch, "heads_q": case.group, "heads_kv": 1, "seed": case.seed ^ 1},
            {"batch": batch, "heads_q": 1, "heads_kv": 1, "seed": case.seed ^ 2},
            {"batch": batch, "heads_q": 1, "heads_kv": 1, "pattern": "randn", "seed": case.seed ^ 3},
        ]
        results = [self._once(steps) for changes in close if (steps := self._changed([-1], changes))]
        causes = Counter(other.cause for other in map(FailureSignature.of, results) if first.resembles(other))
        for cause, count in causes.items():
            if cause != UNEXPLAINED and 2 * count > causes.total():
                self._signatures.append(replace(first, cause=cause))

    def _drop_earlier_calls(self) -> None:
        """Delta debugging (Zeller and Hildebrandt, 2002), after two likely guesses."""
        *earlier, last = self._steps
        if not earlier:
            return
        shape = last.case.seqlen_q, last.case.seqlen_k
        twins = [step for step in earlier if (step.case.seqlen_q, step.case.seqlen_k) == shape]
        any(self._offer((*guess, last)) for guess in ([], earlier[-1:], twins))
        size = len(self._steps) - 1
        while size := size // 2 if size == 1 else (size + 1) // 2:
            start = 0
            while start < len(earlier := list(self._steps[:-1])):
                if not self._offer((*earlier[:start], *earlier[start + size :], last)):
                    start += size
        self.culprits = self._steps[:-1]
        # If an `after` can stand for the call, the failure has an id, and fits in a suite.
        if [step.impl for step in self.culprits] == [last.impl] and last.case.after is None:
            cases = filter(None, (moves.changed(last.case, {"after": after}) for after in AFTER))
            any(self._offer((Step(last.impl, case),)) for case in cases)

    def _descend(self) -> None:
        while True:
            before = self._steps
            # All the calls together, since a stale plan needs their shapes to agree; then each alone.
            everything = range(len(before))
            for indices in [list(everything), *([i] for i in reversed(everything) if len(before) > 1)]:
                self._moves(indices).simplify()
                # Fewer repeats would only make a flaky failure rarer.
                if self.tries == 1:
                    self._moves(indices).repeats()
            by_luck = self._signatures[0].symptom in (*NUMBERS, "spare_rows") and self.tries == 1
            if self._steps == before and not (by_luck and self._moves([-1]).reseed()):
                return

    def _moves(self, indices: Sequence[int]) -> moves.Moves:
        def offer(changes: moves.Changes) -> bool:
            return (steps := self._changed(indices, changes)) is not None and self._offer(steps)

        return moves.Moves(lambda: self._steps[indices[-1]].case, offer, *self._tiles)

    def _changed(self, indices: Sequence[int], changes: moves.Changes) -> Steps | None:
        """The last of `indices` takes all the changes, and the rest those to values that they share."""
        steps, leader = list(self._steps), self._steps[indices[-1]].case
        for i in indices:
            impl, case = steps[i]
            shared = {key: new for key, new in changes.items() if getattr(case, key) == getattr(leader, key)}
            steps[i] = Step(impl, moves.changed(case, shared) or case)
        return None if steps[indices[-1]].case == leader else tuple(steps)

    def _lines(self, lines: Iterable[list[moves.Changes]]) -> Iterator[list[Steps]]:
        everything = range(len(self._steps))
        for line in lines:
            yield [steps for changes in line if (steps := self._changed(everything, changes))]

    def _a_neighbour_fails(self) -> bool:
        """Whether a fresh process sees a failure that the shared one hid."""
        case = self._steps[-1].case
        nearest = [line[0] for line in self._lines(moves.simpler(case, *self._tiles)) if line]
        keep_repeats = self.tries > 1
        return any(
            self._offer(steps)
            for steps in nearest
            if not keep_repeats or steps[-1].case.repeats == case.repeats
        )

    def _find_passing(self) -> None:
        case = self._steps[-1].case
        alone = [[self._steps[-1:]]] if len(self._steps) > 1 else []
        for lines in (
            [*alone, *self._lines(moves.controls(case, *self._tiles))],
            self._lines(moves.larger(case, *self._tiles)),
        ):
            for line in lines:
                found = next((steps for steps in line if self._try(steps).status == "pass"), None)
                if found and found not in self.passing:
                    self.passing.append(found)
            if self.passing:
                return

    def _distance(self, steps: Steps) -> tuple[int, int]:
        ours, theirs = self.best.steps[-1].case, steps[-1].case
        words = set(ours.id.split("-")) ^ set(theirs.id.split("-"))
        return len(words), abs(ours.seqlen_k - theirs.seqlen_k) + abs(ours.seqlen_q - theirs.seqlen_q)
