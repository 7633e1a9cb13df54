"""The standalone script: the same inputs, the same rule, and no difftest."""

import ast
import functools
import itertools
import json
import subprocess
import sys
import textwrap
from contextlib import closing

import faults
import pytest
import torch
from difftest.impls.eager import fp32
from faults import FAULTS
from safetensors.torch import save_file
from support import KERNELS, check, python
from test_shrink_features import dk_halved, faulty, nan_dropped, spare_times_zero, values_cut, with_gradient
from variants import VARIANTS

from difftest import Case, implementation
from difftest.adapter.function import Implementation
from difftest.adapter.registry import BUILT_IN, resolve
from difftest.inputs.captured import digest
from difftest.inputs.problem import generate
from difftest.oracle.exact import ExactOracle
from difftest.oracle.numerics import NUMERICS
from difftest.results.records import ImplInfo, Result
from difftest.runner.discovery import Subject
from difftest.runner.process import Limits
from difftest.runner.recipe import recipe
from difftest.spec.layouts import LAYOUTS
from difftest.spec.patterns import PATTERNS
from difftest.triage.shrink.prune import pruned
from difftest.triage.shrink.runner import Runner, Step
from difftest.triage.shrink.script import render
from difftest.triage.shrink.search import Failure, Rate

CPU = torch.device("cpu")


class Local:
    """A runner with no workers."""

    device, delay_seed, limits, longest_run = "cpu", 0, Limits(), 0

    def __init__(self, function, argument=f"{KERNELS}/variants.py:plain"):
        self.function, self.environment = function, {}
        self.subject = Subject(resolve([argument])[0], ImplInfo("kernel", argument, True), [])
        self.subjects = {"kernel": self.subject}

    def recipe(self, name, cases):
        return json.loads(json.dumps(recipe(Implementation(self.function), cases))) | {"probe": False}


def script(runner, case, rate=None):
    result = Result(case.id, "kernel", "fail")
    return render(runner, Failure((Step("kernel", case),), result), rate or Rate(), [])


def namespace(text, function, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["repro.py"])
    names = {"__name__": __name__}
    exec(text, names)
    names["load"] = lambda *_: function
    return names


def failure(text, function, monkeypatch):
    """What the script exits with."""
    try:
        namespace(text, function, monkeypatch)["main"]()
    except SystemExit as stop:
        return stop.code
    return None


@pytest.mark.parametrize("name", FAULTS)
def test_it_fails_each_planted_fault_and_passes_a_correct_kernel(name, monkeypatch, capfd):
    case, wrong = Case.parse(FAULTS[name][0]), getattr(faults, name)
    assert failure(script(Local(wrong), case).text, wrong, monkeypatch).startswith("FAIL: ")
    if not Implementation(VARIANTS["lazy"]).declines(case):
        assert failure(script(Local(VARIANTS["lazy"]), case).text, VARIANTS["lazy"], monkeypatch) is None
        assert "PASS" in capfd.readouterr().out


def recording(function, calls, **declared):
    """It has the function's keywords, and notes the bits and the geometry of all that it is given."""

    def form(x):
        if not isinstance(x, torch.Tensor):
            return x
        geometry = x.dtype, x.shape, x.stride(), x.storage_offset(), x.requires_grad
        return *geometry, torch.empty(0, dtype=torch.uint8).set_(x.untyped_storage()).numpy().tobytes()

    @functools.wraps(function, updated=())
    def attention(*tensors, **options):
        calls.append(
            [tensors[1] is tensors[2], *map(form, tensors), {k: form(x) for k, x in options.items()}]
        )
        if declared.get("layout") == "bshd":
            tensors = [x.transpose(-2, -3) for x in tensors]
        returned = function(*tensors, **options)
        out, lse = returned if isinstance(returned, tuple) else (returned, None)
        out = out.transpose(-2, -3) if declared.get("layout") == "bshd" else out
        if out.requires_grad:
            out.register_hook(lambda dout: calls.append(form(dout)))
        return out, lse

    return implementation(dtypes=("bf16", "fp16", "fp32", "fp8"), backward=True, **declared)(attention)


def assert_same_calls(function, case, monkeypatch, **declared):
    calls = []
    function = recording(function, calls, **declared)
    result = check(function, case)
    theirs, calls[:] = calls[:], []
    assert result.status != "fail", result.diagnosis
    assert failure(script(Local(function), case).text, function, monkeypatch) is None
    same = calls == theirs
    assert same


SHAPES = [
    "bf16-b2-h4-hkv2-sq9-sk260-d16-sinks-cap30-seed5",
    "fp16-h2-sq140-sk130-d24-dv8-scale0.3-causal-sinks",
    "fp32-h4-hkv2-sq5-sk131-d8-scale0-win7_2-topleft-kisv",
]
B = "b4-h4-hkv2-sq9-sk40-d16"
FEATURES = [
    f"bf16-{B}-len_holes-packed-causal-sinks-bwd",
    f"fp16-{B}-len_decodes-packed-page8-win9_0-spare_nan_v-mixed",
    f"bf16-{B}-len_edges-spare_zeros-topk12-padded",
    f"fp8-{B}-page16-kisv-offset",
    f"fp8-{B}-len_mostly_empty-packed-stride0",
    f"fp32-{B}-kisv-cap5-bwd_kv",
    f"bf16-{B}-mask_blocks-mlayout_transposed-bwd_q",
    f"fp16-{B}-mask_bias-mtype_fp32-mlayout_per_key-after_mask",
    f"bf16-{B}-mask_padding-nan_k",
    f"bf16-{B}-bad_wider_keys-after_dtype",
]


