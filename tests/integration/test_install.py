"""Installed outside the checkout. The dependencies are borrowed from this environment."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from support import LUCKY, ROOT, python, statuses


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs(project, source):
    copy = project / "checkout"
    for name in ("difftest", "impls", "cases"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    if source == "wheel":
        assert python("-m", "build", "--no-isolation", "--outdir=dist", copy).returncode == 0
        (target,) = Path("dist").glob("*.whl")
    else:
        git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "copy"]):
            subprocess.run([*git, *words], check=True)
        target = f"git+file://{copy}"

    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "env"], check=True)
    (site,) = project.glob("env/lib/python*/site-packages")
    # A plain path: the .pth files there, and so the editable install, stay inactive.
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    inside = str(project / "env/bin/python")
    flags = ["--no-deps", "--no-build-isolation", "--no-index", "--ignore-installed"]
    installed = python("-m", "pip", "install", *flags, target, executable=inside)
    assert installed.returncode == 0, installed.stderr
    assert {path.name for path in site.iterdir() if "." not in path.name} == {"difftest"}

    done = python("run", "--device=cpu", "--out=out", "-n0", executable=project / "env/bin/difftest")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "pass" in statuses().values()
    if source == "wheel":
        # In a checkout, `python -m` finds ./difftest before the installed one.
        script = f"import os; os.chdir({str(copy)!r}); import pytest, sys; sys.exit(pytest.main())"
        words = ["--case", LUCKY, "--impl=fp32", "--device=cpu", "-o", "testpaths="]
        assert python("-c", script, *words, executable=inside).returncode == 0
