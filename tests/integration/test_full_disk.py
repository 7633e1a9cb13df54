"""A full disk is a usage error that leaves whole files. A limit on the size of files stands in for it."""

import resource
import shutil
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
import torch
from support import LATER, LUCKY, ROOT, UNLUCKY, python
from torch.nn.functional import scaled_dot_product_attention as sdpa

from difftest import capture
from difftest.cli import main
from difftest.errors import UsageError
from difftest.results.records import Result
from difftest.results.store import Store, read_folder, read_results
from difftest.spec.suite import load_suite

pytestmark = pytest.mark.usefixtures("project")


@contextmanager
def files_up_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.fixture
def stored():
    return Path(shutil.copytree(ROOT / "tests/stored/format-1/sweep", "sweep"))


def test_a_result_that_does_not_fit_spoils_neither_earlier_nor_later_ones():
    first, lost, last = (Result(case, "mine", "pass") for case in (LUCKY, UNLUCKY, LATER))
    with closing(Store(Path("out"))) as store:
        store.append(first)
        for write in (store.append, lambda result: store.extend([result])):
            with pytest.raises(UsageError, match=r"results\.jsonl cannot be written"), files_up_to(80):
                write(lost)
        store.append(last)
    assert read_results(Path("out")) == [first, last]


def test_a_resume_that_cannot_begin_keeps_the_run(stored):
    before, (stored_run, _) = contents(stored), read_folder(stored)
    with closing(Store(stored)) as store, pytest.raises(UsageError, match=r"run\.json"), files_up_to(80):
        store.begin(stored_run, keep=True)
    assert contents(stored) == before


@pytest.mark.parametrize("words", ["report sweep", "report sweep --out out", "gate sweep sweep --out out"])
def test_a_command_says_so_and_leaves_no_part_of_a_file(stored, capsys, words):
    with files_up_to(3000):
        code = main(words.split())
    assert (code, "File too large. Raise `ulimit -f`" in capsys.readouterr().err) == (4, True)
    assert not [path for path in Path().glob("*/*") if path.name[0] == "." or path.stat().st_size == 3000]


def test_output_that_is_lost_is_no_success(monkeypatch, capsys):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        assert main(["cases", "--ids"]) == 4
    assert "No space left on device. Free some space" in capsys.readouterr().err


def test_a_capture_stops_and_keeps_its_earlier_calls(project, monkeypatch):
    monkeypatch.setenv("DIFFTEST_CACHE", str(project / "cache"))
    with capture():
        sdpa(*torch.ones(3, 1, 1, 2, 4).half())
        before = contents("captures")
        with pytest.raises(ValueError, match="cannot be written: File too large"), files_up_to(1000):
            sdpa(*torch.ones(3, 1, 1, 64, 64))
    assert contents("captures") == before
    assert len(load_suite("captures/suite.toml").cases) == 1


@pytest.mark.parametrize(("workers", "size"), [("-n0", 20_000), ("-n2", 6_000)])
def test_a_sweep_stops_with_one_message_and_keeps_what_fitted(workers, size):
    """At the larger size the results fit, and the page does not."""
    words = ["smoke", "--impl=fp32", "--device=cpu", "--out=out", workers, *["-ksk128"] * (workers == "-n0")]
    with files_up_to(size):
        done = python("-m", "difftest", "run", *words)  # A child of this process inherits the limit.
    said = done.stdout + done.stderr
    assert (done.returncode, said.count("File too large")) == (4, 1), said
    assert "Traceback" not in said
    assert "PASSED" not in said
    assert read_folder(Path("out"))[1]


@pytest.mark.parametrize("words", [["x" * 300 + ".toml"], ["--suite=smoke", "--junitxml=" + "x" * 300]])
def test_pytest_refuses_a_name_that_is_too_long(words):
    done = python("-m", "pytest", *words)
    assert (done.returncode, "Traceback" in done.stderr) == (4, False)
