"""repro.py: it fails while the fault is there, passes once it is gone, and stays short."""

import functools
import itertools
import json
import runpy
import shutil
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import faults
import pytest
import torch
from difftest.impls.eager import fp32
from faults import FAULTS
from safetensors import safe_open
from safetensors.torch import load_file
from support import check, python
from test_shrink_features import dk_halved, faulty, nan_dropped, spare_times_zero, values_cut
from tiled import kernel

from difftest import Case, implementation
from difftest.adapter.call import Call
from difftest.adapter.function import Implementation
from difftest.adapter.registry import BUILT_IN, resolve
from difftest.check.saved_tensors import save_tensors
from difftest.inputs.generate import generate
from difftest.oracle.exact import ExactOracle
from difftest.results.records import ImplInfo, Result
from difftest.runner.discovery import Subject
from difftest.runner.process import Limits
from difftest.runner.recipe import recipe
from difftest.triage.shrink import rerun
from difftest.triage.shrink.runner import Step, StepRunner
from difftest.triage.shrink.script import render
from difftest.triage.shrink.search import Failure, Rate

B = "b4-h4-hkv2-sq9-sk40-d16"
TINY = "bf16-sq1-sk1-d8"
pytestmark = pytest.mark.usefixtures("project")


class Local:
    """A runner with no workers."""

    device, delay_seed, strict_hazards, limits, longest_run = "cpu", 0, False, Limits(), 0

    def __init__(self, function, argument="mine:attention"):
        self.function, self.environment = function, {}
        self.subject = Subject(resolve([argument])[0], ImplInfo("kernel", argument, True), [])
        self.subjects = {"kernel": self.subject}

    def recipe(self, name, case, folder):
        return json.loads(json.dumps(recipe(Implementation(self.function), case, "cpu", folder)))


def write(runner, *ids, result=None, rate=None, **options):
    """Writes the script of the last case into small/."""
    steps = tuple(Step("kernel", Case.parse(each)) for each in ids)
    failure = Failure(steps, result or Result(ids[-1], "kernel", "fail"))
    script = render(runner, failure, rate or Rate(), [TINY] * 20, **options)
    text = script.write(Path("small"), overwrite=True).read_text()
    assert len(text.splitlines()) <= 80
    return SimpleNamespace(text=text, standalone=script.standalone)


