"""The parser, the rules and the descriptor decoding, with no GPU."""

import contextlib
import ctypes
import itertools
import re
import subprocess
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT

from difftest.emulation import constants, hazards
from difftest.emulation.assemble import lowered_module
from difftest.emulation.constants import Mma, Uses
from difftest.emulation.emit import Refusal
from difftest.emulation.lines import SourceLines
from difftest.emulation.ptx import PtxSyntaxError, address, read_instruction, statements
from difftest.emulation.rewrite import lower
from difftest.emulation.shapes import SHAPES

quick = settings(derandomize=True, max_examples=300, deadline=None, database=None)


def module(body, directives=".reqntid 128, 1, 1"):
    return f"""// tcgen05.cp in a comment; {{
.version 9.4
.target sm_100a
.address_size 64
.file 1 "a;b//c.py"
.visible .entry k(.param .u64 out) {directives}
{{
.reg .pred %p<3>; .reg .b16 %rs<2>; .reg .b32 %r<9>; .reg .b64 %rd<5>;
.loc 1 2 3
{body}
ret;
}}
"""


def test_statements_of_every_kind():
    body = 'L: { .pragma "nounroll"; @!%p1 /* ; */ tcgen05.wait::ld.sync.aligned;'
    body += " ld.v2.b32 {%r1,\n%r2}, [a + 4]; }"
    found = list(statements(module(body)))
    assert " ".join(s.kind for s in found[4:]) == (
        "function open directive directive directive directive directive "
        "label open directive instruction instruction close instruction close"
    )
    wait, load, ret = (read_instruction(s) for s in found if s.kind == "instruction")
    assert (wait.guard, wait.opcode, wait.operands) == ("!%p1", "tcgen05.wait::ld.sync.aligned", ())
    assert (load.operands, load.line, ret.line) == (("{%r1,\n%r2}", "[a + 4]"), 10, 12)
    assert [address(a) for a in ("[a + 0x8]", "[%r1+-4]", "[%r1]")] == [
        ("a", "0x8"),
        ("%r1", "-4"),
        ("%r1", "0"),
    ]


operands = st.sampled_from(
    ["%r1", "-1", "0f3F800000", "{%r1, %r2}", "[%rd1, {%r1, %r2}]", "[x+8]", "_|p", "(a, b)"]
)
instructions = st.tuples(
    st.sampled_from([None, "%p1", "!p"]),
    st.sampled_from(["bra", "a.b::c.x2"]),
    st.lists(operands, max_size=4).map(tuple),
)
gaps = st.sampled_from([" ", "\n\t", " /* ; { */ ", " // }, ;\n"])


@quick
@given(st.lists(instructions, max_size=4), gaps)
def test_instructions_read_back_whatever_the_spacing(written, gap):
    text = gap.join(
        f"{f'@{guard}' if guard else ''}{gap}{op}{gap}{f',{gap}'.join(args)};" for guard, op, args in written
    )
    assert [(i.guard, i.opcode, i.operands) for i in map(read_instruction, statements(text))] == written


@quick
@given(st.text(alphabet='ab.:;{}[]@"/*\n ,', max_size=30))
def test_any_text_is_read_in_order_or_is_a_syntax_error(text):
    with contextlib.suppress(PtxSyntaxError):
        spans = [(s.start, s.end) for s in statements(text)]
        assert all(start < end <= after for (start, end), (after, _) in itertools.pairwise(spans))


def test_what_hopper_has_is_left_alone():
    body = "max.f32 %r1, %r2, %r3; // add.f32x2\nadd.f32 %r1, %r1, %r1;"
    assert body in lower(module(body)).body


