"""The progress line of a long run."""

from types import SimpleNamespace

import pytest
from support import THREE_CASES, impl, python

from difftest.plugin import progress


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_the_time_left_follows_only_the_cases_that_this_run_checked(clock):
    lines = []
    shown = progress.Progress(lines.append, 1100, {str(n) for n in range(100)}, None)
    for case, clock.now in (("resumed", 1), ("0", 10), ("1", 20), ("2", 30)):
        shown.case_ended(case, {"mine\x1b": 2})
    assert lines == [r"difftest: 1,002 of 1,100 cases done; failed so far: 2 in mine\x1b; about 16 min left"]


def test_a_timed_run_gives_what_is_left_of_its_time(clock):
    lines = []
    shown = progress.Progress(lines.append, 1, {"a"}, SimpleNamespace(seconds_left=7200))
    for case, clock.now in (("a", 1), ("drawn", 16)):
        shown.case_ended(case, {})
    assert lines == ["difftest: 2 cases done; no failure so far; 2.0 h left"]


def test_a_run_prints_it(project):
    (project / "conftest.py").write_text(
        "from difftest.plugin import progress\nprogress._FIRST_SECONDS = progress._MOST_SECONDS = 0"
    )
    done = python("-m", "pytest", *THREE_CASES, impl("raises"), "--device=cpu")
    assert "2 of 3 cases done; failed so far: 1 in raises" in done.stdout
