"""`cutlass`, `fa4_sm100` and a Triton kernel, with the fault that PTX_FAULT names planted in their PTX.

PTX_FAULT=lost_write_back difftest run regression --impl tests/kernels/ptx_faults.py:cutlass
"""

import os
import re

from difftest.impls.cutlass_blackwell import cutlass_blackwell as cutlass
from difftest.impls.flash_attention_4 import fa4_sm100
from in_triton import blackwell as triton

from difftest.toolchain.session import Session

__all__ = ["FAULTS", "cutlass", "fa4_sm100", "triton"]

LOAD_OF_S = r"(tcgen05\.ld\S*x32\S*\s+\{[^}]*\},\s*\[%r\d+)\]"
WAIT = r"mbarrier\.try_wait\S*\s+(%?\w+),[^;]*;"


def _replace(pattern, replacement, count=1):
    def plant(ptx):
        changed, found = re.subn(pattern, replacement, ptx, count=count, flags=re.DOTALL)
        assert found, pattern
        return changed

    return plant


def _skip_last_wait_before(pattern):
    def plant(ptx):
        waits = list(re.finditer(WAIT, ptx))
        guards = {
            max((w for w in waits if w.end() < use.start()), key=re.Match.end)
            for use in re.finditer(pattern, ptx)
        }
        assert guards
        for wait in sorted(guards, key=re.Match.end, reverse=True):
            ptx = f"{ptx[: wait.start()]}setp.eq.u32 {wait[1]}, 0, 0;{ptx[wait.end() :]}"
        return ptx

    return plant


def _early_free(ptx):
    """The barrier before the dealloc comes after it."""
    free = re.search(r"tcgen05\.dealloc[^;]*;", ptx)
    *_, barrier = re.finditer(r"(bar|barrier)(\.cta)?\.sync[^;]*;", ptx[: free.start()])
    return ptx[: barrier.start()] + ptx[barrier.end() : free.end()] + barrier[0] + ptx[free.end() :]


FAULTS = {
    # The rescale loads 16 columns of O, multiplies them, and stores them to the same address.
    "lost_write_back": _replace(
        r"(tcgen05\.ld\S*x16\S*\s+\{[^}]*\},\s*(\[%r\d+\]);(?:(?!tcgen05).)*)tcgen05\.st\S*\s+\2[^;]*;", r"\1"
    ),
    "wrong_column": _replace(LOAD_OF_S, r"\1+1]", count=0),
    "column_outside": _replace(LOAD_OF_S, r"\1+500]", count=0),
    "lanes_of_another_warp": _replace(LOAD_OF_S, r"\1+0x200000]", count=0),
    "missing_wait": _skip_last_wait_before(LOAD_OF_S),
    "wrong_arrival_count": _replace(r"(mbarrier\.init\S*\s+\[[^\]]*\]),[^;]*;", r"\1, 2;"),
    "leak": _replace(r"tcgen05\.dealloc[^;]*;", ""),
    "no_proxy_fence": _replace(r"fence\.proxy\.async[^;]*;", "", count=0),
    "no_store_wait": _replace(r"cp\.async\.bulk\.wait_group[^;]*;", "", count=0),
    "no_wait_for_stores_to_tmem": _replace(r"tcgen05\.wait::st[^;]*;", "", count=0),
    "too_many_registers": _replace(r"(setmaxnreg\.inc\S*)\s+\d+", r"\1 240", count=0),
    "arrive_for_commit": _replace(
        r"tcgen05\.commit\S*\s+(\[[^\]]*\]);", r"mbarrier.arrive.shared::cta.b64 _, \1;", count=0
    ),
    "address_of_each_lane": _replace(
        r"(tcgen05\.ld\S*x32\S*\s+\{[^}]*\},\s*)\[(%r\d+)\];",
        r"{.reg .b32 own; mov.u32 own, %laneid; mad.lo.u32 own, own, 65536, \2; \1[own];}",
    ),
    "larger_allocation": _replace(
        r"(tcgen05\.alloc\.(cta_group::.)\S*\s+\[[^\]]*\]),",
        r"\1, 32; tcgen05.dealloc.\2.sync.aligned.b32 0, 32; \1,",
    ),
    "assumed_base": _replace(r"(tcgen05\.alloc.*?)ld\.shared\.b32\s+(%r\d+),[^;]*;", r"\1mov.b32 \2, 0;"),
    "early_free": _early_free,
    "early_answer": _skip_last_wait_before(r"clusterlaunchcontrol\.query_cancel\.is_canceled"),
    "stolen_tile_ignored": _replace(r"\S*get_first_ctaid\S*\s+(%r\d+),[^;]*;", r"mov.b32 \1, 0;", count=0),
}

if "PTX_FAULT" in os.environ:
    Session.edit = lambda session, ptx: FAULTS[os.environ["PTX_FAULT"]](ptx)