@pytest.mark.parametrize(
    ("pattern", "layout", "shape"),
    list(zip(PATTERNS, itertools.cycle(LAYOUTS), itertools.cycle(SHAPES * 2 + SHAPES[:1]))),
)
def test_the_kernel_gets_the_same_bits_and_strides_as_in_a_worker(pattern, layout, shape, monkeypatch):
    declared = {"layout": "bshd"} if shape == SHAPES[1] else {}
    assert_same_calls(fp32, Case.parse(f"{shape}-{layout}-{pattern}"), monkeypatch, **declared)


@pytest.mark.parametrize("case", FEATURES)
def test_each_feature_is_given_as_in_a_worker(case, monkeypatch):
    assert_same_calls(fp32, Case.parse(case), monkeypatch)


def test_so_are_the_calls_that_check_an_invariance(monkeypatch):
    def serving(q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_k, num_splits, return_lse):
        off = dict.fromkeys(("causal", "top_left", "window", "sinks", "softcap"))
        return fp32(q, k, v, scale=0.25, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, **off)

    case = Case.parse(f"bf16-{B}-len_ragged-packed-split3-lseinv")
    assert_same_calls(serving, case, monkeypatch, layout="bshd", contiguous=True, batch_invariant=True)


def test_so_is_a_captured_mask(project, monkeypatch):
    tensors = {name: torch.randn(1, 2, 8, 16).bfloat16() for name in "qkv"}
    tensors["mask"] = torch.randn(1, 1, 8, 8)
    save_file(tensors, file := project / "call.safetensors")
    for place in ("case.captures.find", "shrink.script.find_capture"):
        monkeypatch.setattr(f"difftest.{place}", lambda _: file)
    case = Case.parse(f"bf16-h2-sq5-sk7-d16-mask_captured-mtype_same-rec{digest(tensors)}")
    assert_same_calls(fp32, case, monkeypatch)


def test_a_far_buffer_is_made_where_the_kernel_runs(monkeypatch):
    runner, seen = Local(fp32), []
    runner.device = "meta"
    text = script(runner, Case.parse("bf16-h2-sq3-sk5-d8-far_k_heads")).text
    names = namespace(text, lambda q, k, v, **_: seen.append(k), monkeypatch)
    names["BARE"] = True
    names["main"]()
    assert (seen[0].device.type, seen[0].stride(1) > 2**32) == ("meta", True)
    assert f"strides {seen[0].stride()}" in text


def unsteady_dq(good, q, k, v, **options):
    """Row 0 of dQ is all but 0, which is right if it sees one key, and is not the same twice running."""
    tiny = next(_TICKS) % 2 * 1e-38
    return good(with_gradient(q, lambda dq: dq.index_fill(2, torch.tensor(0), tiny)), k, v, **options)


_TICKS = itertools.count()


@pytest.mark.parametrize(
    ("function", "words", "said"),
    [
        (dk_halved, "len_holes-packed-bwd", "elements of dK beyond rounding"),
        (dk_halved, "bwd_qv", None),
        (nan_dropped, "nan_v", "is lost"),
        (values_cut, "bad_more_values", "were not refused"),
        (spare_times_zero, "len_ragged-spare_nan_v", "NaN or infinity"),
        (faulty(unsteady_dq), "causal-topleft-bwd", "dQ changed between"),
        (faulty(unsteady_dq, nondeterministic="dq"), "causal-topleft-bwd", None),
        (faulty(unsteady_dq, nondeterministic="dq"), "bwd", "elements of dQ"),
    ],
)
def test_its_verdict_is_the_sweeps(function, words, said, monkeypatch):
    case = Case.parse(f"bf16-{B}-{words}")
    result, text = check(function, case), failure(script(Local(function), case).text, function, monkeypatch)
    assert (result.status, text is None) == ("fail" if said else "pass", not said)
    if said:
        assert said in text
        assert text.removeprefix("FAIL: ").partition(" it gave")[0].splitlines()[0] in result.diagnosis


