"""How functions become implementations."""

import math
import re

import pytest
import torch
from difftest.impls import flash_attention_4, flex, needs
from support import LUCKY, check, difftest, results, run, statuses
from tiled import kernel

from difftest import Case, Unavailable, implementation
from difftest.adapter.function import Implementation
from difftest.errors import UsageError

good = kernel("lse")
PLAIN = """
def attention(q, k, v, *, scale):
    return ((q.float() @ k.float().mT * scale).softmax(-1) @ v.float()).to(q.dtype)
"""


def declines(function, options):
    return Implementation(function).declines(Case.parse(f"bf16-sq8-sk8-d16{options}"))


def test_keyword_parameters_declare_features_and_kwargs_declares_none():
    def attention(q, k, v, *, causal, **kwargs):
        raise AssertionError

    assert declines(attention, "-causal-padded") is None
    for options, feature in (("-scale2", "scale"), ("-win1_1", "window"), ("-causal-topleft", "top_left")):
        assert declines(attention, options) == f"has no `{feature}` parameter"
    assert Implementation(attention).declines(Case.parse("fp32-sq8-sk8-d16")) == "does not take fp32"


def test_flex_declines_only_the_decode_tiles_that_may_never_compile():
    def declined(sizes):
        return bool(Implementation(flex.flex).declines(Case.parse(f"bf16-{sizes}")))

    assert declined("h32-hkv1-sq17-sk48-d64")
    assert declined("h32-hkv1-sq48-sk48-d64-cap30")
    others = ["h32-hkv1-sq16-sk48-d64", "h32-hkv1-sq128-sk48-d64", "h24-hkv1-sq48-sk48-d64"]
    assert not any(map(declined, [*others, "h32-hkv1-sq48-sk48-d64-causal"]))


def test_the_decorator_narrows():
    narrow = implementation(head_dims=[16], contiguous=True, supports=lambda c: "no" if c.causal else None)(
        good
    )
    assert declines(narrow, "") is None
    assert all(declines(narrow, options) for options in ("-dv8", "-padded", "-causal"))
    assert declines(good, "-dv8-padded-causal") is None


def test_a_declared_layout_and_lse_base_are_converted():
    @implementation(layout="bshd", contiguous=True, lse_base=2)
    def attention(q, k, v, *, scale):
        assert q.shape == (1, 5, 2, 16)
        assert q.is_contiguous()
        assert k is v
        out, lse = good(*(x.transpose(1, 2) for x in (q, k, v)), scale=scale, causal=False)
        return out.transpose(1, 2), lse / math.log(2)

    assert check(attention, "bf16-h2-sq5-sk9-d16-kisv").status == "pass"


def test_an_option_that_is_off_keeps_a_default_that_means_off():
    def attention(q, k, v, *, scale, sinks, softcap=0.0, window=(3, 0)):
        assert (sinks, softcap, window) == (None, 0.0, None)
        return good(q, k, v, scale=scale, causal=False)

    assert check(attention, LUCKY).status == "pass"


def test_a_module_is_an_implementation():
    class Attention(torch.nn.Module):
        def forward(self, q, k, v, scale, causal):
            return good(q, k, v, scale=scale, causal=causal)

    assert check(Attention(), f"{LUCKY}-causal").status == "pass"


def test_a_signature_that_cannot_be_called_is_named():
    with pytest.raises(UsageError, match=re.escape("its signature is (q, k, v, sm_scale)")):
        Implementation(lambda q, k, v, sm_scale: None)


@pytest.mark.parametrize(
    "bad",
    [
        {"dtypes": "fp4"},
        {"nondeterministic": "out"},
        {"layout": "sbhd"},
        {"numerics": "fast"},
        {"lse_base": 3},
    ],
)
def test_a_bad_declaration_is_refused_at_once(bad):
    with pytest.raises(UsageError, match=next(iter(bad))):
        implementation(**bad)


def test_both_flash_attention_packages_together_are_a_clash(monkeypatch):
    monkeypatch.setattr(needs, "installed", lambda distribution: "1.0")
    with pytest.raises(Unavailable, match="both own flash_attn/cute"):
        flash_attention_4.fa4_version()


def test_two_checkouts_of_one_kernel_each_get_their_own_helper(project):
    for folder, factor in (("old", 1), ("new", 2)):
        (project / folder).mkdir()
        (project / folder / "helper.py").write_text(f"FACTOR = {factor}")
        (project / folder / "k.py").write_text(
            "from helper import FACTOR\n" + PLAIN.replace("* scale", "* scale * FACTOR")
        )
    clash = run("--case", LUCKY, "--impl", "old/k.py:attention", "--impl", "new/k.py:attention")
    assert clash.returncode == 4
    assert "--impl NAME=new/k.py:attention" in clash.stderr
    assert (
        run("--case", LUCKY, "--impl", "old/k.py:attention", "--impl", "new=new/k.py:attention").returncode
        == 1
    )
    assert statuses() == {(LUCKY, "attention"): "pass", (LUCKY, "new"): "fail"}


def test_packages_modules_and_entry_points_load(project):
    (project / "pkg").mkdir()
    (project / "pkg/__init__.py").touch()
    (project / "pkg/core.py").write_text(PLAIN)
    (project / "pkg/api.py").write_text("from .core import attention")
    (project / "mine-1.0.dist-info").mkdir()
    (project / "mine-1.0.dist-info/METADATA").write_text("Name: mine\nVersion: 1.0\n")
    points = "[difftest.impls]\nmine = pkg.core:attention\nbroken = pkg.gone:attention\n"
    (project / "mine-1.0.dist-info/entry_points.txt").write_text(points)
    done = run(
        "--case", LUCKY, "--impl", "a=pkg/api.py:attention", "--impl", "b=pkg.api:attention", "--impl", "mine"
    )
    assert done.returncode == 0, done.stderr
    assert {impl for _, impl in results()} == {"a", "b", "mine"}
    listing = difftest("impls", "--device", "cpu").stdout
    assert re.search(r"mine +available", listing)
    assert re.search(r"broken +unavailable .*pkg.gone failed to import", listing)
    assert re.search(r"fa4 +unavailable +needs an NVIDIA GPU", listing)
