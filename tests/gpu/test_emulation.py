"""Lowered kernels on a Hopper GPU. The tests of CUTLASS's examples also need CUTLASS_PATH."""

import functools
import itertools
import json
import os
import re
from pathlib import Path

import cutlass
import pytest
import torch
from cutlass import cute
from gemm import FORMS, Form, Gemm, operands, views
from support import KERNELS, difftest, impl, results, run, statuses

from difftest.emulation.emit import Refusal
from difftest.emulation.hazards import KernelFault
from difftest.toolchain.session import Session

pytestmark = pytest.mark.hopper
needs_cutlass = pytest.mark.skipif("CUTLASS_PATH" not in os.environ, reason="needs CUTLASS_PATH")
RISING = "bf16-sq256-sk512-d64-rising"


def multiply(form, edit=None, seed=0):
    """The kernel's result, and the right one."""
    session = Session("emulated", "sm_100a", seed)
    if edit:
        session.edit = edit
    a, b, c, d = tensors = operands(form)
    with session.active():
        cute.compile(Gemm(form), *views(tensors))(*views(tensors))
    if session.hazards:
        raise KernelFault(session.hazards)
    return d, (c.double() + a.double() @ b.double().T).float()


def editing(pattern, replacement):
    def edit(ptx):
        changed, found = re.subn(pattern, replacement, ptx)
        assert found
        return changed

    return edit


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_each_form_gives_the_exact_product(form):
    for seed in (0, 1):
        assert torch.equal(*multiply(form, seed=seed))


REDUCTIONS = list(itertools.product(("fmax", "fmin"), (False, True), (False, True)))


@cute.kernel
def reduce_rows(x: cute.Tensor, out: cute.Tensor):
    row, lane = cute.arch.block_idx()[0], cute.arch.thread_idx()[0]
    for i in cutlass.range_constexpr(len(REDUCTIONS)):
        kind, absolute, nan = REDUCTIONS[i]
        out[i, row] = cute.arch.warp_redux_sync(x[row, lane], kind, abs=absolute, nan=nan)


@cute.jit
def launch_reductions(x: cute.Tensor, out: cute.Tensor):
    reduce_rows(x, out).launch(grid=(x.shape[0], 1, 1), block=(32, 1, 1))


def test_a_warp_reduces_floats_as_the_isa_says():
    x, out = torch.randn(5, 32, device="cuda"), torch.empty(len(REDUCTIONS), 5, device="cuda")
    x[1], x[2, 3], x[3], x[4, 7] = -x[1].abs(), torch.nan, -torch.nan, -torch.inf
    with Session("emulated", "sm_100a").active():
        launch_reductions(*views([x, out]))
    for got, (kind, absolute, nan) in zip(out, REDUCTIONS, strict=True):
        pick = getattr(torch, f"{kind[1:]}imum" if nan else kind)
        right = functools.reduce(pick, (x.abs() if absolute else x).T)
        torch.testing.assert_close(got, right, rtol=0, atol=0, equal_nan=True)


def test_fresh_tmem_is_poisoned():
    assert multiply(Form(), editing(r"tcgen05\.st[^;]*;", ""))[0].isnan().all()


def test_a_second_allocation_starts_after_the_first():
    def edit(ptx):
        ptx = editing(r"(tcgen05\.alloc\S*\s+\[[^\]]*\]),[^;]*;", r"\1, 256; \1, 256;")(ptx)
        return editing(r"(tcgen05\.dealloc\S*)\s[^;]*;", r"\1 0, 256; \1 256, 256;")(ptx)

    assert torch.equal(*multiply(Form(), edit))


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (
            r"(tcgen05\.(de)?alloc[^,;]*),[^;]*;",
            r"\1, 64;",
            "outside the allocation: .* columns 64-127 allocated",
        ),
        (r"(tcgen05\.alloc[^,;]*),[^;]*;", r"\1, 96;", "no power of two"),
        (r"(tcgen05\.dealloc[^,;]*),[^;]*;", r"\1, 256;", "which is not an allocation"),
        (
            r"tcgen05\.alloc",
            r"tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned; \g<0>",
            "after tcgen05",
        ),
        (r"(tcgen05\.mma\S*\s+\[%r\d+)", r"\1+0x100000", "cannot start at TMEM lane 16"),
        (r"mbarrier\.try_wait\S*\s+(%?\w+),[^;]*;", r"bar.sync 0; setp.eq.u32 \1, 0, 0;", "missing wait"),
    ],
)
def test_a_broken_rule_is_named_and_the_next_launch_is_clean(pattern, replacement, message):
    with pytest.raises(KernelFault, match=message):
        multiply(Form(), editing(pattern, replacement))
    assert torch.equal(*multiply(Form()))