@pytest.mark.parametrize(
    ("case", "declared"),
    [
        *((case, {}) for case in FEATURES),
        *((shape, {"numerics": name}) for name, shape in zip(NUMERICS, itertools.cycle(SHAPES))),
        *((shape, {"normalized": False}) for shape in SHAPES),
    ],
)
def test_its_reference_and_bounds_are_the_oracles(case, declared, monkeypatch):
    case = Case.parse(case)
    function = implementation(dtypes=[case.dtype], backward=bool(case.backward), **declared)(fp32)
    names, its = (
        namespace(script(Local(function), case).text, function, monkeypatch),
        Implementation(function),
    )
    settings = its.declared.numerics, its.declared.normalized, 128
    ours = names["ExactOracle"](names["generate"](case, CPU), *settings)
    right = ExactOracle(generate(case, CPU), *settings)
    torch.testing.assert_close(vars(ours.reference), vars(right.reference), rtol=0, atol=0)
    if case.backward:
        torch.testing.assert_close(ours.gradients, right.gradients, rtol=0, atol=0)


def test_it_holds_only_the_parts_that_its_case_uses():
    parts = {
        "bwd": "def compute_gradients",
        "nan_q": "def nan_spread",
        "bad_more_keys": "def unrefused",
        "packed": "def storage_packed",
        "page4": "def storage_paged",
        "mask_random": "def extras_mask_values",
        "topk4": "def extras_topk_indices",
        "len_holes": "def holes",
        "batchinv": "def invariances",
        "cliff": "def cliff",
    }
    for word in parts:
        text = script(Local(fp32), Case.parse(f"bf16-sq3-sk5-d8-{word}")).text
        assert [each for each, part in parts.items() if part in text] == [word]


def test_every_script_is_whole_and_needs_only_torch(tmp_path):
    for number, case in enumerate([*FEATURES, *SHAPES, "bf16-sq2-sk2-d8-far_q_rows"]):
        runner = Local(fp32)
        runner.device = "cuda"
        text = script(runner, Case.parse(case)).write(tmp_path / str(number), overwrite=False).read_text()
        assert imported(text) - sys.stdlib_module_names == {"torch"}
    lint(tmp_path)


def imported(text):
    nodes = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Import | ast.ImportFrom)]
    return {ast.unparse(node).split()[1].partition(".")[0] for node in nodes}


def lint(path):
    """A variable may be left over from a branch that is gone, or hide the import of another module."""
    rules = ["--select=F", "--ignore=F841,F402"]
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", *rules, path]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("a()\n# Why.\nif self._case.mask:\n    b()", "a()"),
        ("if case.mask:\n    a()\nelif x:\n    b()\nelse:\n    c()", "if x:\n    b()\nelse:\n    c()"),
        ("if x:\n    a()\nelif case.mask:\n    b()\nelse:\n    c()", "if x:\n    a()\nelse:\n    c()"),
        ("if x:\n    a()\nelif case.mask:\n    b()", "if x:\n    a()"),
        ("if not case.mask or x():\n    return 1\nb()", "return 1"),
        ("if (m := case.mask) is not None:\n    a(m)\nb(1 if m else 2)", "b(2)"),
        ("if x and fused.takes(y):\n    return fused.run(y)\nb()", "b()"),
        ("for x in y:\n    if case.mask:\n        a()", "for x in y:\n    pass"),
        ("m = case.mask\nn = a()\nn = n if m is None else m\nb(n)", "n = a()\nb(n)"),
        ("a((b + c if not case.mask else d) * 2, e if case.mask else (b + c))", "a((b + c) * 2, b + c)"),
        ("if a() and case.mask:\n    b()", ...),
        ("if m := case.mask:\n    a()\nb(m)", ...),
    ],
)
def test_a_branch_goes_only_if_it_cannot_be_taken(before, after):
    def function(body):
        return f"def f():\n{textwrap.indent(body, '    ')}\n".encode()

    after = before if after is ... else after
    assert pruned(function(before), {"case.mask": None, "fused.*": None}).source == function(after)


def test_a_rare_failure_gets_more_calls():
    case, runner = Case.parse("bf16-sq1-sk1-d8"), Local(VARIANTS["plain"])
    assert "calls=2)" in script(runner, case, rate=Rate(10, 10)).text
    assert "calls=122)" in script(runner, case, rate=Rate(4, 40)).text


def test_bare_tensors_end_where_their_buffers_do(monkeypatch):
    case, seen = Case.parse("bf16-h2-sq3-sk5-d8"), []
    names = namespace(
        script(Local(VARIANTS["plain"]), case).text, lambda *qkv, **_: seen.extend(qkv), monkeypatch
    )
    names["BARE"] = True
    names["main"]()
    assert [x.untyped_storage().nbytes() for x in seen[:3]] == [x.nbytes for x in seen[:3]]


@pytest.mark.parametrize("name", [*BUILT_IN, "fmha+smem_p+unpacked", "dsv4+direct"])
def test_every_built_in_adapter_inlines_with_no_name_lost_or_taken_twice(name, tmp_path, monkeypatch):
    made = script(Local(VARIANTS["plain"], name), Case.parse("bf16-sq1-sk1-d64"))
    lint(made.write(tmp_path, overwrite=False))
    assert not imported(made.text) & {"difftest", ""}
    assert (tmp_path / "repro_fmha/__init__.py").exists() == name.startswith("fmha")
    expression = made.text.partition("    kernel = ")[2].partition("\n")[0]
    assert callable(eval(expression, namespace(made.text, None, monkeypatch)))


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
