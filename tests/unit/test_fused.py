"""The fused kernels against the torch oracle: on a GPU, and as C++ on a CPU with one thread in each block."""

import ctypes
import math
import shutil
import subprocess
from dataclasses import replace

import faults
import pytest
import torch
from difftest.impls import eager
from support import KERNELS, check, suite
from tiled import kernel

from difftest import Case
from difftest.inputs import noise
from difftest.inputs.generate import generate
from difftest.oracle import checks
from difftest.oracle.exact import ExactOracle
from difftest.oracle.fused import blocks, gradients, launch, oracle, passes, reference
from difftest.oracle.fused import products as exact_products
from difftest.oracle.fused.structures import CLEAR
from difftest.oracle.numerics import WITH_GRADIENTS
from difftest.results.failures import OF_EACH_ROW
from difftest.spec.patterns import PATTERNS
from difftest.transfer import Reads

NONE, SOURCE = frozenset(), "".join(sorted(set(launch.SOURCES.values())))
OPTIONS = [
    "b2-h4-hkv2-sq70-sk300-d64",
    "h2-sq300-sk130-d24-dv40-causal-sinks",
    "h3-hkv1-sq33-sk700-d32-scalem0.3-win100_7-cap5",
    "b7-h2-sq40-sk150-d16-causal-sinks-len_holes-packed",
    "h2-sq200-sk90-d16-win5_0-topleft-stride0",
]
FEATURES = [
    "fp32-h2-sq30-sk140-d20-dv12-causal",
    "bf16-b2-h2-sq30-sk140-d16-causal-mask_blocks",
    "fp16-b2-h4-hkv2-sq9-sk70-d16-cap5-alibi-mask_bias-mtype_fp32-mlayout_per_head",
    "bf16-b3-h4-sq20-sk200-d16-causal-len_ragged-topk32",
    "bf16-b2-h4-hkv2-sq7-sk2100-d16-causal-len_ragged-topk160-sinks",
    "bf16-h2-sq20-sk200-d16-win7_3-topk16",
    "fp16-b2-h4-hkv2-sq7-sk2100-d16-causal-win20_0-topk64-bwd",
    "bf16-b2-h4-hkv1-sq2-sk300-d512-kisv-kv_v4-page64-topk64",
    "fp8-h2-sq40-sk301-d32-causal-sinks",
    "fp8e5m2-h2-sq9-sk700-d16-rising",
    "bf16-b2-h4-hkv2-sq70-sk130-d24-dv16-causal-sinks-bwd",
    "fp16-b3-h2-sq20-sk50-d16-cap5-alibi-kisv-len_ragged-packed-bwd",
    "bf16-h2-sq20-sk50-d16-causal-nan_v",
    "bf16-h3-hkv1-sq7-sk130-d16-scalem0.3-len_ragged-abyss",
]


class OneThread:
    memory = 2**30

    def __init__(self, folder):
        for name, text in (launch.headers() | {"all.cpp": SOURCE.encode()}).items():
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


@pytest.fixture(params=["direct", "float64", "split"])
def products(request, monkeypatch):
    use(monkeypatch, request.param)


def use(monkeypatch, products):
    monkeypatch.setattr(reference, "_DIRECT_KEYS", 1024 * (products == "direct"))
    monkeypatch.setattr(oracle, "_SPLIT_LOGITS", 0 if products == "split" else 2**60)


def assert_similar(fused, plain, what, least=1e-30):
    """A fused bound that is too large could pass a wrong output. One that is too small only costs time."""
    assert (fused * CLEAR <= plain).all(), what
    assert (fused >= plain * 0.7 - least).all(), what


