"""Building CuTe DSL kernels with no GPU, and the disk cache."""

import contextlib
import os
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from cutlass import cute
from gemm import Form, Gemm, operands, views
from support import LUCKY, difftest, results, statuses

from difftest import Unavailable, cache, implementation
from difftest.adapter.function import Implementation
from difftest.toolchain.absent_gpu import absent_gpu
from difftest.toolchain.cute.hooks import Kernel
from difftest.toolchain.modes import choose_mode

KERNEL = """
import difftest
from cutlass import cute
from helper import value

@cute.kernel
def fill(out: cute.Tensor):
    out[0] = out.element_type(value())

@cute.jit
def launch(out: cute.Tensor):
    fill(out).launch(grid=(1, 1, 1), block=(1, 1, 1))

@difftest.implementation(cute_arch="sm_100a")
def mine(q, k, v):
    out = q[..., :].contiguous().clone()
    launch(cute.runtime.from_dlpack(out))
    return out

@difftest.implementation(cute_arch="sm_100a")
def falls_back(q, k, v):
    return q
"""


@pytest.fixture(autouse=True)
def own_cache(project, monkeypatch):
    monkeypatch.setenv("DIFFTEST_CACHE", str(project / "cache"))


def entries():
    return {path.name: path.stat().st_mtime_ns for path in Path("cache").glob("*.zip")}


def stored(name):
    return [
        archive.read(name)
        for archive in map(zipfile.ZipFile, Path("cache").glob("*.zip"))
        if name in archive.namelist()
    ]


def build_mine(*words, helper="def value(): return 1.0"):
    Path("k.py").write_text(KERNEL)
    Path("helper.py").write_text(helper)
    return difftest("run", "--case", LUCKY, "--impl", "k.py:mine", "--out", "out", "--overwrite", *words)


def test_fa4_compiles_for_sm_100a_and_lowers_and_assembles():
    case = "bf16-h2-sq130-sk391-d64"
    done = difftest("run", "--case", case, "--impl", "fa4-sm100", "--compile-only", "--out", "out")
    assert (done.returncode, statuses()) == (0, {(case, "fa4-sm100"): "compiled"}), done.stdout
    assert "no number was checked" in done.stdout
    ((ptx,), (cubin,)) = stored("ptx"), stored("cubin")
    assert b".target sm_100a" in ptx
    assert b"tcgen05.mma" in ptx
    assert cubin.startswith(b"\x7fELF")


def test_the_cache_hits_until_an_imported_helper_is_edited():
    assert build_mine("--compile-only").returncode == 0
    first = entries()
    assert len(first) == 3  # the PTX, the emulation's runtime, and the cubin
    Path("elsewhere").mkdir()
    with contextlib.chdir("elsewhere"):
        assert build_mine("--compile-only").returncode == 0
    assert entries() == first
    assert build_mine("--compile-only", helper="def value(): return 2.0").returncode == 0
    assert len(entries()) == 5
    assert len(set(stored("cubin"))) == 2


def test_compiling_is_no_pass_but_catches_a_kernel_that_does_not_build():
    assert build_mine("--device", "cpu").returncode == 5
    assert statuses() == {(LUCKY, "mine"): "compiled"}
    assert (
        build_mine(
            "--compile-only", "--impl", "k.py:falls_back", helper="def value(): return 1 / 0"
        ).returncode
        == 1
    )
    assert "division by zero" in results()[LUCKY, "mine"]["diagnosis"]
    assert results()[LUCKY, "falls_back"]["diagnosis"].endswith("kernel that it had compiled")


def test_an_entry_is_built_once_and_again_when_damaged():
    builds = []

    def slow():
        builds.append(1)
        time.sleep(0.2)
        return {"data": os.urandom(100)}

    with ThreadPoolExecutor(4) as pool:
        found = {entry["data"] for entry in pool.map(lambda _: cache.fetch("x", slow), range(4))}
    assert (len(builds), len(found)) == (1, 1)
    data = bytearray(Path("cache/x.zip").read_bytes())
    data[60] ^= 1
    Path("cache/x.zip").write_bytes(data)
    assert cache.fetch("x", slow)["data"] not in found


def test_the_mode_follows_the_gpu():
    modes = [choose_mode("sm_100a", capability) for capability in ((10, 0), (9, 0), None)]
    assert modes == ["native", "emulated", "compiled"]
    with pytest.raises(Unavailable, match=r"compute capability 8\.0"):
        choose_mode("sm_100a", (8, 0))


def test_compute_capability_10_gets_the_unlowered_kernel(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (10, 0))
    monkeypatch.setattr(
        "difftest.emulation.assemble.lowered_module", lambda *_: pytest.fail("lowered on Blackwell")
    )

    def attention(q, k, v):
        with absent_gpu():
            return cute.compile(
                Gemm(Form()), *views(operands(Form())), options="--gpu-arch=sm_100a", no_jit_engine=True
            )

    impl = Implementation(implementation(cute_arch="sm_100a")(attention))
    impl.probe("cuda")
    with impl.running():
        compiled = impl.function(None, None, None)
    assert impl.mode == "native"
    assert not isinstance(compiled, Kernel)
    assert b"tcgen05.mma" in stored("ptx")[0]
    assert "dt_anchors" not in str(compiled.ir_module)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["exec", "gone.py"], "no such file"),
        (["run", "--delay-seed", "1", "--device", "cpu"], "this run has none"),
        (["run", "--delay-seed", "-1"], "whole number"),
        (["run", "--compile-only", "--device", "cuda"], "uses no GPU"),
    ],
)
def test_bad_usage_gets_a_message(words, message):
    done = difftest(*words)
    assert (done.returncode, message in done.stderr) == (4, True)
