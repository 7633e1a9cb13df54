"""The standalone script: the same inputs, the same rule, and no difftest."""

import ast
import itertools
import subprocess
import sys
from contextlib import closing

import pytest
import torch
from faults import FAULTS
from support import KERNELS, python
from tiled import kernel
from variants import VARIANTS

from difftest import Case, implementation
from difftest.adapter.call import Call
from difftest.adapter.function import Implementation
from difftest.adapter.registry import BUILT_IN, resolve
from difftest.case.layouts import LAYOUTS
from difftest.case.patterns import PATTERNS
from difftest.inputs.problem import generate
from difftest.oracle.checks import as_bits
from difftest.oracle.numerics import NUMERICS
from difftest.oracle.reference import compute_reference
from difftest.results.records import ImplInfo, Result
from difftest.shrink.inline import Inliner
from difftest.shrink.runner import Runner, Step
from difftest.shrink.script import render
from difftest.shrink.search import Failure, Rate
from difftest.worker.process import Limits
from difftest.worker.recipe import recipe
from difftest.worker.survey import Subject

CPU = torch.device("cpu")


class Local:
    """A runner with no workers."""

    device, delay_seed, limits, longest_run = "cpu", 0, Limits(), 0

    def __init__(self, function, argument=f"{KERNELS}/variants.py:plain"):
        self.function, self.environment = function, {}
        self.subject = Subject(resolve([argument])[0], ImplInfo("kernel", argument, True), [])
        self.subjects = {"kernel": self.subject}

    def recipe(self, name, cases):
        return recipe(Implementation(self.function), cases)


def script(runner, case, checks=("element",), rate=None):
    result = Result(case.id, "kernel", "fail", failed_checks=list(checks))
    return render(runner, Failure((Step("kernel", case),), result), rate or Rate(), [])


def namespace(text, function, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["repro.py"])
    names = {"__name__": "repro"}
    exec(text, names)
    names["load"] = lambda *_: function
    return names


@pytest.mark.parametrize("name", FAULTS)
def test_it_fails_each_planted_fault_and_passes_a_correct_kernel(name, monkeypatch, capfd):
    case, failing = Case.parse(FAULTS[name][0]), FAULTS[name][1]
    text = script(Local(VARIANTS["plain"]), case, [failing]).text
    with pytest.raises(SystemExit, match="FAIL: "):
        namespace(text, kernel(*name.split("__")), monkeypatch)["main"]()
    namespace(text, VARIANTS["lazy"], monkeypatch)["main"]()
    assert "PASS" in capfd.readouterr().out


def captured(function, case, monkeypatch):
    """The script's inputs, and the arguments of its call."""
    seen = {}
    text = script(Local(function), case).text
    names = namespace(text, lambda *args, **options: (args, options), monkeypatch)
    names["check"] = lambda t, call, calls: seen.update(t=t, call=call())
    names["main"]()
    return names, seen["t"], *seen["call"]


SHAPES = [
    "bf16-b2-h4-hkv2-sq9-sk260-d16-sinks-cap30-seed5",
    "fp16-h2-sq140-sk130-d24-dv8-scale0.3-causal-sinks",
    "fp32-h4-hkv2-sq5-sk131-d8-scale0-win7_2-topleft-kisv",
]


@pytest.mark.parametrize(("pattern", "layout"), list(zip(PATTERNS, itertools.cycle(LAYOUTS))))
def test_the_kernel_gets_the_same_bits_and_strides_as_in_a_worker(pattern, layout, monkeypatch):
    for shape, declared in zip(SHAPES, ({}, {"layout": "bshd"}, {}), strict=True):
        case = Case.parse(f"{shape}-{layout}-{pattern}")
        function = implementation(dtypes=("bf16", "fp16", "fp32"), **declared)(VARIANTS["plain"])
        _, _, arguments, options = captured(function, case, monkeypatch)
        call = Call(Implementation(function), case, generate(case, CPU))
        assert (arguments[1] is arguments[2]) == case.k_is_v
        assert options.keys() == call.options.keys()
        theirs = [*call.arguments, *call.options.values()]
        for ours, right in zip([*arguments, *options.values()], theirs, strict=True):
            if not isinstance(right, torch.Tensor):
                assert ours == right
                continue
            assert (ours.stride(), ours.storage_offset()) == (right.stride(), right.storage_offset())
            assert ours.dtype == right.dtype
            assert torch.equal(as_bits(ours), as_bits(right))


