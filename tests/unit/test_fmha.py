"""FmhaKernel and its adapters, with no GPU."""

import contextlib
import functools
import itertools
import re
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from cuda.bindings.driver import CUstream
from cutlass import cute
from difftest.impls.dsv4_claims import Claims, read_claims
from difftest.impls.fmha import FmhaKernel, attention, entries, tensors
from difftest.impls.fmha.config import HEAD_DIMS, Config
from hypothesis import given, settings
from hypothesis import strategies as st
from support import copy_fmha_as_dsv4, difftest, python, results, silent_monitor, statuses, suite

from difftest.adapter.registry import resolve
from difftest.emulation.assemble import lowered_module
from difftest.errors import UsageError
from difftest.runner.discovery import inspect_all
from difftest.runner.server import Server
from difftest.toolchain.absent_gpu import absent_gpu
from difftest.toolchain.cute import export
from difftest.toolchain.session import Session

TILE = "bf16-sq128-sk256-d64"


@pytest.fixture
def session(monkeypatch):
    monkeypatch.setattr(entries, "_compiled", {})
    session = Session("compiled", "sm_100a")
    with absent_gpu(), session.active():
        yield session


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="cuda")


@pytest.mark.parametrize(("head_dim", "smem_p"), list(itertools.product(HEAD_DIMS, (False, True))))
def test_each_head_dim_and_p_path_compiles_for_sm_100a(session, head_dim, smem_p):
    x = empty(1, 1, 128, head_dim, dtype=torch.float16 if head_dim == 128 else torch.bfloat16)
    attention(x, x, x, use_smem_p=smem_p)
    assert ".target sm_100a" in session.frontends[0]._ptx
    assert bool(re.search(r"tcgen05\.mma\S*\s+\[\S+\], \[", session.frontends[0]._ptx)) != smem_p
    # Only the MLA kernel has room for all of a 512-column O, so that it computes each logit once.
    assert ("tcgen05.mma.ws" if head_dim == 512 else "cp.async.bulk.tensor.4d.global") in session.frontends[
        0
    ]._ptx
    assert lowered_module(session.frontends[0]._ptx).cubin.startswith(b"\x7fELF")
    assert not session.refusals


def test_emulation_swaps_in_the_lowered_cubin_and_checks_each_launch(monkeypatch):
    """The host's side alone: the compile and the lowering are real, and the GPU is a mock."""
    state, function, binaries = Mock(finish=Mock(return_value=[])), Mock(), []
    state.bind.side_effect = lambda cubin, module: b"bound" + cubin
    monkeypatch.setattr(entries, "_compiled", {})
    monkeypatch.setattr("difftest.toolchain.session._device_state", functools.cache(lambda: state))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(export, "replace_binary", lambda _, cubin: binaries.append(cubin))
    monkeypatch.setattr(export, "load", lambda *_: (function, function))
    session = Session("emulated", "sm_100a", delay_seed=7)
    with absent_gpu(), session.active():
        attention(*empty(3, 1, 1, 128, 64))
    ptx = session.frontends[0]._ptx
    assert binaries == [b"bound" + lowered_module(ptx).cubin]
    assert (function.call_count, session.launches) == (1, 1)
    state.set_seed.assert_called_with(7)
    assert state.bind.call_args.args[1].lines.path.read_text() == ptx


def test_both_call_forms_survive_the_export_that_emulation_needs(session, monkeypatch):
    kernels, compile = [], cute.compile
    monkeypatch.setattr(cute, "compile", lambda *given: kernels.append(compile(*given)) or kernels[-1])
    attention(*empty(3, 1, 1, 8, 64))
    matrices = [cute.runtime.from_dlpack(empty(128, 64, 1)) for _ in range(4)]
    cute.compile(FmhaKernel(64), *matrices, CUstream(0))
    assert len(kernels) == 2
    for kernel in kernels:
        function, _ = export.load(export.object_file(kernel._compiled, False), kernel.execution_args, None)
        assert function.execution_args is kernel.execution_args


def test_a_subclass_with_a_plain_call_compiles(session):
    class Logged(FmhaKernel):
        def __call__(self, *given, **keywords):
            super().__call__(*given, **keywords)

    matrices = [cute.runtime.from_dlpack(empty(128, 64, 1)) for _ in range(4)]
    cute.compile(Logged(64), *matrices, CUstream(0))(*matrices, CUstream(0))
    assert session.launches == 1


