"""`difftest history`: which runs it reads, how it classifies failures, and how it compares accuracy."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from nights import CASE, OTHER, night, nights, sha
from stored import GRID

from difftest.cli import main
from difftest.tools.history import wording
from difftest.tools.history.classify import State
from difftest.tools.history.overview import read_history

pytestmark = pytest.mark.usefixtures("project")
TESTS = Path(__file__).parents[1]
H100, B200 = ({"environment": {"gpu": name}} for name in ("H100", "B200"))


def history():
    return read_history(sorted(Path("reports").iterdir(), reverse=True))


def findings():
    return [finding for each in history().findings.values() for finding in each]


def only():
    (finding,) = findings()
    return finding


def remarks():
    return " ".join(wording.remarks(only()))


def levels():
    (steps,) = history().accuracy.values()
    return [round(step.level, 2) for step in steps]


@pytest.mark.parametrize(
    ("letters", "state", "passed", "began"),
    [
        ("PPF", State.NEW, 2, 3),
        ("P SF", State.NEW, 1, 4),
        ("FPF", State.NEW, 2, 3),
        ("PFPF", State.NEW, 3, 4),
        ("  F", State.FIRST, None, 3),
        ("SSF", State.FIRST, None, 3),
        ("PFF", State.STILL, 1, 2),
        ("PF F", State.STILL, 1, 2),
        ("FFF", State.STILL, None, 1),
        ("KKF", State.STILL, None, 1),
        ("PFP", State.FIXED, 1, 2),
        ("KKP", State.FIXED, None, 1),
        ("PFPGP", State.FIXED, 3, 4),
        ("FPP", State.FIXED_EARLIER, None, 1),
        ("PFPFP", State.FLAKY, None, 2),
        ("FPGPFPG", State.FLAKY, None, 1),
    ],
)
def test_outcomes_over_commits_decide_the_state(letters, state, passed, began):
    nights(letters)
    verdict = only().verdict
    assert (verdict.state, verdict.passed and verdict.passed.number, verdict.began.number) == (
        state,
        passed,
        began,
    )


@pytest.mark.parametrize(
    ("letters", "reason"),
    [("PF ", "Not run"), ("PFS", "Now skipped"), ("PFK", "a known bug"), ("PPK", "a known bug")],
)
def test_a_failure_that_is_no_longer_reported_is_not_fixed(letters, reason):
    nights(letters)
    assert only().verdict.state is State.UNPROVEN
    assert reason in remarks()


def test_a_failure_that_was_always_known_is_not_listed():
    nights("KK")
    assert not findings()


@pytest.mark.parametrize(
    ("letters", "sources", "state"),
    [
        ("PF", "aa", State.FLAKY),
        ("FP", "aa", State.FLAKY),
        ("PFPF", "aabc", State.FLAKY),
        ("PFPG", "aabc", State.NEW),
        ("PFFFFF", "aabcde", State.STILL),
        ("F" + "P" * 11, "aabcdefghijk", State.FLAKY),
    ],
)
def test_a_change_of_outcome_at_one_commit_is_flaky_unless_it_stays_or_has_another_cause(
    letters, sources, state
):
    nights(letters, sources)
    assert only().verdict.state is state


def test_three_flips_are_flaky_if_only_unrelated_commits_came_between():
    nights("PFPF", impl={"fingerprint": "same"})
    assert only().verdict.state is State.FLAKY


def test_a_new_commit_is_suspected_even_if_no_loaded_file_changed():
    nights("PF", impl={"fingerprint": "same"})
    assert only().verdict.state is State.NEW
    assert "no file that the kernel was seen to load" in remarks()


@pytest.mark.parametrize("change", [{"fingerprint": "b", "dirty": True}, {"argument": "mine.py:other"}])
def test_another_source_at_one_commit_is_not_flaky_and_cannot_be_bisected(change):
    night(0, {CASE: "P"}, "a")
    night(1, {CASE: "F"}, "a", impl=change)
    assert (only().verdict.state, only().bisect) == (State.NEW, "")


@pytest.mark.parametrize(("sources", "state"), [("aa", State.FLAKY), ("ab", State.NEW)])
def test_without_commits_the_loaded_files_decide(sources, state):
    nights("PF", sources, impl={"commit": ""})
    assert (only().verdict.state, only().bisect) == (state, "")
    assert ("no clean commit" in remarks()) == (state is State.FLAKY)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"environment": {"torch": "3.0"}}, "torch 2.13.0 → 3.0"),
        ({"impl": {"version": "2"}}, "version none → 2"),
    ],
)
def test_a_changed_environment_is_named_and_is_not_flakiness(change, words):
    night(0, {CASE: "P"}, "a")
    night(1, {CASE: "F"}, "a", **change)
    assert only().verdict.state is State.NEW
    assert f"{words}. The source did not." in remarks()


def test_a_pass_on_another_gpu_is_not_a_fix():
    night(0, {CASE: "F"}, **H100)
    night(1, {CASE: "P"}, **B200)
    assert only().verdict.state is State.UNPROVEN


def test_gpus_that_alternate_are_followed_apart():
    for day in range(3):
        night(day, {CASE: "F"}, **B200)
        night(day, {CASE: "P"}, hour=1, **H100)
    assert (only().verdict.state, only().series.label) == (State.STILL, "mine on B200")


def test_a_replay_in_the_morning_leaves_a_failure_new():
    nights("PF")
    night(1, {CASE: "F"}, hour=8, suites=[])
    assert (only().verdict.state, only().verdict.began.number) == (State.NEW, 2)


def test_an_implementation_that_is_no_longer_run_has_no_new_failures():
    nights("PF")
    night(2, {CASE: "P"}, impl={"name": "another"})
    assert "no longer run" in remarks()


def test_a_drawn_case_points_to_earlier_failures_with_its_cause():
    night(0, {CASE: "F"})
    night(1, {OTHER: "F"})
    (first,) = history().findings[State.FIRST]
    assert "as early as run 1" in next(wording.remarks(first))


def test_cases_are_collected_by_cause_and_by_the_run_where_they_began():
    night(0, {case.id: "P" for case in GRID})
    night(1, {case.id: "F" if case.head_dim == 32 else "P" for case in GRID})
    for day in (2, 3):
        night(day, {case.id: "G" if case.head_dim == 128 else "F" for case in GRID})
    found = {(each.example.cause, each.verdict.began.number, len(each.verdicts)) for each in findings()}
    assert found == {("o_not_rescaled", 2, 60), ("o_not_rescaled", 3, 60), ("tile_dropped", 3, 60)}


def test_bisect_runs_from_the_last_pass_to_the_first_failure():
    nights("PPFF", "abcd")
    options = f"--case {CASE} --impl mine --device cpu"
    assert only().bisect == f"difftest bisect {sha('b')[:12]} {sha('c')[:12]} {options}"


def test_a_commit_that_is_no_hash_stays_out_of_commands():
    night(0, {CASE: "P"}, impl={"commit": "$(false)"})
    night(1, {CASE: "F"})
    assert not only().bisect


def test_a_changed_suite_does_not_change_accuracy():
    night(0, {CASE: 1.0, OTHER: 50.0})
    night(1, {CASE: 1.0, GRID[2].id: 0.001})
    night(2, {CASE: 2.0, GRID[2].id: 0.002})
    assert levels() == [1, 1, 2]


def test_a_loss_shows_in_cases_that_failed_in_between():
    night(0, {CASE: 1.0, OTHER: 1.0})
    night(1, {CASE: 1.0, OTHER: "F"})
    night(2, {CASE: 1.0, OTHER: 4.0})
    assert levels() == [1, 1, 2]
    assert "lost accuracy in run 3" in next(wording.losses(history()))


def test_small_losses_add_up():
    for day in range(5):
        night(day, {CASE: 1.05**day})
    assert "in small steps: its RMS error in run 5 is 1.22" in next(wording.losses(history()))


def test_runs_that_share_no_case_are_not_compared():
    night(0, {CASE: 1.0})
    night(1, {OTHER: 9.0})
    assert levels() == [1, 1]


def shards(day, letters):
    return [
        night(day, {case: letter}, hour=index, shard=f"{index}/2", shard_of="same")
        for index, case, letter in zip((1, 2), (CASE, OTHER), letters, strict=False)
    ]


def test_shards_are_one_run_and_their_merge_does_not_count_again():
    shards(0, "PP")
    main(["report", *map(str, shards(1, "FP")), "--out", "reports/merged"])
    found = history()
    assert [(len(run.folders), run.unfinished) for run in found.runs] == [(2, ""), (2, "")]
    assert list(found.left_out) == [Path("reports/merged")]
    assert only().verdict.state is State.NEW


def test_a_merge_stands_for_shards_that_are_gone():
    first, second = shards(0, "PF")
    main(["report", str(first), str(second), "--out", "reports/merged"])
    shutil.rmtree(second)
    assert history().left_out == {first: "part of the merge reports/merged"}


def test_missing_shards_and_results_are_named():
    shards(0, "PF")
    shards(1, "P")
    night(1, {GRID[2].id: "P"}, hour=5, cases=[GRID[2].id, GRID[3].id], suites=["other"])
    assert list(wording.warnings(history())) == [
        "Run 2 is unfinished: shard 2/2 of pr missing.",
        "Run 3 is unfinished: 1 result missing.",
    ]
    assert only().verdict.state is State.UNPROVEN


def test_a_last_run_that_checked_nothing_is_not_passed_over_in_silence():
    nights("PP")
    night(2, {CASE: "S"})
    assert "reports/2-0 is later than every run shown" in next(wording.warnings(history()))


def test_cases_that_passed_and_are_now_skipped_are_counted():
    nights("PS")
    assert list(wording.warnings(history())) == ["mine now skips 1 case that passed in run 1."]


def test_what_is_no_run_is_left_out_with_its_reason(capsys):
    first, _ = nights("PP")
    shutil.copytree(first, "reports/copy")
    shutil.copytree(TESTS / "aed614e/gate", "reports/gate")
    Path("reports/notes.txt").touch()
    Path("reports/empty").mkdir()
    night(2, {CASE: "S"}, folder="reports/idle")
    night(3, {CASE: "P"}, folder="reports/built", compile_only=True)
    (night(4, {CASE: "P"}, folder="reports/damaged") / "results.jsonl").write_text("{\n")
    assert main(["history", "reports"]) == 5  # The latest checked nothing.
    assert capsys.readouterr().out.splitlines()[:8] == [
        "2 runs, from 2000-01-01 00:00 to 2000-01-02 00:00 UTC",
        "left out reports/built: compiled only",
        "left out reports/copy: a copy of reports/0-0",
        "left out reports/damaged: results.jsonl, line 1, is not valid JSON. Delete that line.",
        "left out reports/empty: no run.json",
        "left out reports/gate: a gate",
        "left out reports/idle: it checked nothing",
        "left out reports/notes.txt: not a folder",
    ]


@pytest.mark.parametrize(("letters", "code"), [("PF", 1), ("FF", 0), (" F", 0), ("F", 0)])
def test_only_a_new_failure_fails_the_command(letters, code):
    nights(letters)
    assert main(["history", "reports"]) == code
    assert Path("history.html").is_file()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent"], "does not exist"),
        (["reports/0-0/run.json"], "no run to show"),
        (["reports", "--out", "reports/0-0/run.json"], "ends in .html"),
        (["reports", "--out", "reports/0-0/report.html"], "the report of a run"),
    ],
)
def test_bad_input_is_refused(words, message, capsys):
    nights("P")
    assert main(["history", *words]) == 4
    assert message in capsys.readouterr().err


def test_runs_of_the_first_release_are_read_without_torch():
    script = "import sys; from difftest.cli import main; print(main(sys.argv[1:]), 'torch' in sys.modules)"
    folders = [TESTS / "stored/format-1", TESTS / "aed614e/gate/base", TESTS / "aed614e/gate/head"]
    done = subprocess.run([sys.executable, "-c", script, "history", *folders], capture_output=True, text=True)
    assert done.stdout.startswith("6 runs"), done.stderr
    assert "the output is 2 times the right one" in done.stdout
    assert done.stdout.endswith("1 new failure, in 1 case\n1 False\n")  # The gate ran its head first.
