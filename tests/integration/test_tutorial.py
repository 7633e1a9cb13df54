"""The tutorial works as it is printed: its file, edits, commands, exit codes and output."""

import os
import re
import shlex
import subprocess
from pathlib import Path

from support import ROOT, difftest

BLOCK = re.compile(r"^```(\w+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
KERNEL = Path("mine.py")
VARIABLES = {
    "CUDA_VISIBLE_DEVICES": "",
    "GIT_CONFIG_GLOBAL": os.devnull,
    **{f"GIT_{who}_{what}": "test" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")},
}


def edit(diff):
    lines = diff.splitlines(keepends=True)
    old, new = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
    assert KERNEL.read_text().count(old) == 1, diff
    KERNEL.write_text(KERNEL.read_text().replace(old, new))


def execute(line):
    program, *words = shlex.split(line, comments=True)
    if program == "difftest":
        done = difftest(*words)
    else:
        done = subprocess.run([program, *words], capture_output=True, text=True, check=False)
    code = int(line.partition("# exits with ")[2] or 0)
    assert done.returncode == code, f"{line}\n{done.stdout}{done.stderr}"
    return done.stdout


def test_each_step_gives_the_exit_code_and_the_lines_that_it_shows(project, monkeypatch):
    for name, value in VARIABLES.items():
        monkeypatch.setenv(name, value)
    tutorial, output = (ROOT / "docs/tutorial.md").read_text(), ""
    for language, text in BLOCK.findall(tutorial):
        if language == "python":
            KERNEL.write_text(text)
        elif language == "diff":
            edit(text)
        elif language == "sh":
            *_, output = map(execute, text.splitlines())
        else:
            for line in text.splitlines():
                pattern = ".*".join(map(re.escape, line.split("...")))
                assert re.search(f"^{pattern}$", output, re.MULTILINE), f"{line}\nis not in\n{output}"
    assert "BLOCKED" in output
    for path in re.findall(r"reports/[\w/]+\.\w+", tutorial):
        assert Path(path).is_file()