def test_every_configuration_fits():
    for config in itertools.starmap(Config, itertools.product(HEAD_DIMS, HEAD_DIMS[:3], (False, True))):
        assert config.shared_bytes < 227 * 1024
        assert config.tmem_columns <= 512
        assert config.stages >= max(2, config.q_tiles * config.v_slices)
        assert config.q_tiles == 1 or config.stages > config.k_slices + config.v_slices
        assert config.q_tiles == 2 or max(config.head_dim, config.pv_n_tile) > 128


def test_the_first_call_leaves_no_length_in_the_compiled_kernel(session):
    programs = set()
    for tokens, keys in ((1, 77), (256, 4096)):
        entries._compiled.clear()
        attention(empty(2, 8, tokens, 64), *empty(2, 2, keys, 64), causal=tokens > 1)
        programs.add(session.frontends[0]._ptx)
    assert len(programs) == 1


def test_heads_are_packed_in_the_order_that_their_strides_allow():
    def packing(group, *given):
        return tensors.packs_by_token(
            group, *(tensors.Layout(x.shape, x.stride(), x.dtype, x.device) for x in given)
        )

    dense = torch.empty(2, 8, 5, 64)
    by_token = torch.empty(2, 5, 8, 64).transpose(1, 2)
    assert (packing(8, dense), packing(8, by_token)) == (False, True)
    assert packing(4, by_token) is packing(8, dense[:, :, :3]) is None
    assert packing(8, dense, by_token) is None


@pytest.mark.parametrize(
    "options",
    [
        {"head_dim": 96},
        {"head_dim_v": 32},
        {"window": (-1, 0)},
        {"window": 5},
        {"scale": float("nan")},
        {"s_k": 0},
        {"num_splits": 257},
        {"arch": "sm_80"},
        {"use_smem_p": True, "arch": "sm_90a"},
    ],
    ids=str,
)
def test_an_unsupported_option_is_named(options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))} = "):
        FmhaKernel(**{"head_dim": 64} | options)


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("q", lambda: empty(1, 4, 8, 64, dtype=torch.float32)),
        ("q", lambda: torch.empty(1, 4, 8, 64, dtype=torch.bfloat16, device="cpu")),
        ("q", lambda: empty(1, 4, 8, 68)[..., :64]),
        ("q", lambda: empty(1, 4, 8, 128)),
        ("k", lambda: empty(1, 0, 64)),
        ("k", lambda: empty(1, 64, 16).mT),
        ("v", lambda: empty(1, 17, 64)),
        ("o", lambda: None),
        ("o", lambda: empty(1, 1, 8, 64).expand(1, 4, 8, 64)),
        ("lse", lambda: empty(1, 4, 8)),
        ("sinks", lambda: empty(3, dtype=torch.float32)),
        ("stream", lambda: "default"),
    ],
)
def test_an_unsupported_tensor_is_named(session, name, make):
    arguments = {
        "q": empty(1, 4, 8, 64),
        "k": empty(1, 16, 64),
        "v": empty(1, 16, 64),
        "o": empty(1, 4, 8, 64),
    }
    with pytest.raises((TypeError, ValueError), match=f"^{name} "):
        FmhaKernel(64)(**arguments | {name: make()})
    assert not session.reached_a_kernel


def test_without_emulation_hopper_gets_the_remedy(monkeypatch):
    monkeypatch.setattr(entries, "_compiled", {})
    with (
        absent_gpu(),
        Session("compiled", "sm_90a").active(),
        pytest.raises(Exception, match="difftest exec"),
    ):
        attention(*empty(3, 1, 1, 8, 64))


class InProcess:
    def ask(self, method, **arguments):
        return getattr(Server(silent_monitor()), method)(**arguments)


