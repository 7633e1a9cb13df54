"""The commit that a run stores for each implementation."""

from pathlib import Path

import pytest
from repository import Repo, kernel, write

from difftest.adapter.registry import resolve
from difftest.cli import main
from difftest.results.records import ImplInfo
from difftest.results.store import read_run
from difftest.runner.commits import record_commits
from difftest.runner.discovery import Subject


@pytest.fixture
def head(project):
    return Repo("mine").commit("Add a kernel", {"k.py": "", "tile.cuh": ""})


def state(argument="mine/k.py:attention", files=()):
    subject = Subject(resolve([argument])[0], ImplInfo("k", argument, True), list(files))
    record_commits([subject])
    return subject.info.commit, subject.info.dirty


def test_the_commit_is_that_of_the_kernels_repository(head):
    Repo(".").commit("Start another repository")
    assert state() == state("package:attention", ["mine/k.py"]) == (head, None)


@pytest.mark.parametrize(("file", "dirty"), [("tile.cuh", True), ("helper.py", True), ("notes.txt", None)])
def test_an_edit_or_an_untracked_source_makes_it_dirty(head, file, dirty):
    write("mine", {file: "new"})
    assert state(files=["mine/helper.py"]) == (head, dirty)


def test_an_untracked_kernel_has_no_commit(head):
    write("mine", {"new.py": ""})
    assert state("mine/new.py:attention") == ("", None)


def test_a_library_does_not_get_the_commit_of_its_adapter(head):
    assert state("sdpa-math", ["mine/k.py"]) == ("", None)


def test_a_machine_without_git_stores_no_commit(head, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert state() == ("", None)


def test_a_run_stores_the_commit(project):
    head = Repo(".").commit("Add a kernel", {"k.py": kernel()})
    main(["run", "--case=bf16-sq8-sk12-d16", "--impl=k.py:attention", "--device=cpu", "-n0", "--out=out"])
    assert read_run(Path("out")).impls[0].commit == head
