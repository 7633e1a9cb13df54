"""`difftest bisect`. tests/integration/test_gate_revisions.py has the plain search."""

import pytest
from repository import TILED, Repo, kernel

from difftest.cli import main
from difftest.tools.gate.step import Job, Outcome

CRASHES = kernel().replace("    from", "    __import__('os').abort()\n    from")


@pytest.fixture
def repo(project):
    return Repo(project)


def bisect(good, bad, *more):
    return main(
        [
            "bisect",
            "--case=bf16-sq8-sk300-d64",
            "--impl=mine.py:attention",
            "--device=cpu",
            *more,
            "--",
            good,
            bad,
        ]
    )


def test_skipped_commits_stay_suspects_and_a_crash_is_bad_if_bad_crashes(repo, capsys):
    good = repo.commit("Start", {"tiled.py": TILED, "mine.py": kernel()})
    moved = repo.commit("Move it away", {"mine.py": None})
    torn = repo.commit("Tear it", {"mine.py": "def attention(:"})
    first = repo.commit("Crash", {"mine.py": CRASHES})
    last = repo.commit("Go on")
    repo.git("bisect", "start", last, good)  # The user is in a search of their own.
    before = repo.state()
    assert bisect(good, last) == 1
    assert capsys.readouterr().out.endswith(
        "The first bad commit is one of these 3, since some could not be tested:\n"
        f"  {moved[:12]} Move it away (skipped: unavailable)\n"
        f"  {torn[:12]} Tear it (skipped: unavailable)\n"
        f"  {first[:12]} Crash (bad)\n"
        "The last of them fails so:\n"
        "  crash: the worker was killed by SIGABRT\n"
    )
    assert repo.state() == before


def test_the_ends_are_checked(repo, capsys):
    empty = repo.commit("Start")
    broken = repo.commit("Crash", {"mine.py": CRASHES})
    gone = repo.commit("Give up", {"mine.py": None})
    for good, bad, message in (
        (empty, broken, "GOOD must pass the case"),
        (broken, gone, "BAD must fail the case"),
        (gone, empty, "Name the older revision first"),
        ("--all", gone, "'--all' names no commit"),
    ):
        assert bisect(good, bad) == 4
        assert message in capsys.readouterr().err
    assert bisect(empty, broken, "--impl=fp32") == 4
    assert "one --impl" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("bad", "found", "verdict"),
    [
        (("fail", ""), ("crash", ""), "skip"),
        (("fail", ""), ("unsupported", ""), "skip"),
        (("fail", ""), ("inconclusive", ""), "skip"),
        (("fail", ""), ("doubted", ""), "skip"),
        (("crash", ""), ("fail", ""), "bad"),
        (("error", "IndexError: 3", "IndexError"), ("error", "IndexError: 4", "IndexError"), "bad"),
        (("error", "IndexError: 3", "IndexError"), ("error", "SyntaxError: no", "SyntaxError"), "skip"),
        (("timeout", "no answer"), ("timeout", "no answer"), "bad"),
        (("timeout", "no answer"), ("timeout", "still compiling", "while compiling"), "skip"),
    ],
)
def test_only_a_wrong_result_or_the_failure_of_bad_is_bad(bad, found, verdict):
    assert Job(None, None, "", [], Outcome(*bad).symptom).verdict(Outcome(*found)) == verdict
