"""A third party's adapter can do whatever a built-in one can."""

import re
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from support import LUCKY, UNLUCKY, difftest, results, run, statuses

from difftest import implementation
from difftest.adapter.declaration import declaration_of
from difftest.adapter.load import known_failure_tables, load_function
from difftest.adapter.registry import resolve
from difftest.errors import UsageError
from difftest.plugin.remote_files import pack, unpack

KERNEL = """
import difftest

def plain(q, k, v, *, scale):
    return ((q.double() @ k.double().mT * scale).softmax(-1) @ v.double()).to(q.dtype)

def make(split=False, doubled=False):
    @difftest.implementation(variants=make, known_failures="known.toml")
    def attention(q, k, v, *, scale):
        difftest.report_backend(f"split={split}")
        return plain(q, k, v, scale=scale) * (2 if doubled or k.shape[2] == 13 else 1)
    return attention

attention = make()
alone = difftest.implementation(own_process=True)(plain)
spare = difftest.implementation(skip_unless_named=lambda device: f"slow on a {device}")(plain)

def unexcused(q, k, v):
    return q * 0
"""


@pytest.fixture
def package(project):
    Path("acme").mkdir()
    Path("acme/__init__.py").touch()
    Path("acme/k.py").write_text(KERNEL)
    Path("acme/known.toml").write_text('[[known]]\nimpl="attention"\nwhen="seqlen_k == 13"\nreason="ours"')
    Path("acme-1.0.dist-info").mkdir()
    Path("acme-1.0.dist-info/METADATA").write_text("Name: acme\nVersion: 1.0\n")
    points = "[difftest.impls]\nacme = acme.k:attention\nspare = acme.k:spare\n"
    Path("acme-1.0.dist-info/entry_points.txt").write_text(points)


def test_variants_run_under_their_own_names_and_resume(package):
    Path("s.toml").write_text(f'variants = ["./acme/k.py:attention+all", "acme+split"]\ncases = ["{LUCKY}"]')
    words = ["s.toml", "--impl=acme/k.py:attention", "--impl=acme", "--impl=x=acme.k:attention+split", "-n0"]
    done = run(*words)
    expected = dict.fromkeys(["attention", "attention+split", "acme", "acme+split", "x"], "pass")
    expected |= dict.fromkeys(["attention+doubled", "attention+split+doubled"], "fail")
    assert {name: status for (_, name), status in statuses().items()} == expected, done.stderr
    assert {name for (_, name), r in results().items() if r["backend"] == "split=True"} == {
        name for name in expected if "split" in name or name == "x"
    }
    assert "acme/k.py:attention+doubled" in done.stdout  # in a replay command
    Path("out/results.jsonl").write_text("")
    done = run("--resume", "-n0")
    assert {name: status for (_, name), status in statuses().items()} == expected, done.stderr


def test_a_misspelt_option_in_a_suite_stops_the_run(package):
    Path("s.toml").write_text(f'variants = ["acme+splt"]\ncases = ["{LUCKY}"]')
    done = run("s.toml", "-n0")
    assert done.returncode == 4
    assert "s.toml: variants: acme has no option 'splt'. Did you mean 'split'?" in done.stderr
    with pytest.raises(UsageError, match=r"s\.toml: variants: fmah\+smem_p: no implementation"):
        resolve(["fp32"], {"fmah+smem_p": "s.toml"})


def test_known_failures_follow_the_adapter_and_own_process_keeps_it_apart(package):
    names = ["new=acme.k:attention", "acme+split", "attention=acme.k:unexcused", "acme.k:alone", "spare"]
    done = run("--case", UNLUCKY, "-n0", *(f"--impl={name}" for name in names))
    found = {name: result for (_, name), result in results().items()}
    expected = {"new": "known", "acme+split": "known", "attention": "fail", "alone": "pass", "spare": "pass"}
    assert {name: result["status"] for name, result in found.items()} == expected, done.stderr
    assert found.pop("alone")["process"] not in {result["process"] for result in found.values()}
    assert len({result["process"] for result in found.values()}) == 1


def test_impls_lists_variants_and_what_runs_only_if_named(package):
    listing = difftest("impls", "--device=cpu").stdout
    assert re.search(r"acme +available .*variants: \+split \+doubled", listing)
    assert re.search(r"spare +unavailable +slow on a cpu; --impl spare runs it too", listing)


def test_known_failures_travel_to_a_remote_worker(package, monkeypatch):
    specs = resolve(["acme/k.py:attention+split"])
    packed = pack(specs)
    Path("acme").rename("elsewhere")
    monkeypatch.setattr("sys.path", list(sys.path))
    with ExitStack() as stack:
        (spec,) = unpack(packed, specs, stack)
        tables = known_failure_tables(spec, declaration_of(load_function(spec)))
    assert [table["reason"] for table in tables["known"]] == ["ours"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"variants": ["split"]}, "variants"),
        ({"variants": lambda tile=64: None}, "default False"),
        ({"variants": lambda all=False: None}, "none named 'all'"),
        ({"known_failures": 3}, "known_failures"),
        ({"arch": "sm_90a", "cute_arch": "sm_100a"}, "one option"),
        ({"arch": "sm_100"}, "arch: .* is unknown"),
    ],
)
def test_a_bad_declaration_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        implementation(**options)


def test_cute_arch_is_the_older_spelling_of_arch():
    for options in ({"cute_arch": "sm_90a"}, {"arch": "sm_90a"}, {"arch": "sm_90a", "cute_arch": "sm_90a"}):
        assert declaration_of(implementation(**options)(print)).arch == "sm_90a"
