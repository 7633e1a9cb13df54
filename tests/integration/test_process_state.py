"""What one kernel does to its process reaches neither another kernel nor the checks."""

import json
from pathlib import Path

import pytest
from support import LATER, LUCKY, impl, results, run, statuses

RIGHT = """
def attention(q, k, v, *, scale):
    return (((q.float() @ k.float().mT) * scale).softmax(-1) @ v.float() * GAIN).to(q.dtype)
"""
CHANGES = {
    "grad": "grad mode",
    "dtype": "the default dtype",
    "device": "the default device",
    "autocast": "CPU autocast",
    "precision": "the precision of float32 matmuls",
    "tf32": "the precision of float32 matmuls",
    "denormals": "flushing of denormals",
    "directory": "the working directory",
    "variable": "$INTRUSIVE_TILE",
    "backend": "SDPA's math backend",
    "strict": "warnings as errors",
    "sdpa": "F.scaled_dot_product_attention",
}


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def test_settings_are_restored_and_whoever_changed_them_is_named(project):
    names = [*CHANGES, "child_returns", "child_exits", "inference", "closes", "observer"]
    done = run("--case", LUCKY, "--case", f"{LATER}-bwd", *(impl(name, "intrusive") for name in names))
    found = {name: result for (case, name), result in results().items() if case == LUCKY}
    assert {name for name in names if found[name]["status"] != "pass"} == {"inference", "closes"}
    assert statuses()[f"{LATER}-bwd", "observer"] == "pass"
    assert "it left inference mode changed" in found["inference"]["diagnosis"]
    for name, setting in CHANGES.items():
        assert setting in found[name]["changed"]
    assert "changed" not in found["observer"]
    for text in (done.stdout, Path("out/report.html").read_text()):
        assert "grad left grad mode changed" in text


def test_a_kernel_that_changes_directory_on_import_keeps_it_to_itself(project):
    uses_its_folder = "import os; os.chdir('other')\n" + RIGHT.replace("GAIN", "float(open('gain').read())")
    write(
        {
            "first.py": uses_its_folder,
            "other/gain": "1",
            "second.py": RIGHT.replace("GAIN", "2"),
            "other/second.py": RIGHT.replace("GAIN", "1"),
        }
    )
    done = run("--case", LUCKY, "--impl=first=first.py:attention", "--impl=second=second.py:attention")
    assert statuses() == {(LUCKY, "first"): "pass", (LUCKY, "second"): "fail"}
    assert "loading first changed the working directory" in done.stdout
    first, second = json.loads(Path("out/run.json").read_text())["impls"]
    assert first["fingerprint"] != second["fingerprint"] != ""


def test_kernels_that_edit_sys_path_each_get_their_own_helper(project):
    adapter = "import sys\nsys.path.insert(0, {!r})\n" + RIGHT.replace("GAIN", "__import__('tuning').GAIN")
    write({f"{side}.py": adapter.format(str(project / f"{side}_src")) for side in ("old", "new")})
    write({"old_src/tuning.py": "GAIN = 1", "new_src/tuning.py": "GAIN = 2"})
    run("--case", LUCKY, "--impl=old=old.py:attention", "--impl=new=new.py:attention")
    assert statuses() == {(LUCKY, "old"): "pass", (LUCKY, "new"): "fail"}


def test_kernels_that_configure_one_helper_each_keep_their_own(project):
    adapter = "import tuning\ntuning.GAIN = {}\n" + RIGHT.replace("GAIN", "tuning.GAIN")
    write({"tuning.py": "", "wrong.py": adapter.format(2), "right.py": adapter.format(1)})
    run("--case", LUCKY, "--impl=wrong=wrong.py:attention", "--impl=right=right.py:attention")
    assert statuses() == {(LUCKY, "wrong"): "fail", (LUCKY, "right"): "pass"}


@pytest.mark.gpu
def test_a_stream_or_tf32_that_is_left_on_reaches_no_other_kernel(project):
    kernels = [impl(name, "intrusive") for name in ("stream", "tf32", "observer")]
    done = run("--case", f"{LUCKY}-rep20", "--case", LATER, *kernels, "--impl=fp32", device="cuda")
    assert set(statuses().values()) == {"pass"}, done.stdout
    assert "stream left the current stream changed" in done.stdout
