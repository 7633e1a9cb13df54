"""The fused kernels against the torch oracle: on a GPU, and as C++ on a CPU with one thread in each block."""

import ctypes
import shutil
import subprocess
from dataclasses import replace

import faults
import pytest
import torch
from support import KERNELS, check, suite
from tiled import kernel

from difftest import Case
from difftest.inputs import noise
from difftest.inputs.generate import generate
from difftest.oracle import checks
from difftest.oracle.exact import ExactOracle
from difftest.oracle.fused import launch, oracle, passes, reference
from difftest.oracle.fused.structures import ROW
from difftest.spec.patterns import PATTERNS

NONE = frozenset()
OPTIONS = [
    "b2-h4-hkv2-sq70-sk300-d64",
    "h2-sq300-sk130-d24-dv40-causal-sinks",
    "h3-hkv1-sq33-sk700-d32-scalem0.3-win100_7-cap5",
    "b7-h2-sq40-sk150-d16-causal-sinks-len_holes-packed",
    "h2-sq200-sk90-d16-win5_0-topleft-stride0",
]


class OneThread:
    memory = 2**30

    def __init__(self, folder):
        for name, text in (launch.headers() | {"all.cpp": launch.SOURCE.encode()}).items():
            (folder / name).write_bytes(text)
        flags = ["-O2", "-std=c++20", "-shared", "-fPIC", "-include", KERNELS / "one_thread.h"]
        subprocess.run(["g++", *flags, "all.cpp", "-o", "all.so"], cwd=folder, check=True)
        self.library = ctypes.CDLL(str(folder / "all.so"))

    def __call__(self, name, blocks, threads, *arguments, shared=0):
        function, values = getattr(self.library, name), [launch.to_c(x) for x in arguments]
        ctypes.c_uint.in_dll(self.library, "gridDim").value = blocks
        index = ctypes.c_uint.in_dll(self.library, "blockIdx")
        for index.value in range(blocks):
            function(*values)

    def product(self, a, b):
        return a.float() @ b.float()


@pytest.fixture(scope="module")
def one_thread(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    return OneThread(tmp_path_factory.mktemp("fused"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        kernels = request.getfixturevalue("one_thread")
        for module in (oracle, passes):
            monkeypatch.setattr(module, "kernels_for", lambda device: kernels)
    assert oracle.kernels_for(torch.device(request.param))
    return torch.device(request.param)


def compare(case, device, normalized=True):
    problem = generate(case, device)
    fast, exact = (
        oracle.Oracle(problem, NONE, normalized, 128).fused,
        ExactOracle(problem, NONE, normalized, 128),
    )
    ours, theirs = fast.bounds, exact.reference
    lse, lse_bound = (ours.rows[:, ROW.index(name)].view(theirs.lse.shape) for name in ("lse", "lse_bound"))
    assert ((ours.out - theirs.out).abs() <= 1e-6 * theirs.bound).all(), case.id
    assert ((lse == theirs.lse) | ((lse - theirs.lse).abs() <= 1e-6 * theirs.lse_bound)).all(), case.id
    for fused, plain in (
        (ours.bound, theirs.bound),
        (ours.deviation, theirs.deviation),
        (lse_bound, theirs.lse_bound),
    ):
        assert (fused * oracle.CLEAR <= plain).all(), case.id
        assert (fused >= plain * oracle.CLEAR - 1e-30).all(), case.id
    assert fast.blind_spots in (None, exact.blind_spots(["out"])), case.id

    noisy = (
        theirs.out + theirs.bound * 0.5 * generate(replace(case, pattern="randn"), device).q[..., :1]
    ).to(problem.q.dtype)
    outputs = {
        "out": noisy.masked_fill(theirs.empty, 0),
        "lse": (theirs.lse + 0.4 * theirs.lse_bound)[..., 0].float(),
    }
    assert fast.ratios(**outputs) == pytest.approx(exact(outputs).ratios, rel=0.2, abs=0.02), case.id


@pytest.mark.parametrize("pattern", PATTERNS)
def test_the_bounds_and_ratios_are_those_of_the_torch_oracle(device, monkeypatch, pattern):
    for number, options in enumerate(OPTIONS):
        monkeypatch.setattr(reference, "_DIRECT_KEYS", 1024 * ((number + ord(pattern[0])) % 2))
        dtype = ("bf16", "fp16")[(number + len(pattern)) % 2]
        compare(
            Case.parse(f"{dtype}-{options}-{pattern}"), device, normalized=(number + len(pattern)) % 3 > 0
        )


@pytest.mark.parametrize("options", OPTIONS)
def test_small_blocks_change_nothing(device, monkeypatch, options):
    monkeypatch.setattr(reference, "_LOGITS", 2**13)
    monkeypatch.setattr(reference, "_ROWS", 1)
    monkeypatch.setattr(reference, "_DIRECT_KEYS", 0)
    monkeypatch.setattr(reference, "MOST_SHARED", 1024)
    compare(Case.parse(f"fp16-{options}-rising_slow"), device)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options", ["h2-sq5000-sk9000-d128-causal", "h128-hkv1-sq1-sk70000-d512-kisv-beacons"]
)
def test_long_rows(options):
    compare(Case.parse(f"bf16-{options}"), torch.device("cuda"))


def test_every_planted_fault_still_fails(device, request):
    if device.type == "cpu":
        request.getfixturevalue("no_hypotheses")
    for name, (case, failing_check) in faults.FAULTS.items():
        if Case.parse(case).repeats == 2:
            assert failing_check in check(getattr(faults, name), case, device.type).failed_checks, name


def test_a_clear_pass_needs_no_torch_oracle(device, monkeypatch):
    monkeypatch.setattr(oracle, "ExactOracle", None)
    for case in suite("regression")[::4]:
        assert check(kernel("lse"), case, device.type).status == "pass"


def test_zeros_that_would_pass_are_still_noticed(device):
    assert check(kernel(), "bf16-sq4-sk4000-d128-abyss", device.type).status == "inconclusive"


def test_values_whose_squares_overflow_go_to_the_torch_oracle(device):
    problem = generate(Case.parse("bf16-sq8-sk50-d16"), device)
    assert oracle.Oracle(replace(problem, v=problem.v * 2.0**70), NONE, True, 128).fused is None


def test_noise_has_the_same_bits(device):
    for shape in ((2, 3, 37, 24), (1, 5, 1, 1)):
        assert torch.equal(
            passes.normal(7, "q", shape, device).cpu(), noise.normal(7, "q", shape, torch.device("cpu"))
        )


def test_distance_and_checksum(device, monkeypatch):
    a, b = (noise.normal(0, name, (2, 3, 50, 16), device) for name in "ab")
    pairs = [(a.bfloat16(), b.double()), (a.half().mT, b.half().mT), (a[:1], a[:1])]
    assert passes.distances(pairs) == [pytest.approx(checks.distance(x, y)) for x, y in pairs]
    words = a.flatten().view(torch.int16)
    fused = passes._checksums(tensors := [words, words.roll(1), words[:5]])
    assert len(set(fused)) == 3
    monkeypatch.setattr(passes, "kernels_for", lambda device: None)
    assert fused == passes._checksums(tensors)


@pytest.mark.parametrize("arch", ["sm_80", "sm_100"])
def test_nvrtc_builds_them(arch):
    pytest.importorskip("cuda.bindings.nvrtc")
    assert launch.build(arch).startswith(b"\x7fELF")
