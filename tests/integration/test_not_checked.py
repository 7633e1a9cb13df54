"""A run says what it did not check, in the terminal and on the page."""

import html
from pathlib import Path

import pytest
from support import LATER, LUCKY, THREE_CASES, UNLUCKY, impl, python, run

from difftest.cli import main


def page(folder="out"):
    return html.unescape(Path(folder, "report.html").read_text())


def test_a_missing_lse_and_deselected_cases_are_named(project):
    done = run(*THREE_CASES, "--impl=sdpa-math", "--impl=fp32", "-k", "sk12")
    assert done.returncode == 0
    for text in (done.stdout, page()):
        assert "the LSE of sdpa-math, in 1 case" in text
        assert "the LSE of fp32" not in text
        assert "2 cases that -k" in text
        assert "PASSED: 2 results checked; 2 cases deselected" in text
    assert "<p>Nothing.</p>" not in page()


def test_the_report_of_one_shard_is_incomplete(project, capsys):
    done = run(*THREE_CASES, "--impl=fp32", "--shard=1/2")
    assert (done.returncode, "shard 1/2 only" in done.stdout) == (0, True)
    assert main(["report", "out"]) == 2
    for text in (capsys.readouterr().out, page()):
        assert "INCOMPLETE: shard 2/2 missing" in text


def test_a_run_of_nothing_but_known_errors_checked_nothing(project):
    entry = '[[known]]\nimpl = "{}"\nwhen = "true"\nstatus = "error"\nreason = "known"\n'
    Path("known.toml").write_text(entry.format("raises") + entry.format("another_kernel"))
    done = run("--case", UNLUCKY, impl("raises"), "--ledger=known.toml")
    assert done.returncode == 5
    assert "NOTHING CHECKED for raises" in done.stdout
    assert "1 case of raises, in which it is known to raise" in page()
    assert "the ledger has entries for another_kernel" in done.stdout


def configure(project, *lines):
    (project / "pytest.ini").write_text("\n".join(["[pytest]", "difftest_suites = two.toml", *lines]))
    (project / "two.toml").write_text(f'cases = ["{LUCKY}", "{LATER}"]')
    (project / "test_own.py").write_text("def test_own():\n    assert False")


def test_an_impl_in_addopts_leaves_the_projects_tests_running(project):
    configure(project, "addopts = --impl fp32 --device cpu")
    done = python("-m", "pytest", "-q")
    assert (done.returncode, "1 failed, 2 passed" in done.stdout) == (1, True)


def test_a_path_in_addopts_leaves_the_configured_suites_running(project):
    configure(project, "addopts = test_own.py", "difftest_impls = fp32")
    assert "1 failed, 2 passed" in python("-m", "pytest", "-q", "--device=cpu").stdout


@pytest.mark.parametrize(
    "line",
    [
        "difftest_impls = mine=k.py:attention sdpa-math",
        "addopts = --impl mine=k.py:attention --impl sdpa-math",
    ],
)
def test_a_configured_kernel_is_found_from_the_projects_root(project, monkeypatch, line):
    configure(project, line)
    (project / "k.py").write_text("from difftest.impls.eager import fp32 as attention")
    (project / "tests").mkdir()
    (project / "test_own.py").rename("tests/test_own.py")
    monkeypatch.chdir("tests")
    done = python("-m", "pytest", "-q", "--device", "cpu")
    assert "2 cases for mine, sdpa-math" in done.stdout
    assert "1 failed, 2 passed" in done.stdout


def test_a_sweep_alone_keeps_pytest_benchmark_from_warning(project):
    """Its option is all that difftest touches: with that on, the plugin does not look for xdist."""
    (project / "conftest.py").write_text(
        "def pytest_addoption(parser):\n"
        "    if 'benchmark' not in {group.name for group in parser._groups}:\n"
        "        parser.addoption('--benchmark-disable', action='store_true')\n"
        "def pytest_configure(config):\n"
        "    print('disabled:', config.getoption('benchmark_disable'))"
    )
    done = python("-m", "pytest", "--case", LUCKY, "--impl=fp32", "--device=cpu", "--collect-only")
    assert "disabled: True" in done.stdout