def run(function, *flags, folder="small"):
    """Returns what the script exits with, when `mine.attention` is this function."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["repro.py", *flags])
        patch.setattr(sys, "path", sys.path[:])
        patch.setattr("faulthandler.enable", lambda: None)
        patch.setitem(sys.modules, "mine", SimpleNamespace(attention=function))
        try:
            runpy.run_path(f"{folder}/repro.py", run_name="__main__")
        except SystemExit as stop:
            return stop.code
        finally:
            sys.modules.pop("repro_calls", None)
    return 0


def why_not_failing(function, expected, capfd):
    capfd.readouterr()
    ending = int(bool(run(function))), capfd.readouterr().out
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rerun, "_run", lambda *_: ending)
        return rerun.why_not_failing([], Path(), 1, 1, expected)


def planted(name, standalone=True):
    *options, _ = name.split("__")
    return pytest.param(getattr(faults, name), kernel(*options), FAULTS[name][0], standalone, id=name)


@pytest.mark.parametrize(
    ("wrong", "right", "case", "standalone"),
    [
        planted("o_not_rescaled"),
        planted("lse__lse_rounded"),
        planted("output_truncated"),
        planted("empty_rows_nan"),
        planted("causal_shift_clamped"),
        planted("output_in_fp32"),
        planted("k_assumed_dense"),
        planted("scale_cached_by_shape"),
        planted("q_modified", standalone=False),
        planted("last_partial_q_tile_unwritten", standalone=False),
        (dk_halved, fp32, f"bf16-{B}-len_holes-packed-sinks-bwd", True),
        (spare_times_zero, fp32, f"bf16-{B}-len_ragged-page8-spare_nan_v", True),
        (faulty(lambda good, *qkv, **options: good(*qkv, **options)[0][0]), fp32, f"bf16-{B}", True),
        (nan_dropped, fp32, f"bf16-{B}-nan_v", False),
        (values_cut, fp32, f"bf16-{B}-bad_more_values", False),
    ],
)
def test_it_fails_as_the_sweep_did_and_passes_without_the_fault(wrong, right, case, standalone, capfd):
    result = check(wrong, case)
    assert write(Local(wrong), case, result=result).standalone == standalone
    assert why_not_failing(wrong, result, capfd) is None
    assert run(wrong)
    assert run(right) == 0


def recording(calls, **declared):
    """`fp32` as these declarations describe it. It notes the bits and the geometry of its arguments."""

    def form(x):
        if not isinstance(x, torch.Tensor):
            return x
        bits = x.detach().flatten().clone().view(torch.uint8).tolist()
        return x.dtype, x.shape, x.stride(), x.storage_offset(), x.requires_grad, bits

    @functools.wraps(fp32, updated=())
    def attention(*qkv, **options):
        calls.append([qkv[1] is qkv[2], *map(form, qkv), {name: form(x) for name, x in options.items()}])
        if not declared:
            return fp32(*qkv, **options)
        out, lse = fp32(*(x.transpose(-2, -3) for x in qkv), **options)
        return out.transpose(-2, -3), lse / torch.tensor(2.0).log()

    return implementation(dtypes=("bf16", "fp16", "fp32", "fp8"), backward=True, **declared)(attention)


BSHD = {"layout": "bshd", "lse_base": 2}


@pytest.mark.parametrize(
    ("case", "declared"),
    [
        (f"bf16-{B}-len_holes-packed-causal-sinks-bwd", BSHD),
        (f"fp16-{B}-len_decodes-packed-page8-win9_0-spare_nan_v-mixed", {}),
        (f"bf16-{B}-len_edges-spare_zeros-topk12-padded", BSHD),
        (f"fp8-{B}-page16-kisv-offset", {}),
        (f"fp8-{B}-len_mostly_empty-packed-stride0", {}),
        (f"fp32-{B}-kisv-cap5-bwd_kv", {}),
        (f"bf16-{B}-mask_blocks-mlayout_transposed-bwd_q", {}),
        (f"fp16-{B}-mask_bias-mtype_fp32-mlayout_per_key", {}),
    ],
)
def test_the_kernel_gets_the_same_bits_and_strides_as_in_a_worker(case, declared):
    calls = []
    function = recording(calls, **declared)
    assert check(function, case).status == "pass"
    assert write(Local(function), case).standalone
    assert run(function) == 0
    same = calls[0] == calls[-1]
    assert same


def test_the_file_holds_the_output_and_the_strides():
    case = Case.parse("bf16-h2-sq3-sk5-d8-stride0")
    problem = generate(case, torch.device("cpu"))
    call = Call(Implementation(fp32), case, problem)
    save_tensors(Path("saved"), call, outputs := call(), ExactOracle(problem, frozenset(), True, 128))
    saved = load_file("saved")
    assert saved.keys() >= {"q", "k", "v", "out", "reference", "bound", "lse", "lse_reference", "lse_bound"}
    assert torch.equal(saved["out"], outputs["out"])
    assert torch.equal(saved["k"], problem.k)
    assert json.loads(safe_open("saved", "pt").metadata()["inputs"])["k"]["strides"] == [40, 0, 8, 1]


@pytest.mark.parametrize("earlier", [1, 2, 5, 200])
def test_it_makes_any_number_of_earlier_calls_and_stays_short(earlier):
    keys = []

    def attention(q, k, v):
        keys.append(k.shape[2])
        return v[:, :, :1].clone()

    ids = [f"bf16-sq1-sk{n + 2}-d8" for n in range(earlier)]
    result = Result(TINY, "kernel", "fail", "line\n" * 100)
    write(Local(attention), *ids, TINY, result=result, rate=Rate(9, 10))
    assert run(attention, "--bare") == 0
    assert list(dict.fromkeys(keys)) == [*range(2, earlier + 2), 1]


@pytest.mark.parametrize("words", ["h2-sq3-sk5-d8-far_k_heads", "b64-h64-sq4096-sk4096-d128"])
def test_gigabytes_of_inputs_are_not_stored(words):
    assert "difftest.check_case" in write(Local(lambda q, k, v: v), f"bf16-{words}").text
    assert [path.name for path in Path("small").iterdir()] == ["repro.py"]


@pytest.mark.parametrize("standalone", [True, False])
def test_a_rare_failure_gets_more_calls(standalone):
    calls = itertools.count()
    rare = faulty(lambda good, q, k, v, **options: good(q, k, v + (next(calls) == 30), **options))
    write(Local(rare), TINY, rate=Rate(4, 40), standalone=standalone)
    assert run(rare)


@pytest.mark.parametrize("standalone", [True, False])
def test_bare_tensors_end_where_their_buffers_do_and_nothing_is_checked(standalone):
    seen = []

    def attention(q, k, v):
        seen.extend([q, k, v])

    write(Local(attention), "bf16-h2-sq3-sk5-d8", standalone=standalone)
    assert run(attention, "--bare") == 0
    assert [x.untyped_storage().nbytes() for x in seen[:3]] == [96, 160, 160]


@pytest.mark.parametrize("standalone", [True, False])
def test_a_kernel_that_exits_or_declines_does_not_pass(standalone):
    def declines(q, k, v):
        raise NotImplementedError

    write(Local(declines), TINY, standalone=standalone)
    assert run(declines)
    assert run(lambda q, k, v: sys.exit(0))


@pytest.mark.parametrize("name", [*BUILT_IN, "fmha+smem_p+unpacked", "dsv4+direct"])
def test_a_built_in_adapter_is_imported_from_difftest(name):
    lines = write(Local(fp32, name), TINY).text.partition("\nfrom difftest.impls.")[2].partition("\n\n")[0]
    exec(f"from difftest.impls.{lines}", names := {})
    assert callable(names["kernel"])


@pytest.mark.parametrize("name", ["moved.py", "a-b.c.py", "json.py"])
def test_a_moved_folder_takes_the_kernel_from_beside_the_script(name):
    Path("old").mkdir()
    Path("old", name).write_text("globals()['a \"b'] = lambda q, k, v: v + 1")
    write(Local(lambda q, k, v: v, f'old/{name}:a "b'), TINY)
    shutil.move(Path("old", name), shutil.move("small", "new"))
    assert run(None, folder="new").startswith("FAIL: 8 wrong in out")


def test_an_emulated_kernels_script_says_where_to_run_it():
    runner = Local(implementation(cute_arch="sm_100a")(kernel()), "fmha")
    runner.delay_seed = 7
    assert "Blackwell GPU, or `difftest exec --delay-seed 7 repro.py`" in write(runner, TINY).text


@pytest.mark.parametrize("standalone", [True, False])
def test_a_gpu_kernels_script_is_valid_python(standalone):
    runner = Local(implementation(cute_arch="sm_90a", backward=True, probe=str)(fp32))
    runner.device, crash = "cuda", Result(TINY, "kernel", "crash")
    text = write(runner, f"{TINY}-bwd", result=crash, standalone=standalone).text
    compile(text, "repro.py", "exec")
    assert ('"cuda"' in text, "context_lost" in text) == (True, standalone)


def test_a_wrong_number_needs_no_difftest():
    source = "attention = lambda q, k, v: ((q.float() @ k.float().mT / {}).softmax(-1) @ v.float()).to(q)"
    Path("mine.py").write_text(source.format("2.00"))
    with closing(StepRunner(resolve(["kernel=mine.py:attention"])[0], "cpu", Limits(), 0, False)) as runner:
        assert f"torch {torch.__version__}" in write(runner, "bf16-h2-sq9-sk30-d16-padded").text
    code = "import runpy, sys; sys.modules['difftest'] = None; runpy.run_path('small/repro.py')"
    assert python("-c", code).stderr.startswith("FAIL: ")
    Path("mine.py").write_text(source.format("4"))
    assert python("-c", code).returncode == 0