def test_an_operand_bit_that_is_not_modelled_is_refused():
    negate = editing(r"(tcgen05\.mma[^,]*,[^,]*,[^,]*,\s*)(%r\d+)", r"or.b32 \2, \2, 0x2000; \1\2")
    with pytest.raises(Refusal, match="negate"):
        multiply(Form(), negate)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("lost_write_back", r"^O is not rescaled .*lazy rescale.*\nwhere: .*columns 0-15"),
        ("wrong_column", ""),
        ("column_outside", "outside the allocation"),
        ("lanes_of_another_warp", "outside the warp's lanes"),
        ("missing_wait", ""),
        (
            "wrong_arrival_count",
            r"deadlock[\s\S]*warp \d+ waits for phase 0 of the barrier at shared byte \d+",
        ),
        ("leak", "leaked TMEM allocation"),
        ("no_proxy_fence", r"^missing fence.proxy.async[\s\S]*its numbers are right"),
        ("no_store_wait", "missing cp.async.bulk.wait_group"),
        ("no_wait_for_stores_to_tmem", "missing tcgen05.wait::st"),
        ("too_many_registers", r"^setmaxnreg asks for 240 registers[\s\S]*its numbers are right"),
        ("arrive_for_commit", "before warp .* has committed its MMA"),
        ("address_of_each_lane", r"^TMEM address differs within a warp[\s\S]*its numbers are right"),
        ("larger_allocation", "a later one may not be larger"),
    ],
)
@pytest.mark.parametrize("kernel", [pytest.param("cutlass", marks=needs_cutlass), "fa4_sm100"])
def test_a_fault_planted_in_the_ptx_fails(project, monkeypatch, kernel, fault, words):
    monkeypatch.setenv("PTX_FAULT", fault)
    # FlashAttention walks the keys backward.
    case = RISING if kernel == "cutlass" else RISING.replace("rising", "falling")
    strict = ["--strict-hazards"] * (fault in ("no_wait_for_stores_to_tmem", "no_store_wait"))  # warnings
    done = run("--case", case, impl(kernel, "ptx_faults"), "--delay-seed=1", *strict, device="cuda")
    result = results()[case, kernel]
    print(result["diagnosis"])
    assert (done.returncode, result["status"]) == (1, "fail")
    assert re.search(words, result["diagnosis"])


@pytest.mark.parametrize(
    ("fault", "words"), [("early_free", "tcgen05.dealloc"), ("early_answer", "try_cancel is read before")]
)
def test_a_barrier_that_is_left_out_is_named(project, monkeypatch, fault, words):
    monkeypatch.setenv("PTX_FAULT", fault)
    run("--case", case := "bf16-sq256-sk512-d64-causal", impl("fa4_sm100", "ptx_faults"), device="cuda")
    assert words in results()[case, "fa4_sm100"]["diagnosis"]


def test_shared_memory_that_a_store_may_still_read_is_not_overwritten(project, monkeypatch):
    monkeypatch.setenv("PTX_FAULT", "no_store_wait")
    run("--case", case := "bf16-b4-h64-sq512-sk128-d64", impl("fa4_sm100", "ptx_faults"), device="cuda")
    assert "that this TMA store may not have read yet" in results()[case, "fa4_sm100"]["diagnosis"]


def test_warps_that_issue_stores_at_once_stay_whole(project):
    """Both CTAs of each pair store dK and dV while they reduce dQ, in many clusters."""
    assert run("--case=bf16-b8-h32-sq2-sk3-d128-bwd", "--impl=fa4-sm100", device="cuda").returncode == 0


