"""`--for`: the sequence, the dealer, and whole runs."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import LUCKY, ROOT, UNLUCKY, environment, impl, python, results, run

from difftest import Case
from difftest.cli import main
from difftest.errors import UsageError
from difftest.flags import read_duration
from difftest.plugin import timed_cases
from difftest.results.store import read_folder
from difftest.spec.draws import Draws
from difftest.spec.suite import load_suite
from difftest.triage.groups import GroupedSummary

quick = settings(derandomize=True, max_examples=200, deadline=None, database=None)
SMALL = "[[sweep]]\nseqlen_q = 8\nhead_dim = 16\nseqlen_k = [9, 10, 11]\n"


@pytest.fixture(autouse=True)
def _in_a_project(project):
    Path("s.toml").write_text(SMALL)


def sequence(count, name="s.toml", seed=1, shard=(1, 1)):
    suite = load_suite(name)
    return list(islice(Draws(suite.cases, suite.sources, seed, shard), count))


def stored(folder="out"):
    return json.loads(Path(folder, "run.json").read_text())


@quick
@given(st.lists(st.none() | st.integers(1, 10**6).map(lambda n: n / 8), min_size=3, max_size=3).filter(any))
def test_a_duration_is_the_sum_of_its_parts(numbers):
    text = "".join(f"{n}".removesuffix(".0") + unit for n, unit in zip(numbers, "hms", strict=True) if n)
    assert read_duration(text) == sum((n or 0) * size for n, size in zip(numbers, (3600, 60, 1), strict=True))


@quick
@given(st.text() | st.text("0123456789.hms-e "))
def test_any_text_is_a_duration_or_a_usage_error(text):
    with contextlib.suppress(UsageError):
        assert 0 < read_duration(text) < float("inf")
        assert text[-1] in "hms"


@pytest.mark.parametrize("text", ["", "10", "0s", "-1m", "m", "1m1h", "infs", "1e3s", "10ms", "1s\n"])
def test_a_bad_duration_is_refused(text):
    with pytest.raises(UsageError, match="such as 90s"):
        read_duration(text)


def test_the_suite_comes_first_in_a_shuffle_and_no_case_comes_twice():
    own = [case.id for case in load_suite("smoke").cases]
    drawn = sequence(3000, "smoke")
    assert len(set(drawn)) == 3000
    assert sorted(drawn[: len(own)]) == sorted(own)
    assert own != drawn[: len(own)] != sequence(len(own), "smoke", seed=2)


def test_a_seed_gives_the_same_sequence_in_every_release():
    assert sequence(5) == [
        "bf16-sq8-sk11-d16",
        "bf16-sq8-sk10-d16",
        "bf16-sq8-sk9-d16",
        "bf16-sq8-sk11-d16-seed577090034",
        "bf16-sq8-sk11-d16-seed577090035",
    ]


def test_a_draw_is_never_one_of_the_suites_own():
    first = sequence(4)[-1]
    suite = load_suite("s.toml")
    drawn = list(islice(Draws([*suite.cases, Case.parse(first)], suite.sources, 1), 50))
    assert drawn.count(first) == 1


def test_shards_split_the_sequence():
    shards = [case for index in (1, 2, 3) for case in sequence(100, shard=(index, 3))]
    assert sorted(shards) == sorted(sequence(300))


def test_draws_cover_includes_ids_and_all_valid_combinations_of_a_sample():
    Path("top.toml").write_text(
        f"include = 's.toml'\ncases = '{UNLUCKY}'\n[[sweep]]\nmode = 'sample'\ncount = 1\n"
        "heads_q = [2, 3, 4]\nheads_kv = [1, 2]\n"
    )
    drawn = [Case.parse(case) for case in sequence(500, "top.toml")[5:]]
    assert {case.seqlen_k for case in drawn} == {9, 10, 11, 13, 128}
    heads = {(case.heads_q, case.heads_kv) for case in drawn if case.seqlen_k == 128}
    assert heads == {(2, 1), (3, 1), (4, 1), (2, 2), (4, 2)}


def test_nothing_is_dealt_after_the_limit(monkeypatch):
    monkeypatch.setattr(timed_cases.time, "monotonic", iter([100, 109.9, 110]).__next__)
    cards = timed_cases.TimedCases("abcde", 10)
    started = [cards.next_case() for _ in range(4)]
    monkeypatch.undo()
    assert (started, list(cards.started()), cards.time_is_up) == (["a", "b", None, None], ["a", "b"], True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--for=soon", "such as 90s"),
        ("--seed=0", "sets the sequence of --for"),
        ("--for=1s --resume", "--resume completes"),
        ("--for=1s --compile-only", "--compile-only runs none"),
        ("--for=1s --lf", "--lf needs a fixed list"),
        ("--for=1s -k causal", "-k needs a fixed list"),
    ],
)
def test_what_makes_no_sense_is_refused(words, message, capfd):
    assert main(["run", *words.split()]) == 4
    assert message in capfd.readouterr().err
    assert not Path("reports").exists()


def test_a_projects_own_seed_is_not_taken_for_ours():
    Path("conftest.py").write_text("def pytest_addoption(parser):\n    parser.addoption('--seed')")
    done = python("-m", "pytest", "s.toml", "--for", "1s", "--seed", "1")
    assert (done.returncode, "Use --difftest-seed" in done.stderr) == (4, True)


def test_a_partial_pass_says_so_and_repeats_by_its_seed(capsys):
    done = python("-m", "pytest", "s.toml", "--for", "0.001s", "--device=cpu", "--out=out", impl("good"))
    assert done.returncode == 0, done.stdout + done.stderr
    seed = stored()["seed"]
    assert f"reached 1 of the suite's 3 cases, and drew 0 new cases (--seed {seed})" in done.stdout
    assert "PASSED: 1 result checked; time ran out after 1 of the suite's 3 cases" in done.stdout
    assert stored()["cases"] == sequence(1, seed=seed)
    assert main(["report", "out", str(ROOT / "tests/stored/format-1/bench"), "--out=merged"]) == 0
    assert "after 1 of the suite's 3 cases" in capsys.readouterr().out
    assert main(["gate", "out", "out", "--out=gate"]) == 0
    assert main(["run", "--resume", "--out=out"]) == 4

    described, (result,) = read_folder(Path("out"))
    result.status = "unsupported"
    assert GroupedSummary(described, [result]).verdict[0] == 5


def test_x_stops_every_worker_at_a_drawn_failure():
    Path("late.py").write_text(
        "import os\nimport torch\ncalls = 0\n"
        "def attention(q, k, v, *, scale):\n"
        "    global calls\n    calls += 1\n"
        "    if calls == 40 and os.environ['PYTEST_XDIST_WORKER'] == 'gw0':\n        raise RuntimeError\n"
        "    return (torch.softmax(q.float() @ k.float().mT * scale, -1) @ v.float()).to(q.dtype)\n"
    )
    done = run("s.toml", "--for=1000h", "--seed=0", "-n2", "-x", "--impl=late.py:attention")
    assert done.returncode == 1, done.stdout + done.stderr
    cases = stored()["cases"]
    assert cases == sequence(len(results()), seed=0)
    (failure,) = (line for line in results().values() if line["status"] == "error")
    assert failure["case"] in cases[3:]
    assert f"$ difftest run --case {failure['case']}" in done.stdout
    assert len({line["process"] for line in results().values()}) <= 2


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_opens_whole_and_is_not_green(stop, capsys):
    words = ["run", "--case", LUCKY, "--for=1000h", "--device=cpu", "--out=out", "-n0", impl("good")]
    command, file = [sys.executable, "-m", "difftest", *words], Path("out/results.jsonl")
    with subprocess.Popen(command, env=environment(), start_new_session=True) as process:
        try:
            while process.poll() is None and not (file.exists() and file.read_text().count("\n") > 3):
                time.sleep(0.05)
            os.killpg(process.pid, stop)
            assert process.wait(60) == (2 if stop == signal.SIGINT else -stop)
        finally:
            process.kill()
    ran = [case for case, _ in results()]
    assert read_folder(Path("out"))[0].cases == ran
    assert main(["report", "out"]) == 0
    text = capsys.readouterr().out
    assert f"reached 1 of the suite's 1 case, and drew {len(ran) - 1} new cases" in text
    assert "INCOMPLETE: stopped before its time was up" in text
    assert main(["report", "out", "--out=merged"]) == 2


KILLS_ITS_WORKER = """
import os, psutil, torch

