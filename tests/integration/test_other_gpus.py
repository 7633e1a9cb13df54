"""Paths that depend on the compute capability, which is faked here. Kernels are traced, and none runs."""

import functools
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, patch

import pytest
import torch
from cutlass import cute
from cutlass.base_dsl import env_manager
from cutlass.base_dsl.compiler import Compiler
from cutlass.cutlass_dsl import CuTeDSL
from difftest.impls import flash_attention_4
from flash_attn.cute import cache_utils, interface
from support import ROOT, silent_monitor

from difftest import Case, Unavailable, cache, implementation
from difftest.adapter import facts
from difftest.adapter.call import Call
from difftest.adapter.function import Implementation
from difftest.adapter.registry import resolve
from difftest.cli import main
from difftest.emulation.hazards import Hazard
from difftest.errors import UsageError
from difftest.inputs.generate import outline
from difftest.runner import build_ahead
from difftest.runner.server import Server
from difftest.runner.sharing import WorkerSlot
from difftest.toolchain import session
from difftest.toolchain.absent_gpu import absent_gpu
from difftest.toolchain.cute.hooks import Kernel
from difftest.toolchain.stored import StoredKernels


def forget_fa4():
    """As in a new process."""
    interface._get_device_arch.cache_clear()
    interface.cute = cute
    for function in vars(interface).values():
        if hasattr(function, "compile_cache"):
            function.compile_cache = cache_utils.JITCache()


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(cache, "builder", cache.builder)
    with patch.dict(os.environ):
        yield
    forget_fa4()


def fake_gpu(monkeypatch, capability, sms=148):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: capability)
    monkeypatch.setattr(env_manager, "get_compute_capability_major_minor", lambda: capability)
    monkeypatch.setattr(CuTeDSL._get_dsl().envar, "_arch", None)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda *_: SimpleNamespace(multi_processor_count=sms)
    )
    monkeypatch.setattr(interface, "get_num_sms_for_selection", lambda *_: sms)


def probed(function, device="cuda"):
    impl = Implementation(function)
    impl.probe(device)
    return impl


def call(impl, case_id, device="cuda:0"):
    case = Case.parse(case_id)
    with absent_gpu(148):
        Call(impl, case, outline(case, device))()
    return facts.current.backend


@pytest.fixture
def no_compiler(monkeypatch):
    """FlashAttention checks its arguments and chooses its kernels, and stops there."""
    monkeypatch.setattr(StoredKernels, "compile", lambda self, key, kernel, *_, **__: kernel)
    monkeypatch.setattr(interface, "_validate_tensor", lambda *_: None)  # It wants CUDA, and autograd can't.


MLA = "h64-hkv1-sq4-sk640-d512-kisv"
EDGES = [
    *(f"bf16-{MLA}{more}" for more in ("", "-split4", "-win9_0", "-page16", "-bwd", "-topk100")),
    *(f"bf16-{MLA}-topk128{more}" for more in ("", "-bwd")),
    *(f"bf16-{heads}-sq4-sk640-d512-kisv" for heads in ("h256-hkv1", "h6-hkv2", "h96-hkv1")),
    *(f"bf16-sq4-sk640-d{more}" for more in ("160", "64-split2", "64-bwd", "64-sinks-bwd")),
    "bf16-h8-hkv2-sq4-sk640-d512-kisv-topk128",
    f"fp8-{MLA}",
    "fp8-h128-hkv1-sq4-sk640-d512-kisv-topk128",
]


@pytest.mark.usefixtures("no_compiler")
@pytest.mark.parametrize("capability", [(8, 0), (9, 0), (10, 0), (11, 0), (12, 0)], ids=str)
def test_fa4_declines_just_what_flash_attention_refuses(monkeypatch, capability):
    fake_gpu(monkeypatch, capability)
    impl, accepted = probed(flash_attention_4.fa4), []
    for case_id in EDGES:
        with suppress(AssertionError, ValueError):
            call(impl, case_id, "cpu")
            accepted.append(case_id)
    assert accepted
    assert [case_id for case_id in EDGES if not impl.declines(Case.parse(case_id))] == accepted


