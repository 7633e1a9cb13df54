"""The suite `auto` from the command line, for a kernel that takes few cases."""

import json
import re
from pathlib import Path

from repository import Repo
from support import difftest, results, run

KERNEL = """
import torch, difftest

def supports(case):
    plain = (case.batch, case.heads_q, case.layout, case.nan, case.after) == (1, 1, "bhsd", None, None)
    plain &= case.pattern == "randn" and not (case.shares_kv or case.replay)
    return None if plain and max(case.seqlen_q, case.seqlen_k) <= LONGEST else "too much"

@difftest.implementation(dtypes=["fp16"], head_dims=[16], supports=supports)
def attention(q, k, v):
    return (torch.softmax(q.double() @ k.double().mT / 4, -1) @ v.double()).to(q.dtype)

LONGEST = 64
"""
WORDS = ("--impl=k.py:attention", "-n0")


def test_a_fixed_suite_suggests_it_and_it_is_seeded_and_says_what_it_covered(project):
    Path("k.py").write_text(KERNEL)
    assert "difftest run auto --impl=k.py:attention" in run("smoke", *WORDS, out="fixed").stdout
    done = run("auto", *WORDS, "--seed=3")
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(
        r"auto checked ([\d,]+) of the \1 three-way combinations that attention takes", done.stdout
    )
    listed = difftest("cases", "auto", WORDS[0], "--device=cpu", "--seed=3", "--ids").stdout.split()
    assert {case for case, _ in results()} == set(listed)
    assert run("auto", *WORDS, "--resume").returncode == 0
    assert run("auto", *WORDS, "--for=1s", out="timed").returncode == 0
    assert set(json.loads(Path("timed/run.json").read_text())["suite_cases"]) != set(listed)


def test_a_gate_gives_both_sides_the_cases_of_both(tmp_path, monkeypatch):
    repo = Repo(tmp_path / "kernels")
    monkeypatch.chdir(repo.root)
    base = repo.commit("Add it", {"k.py": KERNEL})
    head = repo.commit("Take less", {"k.py": KERNEL + "LONGEST = 8"})
    done = difftest("gate", base, head, "--suite=auto", "--device=cpu", f"--out={tmp_path}/gate", *WORDS)
    assert (done.returncode, "lost coverage" in done.stdout) == (1, True), done.stdout + done.stderr
    assert results(tmp_path / "gate/base").keys() == results(tmp_path / "gate/head").keys()
