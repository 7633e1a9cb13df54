import hashlib
import json
from pathlib import Path

import pytest
import torch
from support import python

from difftest import Case
from difftest.adapter.call import Call
from difftest.adapter.function import Implementation
from difftest.inputs import noise
from difftest.inputs.generate import generate
from difftest.spec.layouts import LAYOUTS
from difftest.spec.patterns import PATTERNS

CPU = torch.device("cpu")
# Users replay stored case ids. Add to this file for a new pattern, and never change a digest.
RECORDED = json.loads(Path(__file__).with_name("input_digests.json").read_text())


def digest(case_id, device=CPU):
    p = generate(Case.parse(case_id), device)
    parts = (x.cpu().contiguous().view(torch.uint8).numpy().tobytes() for x in (p.q, p.k, p.v, p.sinks))
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_inputs_keep_their_bits(device):
    assert {Case.parse(case).pattern for case in RECORDED} == set(PATTERNS)
    assert {case: digest(case, torch.device(device)) for case in RECORDED} == RECORDED


def test_inputs_do_not_depend_on_the_vector_width():
    script = "import test_inputs as t; print(all(t.digest(c) == d for c, d in t.RECORDED.items()))"
    done = python(
        "-c",
        f"import sys; sys.path[:0] = {[str(folder) for folder in Path(__file__).parents[:2]]}; {script}",
        ATEN_CPU_CAPABILITY="default",
    )
    assert done.stdout.strip() == "True", done.stderr


def test_noise_is_unit_and_uncorrelated():
    x = noise.normal(0, "q", (2, 4, 512, 64), CPU).double()
    assert abs(x.mean()) < 0.01
    assert abs(x.std() - 1) < 0.01
    others = [x.roll(1, axis) for axis in range(4)]
    others += [noise.normal(1, "q", x.shape, CPU), noise.normal(0, "k", x.shape, CPU)]
    assert max(abs((x * other).mean()) for other in others) < 0.01


def test_a_smaller_tensor_is_a_corner_of_a_larger_one():
    large = noise.normal(3, "v", (3, 3, 700, 64), CPU)
    assert torch.equal(noise.normal(3, "v", (2, 1, 600, 8), CPU), large[:2, :1, :600, :8])


@pytest.mark.parametrize("pattern", PATTERNS)
def test_every_pattern_is_finite_at_odd_shapes(pattern):
    for shape in (
        "sq1-sk1-d1",
        "b2-h6-hkv2-sq300-sk5-d3-dv7-scale0",
        "h4-hkv2-sq2-sk700-d8-scalem1em06-stride0",
    ):
        case = Case.parse(f"fp16-{shape}-{pattern}")
        p = generate(case, CPU)
        assert p.q.shape == (case.batch, case.heads_q, case.seqlen_q, case.head_dim)
        assert p.v.shape == (case.batch, case.heads_kv, case.seqlen_k, case.head_dim_v)
        assert all(x.isfinite().all() for x in (p.q, p.k, p.v))


def test_layouts_move_the_same_values_to_different_places():
    places = set()
    for layout in LAYOUTS:
        case = Case.parse(f"bf16-b2-h4-hkv2-sq5-sk7-d16-{layout}")
        p = generate(case, CPU)
        given = Call(Implementation(lambda q, k, v: None), case, p).arguments
        assert all(map(torch.equal, given, (p.q, p.k, p.v)))
        assert all((x.stride(3) == 1) == (layout != "bhds") and x.data_ptr() % 16 == 0 for x in given)
        places.add(tuple((x.stride(), x.data_ptr() % 64) for x in given))
    assert len(places) == len(LAYOUTS)