@pytest.mark.usefixtures("no_compiler")
def test_the_backend_names_fa4s_kernels_whether_new_or_cached(monkeypatch):
    fake_gpu(monkeypatch, (10, 0))
    impl = probed(flash_attention_4.fa4)
    expected = {
        f"bf16-{MLA}": "MLAForwardSm100 (2-CTA)",
        "bf16-sq128-sk640-d64-split2": "ForwardSm100 (split KV) + ForwardCombine",
        "bf16-sq128-sk640-d128-bwd": "ForwardSm100 + BackwardSm100 (2-CTA)",
    }
    for case_id in [*expected, *expected]:
        kernels = call(impl, case_id, "cpu").partition(", by ")[0]
        assert kernels.replace("FlashAttention", "") == expected[case_id]


class Traced(BaseException):
    """Ends a compile once its key is known. The DSL would wrap an Exception."""


@pytest.mark.parametrize(("name", "capability"), [("fa4-sm100", "10.3"), ("fmha", "10.3")])
def test_a_kernel_built_ahead_has_the_key_that_the_gpu_asks_for(monkeypatch, name, capability):
    case_id, keys, (spec,) = "bf16-h4-sq512-sk512-d128", [], resolve([name])

    def fetch(key, build, **_):
        keys.append(key)
        raise Traced

    monkeypatch.setattr(cache, "fetch", fetch)
    source = {"spec": vars(spec), "files": ["absent"], "expected": ""}
    subject = SimpleNamespace(buildable=True)
    run = SimpleNamespace(environment={"compute capability": capability})
    with patch("difftest.runner.builders.Workers") as workers:
        build_ahead.build_ahead(
            1, SimpleNamespace(subjects=[subject], run=run, limits=None), [], 1, 148, None
        ).close()
    with patch.dict(os.environ, workers.call_args.args[1]):
        with pytest.raises(Traced):
            Server(silent_monitor()).build([case_id], name, **source)
        assert "FA_DISABLE_2CTA" not in os.environ

    forget_fa4()
    fake_gpu(monkeypatch, tuple(map(int, capability.split("."))))
    impl = Server(silent_monitor())._impl(name, torch.device("cuda"), delay_seed=0, **source)
    with pytest.raises(Traced):
        call(impl, case_id)
    assert impl.mode == "native"
    assert keys == [keys[0]] * 2


def test_a_default_sweep_on_a_b200_runs_fa4s_kernels_once_and_builds_them_ahead(monkeypatch):
    fake_gpu(monkeypatch, (10, 0))
    specs = [spec for spec in resolve([]) if spec.name.startswith("fa4")] + resolve(["fa4-sm100"])
    alone = [vars(spec) | {"process": spec.target} for spec in specs]
    replies = [Server(silent_monitor()).inspect(spec, "cuda", compile_only=False) for spec in alone]
    assert [bool(reply["info"].get("unavailable")) for reply in replies] == [False, True, False]
    assert replies[0]["buildable"]


def declared(arch):
    return implementation(arch=arch)(lambda q, k, v: q)


@pytest.mark.parametrize(
    ("local", "arch", "expected"),
    [
        ((10, 3), "sm_100a", ("sm_103a", 160)),
        ((10, 3), "sm_90a", ("sm_90a", 132)),
        ((8, 0), "sm_100a", ("sm_100a", 132)),
    ],
)
def test_compile_only_builds_for_the_local_gpu_if_that_can_run_it(monkeypatch, local, arch, expected):
    fake_gpu(monkeypatch, local)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(multi_processor_count=160)
    )
    impl = probed(declared(arch), "cpu")
    assert (impl.arch, impl.target.sms) == expected


def test_without_hooks_a_native_kernel_runs_on_an_untouched_dsl(monkeypatch):
    fake_gpu(monkeypatch, (10, 0))
    compile_before = Compiler.compile
    for module in ("hooks", "build", "export"):
        monkeypatch.setitem(sys.modules, f"difftest.toolchain.cute.{module}", None)
    with pytest.raises(Unavailable, match="DIFFTEST_DSL_HOOKS=0"):
        probed(declared("sm_100a"))
    os.environ.update(DIFFTEST_DSL_HOOKS="0", DIFFTEST_BUILDERS="2")
    with probed(declared("sm_100a")).running():
        assert Compiler.compile is compile_before
    assert build_ahead.builder_count(WorkerSlot(), on_gpu=True) == 0


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_without_hooks_nothing_is_emulated_or_only_built(monkeypatch, device):
    fake_gpu(monkeypatch, (9, 0))
    os.environ["DIFFTEST_DSL_HOOKS"] = "0"
    with pytest.raises(Unavailable, match="unset DIFFTEST_DSL_HOOKS"):
        probed(declared("sm_100a"), device)


