"""The parser, the rules and the descriptor decoding, with no GPU."""

import contextlib
import ctypes
import itertools
import re
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT

from difftest.emulation import faults
from difftest.emulation.assemble import assemble
from difftest.emulation.emit import Refusal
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


@pytest.mark.parametrize(
    "instruction",
    [
        "tcgen05.mma.cta_group::2.kind::f16 [%r1], %rd1, %rd2, %r2, 1",
        "tcgen05.mma.cta_group::1.kind::tf32 [%r1], %rd1, %rd2, %r2, 1",
        "tcgen05.mma.ws.cta_group::1.kind::f16 [%r1], %rd1, %rd2, %r2, 1",
        "tcgen05.mma.cta_group::1.kind::f16.collector::a::fill [%r1], %rd1, %rd2, %r2, 1",
        "tcgen05.cp.cta_group::1.128x256b [%r1], %rd1",
        "tcgen05.ld.sync.aligned.32x32b.x1.pack::16b.b32 {%r1}, [%r2]",
        "cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes.cta_group::2"
        " [%r1], [%rd1, {%r2}], [%r3]",
    ],
)
def test_what_is_not_modelled_is_refused_by_name(instruction):
    with pytest.raises(Refusal, match=re.escape(instruction.split()[0])):
        lower(module(f"{instruction};"))


def test_an_operand_that_is_not_modelled_is_refused():
    with pytest.raises(Refusal, match="scale-input-d"):
        lower(module("tcgen05.mma.cta_group::1.kind::f16 [%r1], %rd1, %rd2, %r2, %p1, 3;"))


def test_a_256_bit_store_becomes_two_and_a_load_is_refused():
    lowered = lower(module("st.global.v4.b64 [%rd1+32], {%rd1, %rd2, %rd3, %rd4};"))
    assert re.search(r"st.global.v2.b64 \[\w+\+16\], \{%rd3, %rd4\}", lowered.body)
    assert assemble(lowered)
    with pytest.raises(Refusal, match="256 bit"):
        assemble(lower(module("ld.global.v4.b64 {%rd1, %rd2, %rd3, %rd4}, [%rd1];")))


def test_what_only_the_assembler_knows_to_be_missing_is_refused_too():
    with pytest.raises(Refusal, match=r"st\.bulk"):
        assemble(lower(module("st.bulk.weak.shared::cta [%r1], 64, 0;")))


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
    (folder / "faults.h").write_text(faults.enum_header())
    flags = ["-shared", "-fPIC", f"-I{folder}", f"-I{ROOT}/difftest/emulation", "-o", folder / "decoder.so"]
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
def test_addresses_follow_the_canonical_layouts_of_the_isa(decoder, mn_major, mode, swizzle_bits):
    t, w, lbo, sbo, start = 8, 2**swizzle_bits, 4096, 512, 2048  # in elements, but for the start
    if mn_major:
        rows = ((t, w, 99), (1, t, lbo if mode else sbo))
        depth = ((8, 2), (w * t, sbo if mode else lbo))
    else:
        rows, depth = ((8, 99), (w * t, sbo)), ((t, 2), (1, t if mode else lbo))
    descriptor = ctypes.c_uint64(matrix(start, 2 * lbo, 2 * sbo, mode))
    for mn, k in itertools.product(range(128), range(16)):
        plain = start + 2 * (evaluate(mn, *rows) + evaluate(k, *depth))
        assert decoder.address(descriptor, mn_major, mn, k) == plain ^ (plain >> 7) % w << 4


def test_no_descriptor_bit_is_ignored(decoder):
    instruction = 1 << 4 | 1 << 7 | 1 << 10 | 8 << 17 | 8 << 24
    assert (decoder.check_instruction(instruction), decoder.m(instruction), decoder.n(instruction)) == (
        0,
        128,
        64,
    )
    accepted = {bit for bit in range(32) if not decoder.check_instruction(instruction ^ 1 << bit)}
    assert accepted == {15, 16, 17, 18, 19, 21}  # the majors, and other valid N
    assert decoder.check_instruction(instruction | 1 << 13) == faults.CODES["NEGATE"]
    accepted = {bit for bit in range(64) if not decoder.check_matrix(ctypes.c_uint64(matrix() ^ 1 << bit))}
    assert accepted == {*range(14), *range(16, 30), *range(32, 46), 62, 63}


def test_a_deadlock_names_each_warp_barrier_and_phase():
    waits = [1024 + 72, 1, 500] * 4 + [0, 0, 0] + [1024, 0, 90] + [0] * 78
    text = str(faults.explain([faults.CODES["DEADLOCK"], 90, 2, 0, 0, 5, 0, 0, 0, 0, *waits], "k.ptx"))
    assert "warps 0-3 wait for phase 1 of the barrier at shared byte 72 (line 500)" in text
    assert "warp 5 waits for phase 0 of the barrier at shared byte 0 (line 90)" in text
