"""What the first release promised, seen from outside. Never edit the files that this compares with."""

import gzip
import importlib
import json
import shutil
from dataclasses import make_dataclass
from pathlib import Path

import pytest
import release
import torch
from support import ROOT, run, statuses, suite

from difftest import Case
from difftest.cli import main
from difftest.inputs.arguments import Arguments
from difftest.inputs.generate import generate
from difftest.oracle.fused.reference import covers

STORED = ROOT / "tests/aed614e"
SURFACE = json.loads((STORED / "surface.json").read_text())
# Each case's id, the shipped suites that had it, and a digest of its call unless it is large.
CASES = [
    line.split("\t") for line in gzip.decompress((STORED / "cases.tsv.gz").read_bytes()).decode().splitlines()
]


@pytest.mark.parametrize("module", ["difftest", "difftest.impls.fmha"])
def test_public_functions_keep_their_parameters(module):
    now = release.signatures(importlib.import_module(module))
    for name, parameters in SURFACE[module].items():
        assert {key: now[name].get(key) for key in parameters} == parameters, name
        positional = [key for key, (kind, _) in parameters.items() if kind.startswith("POSITIONAL")]
        assert list(now[name])[: len(positional)] == positional
        added = (now[name][key] for key in now[name].keys() - parameters.keys())
        assert all(default is not None or kind == "VAR_KEYWORD" for kind, default in added), name


def test_a_case_keeps_its_attributes():
    assert set(SURFACE["Case"]) <= set(dir(Case.parse("bf16-sq1-sk1-d1")))


@pytest.mark.parametrize("command", SURFACE["commands"])
def test_commands_keep_their_flags(command):
    assert set(SURFACE["commands"][command]) <= set(release.flags(command))


@pytest.mark.parametrize(
    ("words", "code"),
    [
        ("report gated --out new", 0),
        ("report sweep --out new", 1),
        ("report cut --out new", 2),
        ("report absent", 4),
        ("shrink gated", 5),
        ("gate gate/base gate/base", 0),
        ("gate gate/base gate/head", 1),
    ],
)
def test_exit_codes_keep_their_meaning(project, words, code):
    shutil.copytree(STORED, project, dirs_exist_ok=True)
    shutil.copytree(ROOT / "tests/stored/format-1", project, dirs_exist_ok=True)
    shutil.copytree("gated", "cut")
    Path("cut/results.jsonl").write_text("")
    assert main(words.split()) == code


@pytest.mark.parametrize("name", sorted({name for _, names, _ in CASES for name in names.split(",")}))
def test_shipped_suites_keep_their_ids(name):
    assert {case for case, names, _ in CASES if name in names.split(",")} <= {case.id for case in suite(name)}


def test_kernels_get_the_same_calls():
    """All of `pr`, and one in 16 of the rest."""
    chosen = [row for number, row in enumerate(CASES) if "pr" in row[1].split(",") or number % 16 == 0]
    for case_id, _, digest in chosen:
        if digest != "-":
            case = Case.parse(case_id)
            given = Arguments(case, generate(case, torch.device("cpu")))
            tensors = {name: getattr(given, name) for name in ("q", "k", "v", "dout")}
            assert release.digest_of_call(tensors | given.keywords) == digest, case_id


def test_a_stored_gate_gives_the_same_finding(project, capsys):
    main(["gate", str(STORED / "gate/base"), str(STORED / "gate/head")])
    said = capsys.readouterr().out
    assert "BLOCKED: new failure (1 case)" in said
    assert "the output is 2 times the right one" in said


def test_a_stored_capture_replays(project, monkeypatch):
    monkeypatch.setenv("DIFFTEST_CACHE", str(project / "cache"))
    assert run(STORED / "captures/suite.toml", "--impl=fp32").returncode == 0
    assert list(statuses().values()) == ["pass", "pass"]


def test_the_fused_oracle_declines_a_field_that_it_does_not_know():
    plain = generate(Case.parse("bf16-sq4-sk8-d16-causal"), torch.device("cpu"))
    wider = make_dataclass(
        "Wider", [("temperature", "float | None", None)], bases=(type(plain),), frozen=True
    )
    assert covers(wider(**vars(plain)), frozenset())
    assert not covers(wider(**vars(plain), temperature=2.0), frozenset())
