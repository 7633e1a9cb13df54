"""`difftest gate` on git revisions, as a command."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from repository import TILED, Repo, kernel, write
from support import difftest, environment, results

from difftest.cli import main
from difftest.runner.fork_server import SHARED

SUITE = """
[[sweep]]
seqlen_q = 64
seqlen_k = [48, 64, 300]
head_dim = [64, 128]
"""
SHORT, LONG, WIDE = "bf16-sq64-sk48-d64", "bf16-sq64-sk300-d64", "bf16-sq64-sk48-d128"


@pytest.fixture
def repo(tmp_path, monkeypatch):
    made = Repo(tmp_path / "my kernels")
    monkeypatch.chdir(made.root)
    return made


@pytest.fixture
def gate(tmp_path):
    def run(*words, out="out"):
        words = [str(word) for word in words]
        if any(word.startswith("--impl") for word in words):
            words = ["--device=cpu", "-n", "0", *words]
        code = main(["gate", f"--out={tmp_path / out}", *words])
        assert all((tmp_path / out / name).is_file() for name in ("gate.xml", "gate.html"))
        return code, (tmp_path / out / "gate.md").read_text()

    return run


def test_five_commits(repo, gate, tmp_path, capsys):
    rescale, rounding = "o_not_rescaled", "rounded_before_division"
    start = repo.commit("Add a kernel", {"tiled.py": TILED, "mine.py": kernel(), "suite.toml": SUITE})
    tiles, broken, blurred, narrowed, mended = (
        repo.commit(subject, {"mine.py": source})
        for subject, source in (
            ("Use smaller tiles", kernel(tile_n=64)),
            ("Save a multiply", kernel(rescale, tile_n=64)),
            ("Round sooner", kernel(rescale, rounding, tile_n=64)),
            ("Drop a head dim", kernel(rescale, rounding, tile_n=64, head_dims=(64,))),
            ("Rescale again", kernel(rounding, tile_n=64, head_dims=(64,))),
        )
    )
    before, options = repo.state(), ("--impl=mine.py:attention", "--suite=suite.toml")

    code, text = gate(start, tiles, *options, out="a")
    assert (code, "PASSED: 6 results compared\n" in text) == (0, True)
    code, text = gate(broken, blurred, *options, out="b")
    assert (code, "BLOCKED: less accurate (4 cases)\n" in text) == (1, True)
    code, text = gate(narrowed, mended, *options, out="c")
    assert (code, "PASSED: 3 results compared, 1 fixed\n" in text, LONG in text) == (0, True, True)
    # The runs that those stored serve for the commits between them.
    code, text = gate(tmp_path / "a/head", tmp_path / "b/base", out="d")
    assert (code, "BLOCKED: new failure (2 cases)\n" in text, "O is not rescaled" in text) == (1, True, True)
    code, text = gate(tmp_path / "b/head", tmp_path / "c/base", out="e")
    assert (code, "BLOCKED: lost coverage (3 cases)\n" in text, "has no kernel" in text) == (1, True, True)
    code, text = gate(tmp_path / "a/base", tmp_path / "a/head", "--same-bits", out="f")
    assert (code, "BLOCKED: other bits (2 cases)\n" in text) == (1, True)

    capsys.readouterr()
    assert main(["bisect", start, narrowed, "--case", LONG, options[0], "--device=cpu"]) == 0
    printed = capsys.readouterr().out
    assert f"The first bad commit is {broken[:12]} Save a multiply\n  fail: O is not rescaled" in printed
    assert repo.state() == before


def test_each_side_runs_its_own_files_whatever_points_at_the_checkout(repo, gate, tmp_path, monkeypatch):
    library = Repo(tmp_path / "library")
    library.commit("Add it", {"tiled.py": TILED})
    repo.git("submodule", "add", "--quiet", library.root, "vendor")
    wrapper = "def attention(q, k, v, *, scale, causal):\n    from pkg import core\n\n"
    wrapper += "    return core.attention(q, k, v, scale=scale, causal=causal)\n"
    files = {"src/pkg/__init__.py": wrapper, "src/pkg/core.py": kernel(), "ci/adapter.py": wrapper}
    files |= {
        "ci/suite.toml": f"cases = {[SHORT, LONG, WIDE]}",
        "ci/old.py": wrapper,
        "ci/fragile.py": wrapper,
    }
    repo.commit("Start", files)
    repo.git("update-ref", "refs/tags/--output=x", "HEAD")
    added = "bf16-sq8-sk8-d32"
    repo.commit(
        "Change much",
        {
            "src/pkg/core.py": kernel("o_not_rescaled"),
            "ci/suite.toml": f"cases = {[SHORT, LONG, added]}",
            "ci/known.toml": '[[known]]\nimpl = "excused"\nwhen = "kv_tiles > 1"\nreason = "Later."',
            "ci/old.py": None,
            "ci/new.py": wrapper,
            "ci/fragile.py": "def attention(:",
        },
    )
    write(repo.root, {"src/pkg/core.py": "raise SystemExit('the checkout ran')"})
    for hook in ("post-checkout", "reference-transaction", "post-index-change"):
        write(repo.root, {f".git/hooks/{hook}": f"#!/bin/sh\ntouch '{tmp_path}/hooked'\n"})
        (repo.root / ".git/hooks" / hook).chmod(0o755)
    monkeypatch.chdir("ci")
    monkeypatch.delenv(SHARED)  # So that each side's fork server starts under these variables too.
    monkeypatch.setenv("PYTHONPATH", f"../src:{repo.root}/vendor")
    monkeypatch.setenv("GIT_INDEX_FILE", str(repo.root / ".git/index"))
    before = repo.state()

    impls = [f"absolute={repo.root}/ci/adapter.py", "module=pkg", "excused=adapter.py"]
    impls += [f"{name}={name}.py" for name in ("old", "new", "fragile")]
    options = [*(f"--impl={each}:attention" for each in impls), "--suite=suite.toml", "--ledger=known.toml"]
    code, text = gate(*options, "--", "--output=x", "HEAD")

    assert code == 1
    for expected in (
        "**New failure** in `absolute`, 1 case",
        "**New failure** in `module`, 1 case",
        "**New failure** in `new`, 1 case",
        "in `excused`, 1 case: now listed as a known failure",
        "in `module`, 1 case: missing from the head's run",
        "in `old`, 3 cases: the implementation is gone",
        "**Does not load** in `fragile`",
        "uncommitted changes, which are not tested: src/pkg/core.py",
        "--impl absolute=adapter.py:attention",
    ):
        assert expected in text
    assert (added, "module") in results(tmp_path / "out/base")
    module = json.loads((tmp_path / "out/head/run.json").read_text())["impls"][1]
    assert module["sources"] == ["src/pkg/__init__.py", "src/pkg/core.py", "vendor/tiled.py"]
    assert repo.state() == before
    assert not (tmp_path / "hooked").exists()


def test_a_kernel_from_outside_the_repository_is_refused_also_when_stored(repo, gate, tmp_path):
    repo.commit("Start", {"mine.py": kernel()})
    code, text = gate("HEAD", "HEAD", "--impl=sdpa-math", f"--case={SHORT}")
    assert (code, "sdpa-math loads nothing from this repository" in text) == (4, True)
    assert gate(tmp_path / "out/base", tmp_path / "out/head", out="again")[0] == 4


def test_bench_times_each_side_s_own_kernel_with_its_own_ledger(repo, gate, tmp_path):
    def sleeping(seconds):
        lines = f"    assert k.shape[2] != 13\n    time.sleep({seconds})\n    return"
        return f"import time\n{kernel()}".replace("    return", lines)

    broken = "bf16-sq8-sk13-d64"
    ledger = '[[known]]\nimpl = "attention"\nwhen = "seqlen_k == 13"\nstatus = "error"\nreason = "Later."'
    repo.commit(
        "Start", {"tiled.py": TILED, "mine.py": sleeping(0.01), "perf.toml": f"cases = {[SHORT, broken]}"}
    )
    repo.commit("Dawdle", {"mine.py": sleeping(0.03), "known.toml": ledger})
    words = ["--impl=mine:attention", f"--case={LONG}", "--bench=perf.toml", "--ledger=known.toml"]
    code, text = gate("HEAD~", "HEAD", *words)
    found = [results(tmp_path / "out" / side)[broken, "attention"]["status"] for side in ("base", "head")]
    assert found == ["error", "known"]
    assert (code, "BLOCKED: slower (1 case)\n" in text) == (1, True)
    assert results(tmp_path / "out/head")[SHORT, "attention"]["timing"]["median_ms"] > 30


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["nowhere", "HEAD", "--impl=mine.py:f"], "'nowhere' names no commit"),
        (["--impl=mine.py:f", "--", "--all", "HEAD"], "'--all' names no commit"),
        (["^HEAD", "HEAD", "--impl=mine.py:f"], "names no commit"),
        (["HEAD~", "HEAD"], "name the kernel with --impl"),
        (["HEAD~", "HEAD", "--impl=draft.py:f"], "neither revision has that file"),
        (["HEAD~", "HEAD", "--impl=mine.py:f", "--suite=smok"], "Did you mean 'smoke'"),
        (["HEAD~", "HEAD", "--impl=mine.py:f", "--suite=gone.toml"], "the head has none of the suites"),
        (["HEAD~", "HEAD", "--impl=mine.py:f", "--suite=torn.toml"], "in the head: torn.toml: is not valid"),
        (["HEAD~", "HEAD", "--impl=mine.py:f", "--max-slowdown=nan"], "use a positive number"),
        (["HEAD~", "HEAD", "--impl=fmhaa"], "Did you mean 'fmha'"),
    ],
)
def test_bad_input_is_refused_and_keeps_earlier_runs(repo, gate, tmp_path, words, reason):
    repo.commit("Start", {"mine.py": "", "gone.toml": SUITE, "torn.toml": SUITE})
    repo.commit("Go on", {"gone.toml": None, "torn.toml": "["})
    write(repo.root, {"draft.py": ""})
    write(tmp_path, {"out/base/results.jsonl": "earlier"})
    before = repo.state()
    code, text = gate("--overwrite", *words)
    assert (code, reason in " ".join(text.split())) == (4, True)
    assert (tmp_path / "out/base/results.jsonl").read_text() == "earlier"
    assert repo.state() == before


def test_a_changed_submodule_that_the_checkout_lacks_is_refused(repo, gate):
    for digit in "12":
        write(repo.root, {"mine.py": ""})
        repo.git("update-index", "--add", "--cacheinfo", f"160000,{digit * 40},vendor", "mine.py")
        repo.git("commit", "--message", "Move the submodule")
    code, text = gate("HEAD~", "HEAD", "--impl=mine.py:f")
    assert (code, "the submodule vendor differs" in text) == (4, True)


@pytest.mark.parametrize(("command", "number"), [("gate", signal.SIGINT), ("bisect", signal.SIGTERM)])
def test_an_interruption_leaves_no_worktree_process_or_verdict(repo, tmp_path, command, number):
    mark, scratch = tmp_path / "pid", tmp_path / "tmp"
    stall = f"import os, time\nopen({str(mark)!r}, 'w').write(str(os.getpid()))\ntime.sleep(300)"
    repo.commit("Start")
    repo.commit("Stall", {"mine.py": stall})
    write(tmp_path, {"out/gate.md": "PASSED", "tmp/keep": ""})
    before = repo.state()
    words = [command, "HEAD~", "HEAD", "--impl=mine.py:f", f"--case={SHORT}", "--device=cpu"]
    words += [f"--out={tmp_path}/out", "--overwrite"] * (command == "gate")
    child = subprocess.Popen(
        [sys.executable, "-m", "difftest", *words],
        env=environment() | {"TMPDIR": str(scratch)},
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
    )
    while not (mark.exists() and mark.read_text()):
        assert child.poll() is None
        time.sleep(0.05)
    worker = psutil.Process(int(mark.read_text()))
    child.send_signal(number)
    assert child.wait(60) == 2
    assert not psutil.wait_procs([worker], 2)[1] or worker.status() == psutil.STATUS_ZOMBIE
    assert repo.state() == before
    assert not [name for name in os.listdir(scratch) if name.startswith("difftest-")]
    assert Path(tmp_path, "out/gate.md").exists() == (command == "bisect")


def test_a_change_that_is_in_neither_commit_is_refused(project):
    Repo(project).commit("Start", {"tiled.py": TILED, "mine.py": kernel()})
    Path("mine.py").write_text(kernel("o_not_rescaled"))
    done = difftest("gate", "main", "HEAD", "--impl=mine.py:attention", "--out=out")
    assert (done.returncode, "Commit them" in done.stdout + done.stderr) == (4, True)
