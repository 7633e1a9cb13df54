"""The adapter on the DeepSeek-V4 page works as it is printed."""

import re
from pathlib import Path

from support import KERNELS, ROOT, run, statuses, suite

KERNEL = f"""
import sys, torch
sys.path.append({str(KERNELS)!r})
from sparse_mla import attend

def sparse_decode(q, nope, scales, rope, indices, lengths, sinks, scale):
    def tokens(cache, at):
        return torch.cat([cache.float() * scales, rope], -1).view(-1, 512)[at]

    out, lse, _ = attend(q, [(nope, indices, lengths)], scale, sinks, 512, tokens)
    return out, lse.mT
"""


def test_a_misspelt_keyword_has_a_line_of_its_own(project):
    Path("mine.py").write_text("def attention(q, k, v, *, extra_topk_len=None):\n    return v\n")
    done = run("--case", "bf16-sq1-sk1-d8", "--impl=mine.py:attention")
    assert "not checked: `extra_topk_len` of attention" in done.stdout
    assert "Did you mean `extra_topk_length`?" in done.stdout


def test_it_reaches_a_verdict_and_a_format_that_does_not_fit_itself_is_a_usage_error(project):
    adapter = re.search(r"```python\n(.*?)```", (ROOT / "docs/deepseek-v4.md").read_text(), re.S)[1]
    assert len(adapter.splitlines()) < 40
    Path("v4.py").write_text(adapter)
    Path("my_kernels.py").write_text(KERNEL)
    case = next(x for x in suite("dsv4") if (x.kv_format, x.topk, x.seqlen_k) == ("own", 128, 400))
    assert run("--case", case.id, "--impl=v4.py:attention").returncode == 0
    assert list(statuses().values()) == ["pass"]

    Path("v4.py").write_text(adapter.replace("nope.float() * scale", "nope.float() / scale"))
    done = run("--case", case.id, "--impl=v4.py:attention", out="other")
    assert done.returncode == 4
    assert "the format Cache: unpack does not undo pack" in done.stdout + done.stderr
