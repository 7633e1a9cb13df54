"""`--resume` keeps no result that the present kernel and ledger would not give."""

import shutil
from pathlib import Path

from support import LATER, LUCKY, ROOT, UNLUCKY, impl, results, run

from difftest.cli import main
from difftest.results.store import locked_folder

KERNEL = """
import importlib, pathlib

def attention(q, k, v, *, scale):
    gain = importlib.import_module("tun" + "ing").GAIN * len(pathlib.Path("kernel.cu").read_text())
    return (((q.float() @ k.float().mT) * scale).softmax(-1) @ v.float() * gain).to(q.dtype)
"""
ENTRY = '[[known]]\nimpl = "raises"\nwhen = "seqlen_k == {}"\nstatus = "error"\nreason = "known"\n'


def test_an_edit_to_a_file_that_a_call_loads_is_noticed(project):
    files = {"k.py": KERNEL, "tuning.py": "GAIN = 1", "kernel.cu": "x"}
    for name, text in files.items():
        Path(name).write_text(text)
    assert run("--case", LUCKY, "--impl=k.py:attention").returncode == 0
    Path("tuning.py").write_text("GAIN = 2")
    Path("kernel.cu").write_text("xx")
    done = run("--resume", "--case", LUCKY, "--case", LATER)
    assert done.returncode == 4
    assert "the source kernel.cu has changed; the source tuning.py has changed" in done.stderr
    assert len(results()) == 1


def test_an_edit_during_the_run_fails_it(project):
    edits = KERNEL.replace("    gain =", "    if k.shape[2] == 13: edit()\n    gain =")
    edits += "def edit():\n    pathlib.Path('tuning.py').write_text('GAIN = 1.0'); raise MemoryError"
    for name, text in {"k.py": edits, "tuning.py": "GAIN = 1", "kernel.cu": "x"}.items():
        Path(name).write_text(text)
    run("--case", LUCKY, "--case", UNLUCKY, "--case", LATER, "--impl=k.py:attention")
    assert "tuning.py changed during the run" in results()[LATER, "attention"]["diagnosis"]


def test_an_edit_to_the_ledger_is_refused_if_it_changes_a_status(project):
    Path("known.toml").write_text(ENTRY.format(13))
    assert run("--case", LUCKY, "--case", UNLUCKY, impl("raises"), "--ledger=known.toml").returncode == 0
    shutil.copytree("out", "copy")
    Path("known.toml").write_text(ENTRY.format(99))
    done = run("--resume")
    assert done.returncode == 4
    assert "the ledger has changed" in done.stderr
    Path("known.toml").write_text(ENTRY.format(99) + ENTRY.format(13))
    assert run("--resume", out="copy").returncode == 0


def test_a_run_that_ends_while_another_starts_is_not_erased(project):
    """The other run ends during this one's import, between looking at the folder and locking it."""
    other = ROOT / "tests/stored/format-1/sweep"
    Path("k.py").write_text(
        f"import shutil; shutil.copytree({str(other)!r}, 'out', dirs_exist_ok=True)\ndef f(q, k, v): return q"
    )
    done = run("--case", LUCKY, "--impl=k.py:f")
    assert (done.returncode, "another run has just written to out" in done.stderr) == (4, True)
    assert results() == results(other)


def test_two_gates_do_not_share_a_folder(project, capsys):
    stored = str(ROOT / "tests/stored/format-1/gated")
    with locked_folder(Path("out")):
        assert main(["gate", stored, stored, "--out=out", "--overwrite"]) == 4
    assert "another run is writing to out" in capsys.readouterr().err
    assert main(["gate", stored, stored, "--out=out"]) == 0
