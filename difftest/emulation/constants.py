"""The numbers that the host and the device share. The runtime gets them as `constants.h`."""

from enum import IntFlag

MOST_RECORDS = 1024
RECORD_BYTES = 2**18 + 2**17 + 2**15
# On Hopper a CTA's own shared memory starts after 1 KiB that the system keeps.
RESERVED_SHARED = 1024
SHARED_CHUNKS = 2**14  # of 16 bytes
LINE_BITS = 24
# Where the lowered code finds a `Warp` of record.cuh, and its `unwaited` and `barrier_line`.
WARPS_OFFSET, WARP_BYTES, UNWAITED_OFFSET, BARRIER_LINE_OFFSET = 8 * SHARED_CHUNKS, 56, 24, 52
LARGEST_CLUSTER = 16
HAZARD_KINDS, REPORTS_OF_A_KIND, ENTRY_WORDS, WAIT_WORDS = 48, 16, 11, LARGEST_CLUSTER * 32 * 3
REPORT_WORDS = 1 + WAIT_WORDS + HAZARD_KINDS * REPORTS_OF_A_KIND * ENTRY_WORDS
ANCHOR_STATE, ANCHOR_REPORTS, ANCHOR_MODULE = 0x9D1FF7E57A11C0DE, 0x7E90A7D1FF7E57ED, 0x0D1FF7E57C0B1175
FORMAT_UE8M0, FORMAT_S2F6 = 0, 1  # Any other format is 16 * its exponent bits + its mantissa bits.


class Mma(IntFlag):
    ACCUMULATE = 1
    A_IN_TMEM = 2
    PAIR = 4
    WS = 8
    FP8 = 16
    FP4 = 32
    SCALED = 64
    BLOCK16 = 128


class Tma(IntFlag):
    GATHER = 1
    PAIR = 2


class Kernel(IntFlag):
    STEALS = 1  # It uses cluster launch control.
    PAIRS = 2
    COMMITS = 4
    SHARES_SM = 8  # Its registers leave room for a second CTA.


class Uses(IntFlag):
    """The large parts of the runtime. A module is assembled with only those that it uses."""

    MMA_16 = 1
    MMA_FP8 = 2
    MMA_FP4 = 4
    MMA_SCALED = 8
    COPY = 16
    TMA = 32


def header(hazards: list[str], uses: Uses) -> str:
    values = {name: value for name, value in globals().items() if name.isupper()}
    values |= {f"{kind.__name__.upper()}_{x.name}": x.value for kind in (Mma, Tma, Kernel) for x in kind}
    values |= {f"USES_{part.name}": int(part in uses) for part in Uses}
    lines = [f"constexpr auto {name} = {value}u;" for name, value in values.items()]
    return "\n".join(["#pragma once", *lines, f"enum Hazard : unsigned {{ NONE, {', '.join(hazards)} }};\n"])
