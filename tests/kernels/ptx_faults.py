"""`cutlass` and `fa4_sm100`, with the fault that PTX_FAULT names planted in their PTX.

PTX_FAULT=lost_write_back difftest run regression --impl tests/kernels/ptx_faults.py:cutlass
"""

import os
import re

from difftest.impls.cutlass_blackwell import cutlass_blackwell as cutlass
from difftest.impls.flash_attention_4 import fa4_sm100

from difftest.toolchain.session import Session

__all__ = ["FAULTS", "cutlass", "fa4_sm100"]

LOAD_OF_S = r"(tcgen05\.ld\S*x32\S*\s+\{[^}]*\},\s*\[%r\d+)\]"
WAIT = r"mbarrier\.try_wait\S*\s+(%?\w+),[^;]*;"


def _replace(pattern, replacement, count=1):
    def plant(ptx):
        changed, found = re.subn(pattern, replacement, ptx, count=count, flags=re.DOTALL)
        assert found, pattern
        return changed

    return plant


def _missing_wait(ptx):
    """The last wait before each load of S always succeeds."""
    waits = list(re.finditer(WAIT, ptx))
    guards = {
        max((w for w in waits if w.end() < load.start()), key=re.Match.end)
        for load in re.finditer(LOAD_OF_S, ptx)
    }
    assert guards
    for wait in sorted(guards, key=re.Match.end, reverse=True):
        ptx = f"{ptx[: wait.start()]}setp.eq.u32 {wait[1]}, 0, 0;{ptx[wait.end() :]}"
    return ptx


FAULTS = {
    # The rescale loads 16 columns of O, multiplies them, and stores them to the same address.
    "lost_write_back": _replace(
        r"(tcgen05\.ld\S*x16\S*\s+\{[^}]*\},\s*(\[%r\d+\]);(?:(?!tcgen05).)*)tcgen05\.st\S*\s+\2[^;]*;", r"\1"
    ),
    "wrong_column": _replace(LOAD_OF_S, r"\1+1]", count=0),
    "column_outside": _replace(LOAD_OF_S, r"\1+500]", count=0),
    "lanes_of_another_warp": _replace(LOAD_OF_S, r"\1+0x200000]", count=0),
    "missing_wait": _missing_wait,
    "wrong_arrival_count": _replace(r"(mbarrier\.init\S*\s+\[[^\]]*\]),[^;]*;", r"\1, 2;"),
    "leak": _replace(r"tcgen05\.dealloc[^;]*;", ""),
    "stolen_tile_ignored": _replace(r"\S*get_first_ctaid\S*\s+(%r\d+),[^;]*;", r"mov.b32 \1, 0;", count=0),
}

if "PTX_FAULT" in os.environ:
    Session.edit = lambda session, ptx: FAULTS[os.environ["PTX_FAULT"]](ptx)
