"""`difftest init` prints a decorator that fits a right kernel, and hides no bug of a wrong one."""

import math
import re
from contextlib import closing

import pytest
from support import KERNELS, difftest, run, statuses

from difftest import Case
from difftest.adapter.registry import resolve
from difftest.runner.process import Limits
from difftest.tools.init import probes
from difftest.tools.init.decorator import write_decorator
from difftest.tools.init.findings import Findings
from difftest.tools.init.trials import Trials

pytestmark = pytest.mark.usefixtures("project")
SOURCE = (KERNELS / "conventions.py").read_text()


def decorate(name, decorator):
    """Write mine.py, with this text above the kernel."""
    source = SOURCE.replace("import torch\n", "import torch\n\nimport difftest\n")
    with open("mine.py", "w") as file:
        file.write(source.replace(f"def {name}(", f"{decorator}\ndef {name}("))


def init(name, *words, decorator="", code=0):
    decorate(name, decorator)
    done = difftest("init", "--device=cpu", f"--impl=mine.py:{name}", *words)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout


def decorator_in(output):
    return re.search(r"@difftest\.implementation\(.*?(?=\n\n)", output, re.S)[0]


def options_in(output):
    return eval(decorator_in(output).replace("@difftest.implementation", "dict"))


def passes_once_pasted(name, output, *what):
    decorate(name, decorator_in(output))
    done = run(*what, f"--impl=mine.py:{name}")
    assert done.returncode == 0, done.stdout + done.stderr
    return list(statuses().values()).count("pass")


def test_layout_lse_and_refusals_become_a_decorator_that_passes_smoke(project):
    output = init("flash_style")
    options = options_in(output)
    assert options.pop("supports")(Case.parse("bf16-sq8-sk8-d64-dv128")) == "needs Dv == D"
    assert options == {
        "head_dims": [64, 128],
        "layout": "bshd",
        "contiguous": True,
        "lse_base": 2,
        "lse_sink": False,
        "empty_lse": math.inf,
    }
    assert "bottom-right" in output
    assert "tile_n could not be seen" in output
    assert [path.name for path in project.iterdir()] == ["mine.py"]
    assert "@difftest" not in (project / "mine.py").read_text()
    assert f"passes {passes_once_pasted('flash_style', output, 'smoke')} cases of smoke" in output


def test_a_wrong_option_is_corrected_and_the_others_are_kept():
    own = 'name="fast", head_dims=(64,), lse_base=10, supports=lambda case: "no" if case.batch > 1 else None'
    output = init("top_left_prescaled", decorator=f"@difftest.implementation({own})")
    options = options_in(output)
    supports = options.pop("supports")
    assert options == {
        "name": "fast",
        "dtypes": ["bf16", "fp16", "fp32"],
        "head_dims": (64,),
        "numerics": ["prescale_q"],
    }
    cases = ("sq8-sk9-d64-causal", "sq8-sk8-d64-causal", "sq8-sk9-d64-causal-topleft", "b2-sq8-sk8-d64")
    reasons = [supports(Case.parse(f"bf16-{case}")) for case in cases]
    assert reasons == ["aligns its mask top-left", None, None, "no"]
    assert passes_once_pasted("top_left_prescaled", output, "smoke")


def test_refused_lengths_show_the_tiles():
    output = init("whole_tiles", decorator="@difftest.implementation(head_dims=[64])")
    options = options_in(output)
    assert (options["tile_m"], options["tile_n"], options["normalized"]) == (32, 64, False)
    assert passes_once_pasted("whole_tiles", output, "smoke")


def test_a_kernel_that_needs_pages_and_one_head_dim_is_given_a_case_to_start_with():
    output = init("paged_256")
    options = options_in(output)
    assert options["head_dims"] == [256]
    assert options["supports"](Case.parse("bf16-sq1-sk64-d256")) == "needs pages"
    assert "takes no case of smoke" in output
    assert passes_once_pasted("paged_256", output, "--case", re.search(r"--case (\S+)", output)[1])


def test_head_dims_that_crash_hang_or_are_wrong_are_reported_and_stay_declared():
    output = init("bad_head_dims", "--timeout=1.5", code=1)
    assert options_in(output)["head_dims"] == [32, 64, 96, 128, 256]
    assert "lse_base" not in options_in(output)
    for dim, words in ((32, "killed by SIGKILL"), (96, "LSE is in base 2"), (256, "no answer after")):
        assert re.search(rf"PROBABLE BUG \(head dim {dim}\): bf16\S+-d{dim}\n.*{words}", output)


def test_a_mask_that_fits_neither_alignment_is_a_bug():
    output = init("mask_off_by_one", decorator="@difftest.implementation(head_dims=[64])", code=1)
    assert re.search(r"PROBABLE BUG \(a causal mask.*-causal\n  the causal mask is off by one", output)
    assert "supports" not in options_in(output)


def test_a_kernel_that_is_always_wrong_is_diagnosed_in_its_own_layout():
    output = init("scale_squared", decorator="@difftest.implementation(head_dims=[64])", code=1)
    assert options_in(output) == {"head_dims": [64], "layout": "bshd"}
    assert re.search(r"PROBABLE BUG.*: bf16\S+\n.*scale", output)


def test_a_kernel_that_always_raises_gets_no_decorator():
    declared = '@difftest.implementation(head_dims=[16], dtypes="bf16")'
    output = init("mask_off_by_one", decorator=declared, code=5)
    assert "NOTHING CHECKED" in output
    assert "AssertionError" in output
    assert "@difftest" not in output


def test_a_device_on_which_it_gives_no_output_is_left_out():
    decorate("cpu_only", "")
    with closing(Trials(resolve(["mine.py:cpu_only"])[0], "cpu", Limits())) as trials:
        found = Findings(trials, Case.parse("bf16-sq8-sk8-d16"), {})
        probes.devices(found, ["cuda"])
    assert write_decorator(found) == '@difftest.implementation(devices=["cpu"])'


def test_bad_usage_is_one_message():
    decorate("cpu_only", '@difftest.implementation(devices="cuda")')
    for words, message in (
        (["--impl=mine.py:cpu_only"], "cannot be tried here"),
        (["--impl=fp32", "--impl=sdpa-math"], "one implementation at a time"),
    ):
        done = difftest("init", "--device=cpu", *words)
        assert (done.returncode, message in done.stderr) == (4, True), done.stderr
