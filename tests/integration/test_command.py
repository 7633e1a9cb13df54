"""The command line and the pytest plugin, from the outside."""

import html
import json
import re
import shlex
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support import (
    KERNELS,
    LATER,
    LUCKY,
    THREE_CASES,
    UNLUCKY,
    difftest,
    impl,
    python,
    results,
    run,
    statuses,
)

from difftest.cli import main


def test_smoke_runs_by_default_and_stores_a_run(project):
    done = difftest("run", "--device", "cpu")
    assert done.returncode == 0, done.stdout + done.stderr
    (folder,) = Path("reports").iterdir()
    stored = json.loads((folder / "run.json").read_text())
    assert (stored["format"], stored["suites"]) == (1, ["smoke"])
    assert set(results(folder)) == {
        (case, info["name"]) for case in stored["cases"] for info in stored["impls"]
    }
    assert {status for (_, name), status in statuses(folder).items() if name == "fp32"} == {"pass"}
    assert stored["environment"]["torch"] in (folder / "report.html").read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "smok"], "Did you mean 'smoke'"),
        (["run", "gone.toml"], "gone.toml: no such suite file"),
        (["run", "--impl", "sdpa_flash"], "Did you mean 'sdpa-flash'"),
        (["run", "--impl", "gone.py:f"], "there is no file gone.py"),
        (["run", "--impl", "k.py"], "name the function too"),
        (["run", "--impl", "k.py:f"], "No module named 'nowhere' (k.py, line 1). Install nowhere"),
        (["run", "--impl", "dies.py:f"], "while loading, the worker was killed by SIGABRT"),
        (["run", impl("segfalt")], "Did you mean 'segfault'"),
        (["run", "--case", "bf16-sq1-sk1-d1-casual"], "'casual' is not part of an id"),
        (["run", "--shard", "0/2"], "from 1 to N"),
        (["run", "--timeout", "0"], "positive"),
        (["run", "-n", "many"], "use auto"),
        (["run", "--resume"], "there is no run"),
        (["run", "--ledger", "k.py"], "k.py: is not valid TOML"),
        (["run", "--junitxml", "k.py/j.xml"], "cannot be written"),
        (["run", "--nonsense"], "unrecognized arguments"),
        (["report", "nowhere"], "Name the folder of a run"),
        ([], "required"),
    ],
)
def test_bad_usage_gets_a_message_and_exit_4(project, words, message):
    Path("k.py").write_text("import nowhere")
    Path("dies.py").write_text("import os; os.abort()")
    done = difftest(*words)
    assert (done.returncode, "Traceback" in done.stdout + done.stderr) == (4, False)
    assert message in done.stderr
    assert not Path("reports").exists()


@pytest.mark.parametrize(
    ("words", "code", "sentence"),
    [
        (["--case", UNLUCKY, impl("good"), impl("declines")], 5, "NOTHING CHECKED for declines"),
        (["--case", "bf16-sq2-sk16000-d512-very_low", impl("good")], 5, "NOTHING CHECKED for good"),
        (["--case", LUCKY, impl("good"), "--impl", "fa4"], 1, "fa4 cannot run here"),
        (["--case", LUCKY, impl("good"), "-k", "fp16"], 5, "NOTHING CHECKED"),
        (["--case", "bf16-b512-sq16384-sk1-d1024", impl("good")], 5, "checking it needs about"),
    ],
)
def test_a_run_that_checked_nothing_is_never_green(project, words, code, sentence):
    done = run(*words)
    assert done.returncode == code
    assert sentence in done.stdout


def test_an_earlier_run_is_destroyed_only_when_asked(project):
    assert run("--case", LUCKY, impl("good")).returncode == 0
    refused = run("--case", LATER, impl("good"))
    assert (refused.returncode, list(results())) == (4, [(LUCKY, "good")])
    assert run("--case", LATER, impl("good"), "--overwrite").returncode == 0
    assert list(results()) == [(LATER, "good")]


def test_resume_keeps_earlier_failures_and_refuses_an_edited_kernel(project):
    for name in ("unruly.py", "tiled.py"):
        shutil.copy(KERNELS / name, name)
    assert run(*THREE_CASES, "--impl", "unruly.py:raises", "-x").returncode == 1
    assert len(results()) == 2
    assert run("--resume").returncode == 1
    assert list(statuses().values()) == ["pass", "error", "pass"]
    with Path("tiled.py").open("a") as helper:
        helper.write("# edited\n")
    refused = run("--resume")
    assert refused.returncode == 4
    assert "the source or version of raises has changed" in refused.stderr