def before(q, k, v, *, scale):
    return (torch.softmax(q.float() @ k.float().mT * scale, -1) @ v.float()).to(q.dtype)

def kills(q, k, v, *, scale):
    if left := os.listdir("kills"):
        os.unlink(f"kills/{left[0]}")
        here = (each for each in psutil.process_iter(["cwd", "cmdline"]) if each.info["cwd"] == os.getcwd())
        workers = (each for each in here if "readline" in "".join(each.info["cmdline"]))
        next(each for each in workers if each.pid != THE_TEST).kill()  # It may be an xdist worker here too.
        os.read(os.pipe()[0], 1)
    return before(q, k, v, scale=scale)
"""


@pytest.mark.parametrize(("losses", "code", "stored"), [(1, 0, 2), (2, 2, 1)])
def test_the_case_of_a_lost_worker_is_rerun_once(losses, code, stored):
    Path("k.py").write_text(KILLS_ITS_WORKER.replace("THE_TEST", str(os.getpid())))
    Path("kills").mkdir()
    for number in range(losses):
        Path(f"kills/{number}").touch()
    done = run("--case", LUCKY, "--for=0.001s", "-n1", "--impl=k.py:before", "--impl=k.py:kills")
    assert (done.returncode, len(results())) == (code, stored), done.stdout