def compare(case, device, normalized=True, numerics=NONE, **changes):
    problem = replace(generate(case, device), **changes)
    fast = oracle.Oracle(problem, numerics, normalized, 128).fused
    exact = ExactOracle(problem, numerics, normalized, 128)
    ours, theirs = fast.bounds, exact.reference
    split = ours.own_error is not None
    assert (
        (ours.out - theirs.out).abs() <= 1e-6 * theirs.bound + (ours.own_error + 1e-36 if split else 0)
    ).all(), case.id
    for name, bound, error in (
        ("lse", "returned_lse", "own_error"),
        ("max_logits", "row_max", "own_logit_error"),
    ):
        right, got = exact.expected(name), fast.right(name)
        allowed = 1e-6 * right.bound + ours.of_rows(error)[..., 0]
        assert ((got == right.exact) | ((got - right.exact).abs() <= allowed)).all(), (name, case.id)
        assert_similar(ours.of_rows(f"{bound}_bound")[..., 0], right.bound, (name, case.id))
    for name in ("bound", "deviation", "rms")[: 2 + (normalized and ours.rms is not None)]:
        assert_similar(getattr(ours, name), getattr(theirs, name), (name, case.id))

    def noisy(right, dtype):
        signs = noise.normal(0, "error", (1, 1, 1, right.exact.numel()), device).view(right.exact.shape)
        return (right.exact + right.bound * 0.2 * signs).to(dtype)

    outputs = {name: noisy(exact.expected(name), torch.float32) for name in OF_EACH_ROW}
    outputs["out"] = noisy(exact.expected("out"), problem.q.dtype).masked_fill(theirs.empty, 0)
    for name, right in exact.gradients.items() if case.backward else ():
        found = fast.gradients[name]
        own = 0 if found.own_error is None else found.own_error.view_as(found.out)
        assert ((found.out - right.exact).abs() <= 1e-6 * right.bound + own + 1e-36).all(), (name, case.id)
        assert_similar(found.bound, right.bound, (name, case.id), least=1e-17)
        outputs[name] = noisy(right, torch.float32 if name == "dsinks" else problem.q.dtype)
    ratios, verdict = fast.queue(Reads(), outputs)(), exact(outputs)
    assert ratios.worst_possible > CLEAR or not verdict.failures or case.nan, case.id
    if not (split or case.backward or verdict.failures):
        assert ratios.reported == pytest.approx(verdict.ratios, rel=0.25, abs=0.02), case.id
    assert fast.blind_spots(list(outputs)) in (None, exact.blind_spots(list(outputs))), case.id


@pytest.mark.parametrize("pattern", PATTERNS)
def test_the_bounds_and_ratios_are_those_of_the_torch_oracle(device, monkeypatch, pattern):
    for number, options in enumerate(OPTIONS):
        use(monkeypatch, ("direct", "float64", "split")[(number + ord(pattern[0])) % 3])
        dtype = ("bf16", "fp16")[(number + len(pattern)) % 2]
        compare(
            Case.parse(f"{dtype}-{options}-{pattern}"), device, normalized=(number + len(pattern)) % 3 > 0
        )


@pytest.mark.usefixtures("products")
@pytest.mark.parametrize("case", FEATURES)
def test_every_feature_has_the_torch_oracles_bounds(device, case):
    compare(Case.parse(case), device)


@pytest.mark.usefixtures("products")
@pytest.mark.parametrize("name", sorted(WITH_GRADIENTS))
def test_declared_numerics_have_the_torch_oracles_bounds(device, name):
    for case in ("fp16-h2-sq9-sk300-d24-sinks", "bf16-h2-sq19-sk130-d16-causal-bwd", "fp8-sq9-sk300-d32"):
        compare(Case.parse(case), device, numerics=frozenset([name]), hopper_fp8=False)


@pytest.mark.usefixtures("products")
@pytest.mark.parametrize("dtype", ["fp16", "fp8"])
def test_an_lse_without_its_sink(device, dtype):
    compare(Case.parse(f"{dtype}-h4-sq40-sk30-d16-causal-sinks"), device, lse_sink=False, empty_lse=math.inf)


@pytest.mark.usefixtures("products")
def test_fp8_with_any_scales(device):
    problem = generate(case := Case.parse("fp8-h2-sq30-sk500-d64"), device)
    compare(case, device, k=problem.k.float() * 1.0137, v=problem.v.float() * 0.7311, hopper_fp8=True)