def test_variants_have_one_name_each():
    workers = Mock(started={}, __getitem__=lambda _, process: InProcess())

    def names_of(*arguments):
        return [s.info.name for s in inspect_all(workers, resolve(*arguments), "cpu", True, lenient=False)]

    names = names_of(["fmha+unpacked+smem_p", "fmha+smem_p+all", "x=dsv4+direct"])
    assert (names[0], names[-1], len(names)) == ("fmha+smem_p+unpacked", "x", 9)
    assert names_of(["fp32", "fmha"], {"dsv4+direct": "s.toml", "fmha+smem_p": "s.toml"})[2:] == [
        "fmha+smem_p"
    ]
    for wrong, advice in (
        ("fmha+smemp", "smem_p"),
        ("fp32+smem_p", "has no variants"),
        ("fmha+", "no option"),
    ):
        with pytest.raises(UsageError, match=advice):
            names_of([wrong])


def test_a_suite_sweeps_both_call_forms_of_the_users_package(project):
    package = copy_fmha_as_dsv4(project)
    Path("s.toml").write_text(f'variants = "dsv4+direct"\ncases = ["{TILE}", "{TILE}-causal"]')
    done = difftest("run", "s.toml", "--impl=dsv4", "--compile-only", "--out=out", "-n", 0)
    assert done.returncode == 0, done.stdout
    for name in ("dsv4", "dsv4+direct"):
        assert (statuses()[TILE, name], statuses()[f"{TILE}-causal", name]) == ("compiled", "unsupported")
        assert str(package) in results()[TILE, name]["backend"]


def test_dsv4_never_falls_back_to_our_kernel(project):
    done = difftest("run", "--case", TILE, "--impl=dsv4", "--compile-only", "--out=out")
    assert done.returncode != 0
    assert "no package named dsv4" in done.stdout + done.stderr


def test_dsv4_notices_a_package_that_shadows_it_and_any_edit(project):
    package = copy_fmha_as_dsv4(project)
    copy_fmha_as_dsv4(project / "other")
    Path("other/dsv4/__init__.py").touch()
    assert "shadows the dsv4 here" in difftest("impls", "--impl=dsv4", PYTHONPATH="other").stdout
    before = difftest("impls", "--impl=dsv4").stdout
    (package / "imported_late.py").write_text("TILE = 64")
    assert "0+source." in before
    assert difftest("impls", "--impl=dsv4").stdout != before


def test_smoke_has_cases_within_the_default_claims():
    taken = [case for case in suite("smoke") if not Claims().declines(case, case.seqlen_q)]
    assert {case.kv_tiles for case in taken} >= {1, 2, 4}


@pytest.mark.parametrize(
    "line",
    [
        "head_dim = 64",
        "dtypes = 'fp8'",
        "lse_base = 3",
        "features = ['alibi']",
        "= 1",
        "[tool.difftest.dvs4]",
    ],
)
def test_a_bad_table_names_its_file(project, line):
    Path("pyproject.toml").write_text(f"[tool.difftest.dsv4]\n{line}")
    with pytest.raises(ValueError, match=r"pyproject.toml, \[tool.difftest.dsv4\]: "):
        read_claims(project / "tests")


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(
    key=st.sampled_from(list(vars(Claims()))),
    value=st.sampled_from(["2", "true", "[]", "[[1]]", "'BF16'", "{a = 1}", "2.5", "['sinks']", "-1", "'e'"]),
)
def test_any_value_is_read_or_refused(tmp_path_factory, key, value):
    folder = tmp_path_factory.mktemp("claims")
    (folder / "pyproject.toml").write_text(f"[tool.difftest.dsv4]\n{key} = {value}")
    with contextlib.suppress(ValueError):
        assert isinstance(getattr(read_claims(folder), key), (type(getattr(Claims(), key)), int))


def test_our_kernel_stands_in_only_where_there_is_no_other(project):
    Path("tests").mkdir()
    Path("tests/script.py").write_text(
        "from dsv4.kernels.attention.fmha import *\nprint(FmhaKernel.__module__)"
    )
    program = "from difftest.cli.exec import _run, Path; _run(Path('tests/script.py'), [])"

    def execute(*flags):
        return python(*flags, "-c", program)

    ours = execute("-P")
    assert (ours.stdout, "stands in" in ours.stderr) == ("difftest.impls.fmha.interface\n", True)
    package = copy_fmha_as_dsv4(project)
    assert "Put that folder on PYTHONPATH" in execute("-P").stderr
    theirs = execute()
    assert (theirs.stdout, package.name in theirs.stderr) == ("dsv4.kernels.attention.fmha.interface\n", True)