def test_resume_refuses_another_function_or_shard_or_a_lazily_imported_edit(project):
    Path("helper.py").write_text("")
    Path("k.py").write_text("def a(q, k, v):\n    import helper\nb = a")
    run(*THREE_CASES, "--impl", "mine=k.py:a", "--shard", "1/2")
    assert "mine was mine=k.py:a" in run("--resume", "--impl", "mine=k.py:b").stderr
    assert "of shard 1/2" in run("--resume", "--shard", "2/2").stderr
    Path("helper.py").write_text("edited = True")
    assert "source or version of mine has changed" in run("--resume").stderr


def test_shards_split_a_suite(project):
    for part in (1, 2):
        assert run(*THREE_CASES, impl("good"), "--shard", f"{part}/2", out=f"out{part}").returncode == 0
    assert sorted(case for part in (1, 2) for case, _ in results(f"out{part}")) == [LUCKY, UNLUCKY, LATER]


def test_the_command_in_the_report_replays_the_failure(project):
    folder = project / "it's <b> $(here)"
    shutil.copytree(KERNELS, folder)
    assert run(*THREE_CASES, f"--impl=<i>={folder.name}/unruly.py:raises").returncode == 1
    page = Path("out/report.html").read_text()
    assert "<i>" not in page
    (command,) = re.findall(r'<pre class="command">(difftest run .*)</pre>', page)
    assert difftest(*shlex.split(html.unescape(command))[1:], "--out", "again").returncode == 1
    assert statuses("again") == {(UNLUCKY, "<i>"): "error"}


def test_cases_lists_a_suite_and_what_it_covers(capsys):
    assert main(["cases", "regression"]) == 0
    listing = capsys.readouterr().out
    assert "bf16-h128-hkv1-sq1-sk128-d64\n" in listing
    assert re.search(r"not covered .*GQA", listing)


def pytest_command(*words):
    return python("-m", "pytest", *words)


@pytest.mark.parametrize("workers", ["0", "2"])
def test_pytest_takes_a_suite_with_k_lf_x_and_junit(project, workers):
    Path("s.toml").write_text(f"cases = {[LUCKY, UNLUCKY, LATER]}")
    Path("test_own.py").write_text("def test_own(): assert False")
    words = ["s.toml", "-n", workers, "--device", "cpu", impl("raises")]
    done = pytest_command(*words, "-k", "not sk14", "--junitxml=j.xml", "--out", "a")
    assert (done.returncode, len(results("a"))) == (1, 2)
    tests = {test.get("name"): test.find("failure") for test in ElementTree.parse("j.xml").iter("testcase")}
    assert (set(tests), tests[LUCKY]) == ({LUCKY, UNLUCKY}, None)
    assert f"difftest run --case {UNLUCKY}" in tests[UNLUCKY].text
    assert pytest_command(*words, "--lf", "-x", "--out", "b").returncode == 1
    assert list(results("b")) == [(UNLUCKY, "raises")]


def test_bare_pytest_runs_the_tests_and_the_configured_suites_without_torch(project):
    Path("pytest.ini").write_text("[pytest]\ndifftest_suites = s.toml")
    Path("s.toml").write_text(f"cases = '{LUCKY}'")
    Path("test_own.py").write_text("import sys\ndef test_own(): assert 'torch' not in sys.modules")
    Path("conftest.py").write_text("import sys\ndef pytest_unconfigure(): assert 'torch' not in sys.modules")
    done = pytest_command("--device=cpu")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "2 passed" in done.stdout
    assert "difftest:" not in pytest_command("test_own.py").stdout


def test_the_plugin_leaves_other_projects_alone(project):
    Path("conftest.py").write_text("def pytest_addoption(parser):\n    parser.addoption('--impl')")
    Path("other.toml").write_text("[[sweep]]")
    Path("test_own.py").write_text(
        "import sys\ndef test_own(request):\n"
        "    assert request.config.getoption('impl') == 'theirs'\n    assert 'torch' not in sys.modules"
    )
    done = pytest_command("--impl", "theirs")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "1 passed" in done.stdout
    assert not Path("reports").exists()
    shadowed = pytest_command("other.toml", "--impl", "theirs")
    assert (shadowed.returncode, "Use --difftest-impl" in shadowed.stderr) == (4, True)