@pytest.mark.parametrize("variable", ["DIFFTEST_DSL_HOOKS", "DIFFTEST_COMPILE_FOR"])
def test_a_bad_value_is_a_usage_error(capsys, variable):
    os.environ[variable] = "b200"
    with pytest.raises(UsageError, match=variable):
        build_ahead.builder_count(WorkerSlot(), on_gpu=False)
    assert main(["impls", "--impl=fp32"]) == 4
    assert variable in capsys.readouterr().err


def test_a_replay_of_an_emulated_kernel_is_counted_seeded_and_checked(monkeypatch):
    """The host's side alone, over a mock of the GPU. test_emulation_graphs.py has the real one."""
    fake_gpu(monkeypatch, (9, 0))
    machine, capturing = Mock(finish=Mock(return_value=[])), Mock(return_value=False)
    graph = type("Graph", (), dict.fromkeys(("capture_begin", "capture_end", "replay"), lambda _: None))()
    monkeypatch.setattr(session, "_device_state", functools.cache(lambda: machine))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", type(graph))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", capturing)
    impl = Implementation(declared("sm_100a"))
    impl.probe("cuda", delay_seed=7)

    def capture():
        graph.capture_begin()
        capturing.return_value = True
        Kernel(None, (Mock(), Mock()))()
        capturing.return_value = False
        graph.capture_end()

    with pytest.raises(RuntimeError, match="called no CuTe DSL"), impl.running():
        capture()
    with impl.running():
        graph.replay()
    machine.set_seed.assert_called_with(7)
    # The first of each is left from before the call. The second call's graph is not torch's.
    for replay in (lambda: graph.replay(), lambda: None):
        stale, own = (Hazard("LEAK", "", "", source, is_error=True) for source in "ab")
        machine.finish.side_effect = [[stale], [own], []]
        with impl.running(expects_a_kernel=False):
            replay()
        assert impl.take_hazards() == [own]


def make(project, *words, **variables):
    """With stubs for nvidia-smi, for the check of the GPU, and for pytest, which exits with 5."""
    stubs = {
        "nvidia-smi": "echo GPU 0",
        "python": f'case "$2" in *torch*) ;; diff*) shift; echo "$@";; *) exec {sys.executable} "$@";; esac',
        "pytest": 'shift; echo "$@"; exit 5',
    }
    for name, text in stubs.items():
        Path(name).write_text(f"#!/bin/sh\n{text}\n")
        Path(name).chmod(0o755)
    environment = {"PATH": f"{project}:{os.environ['PATH']}", **variables}
    command = ["make", "-f", ROOT / "Makefile", f"BIN={project}", *words]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def test_make_b200_names_what_is_there_and_says_what_is_not(project):
    done = make(project, "-o", ".venv/installed", "b200")
    assert done.returncode != 0
    assert "--impl fmha+split --impl fa4\nLeft out cutlass: set CUTLASS_PATH" in done.stdout
    assert "Left out dsv4" in done.stdout
    assert "Left out flashmla" in done.stdout
    Path("dsv4").mkdir()
    Path("flash_mla").mkdir()
    done = make(project, "-o", ".venv/installed", "b200", CUTLASS_PATH="cutlass")
    checked, timed = done.stdout.splitlines()[-2:]
    assert checked.endswith("--impl fmha --impl fa4 --impl cutlass --impl dsv4")
    assert timed == "difftest bench perf benchmarks/fmha_v4.toml --impl fmha+split --impl fa4 --impl flashmla"


def test_beside_a_gpu_make_installs_what_has_run_on_one(project):
    done = make(project, "--dry-run", "-C", ROOT, "--always-make", "sweep")
    assert "--constraint constraints.txt 'torch==2.11.0'" in done.stdout
    assert "nvidia-cutlass-dsl==4.8.1" in (ROOT / "constraints.txt").read_text().split()
