"""Triton, Gluon, NVRTC and nvcc with no GPU: each one's kernel is lowered and assembled, and none runs."""

import ctypes
import os
import shutil
import subprocess

import pytest
from from_nvrtc import ptx_of
from hypothesis import given, settings
from hypothesis import strategies as st
from support import KERNELS, difftest, impl, results, run

from difftest import implementation
from difftest.adapter.function import Implementation
from difftest.emulation.assemble import lowered_module
from difftest.toolchain.cuda import fatbin, libraries

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
SOURCE = """extern "C" __global__ void kernel(unsigned* a) {
    asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, 32;" :: "r"(a[0])); }"""
TILE, ONE_KEY = "bf16-sq128-sk256-d64", "bf16-sq1-sk1-d128"


def lowered_cubins(project):
    return (project / "cache/builds.log").read_text().count("cubin+refusals")


def test_triton_and_gluon_are_built_for_blackwell_and_with_emulate_lowered_for_it_too(project, monkeypatch):
    monkeypatch.setenv("DIFFTEST_CACHE", str(project / "cache"))
    monkeypatch.setenv("DIFFTEST_COMPILE_FOR", "10.0:148")
    kernels = (impl(name, "in_triton") for name in ("blackwell", "one_key_in_gluon"))
    done = run("--case", TILE, "--case", ONE_KEY, *kernels, "--compile-only", "--emulate")
    assert done.returncode == 0, done.stdout + done.stderr
    assert {key for key, result in results().items() if result["status"] == "compiled"} == {
        (case, name + suffix)
        for case, name in ((TILE, "blackwell"), (ONE_KEY, "one_key_in_gluon"))
        for suffix in ("", "@emulated")
    }
    assert lowered_cubins(project) == 2


def test_an_emulated_twin_can_be_named_and_needs_a_blackwell_kernel(project):
    done = run("--case", TILE, impl("blackwell@emulated", "in_triton"), "--compile-only")
    assert results()[TILE, "blackwell@emulated"]["reason"] == "built for sm_100a, and not run", done.stdout
    assert 'declares arch="sm_100a"' in run("--case", TILE, "--impl=fp32@emulated", out="b").stdout
    for flag in ("--emulate", "--strict-hazards"):
        assert f"{flag} acts on" in run("--case", TILE, "--impl=fp32", flag, out="c").stderr


def test_the_ptx_of_nvrtc_is_found_and_assembles():
    buffer = ctypes.create_string_buffer(ptx_of(SOURCE).encode())
    entry = fatbin.blackwell_ptx(fatbin.entries_of(fatbin.image_at(ctypes.addressof(buffer))))
    assert lowered_module(entry.text()).refusals == {"kernel": []}


@needs_nvcc
@pytest.mark.parametrize("compression", ["--no-compress", "--compress-mode=speed", "--compress-mode=size"])
def test_a_fatbin_gives_the_ptx_that_a_b200_would_run(project, compression):
    (project / "k.cu").write_text(f"#if __CUDA_ARCH_SPECIFIC__ == 1000\n{SOURCE}\n#endif")
    codes = [f"-gencode=arch=compute_{x},code=[sm_{x},compute_{x}]" for x in ("90a", "100", "100a")]
    subprocess.run(["nvcc", "-fatbin", compression, *codes, "k.cu"], check=True)
    entries = fatbin.entries_of(memoryview((project / "k.fatbin").read_bytes()))
    assert len(entries) == 6
    assert "tcgen05.dealloc" in fatbin.blackwell_ptx(entries).text()


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(
    st.sampled_from([b"", b"\x7fELF", b"\x50\xed\x55\xba\1\0\x10\0\xff\0\0\0\0\0\0\0"]),
    st.binary(max_size=300),
)
def test_any_bytes_give_entries_that_lie_within_them(start, rest):
    assert all(bytes(x.payload) in start + rest for x in fatbin.entries_of(memoryview(start + rest)))