@pytest.mark.parametrize("normalized", [True, False])
@pytest.mark.parametrize("numerics", [(), *((name,) for name in NUMERICS), ("round_qk", "round_logits")])
def test_its_reference_and_bounds_are_the_oracles(numerics, normalized, monkeypatch):
    declare = implementation(dtypes=("bf16", "fp16", "fp32"), numerics=numerics, normalized=normalized)
    for case in map(Case.parse, SHAPES):
        names, t, *_ = captured(declare(VARIANTS["plain"]), case, monkeypatch)
        right = compute_reference(generate(case, CPU), frozenset(numerics), normalized)
        fields = ("out", "limit", "lse", "lse_limit", "empty", "deviation", "averaged")
        for field, ours in zip(fields, names["references"](t), strict=True):
            torch.testing.assert_close(ours, getattr(right, field), rtol=1e-6, atol=1e-14, msg=field)


def test_a_rare_failure_gets_more_calls():
    case, runner = Case.parse("bf16-sq1-sk1-d8"), Local(VARIANTS["plain"])
    assert "calls=2)" in script(runner, case, rate=Rate(10, 10)).text
    assert "calls=122)" in script(runner, case, rate=Rate(4, 40)).text


def test_bare_tensors_end_where_their_buffers_do(monkeypatch):
    case, seen = Case.parse("bf16-h2-sq3-sk5-d8"), []
    names = namespace(
        script(Local(VARIANTS["plain"]), case).text, lambda *qkv, **_: seen.extend(qkv), monkeypatch
    )
    names.update(BARE=True, timed=lambda call: call())
    names["main"]()
    assert [x.untyped_storage().nbytes() for x in seen[:3]] == [x.nbytes for x in seen[:3]]


@pytest.mark.parametrize("name", [*BUILT_IN, "fmha+smem_p+unpacked", "dsv4+direct"])
def test_every_built_in_adapter_inlines_with_no_name_lost_or_taken_twice(name, tmp_path):
    made = script(Local(VARIANTS["plain"], name), Case.parse("bf16-sq1-sk1-d64"), ["form"])
    path = made.write(tmp_path, overwrite=False)
    lint = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--select=F", path]
    done = subprocess.run(lint, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    nodes = list(ast.walk(ast.parse(made.text)))
    assert not [node for node in nodes if isinstance(node, ast.ImportFrom) and node.level]
    assert not [
        n for n in nodes if isinstance(n, ast.Import | ast.ImportFrom) and "difftest" in ast.unparse(n)
    ]
    assert (tmp_path / "repro_fmha/__init__.py").exists() == name.startswith("fmha")
    inliner = Inliner()
    expression, names = inliner.add(resolve([name])[0]), {"__name__": __name__, "say_once": print}
    exec("\n".join([*inliner.imports, *inliner.definitions]), names)
    assert callable(eval(expression, names))


def test_an_emulated_kernels_script_says_where_to_run_it():
    runner = Local(implementation(cute_arch="sm_100a")(VARIANTS["plain"]), "fmha")
    runner.delay_seed = 7
    text = script(runner, Case.parse("bf16-sq1-sk1-d64")).text
    assert "on a Blackwell GPU" in text
    assert "`difftest exec --delay-seed 7 repro.py`" in text


def test_torchs_kernel_runs_where_difftest_cannot_be_imported(project):
    case = Case.parse("bf16-h2-sq9-sk30-d16-causal-padded-after_dtype")
    with closing(Runner(resolve(["kernel=sdpa-flash"])[0], "cpu", Limits(), 0, False)) as runner:
        path = script(runner, case).write(project, overwrite=False)
    code = "import runpy, sys; sys.modules['difftest'] = None; runpy.run_path('repro.py', None, '__main__')"
    done = python("-c", code)
    assert done.returncode == 0, done.stderr
    assert "flash_attention_for_cpu" in done.stdout
    assert "PASS" in done.stdout
    assert f"torch {torch.__version__}" in path.read_text()