def test_ctas_really_take_over_each_others_tiles(project, monkeypatch):
    monkeypatch.setenv("PTX_FAULT", "stolen_tile_ignored")
    case = "bf16-b4-h32-sq512-sk512-d64-causal"
    run("--case", case, impl("fa4_sm100", "ptx_faults"), "--impl=fa4-sm100", device="cuda")
    assert statuses() == {(case, "fa4_sm100"): "fail", (case, "fa4-sm100"): "pass"}


@needs_cutlass
def test_native_and_emulated_kernels_share_a_sweep_and_are_told_apart(project):
    names = ["cutlass", "cutlass-hopper", "fa4", "fa4-sm100"]
    done = run("--case", RISING, *(f"--impl={name}" for name in names), device="cuda")
    assert "PASSED: 4 results checked (2 emulated)" in done.stdout
    assert [results()[RISING, name].get("mode") for name in names] == ["emulated", None, None, "emulated"]
    assert "cutlass (emulated)" in Path("out/report.html").read_text()
    assert json.loads(Path("out/run.json").read_text())["impls"][0]["mode"] == "emulated"


@pytest.mark.parametrize(
    "call",
    [
        "cute.compile(kernel, *views(t))(*views(t))",
        "cute.compile(kernel, *views(t, enable_tvm_ffi=True), options='--enable-tvm-ffi')(*t[:3], d=t[3])",
        "kernel(*views(t)); t[3].zero_(); kernel(*views(t))",
    ],
)
def test_exec_runs_an_unchanged_script(project, call):
    Path("script.py").write_text(
        f"import sys\nfrom gemm import *\nkernel, t = Gemm(Form()), operands(Form())\n{call}\n"
        "assert torch.equal(t[3], t[2] + t[0].float() @ t[1].float().T)\nprint(__name__, sys.argv[1:])"
    )
    done = difftest("exec", "script.py", "--flag", PYTHONPATH=f"{KERNELS}:{os.environ.get('PYTHONPATH', '')}")
    assert (done.returncode, done.stdout) == (0, "__main__ ['--flag']\n"), done.stderr
    assert "EMULATED" in done.stderr


def test_exec_of_a_script_that_launches_nothing_is_not_green(project):
    Path("script.py").write_text("print('PASS')")
    assert difftest("exec", "script.py").returncode == 5


GEMM = "kernel/dense_gemm/dense_gemm_persistent_dynamic.py --ab_dtype Float16"
GEMM += " --mnkl 2048,2048,128,1 --use_tma_store"


@needs_cutlass
@pytest.mark.parametrize(
    ("command", "refusal"),
    [
        ("tutorial/tutorial_gemm/fp16_gemm_0.py --mnk 256,512,256", None),
        (f"{GEMM} --mma_tiler_mn 128,128 --cluster_shape_mn 1,1", None),
        (f"{GEMM} --mma_tiler_mn 64,128 --cluster_shape_mn 2,1 --c_dtype Float16 --c_major m", None),
        (f"{GEMM} --mma_tiler_mn 256,128 --cluster_shape_mn 2,1 --use_2cta_instrs", None),
        (f"{GEMM} --mma_tiler_mn 128,128 --cluster_shape_mn 2,2 --use_2cta_instrs", None),
        (f"{GEMM} --mma_tiler_mn 128,128 --cluster_shape_mn 1,1 --ab_dtype Float8E4M3FN --b_major n", None),
        (f"{GEMM} --mma_tiler_mn 128,128 --cluster_shape_mn 1,1 --ab_dtype TFloat32", "kind::tf32"),
    ],
)
def test_exec_runs_nvidias_gemms_or_refuses_by_name(project, command, refusal):
    script, *words = command.split()
    done = difftest(
        "exec", Path(os.environ["CUTLASS_PATH"], "examples/python/CuTeDSL/cute/blackwell", script), *words
    )
    assert done.returncode == (1 if refusal else 0), done.stderr
    assert (
        re.search(f"not emulated on Hopper: .*{refusal}", done.stderr) if refusal else "PASS" in done.stdout
    )