@needs_nvcc
def test_a_package_that_calls_nvcc_and_ctypes_is_lowered_without_a_gpu(project):
    case = "bf16-h64-hkv1-sq1-sk130-d512-sinks-kisv-kv_own"
    path = f"{KERNELS}/careless:{os.environ.get('PYTHONPATH', '')}"
    words = ["run", "--compile-only", "--case", case, "--impl=dsv4", "--overwrite", "--out=out"]
    assert difftest(*words, PYTHONPATH=path, DIFFTEST_CACHE=str(project / "cache")).returncode == 0
    assert (results()[case, "dsv4"]["status"], lowered_cubins(project)) == ("compiled", 1)
    done = difftest(*words, PYTHONPATH=path, DSV4_CODE="-gencode=arch=compute_100a,code=sm_100a")
    assert (done.returncode, "-gencode arch=compute_100a,code=compute_100a" in done.stdout) == (1, True)


def test_compile_only_notes_all_that_would_be_refused():
    kernel = Implementation(implementation(arch="sm_100a")(lambda q, k, v: q))
    kernel.probe("cpu")
    shift = SOURCE.replace("dealloc.cta_group::1.sync.aligned.b32 %0, 32", "shift.cta_group::1.down [%0]")
    with kernel.running():
        kernel._session.prepare_whole(ptx_of(shift))
    (note,) = kernel.take_build_notes()
    assert ("tcgen05.shift.cta_group::1.down" in note, kernel.take_build_notes()) == (True, [])


LIBRARY_USERS = """
import ctypes, functools, difftest
blackwell = difftest.implementation(arch="sm_100a")
load = functools.cache(ctypes.CDLL)

@blackwell
def first(q, k, v):
    load("./ptx.so")
    raise RuntimeError("no driver")

@blackwell
def opens_it_again(q, k, v):
    assert not ctypes.CDLL("./ptx.so")

@blackwell
def loads_nothing(q, k, v):
    return q

@blackwell
def has_no_ptx(q, k, v):
    load("./sass.so")
    raise RuntimeError("no driver")
"""


@needs_nvcc
def test_compile_only_counts_a_library_for_those_that_load_it_and_shows_what_they_raised(
    project, monkeypatch
):
    (project / "k.cu").write_text(SOURCE)
    (project / "k.py").write_text(LIBRARY_USERS)
    for name, code in (("ptx.so", "compute_100a"), ("sass.so", "sm_100a")):
        flags = ["-shared", "-Xcompiler=-fPIC", f"-gencode=arch=compute_100a,code={code}"]
        subprocess.run(["nvcc", *flags, "k.cu", "-o", name], check=True)
    names = [f"--impl=k.py:{name}" for name in ("first", "opens_it_again", "loads_nothing", "has_no_ptx")]
    done = run("--case", TILE, "--case", ONE_KEY, *names, "--compile-only")
    assert "ptx.so is built, but only a GPU can show" in done.stdout
    for case in (TILE, ONE_KEY):
        assert results()[case, "first"]["reason"].endswith("it raised RuntimeError: no driver")
        assert results()[case, "opens_it_again"]["status"] == "compiled"
        assert results()[case, "loads_nothing"]["status"] == "error"
        assert "sass.so has no PTX for Blackwell" in results()[case, "has_no_ptx"]["diagnosis"]
    monkeypatch.setenv("DIFFTEST_COMPILE_FOR", "10.0:148")
    assert run("--case", TILE, names[-1], "--compile-only", out="native").returncode == 0


def test_one_library_alone_has_an_import_replaced(project):
    (project / "a.c").write_text("int getpid(void); int ask(void) { return getpid(); }")
    for name, binding in (("told", "now"), ("other", "lazy")):
        subprocess.run(
            ["gcc", "-shared", "-fPIC", f"-Wl,-z,relro,-z,{binding}", "a.c", "-o", name], check=True
        )
    loads = []
    with libraries.after_each_load(loads.append):
        told, other = (ctypes.CDLL(str(project / name)) for name in ("told", "other"))
    answer = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 10)
    loads[1].redirect({"getpid": ctypes.cast(answer, ctypes.c_void_p).value})
    assert (told.ask(), other.ask(), loads[1].blackwell_ptx) == (10, os.getpid(), [])