@pytest.mark.parametrize("products", ["float64", "split"], indirect=True)
@pytest.mark.parametrize("case", [*(f"fp16-{options}-rising_slow" for options in OPTIONS), *FEATURES[::2]])
def test_small_blocks_change_nothing(device, monkeypatch, products, case):
    for module, name, value in (
        (reference, "_LOGITS", 2**14),
        (reference, "MOST_SHARED", 1024),
        (gradients, "_LOGITS", 2**13),
        (blocks, "_ROWS", 1),
        (blocks, "_FEWEST_BANDED_ROWS", 8),
        (blocks, "_GATHERED_SLOTS", 500),
        (exact_products, "_RANGE_KEYS", 48),
        (gradients, "_RANGE", 16),
        (gradients, "MOST_SHARED", 1024),
    ):
        monkeypatch.setattr(module, name, value)
    compare(Case.parse(case), device)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        "bf16-h2-sq5000-sk9000-d128-causal",
        "bf16-h128-hkv1-sq1-sk70000-d512-kisv-beacons",
        "bf16-h2-sq1024-sk8192-d128-constant_v",
        "fp16-h2-sq2048-sk2048-d256-v_offset",
        "fp8-h2-sq2000-sk4100-d128-causal",
        "bf16-h64-hkv1-sq100-sk9000-d512-kisv-topk1024",
        "bf16-h2-sq3000-sk3000-d64-causal-bwd",
    ],
)
def test_long_rows(case):
    compare(Case.parse(case), torch.device("cuda"))


@pytest.mark.usefixtures("no_hypotheses")
@pytest.mark.parametrize("products", ["direct", "split"], indirect=True)
def test_every_planted_fault_still_fails(device, products):
    for name, (case, failing_check) in faults.FAULTS.items():
        if Case.parse(case).repeats == 2:
            assert failing_check in check(getattr(faults, name), case, device.type).failed_checks, name


def test_a_clear_pass_needs_no_torch_oracle(device, monkeypatch):
    monkeypatch.setattr(oracle, "ExactOracle", None)
    for case in suite("regression")[::4]:
        assert check(kernel("lse"), case, device.type).status == "pass"
    for case in FEATURES:
        assert check(eager.fp32, case, device.type).status == "pass", case


def test_float64_settles_what_the_tensor_cores_cannot(device, monkeypatch):
    use(monkeypatch, "split")
    monkeypatch.setattr(oracle, "ExactOracle", None)
    monkeypatch.setattr(exact_products, "summing_error", lambda terms: 1e-3)
    checker = oracle.Oracle(generate(Case.parse("bf16-sq8-sk500-d16"), device), NONE, True, 128)
    assert not checker({"out": checker.right().bfloat16()}).failures
    assert checker.fused.bounds.own_error is None


def test_zeros_that_would_pass_are_still_noticed(device, products):
    assert check(kernel(), "bf16-sq4-sk4000-d128-abyss", device.type).status == "inconclusive"


def test_values_whose_squares_overflow_go_to_the_torch_oracle(device, products):
    problem = generate(Case.parse("bf16-sq8-sk50-d16"), device)
    checker = oracle.Oracle(replace(problem, v=problem.v * 2.0**70), NONE, True, 128)
    assert checker.queue_clear_pass(Reads(), {"out": checker.right().bfloat16()})() is None
    assert checker.fused is None


def test_noise_has_the_same_bits(device):
    for shape in ((2, 3, 37, 24), (1, 5, 1, 1)):
        assert torch.equal(
            passes.normal(7, "q", shape, device).cpu(), noise.normal(7, "q", shape, torch.device("cpu"))
        )


def test_distance_and_checksum(device, monkeypatch):
    a, b = (noise.normal(0, name, (2, 3, 50, 16), device) for name in "ab")
    pairs = [(a.bfloat16(), b.double()), (a.half().mT, b.half().mT), (a[:1], a[:1])]
    reads = Reads()
    queued = [passes.queue_distance(reads, x, y) for x, y in pairs]
    assert [later() for later in queued] == [pytest.approx(checks.distance(x, y)) for x, y in pairs]
    words = a.flatten().view(torch.int16)
    tensors = [words, words.roll(1), words[:5]]
    fused = [int(passes._checksum(x).sum()) for x in tensors]
    assert len(set(fused)) == 3
    monkeypatch.setattr(passes, "kernels_for", lambda device: None)
    assert fused == [int(passes._checksum(x).sum()) for x in tensors]


@pytest.mark.parametrize("arch", ["sm_80", "sm_100"])
def test_nvrtc_builds_them(arch):
    pytest.importorskip("cuda.bindings.nvrtc")
    assert launch.build(arch, SOURCE).startswith(b"\x7fELF")