TMA = "cp.async.bulk.tensor.2d.shared::cluster.global{}.mbarrier::complete_tx::bytes{}"
TMA += " [%r1], [%rd1, {{{}}}], [%r3]"
MMA = "[%r1], %rd1, %rd2, %r2"
NOT_MODELLED = [
    f"tcgen05.mma.cta_group::1.kind::tf32 {MMA}, 1",
    f"tcgen05.mma.sp.cta_group::1.kind::f16 {MMA}, 1",
    "tcgen05.cp.cta_group::1.4x256b [%r1], %rd1",
    "tcgen05.shift.cta_group::1.down [%r1]",
    # Only the assembler knows that Hopper lacks these.
    "cvt.rs.bf16x2.f32 %r1, %r2, %r3, %r4",
    "cp.async.bulk.tensor.2d.global.shared::cta.tile::scatter4.bulk_group [%rd1, {0, 1, 2, 3, 4}], [%r2]",
]
MODELLED = [
    f"tcgen05.mma.cta_group::2.kind::f8f6f4.collector::a::fill {MMA}, %p1",
    f"tcgen05.mma.ws.cta_group::1.kind::f16 {MMA}, !%p1, 0",
    f"tcgen05.mma.cta_group::1.kind::mxf4nvf4.block_scale.block16 {MMA}, [%r3], [%r4+4], 0",
    "tcgen05.cp.cta_group::2.64x128b.warpx2::02_13 [%r1], %rd1",
    "tcgen05.cp.cta_group::2.warpx4.32x128b [%r1], %rd1",
    "tcgen05.ld.sync.aligned.32x32b.x1.pack::16b.b32 {%r1}, [%r2]",
    "tcgen05.st.sync.aligned.16x32bx2.x1.unpack::16b.b32 [%r2], 2, {%r1}",
    TMA.format(".tile::gather4", "", "%r1, %r2, %r3, %r4, -1"),
    TMA.format("", ".multicast::cluster.cta_group::2", "%r1, %r2") + ", %rs1",
    "ld.global.nc.L2::evict_first.v4.b64 {%rd1, _, %rd3, %rd4}, [%rd1]",
    "st.bulk.weak.shared::cta [%r1], %rd1, 0",
    "cvt.rn.scaled::n2::ue8m0.bf16x2.s2f6x2 %r1, %rs0, %rs1",
    "cvt.rp.satfinite.ue8m0x2.f32 %rs1, %r1, %r2",
    "fma.rn.f32.bf16 %r1, %rs0, %rs1, %r2",
    "ldmatrix.sync.aligned.m16n16.x1.trans.shared.b8 {%r1, %r2}, [%r3]",
    "@%p1 stmatrix.sync.aligned.m16n8.x1.trans.shared.b8 [%r3], {%r1}",
    "st.b32 [%rd1+4*2], %r1",
]


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_each_form_that_is_modelled_assembles(arch):
    lowered = lowered_module(module("".join(f"{line};\n" for line in MODELLED)), arch)
    assert (lowered.refusals, b"dt_tensor_load" in lowered.cubin) == ({"k": []}, True)


def test_all_that_a_kernel_lacks_is_refused_at_once_and_spares_the_others():
    body = "".join(
        f"{line};\n" for line in [*NOT_MODELLED, f"tcgen05.mma.cta_group::1.kind::f16 {MMA}, %p1, 3"]
    )
    others = """.func helper() { tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned; ret; }
        .entry calls() { call helper; ret; }
        .entry plain() { tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned; ret; }"""
    refusals = lowered_module(module(body) + others).refusals
    assert {*refusals["k"]} == {*(x.split()[0] for x in NOT_MODELLED), "tcgen05.mma with scale-input-d"}
    assert ("not inlined" in refusals["calls"][0], refusals["plain"]) == (True, [])


def test_a_256_bit_store_becomes_two():
    lowered = lower(module("st.global.v4.b64 [%rd1+32], {%rd1, %rd2, %rd3, %rd4};"))
    assert re.search(r"st.global.v2.b64 \[\w+\+16\], \{%rd3, %rd4\}", lowered.body)


def test_only_a_kernel_that_needs_the_runtime_has_its_stores_watched():
    store = "st.shared.b32 [%r1], %r2; bar.sync 0;"
    assert "dt_" not in lower(module(store)).body
    assert "dt_anchors" in lower(module(f"{store} tcgen05.wait::st.sync.aligned;")).body


@pytest.mark.parametrize(
    ("directive", "registers"), [(".reqntid 512, 1, 1", 128), (".maxntid 384", 168), ("", 64)]
)
def test_the_register_limit_lets_the_kernel_launch(directive, registers):
    assert lower(module("", directive)).registers == registers


@pytest.mark.parametrize("name", SHAPES)
def test_a_shape_covers_each_of_its_cells_once(name):
    shape, cells = SHAPES[name], []
    for thread in itertools.product((0, 1), repeat=len(shape.thread_bits)):
        for register in range(2 * len(shape.registers)):
            steps = [*itertools.compress(shape.thread_bits, thread), shape.cell(register)]
            cells.append(tuple(map(sum, zip(*steps, strict=True))))
    assert sorted(cells) == list(itertools.product(range(shape.lanes), range(2 * shape.columns)))


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    """The device's own header, built for this CPU."""
    folder = tmp_path_factory.mktemp("decoder")
    (folder / "constants.h").write_text(constants.header(hazards.NAMES, Uses(0)))
    flags = [
        "-shared",
        "-fPIC",
        f"-I{folder}",
        f"-I{ROOT}/difftest/emulation/runtime",
        "-o",
        folder / "decoder.so",
    ]
    subprocess.run(["g++", *flags, ROOT / "tests/kernels/decoder.cpp"], check=True)
    return ctypes.CDLL(str(folder / "decoder.so"))


