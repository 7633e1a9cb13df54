"""What a long run says as it goes: its first failures, how far it is, and how much time is left."""

import time
from collections import deque
from collections.abc import Callable, Mapping

from ..results.records import Result
from ..text import clip, first_few, plural, printable
from .timed_cases import TimedCases

_FIRST_SECONDS, _MOST_SECONDS = 15.0, 60.0  # between two lines
_MOST_FAILURES = 5
_FEWEST_CASES_LEFT = 100  # With fewer, the summary is not long in coming.


class Progress:
    def __init__(
        self, write: Callable[[str], None], cases: int, to_run: set[str], timed_cases: TimedCases | None
    ) -> None:
        """`to_run` leaves out the cases that a resumed run already has, which say nothing of the speed."""
        self._write, self._cases, self._to_run, self._timed_cases = write, cases, to_run, timed_cases
        self._ended = 0
        self._kinds: set[tuple[str, str, str]] = set()
        self._failures: deque[Result] = deque()
        self._start = time.monotonic()
        self._due = self._start + _FIRST_SECONDS
        self._last_line = self._start, 0  # its time, and the cases that had ended by then

    def failed(self, result: Result) -> None:
        """Keep the first failure with each cause for the next line. Any thread may call this."""
        kind = result.impl, result.status, result.cause
        if kind not in self._kinds and len(self._kinds) < _MOST_FAILURES:
            self._kinds.add(kind)
            self._failures.append(result)

    def case_ended(self, case: str, failed: Mapping[str, int]) -> None:
        """Count a case, and write a line if one is due. `failed` has each implementation's failures."""
        if not (self._timed_cases or case in self._to_run):
            return
        self._to_run.discard(case)
        self._ended += 1
        now, remaining = time.monotonic(), len(self._to_run)
        while self._failures and (self._timed_cases or remaining >= _FEWEST_CASES_LEFT):
            result = self._failures.popleft()
            what = f"{result.status.upper()} {result.impl} on {result.case}"
            self._write(printable(f"difftest: {what}: {clip(result.headline, 300)}"))
        if now < self._due or not (remaining or self._timed_cases):
            return
        elapsed = now - self._start
        self._due = now + min(_MOST_SECONDS, _FIRST_SECONDS + elapsed / 10)
        if self._timed_cases:
            done, left = plural(self._ended, "case"), _duration(self._timed_cases.seconds_left)
        else:
            done = f"{self._cases - remaining:,} of {self._cases:,} cases"
            # Later cases tend to be larger, so the slower of the whole run and its latest part counts.
            latest = (now - self._last_line[0]) / (self._ended - self._last_line[1])
            left = f"about {_duration(max(elapsed / self._ended, latest) * remaining)}"
        self._last_line = now, self._ended
        # A copy, since the threads that listen to workers add to it.
        by_impl = [f"{count:,} in {name}" for name, count in dict(failed).items()]
        failures = f"failed so far: {first_few(by_impl, 4)}" if by_impl else "no failure so far"
        self._write(printable(f"difftest: {done} done; {failures}; {left} left"))


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"
