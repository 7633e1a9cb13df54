"""What helps while a kernel is broken: an early diagnosis, -x, --lf and --ff."""

from pathlib import Path

import pytest
from support import results, run

pytestmark = pytest.mark.usefixtures("project")

KERNEL = """
import pathlib, time, torch

def attention(q, k, v, *, scale):
    out = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float(), scale=scale)
    keys = k.shape[2]
    time.sleep(0.05 * (keys > 200))
    return (out * (1.25 if str(keys) in pathlib.Path("wrong").read_text().split() else 1)).to(q.dtype)
"""


def sweep(keys, wrong, *words, out="out"):
    Path("mine.py").write_text(KERNEL)
    Path("wrong").write_text(" ".join(map(str, wrong)))
    Path("s.toml").write_text(f"[[sweep]]\nseqlen_q = 4\nhead_dim = 16\nseqlen_k = {list(keys)}")
    return run("s.toml", "--impl=mine.py:attention", *words, out=out)


def order(folder):
    return [int(case.split("-sk")[1].split("-")[0]) for case, _ in results(folder)]


def test_the_first_failure_is_shown_at_once_and_each_is_diagnosed():
    done = sweep(range(8, 118), range(8, 48), "-n0")
    before_the_summary = done.stdout.partition("= difftest =")[0]
    assert before_the_summary.count("\ndifftest: FAIL attention on bf16-sq4-sk8-d16: ") == 1
    assert [result.get("cause") for result in results().values()].count("gain") == 40


def test_x_stops_the_other_workers_too():
    """xdist gives each of the two a first batch of 100."""
    assert sweep(range(200, 1000), [200], "-n2", "-x").returncode == 1
    assert len(results()) < 60


def test_lf_runs_only_the_failures_and_ff_runs_them_first():
    assert sweep(range(8, 14), [10, 12], "-n0").returncode == 1
    assert sweep(range(8, 14), [12], "-n0", "--ff", out="ff").returncode == 1
    assert order("ff") == [10, 12, 8, 9, 11, 13]
    mended = sweep(range(8, 14), [], "-n0", "--lf", out="lf")
    assert (mended.returncode, order("lf")) == (0, [12])
    assert "5 cases deselected" in mended.stdout