def matrix(start=0, leading=0, stride=0, mode=0):
    return start >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | 1 << 46 | mode << 61


def evaluate(index, shape, strides):
    """A CuTe layout of one mode."""
    offset = 0
    for size, stride in zip(shape, strides, strict=True):
        index, digit = divmod(index, size)
        offset += digit * stride
    return offset


@pytest.mark.parametrize("mn_major", [False, True])
@pytest.mark.parametrize(("mode", "swizzle_bits"), [(0, 0), (6, 1), (4, 2), (2, 3)])
@pytest.mark.parametrize("size", [1, 2])
def test_addresses_follow_the_canonical_layouts_of_the_isa(decoder, mn_major, mode, swizzle_bits, size):
    t, w, lbo, sbo, start = 16 // size, 2**swizzle_bits, 4096, 512, 2048  # in elements, but for the start
    if mn_major:
        rows = ((t, w, 99), (1, t, lbo if mode else sbo))
        depth = ((8, 4), (w * t, sbo if mode else lbo))
    else:
        rows, depth = ((8, 99), (w * t, sbo)), ((t, 2), (1, t if mode else lbo))
    descriptor = ctypes.c_uint64(matrix(start, size * lbo, size * sbo, mode))
    for mn, k in itertools.product(range(128), range(32 // size)):
        plain = start + size * (evaluate(mn, *rows) + evaluate(k, *depth))
        assert decoder.address(descriptor, mn_major, mn, k, 8 * size) == plain ^ (plain >> 7) % w << 4


def test_no_descriptor_bit_is_ignored(decoder):
    def accepted(word, flags):
        assert not decoder.check_instruction(word, flags)
        return {bit for bit in range(32) if not decoder.check_instruction(word ^ 1 << bit, flags)}

    shape, sizes = 8 << 17 | 8 << 24, {17, 18, 19, 21}  # 128 x 64, and the bits that give another valid N
    assert accepted(shape | 1 << 4 | 1 << 7 | 1 << 10, 0) == {15, 16, *sizes}  # the majors
    assert accepted(shape | 1 << 4, Mma.FP8) == {7, 10, 15, 16, *sizes}  # and the types
    assert accepted(shape | 1 << 23, Mma.FP8 | Mma.SCALED) == {4, 5, 7, 10, 15, 16, 29, 30, *sizes}
    assert accepted(shape | 1 << 7 | 1 << 10, Mma.FP4 | Mma.SCALED | Mma.BLOCK16) == {23, *sizes}
    assert decoder.check_instruction(shape | 1 << 4 | 1 << 13, 0) == code("NEGATE")
    accepted = {bit for bit in range(64) if not decoder.check_matrix(ctypes.c_uint64(matrix() ^ 1 << bit))}
    assert accepted == {*range(14), *range(16, 30), *range(32, 46), 49, 50, 51, 62, 63}
    assert decoder.check_matrix(ctypes.c_uint64(matrix(mode=2) | 1 << 49)) == code("BASE_OFFSET")


@pytest.mark.parametrize(
    ("m", "flags", "lanes_of_rows", "lanes_of_n"),
    [
        (128, 0, ((128,), (1,)), ((128,), (0,))),
        (64, 0, ((16, 4), (1, 32)), ((128,), (0,))),
        (64, Mma.WS, ((64,), (1,)), ((64, 2), (0, 64))),
        (32, Mma.WS, ((32,), (1,)), ((32, 4), (0, 32))),
        (128, Mma.PAIR, ((64,), (1,)), ((64, 2), (0, 64))),
        (256, Mma.PAIR, ((128,), (1,)), ((128,), (0,))),
    ],
)
def test_the_accumulator_has_the_layouts_of_cutlass(decoder, m, flags, lanes_of_rows, lanes_of_n):
    """They are the atoms of `tmem_frg` and `tmem_frg_ws`, for N = 128."""
    word = 16 << 17 | m >> 4 << 24
    for row, n in itertools.product(range(m // (2 if flags == Mma.PAIR else 1)), range(128)):
        lane = evaluate(row, *lanes_of_rows) + evaluate(n, *lanes_of_n)
        column = n % lanes_of_n[0][0]
        assert (decoder.row_of(word, flags, lane), decoder.first_n_of(word, flags, lane) + column) == (row, n)


def test_scales_and_small_floats_round_as_the_isa_says(decoder):
    def call(function, value, *more):
        return function(ctypes.c_float(value), *more)

    scales = torch.arange(255, dtype=torch.uint8).view(torch.float8_e8m0fnu).float().tolist()
    assert [call(decoder.ue8m0, x, 1, 0) for x in scales] == [*range(255)]
    assert [call(decoder.ue8m0, -3.0, up, 0) for up in (0, 1)] == [128, 129]
    assert [call(decoder.ue8m0, x, 1, 1) for x in (0, 3e38, torch.inf, torch.nan)] == [0, 254, 254, 255]
    ties = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 7, -0.26, torch.nan]
    assert [call(decoder.small, x, 2, 1) for x in ties] == [0, 2, 2, 4, 4, 6, 6, 7, 9, 7]
    assert [call(decoder.small, 28, 3, 2), call(decoder.small, 0.125, 2, 3)] == [31, 1]
    assert [call(decoder.s2f6, x) for x in (1.5, -3, 1 / 128)] == [0x60, 0x81, 0]


def code(name):
    return hazards.NAMES.index(name) + 1


LOCATED = """.file 1 "/a/kernel.cu"
.file 2 "/cutlass/include/cute/arch/copy.hpp"
.entry k() {
.loc 1 30 2
.loc 1 7 4, function_name $f, inlined_at 1 30 2
.loc 2 900 1, function_name $g, inlined_at 1 7 4
ret;
ret;
.loc 1 31 2
ret; }"""


def reports(*entries, waits=(), ptx="", errors=()):
    """Each entry is a name, a line and details."""
    words = [1, *waits, *[0] * (constants.WAIT_WORDS - len(waits))]
    for name, line, *details in entries:
        words += [code(name), 0, line, 2, 0, 0, 5, *details, *[0] * (4 - len(details))]
    return hazards.read_reports(words, [hazards.Module(SourceLines(ptx, Path("k.ptx")), errors)])


def test_a_deadlock_names_each_warp_barrier_and_phase():
    (hazard,) = reports(("DEADLOCK", 90), waits=[1024 + 72, 1, 500] * 4 + [0, 0, 0] + [1024, 0, 90])
    assert "warps 0-3 wait for phase 1 of the barrier at shared byte 72 (line 500)" in str(hazard)
    assert "warp 5 waits for phase 0 of the barrier at shared byte 0 (line 90)" in str(hazard)


def test_a_deadlock_says_what_the_rest_of_the_cluster_does():
    waits = [0, 0, 70, *[0] * 93, 1024 + 8, 0, 90]
    (hazard,) = reports(("DEADLOCK", 90, 1, 0, 0, 0b100), waits=waits)
    assert hazard.what.splitlines()[1:] == [
        "warp 0 waits for phase 0 of the barrier at shared byte 8 (line 90)",
        "in CTA 0 of its cluster, warp 0 waits at a named barrier (line 70)",
        "CTA 2 of its cluster has exited",
    ]


def test_a_hazard_comes_once_for_each_line_of_source_with_errors_first():
    entries = [("STORE_AT_EXIT", 10), *(("NO_PROXY_FENCE", line, 10) for line in (8, 7, 10))]
    assert [(x.name, x.source, x.is_error) for x in reports(*entries, ptx=LOCATED)] == [
        ("NO_PROXY_FENCE", "kernel.cu:7 from kernel.cu:30", True),
        ("NO_PROXY_FENCE", "kernel.cu:31", True),
        ("STORE_AT_EXIT", "kernel.cu:31", False),
    ]
    assert "that kernel.cu:31 wrote" in reports(*entries, ptx=LOCATED)[0].what
    assert [x.is_error for x in reports(*entries, errors=["STORE_AT_EXIT"])] == [True, True]


def test_every_report_has_words_and_room():
    assert len(hazards.NAMES) < constants.HAZARD_KINDS
    assert len(reports(*((name, 1) for name in hazards.ERRORS | hazards.WARNINGS))) > 25
    with pytest.raises(Refusal, match=r"sparsity.*; .*negate"):
        reports(("LEAK", 1), *((name, 1) for name in hazards.REFUSALS))


@quick
@given(st.lists(st.sampled_from(LOCATED.splitlines()), max_size=12), st.integers(0, 20))
def test_any_line_has_a_place_whatever_the_order_of_directives(lines, line):
    assert (
        SourceLines("\n".join(lines), Path("k.ptx"))
        .whole_place(line)
        .rstrip(")")
        .endswith(f"{line} of k.ptx")
    )
