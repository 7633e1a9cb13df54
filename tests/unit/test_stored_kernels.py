"""A library's kernels on disk: traced once, and never taken for another's."""

import importlib.util
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from difftest import cache
from difftest.errors import UsageError
from difftest.toolchain.modes import COMPILED
from difftest.toolchain.session import Session
from difftest.toolchain.stored import StoredKernels
from difftest.toolchain.target import Target

cute = pytest.importorskip("cutlass.cute")
SOURCE = """
from cutlass import Float32, cute

traces = []

@cute.kernel
def fill(out: cute.Tensor, value: Float32):
    out[0] = value + 1

@cute.jit
def launch(out: cute.Tensor, value: Float32):
    traces.append(1)
    fill(out, value).launch(grid=(1, 1, 1), block=(1, 1, 1))
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    monkeypatch.setenv("DIFFTEST_CACHE", str(tmp_path / "cache"))
    (path := tmp_path / "library.py").write_text(SOURCE)
    spec = importlib.util.spec_from_file_location("library", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def traces(library, key="key", size=4, kernels=None, arch="sm_90a", sms=132, **options):
    """How often one compile traces it."""
    kernels, before = kernels or StoredKernels([Path(library.__file__).parent]), len(library.traces)
    with Session(COMPILED, arch, lowered_for=None).active(), Target((9, 0), sms).as_current_device():
        kernels.compile(key, library.launch, cute.runtime.from_dlpack(torch.zeros(size)), 1.0, **options)
    return len(library.traces) - before


def test_only_a_kernel_that_may_differ_is_traced_again(library, monkeypatch):
    assert [traces(library), traces(library)] == [1, 0]
    for change in (
        {"key": "other"},
        {"size": 5},
        {"arch": "sm_100a"},
        {"sms": 114},
        {"options": "--opt-level=1"},
    ):
        assert traces(library, **change) == 1, change
    Path(library.__file__).with_name("helper.py").write_text("TILE = 64")
    assert traces(library) == 1
    monkeypatch.setenv("CUTE_DSL_ANYTHING", "1")
    assert traces(library) == 1


def test_a_renamed_file_or_a_variable_that_the_library_names_gives_another_kernel(library, monkeypatch):
    (helper := Path(library.__file__).with_name("tuning.py")).write_text(
        'stages, worker = map(os.getenv, ("KV_STAGES", "PYTEST_XDIST_WORKER"))'
    )
    assert traces(library) == 1
    helper.rename(helper.with_name("tuning_old.py"))
    assert traces(library) == 1
    for name, traced in (("KV_STAGES", 1), ("PYTEST_XDIST_WORKER", 0), ("NOT_NAMED", 0)):
        monkeypatch.setenv(name, "other")
        assert traces(library) == traced, name


def test_an_edit_to_the_dsl_or_to_an_included_file_gives_another_kernel(
    library, monkeypatch, tmp_path_factory
):
    dsl, other = tmp_path_factory.mktemp("dsl"), tmp_path_factory.mktemp("other") / "utils.py"
    monkeypatch.setattr("difftest.toolchain.stored.folders_of", {"cutlass": [dsl]}.get)
    for pipeline, utils, traced in ("a", "a", 1), ("a", "a", 0), ("b", "a", 1), ("b", "b", 1):
        (dsl / "pipeline.py").write_text(pipeline)
        other.write_text(utils)
        (kernels := StoredKernels([Path(library.__file__).parent])).include([other])
        assert traces(library, kernels=kernels) == traced


def test_a_kernel_whose_source_was_edited_after_its_import_is_not_stored(library):
    kernels = StoredKernels([Path(library.__file__).parent])
    Path(library.__file__).write_text(SOURCE + "# edited")
    for _ in range(2):
        with pytest.raises(UsageError, match="changed during the run"):
            traces(library, kernels=kernels)


@pytest.mark.parametrize("options", [{}, {"options": "--enable-tvm-ffi"}])
def test_a_stored_function_loads_with_its_signature(library, monkeypatch, options):
    from difftest.toolchain.cute import export, whole

    entries = []
    monkeypatch.setattr(whole, "load", lambda session, entry: entries.append(entry) or print)
    traces(library, **options)
    execution_args, ffi = pickle.loads(entries[0]["signature"])
    assert list(execution_args.signature.parameters) == ["out", "value"]
    assert all(map(callable, export.load(entries[0]["object"], execution_args, ffi)))


def test_a_process_that_only_loads_a_kernel_gets_the_dsls_launch_errors(library, monkeypatch):
    from difftest.toolchain.cute import whole

    entries = []
    monkeypatch.setattr(whole, "load", lambda session, entry: entries.append(entry) or print)
    traces(library, options="--enable-tvm-ffi")
    script = """
import pickle, sys, tvm_ffi.testing
from difftest.toolchain.cute import export
entry = pickle.load(sys.stdin.buffer)
export.load(entry["object"], *pickle.loads(entry["signature"]))
tvm_ffi.get_global_func("testing.test_raise_error")("CUDADialectError", "CUDA Error Code: 1")
"""
    done = subprocess.run([sys.executable, "-c", script], input=pickle.dumps(entries[0]), capture_output=True)
    assert b"cudaErrorInvalidValue" in done.stderr


def test_a_builder_passes_over_what_another_process_builds(library, monkeypatch):
    from filelock import FileLock

    monkeypatch.setattr(cache, "builder", "ahead")
    with FileLock(cache.folder() / "name.lock"), pytest.raises(cache.BeingBuilt):
        cache.fetch("name", dict, waits=False)
