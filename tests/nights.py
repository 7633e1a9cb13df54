"""Made-up nightly runs, for the tests of `difftest history`."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

from stored import GRID, info, store, wrong

from difftest.results.records import Result

CASE, OTHER = GRID[0].id, GRID[1].id
# A letter for each outcome of a case. A space stands for a case that was not run.
OUTCOMES = {
    "P": {"status": "pass"},
    "F": wrong(),
    "G": wrong("tile_dropped"),
    "K": wrong(status="known", known_as="fail", reason="a known bug"),
    "S": {"status": "unsupported", "reason": "no such head dim"},
}


def sha(name):
    return name.encode().hex().ljust(40, "0")


def night(day, outcomes, source=None, *, impl=None, hour=0, folder=None, **fields):
    """Store one run. `outcomes` maps a case to a letter or to its RMS error. `source` names the commit."""
    source = source or str(day)
    described = info(**{"name": "mine", "fingerprint": source, "commit": sha(source)} | (impl or {}))
    results = [
        Result(case, described.name, **OUTCOMES.get(x) or {"status": "pass", "metrics": {"rms_error": x}})
        for case, x in outcomes.items()
        if x != " "
    ]
    started = (datetime(2000, 1, 1, tzinfo=UTC) + timedelta(days=day, hours=hour)).isoformat()
    return Path(store(folder or f"reports/{day}-{hour}", results, [described], started=started, **fields))


def nights(letters, sources=None, **fields):
    """Store a run for each outcome of CASE, beside a case that passes. Each is of a new commit by default."""
    return [
        night(day, {CASE: letter, OTHER: "P"}, sources and sources[day], **fields)
        for day, letter in enumerate(letters)
    ]
