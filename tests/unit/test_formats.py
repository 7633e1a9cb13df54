"""tests/stored/ holds real runs, with the folders cut from their tracebacks. Add to them; never edit them."""

import copy
import json
import random
import re
import shutil
from pathlib import Path

import pytest
from support import ROOT

from difftest.cli import main
from difftest.results.failures import Failure
from difftest.results.records import FORMAT, ErrorMap, ImplInfo, Result, Run, Timing
from difftest.results.store import encode_result, read_folder, read_results

STORED = ROOT / "tests/stored"
VERDICTS = {
    "format-1/sweep": "FAILED: 6 of 18 results",
    "format-1/bench": "PASSED: 2 results checked",
    "format-1/gated": "PASSED: 2 results checked",
    "format-1/merged": "FAILED: fa2 cannot run here",
}
TRIES = 100
ODD_VALUES = [None, True, 0, -1, 0.5, 1e308, 10**400, float("nan"), "", "x", "\ud800", [], [[]], ["x"], [1]]
ODD_VALUES += [{}, {"x": "x"}, {"x": None}, {"x": {}}]


@pytest.fixture(autouse=True)
def _in_a_project(project):
    shutil.copytree(STORED / "format-1/sweep", "sweep")


def raw(folder):
    lines = Path(folder, "results.jsonl").read_bytes().splitlines()
    return {"run": json.loads(Path(folder, "run.json").read_bytes()), "results": list(map(json.loads, lines))}


def write(folder, data):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "run.json").write_text(json.dumps(data["run"]))
    Path(folder, "results.jsonl").write_text("".join(json.dumps(row) + "\n" for row in data["results"]))
    return folder


def walk(value, path=()):
    yield path, value
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from walk(item, (*path, key))


def leaves(data):
    return {(path, value) for path, value in walk(data) if not isinstance(value, dict | list)}


def edited(data, path, *value):
    """With that value at the path, or with nothing there."""
    data = place = copy.deepcopy(data)
    for key in path[:-1]:
        place = place[key]
    if value:
        (place[path[-1]],) = value
    else:
        del place[path[-1]]
    return data


def test_every_format_has_samples_with_no_machines_paths():
    assert {str(path.relative_to(STORED)) for path in STORED.glob("*/*")} == VERDICTS.keys()
    assert {raw(STORED / name)["run"]["format"] for name in VERDICTS} == set(range(1, FORMAT + 1))
    assert not [path for path in STORED.glob("*/*/*") if re.search(r'[" =]/\w', path.read_text())]


@pytest.mark.parametrize("name", VERDICTS)
def test_every_value_survives_reading_and_writing(name):
    run, results = read_folder(STORED / name)
    for rows in ([r.to_json() for r in results], [json.loads(encode_result(r)) for r in results]):
        assert leaves(raw(STORED / name)) <= leaves({"run": run.to_json(), "results": rows})


@pytest.mark.parametrize("name", VERDICTS)
def test_a_sample_keeps_its_report_and_its_verdict_when_merged(name, capsys):
    shutil.copytree(STORED / name, "old")
    assert main(["report", "old"]) == 0
    assert VERDICTS[name] in capsys.readouterr().out
    assert VERDICTS[name] in Path("old/report.html").read_text()
    assert main(["report", "old", "--out", "new"]) == int(VERDICTS[name].startswith("FAILED"))
    assert raw("new")["results"] == raw("old")["results"]


@pytest.mark.parametrize("name", ["format-1/sweep", "format-1/bench", "format-1/gated"])
def test_a_sample_passes_the_gate_against_itself(name, capsys):
    code = main(["gate", str(STORED / name), str(STORED / name), "--out", "out"])
    assert code == 0, capsys.readouterr()
    assert Path("out/gate.md").read_text()


@pytest.mark.parametrize(
    ("heading", "record"),
    [
        ("run.json", Run),
        ("impls", ImplInfo),
        ("results.jsonl", Result),
        ("error_map", ErrorMap),
        ("timing", Timing),
        ("failures", Failure),
    ],
)
def test_the_manual_has_exactly_the_stored_fields(heading, record):
    section = (ROOT / "docs/formats.md").read_text().split(f"# {heading}\n")[1].split("\n#")[0]
    documented = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)))
    assert sorted(documented) == sorted(record.__annotations__)


def test_the_writers_give_exactly_the_documented_maps_and_timings():
    import torch

    from difftest.diagnosis.maps import error_map

    assert error_map(torch.ones(1, 1, 2, 2), "output").keys() == ErrorMap.__annotations__.keys()
    assert main(["bench", "--case=bf16-sq8-sk12-d16", "--impl=fp32", "--device=cpu", "--out=out"]) == 0
    assert raw("out")["results"][0]["timing"].keys() == Timing.__annotations__.keys()


def test_unknown_fields_are_ignored():
    data = raw("sweep")
    for record in (data["run"], *data["run"]["impls"], *data["results"]):
        record["later"] = {"any": [None]}
    assert read_folder(Path(write("later", data))) == read_folder(Path("sweep"))


def test_a_last_line_may_be_cut_at_any_byte(capsys):
    file = Path("sweep/results.jsonl")
    rows = sorted(raw("sweep")["results"], key=lambda row: row["status"] == "crash")
    *whole, last = (json.dumps(row, ensure_ascii=False).encode() + b"\n" for row in rows)
    inside = last.index("≠".encode()) + 1
    for end in [*range(len(last) + 1), inside]:
        file.write_bytes(b"".join(whole) + last[:end])
        assert len(read_folder(file.parent)[1]) == len(whole) + (end >= len(last) - 1)
    assert main(["report", "sweep"]) == 0
    assert "1 result missing" in capsys.readouterr().out
    assert main(["gate", str(STORED / "format-1/sweep"), "sweep", "--out", "out"]) == 4


@pytest.mark.parametrize(
    "command", ["report sweep", "gate sweep sweep", "shrink sweep", "run --resume --out sweep"]
)
def test_a_newer_format_is_named_whatever_its_shape(command, capfd):
    write("sweep", {"run": {"format": FORMAT + 1, "impls": 7}, "results": [["another shape"]]})
    before = raw("sweep")
    assert main(command.split()) == 4
    assert f"has format {FORMAT + 1}, from a newer difftest" in "".join(capfd.readouterr())
    assert raw("sweep") == before


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("run", "format"), "1", "run.json is damaged: format must be a whole number"),
        (("run", "impls", 0, "tile_n"), True, "Expected `int | null`, got `bool` - at `$.impls[0].tile_n`"),
        (("run", "impls", 1, "name"), "right", "impls must have different names"),
        (("run", "shard"), "3/2", "shard must be I/N"),
        (("results", 0, "status"), "good", "line 1, is not a result: Expected `str` matching"),
        (("results", 2, "metrics", "rms_error"), "0", "got `str` - at `$.metrics[...]`"),
        (("results", 2, "seconds"), float("inf"), "line 3, is not valid JSON"),
        (("results", 2, "timing"), {"median_ms": 1}, "missing required field `low_ms` - at `$.timing`"),
    ],
)
def test_damage_is_named(path, value, message, capsys):
    assert main(["report", write("sweep", edited(raw("sweep"), path, value))]) == 4
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("file", ["run.json", "results.jsonl"])
@pytest.mark.parametrize("text", [b"[" * 100_000, b"\xff\xfe\x00", b"null"], ids=["deep", "binary", "null"])
def test_a_file_that_is_something_else_is_named(file, text, capsys):
    Path("sweep", file).write_bytes(text + b"\n")
    assert main(["report", "sweep"]) == 4
    assert file in capsys.readouterr().err


@pytest.mark.parametrize("name", VERDICTS)
def test_a_wrong_value_anywhere_gets_a_verdict_or_a_message(name, capsys):
    data, chance, refused = raw(STORED / name), random.Random(name), 0
    by_field = {}
    for path, _ in walk(data):
        by_field.setdefault(tuple(key for key in path if isinstance(key, str)), []).append(path)
    for number in range(TRIES):
        path = chance.choice(chance.choice([paths for key, paths in by_field.items() if key[1:]]))
        value = chance.choice([(), *zip(ODD_VALUES)])
        write("odd", edited(data, path, *value))
        capsys.readouterr()
        print(path, value)
        if main(["report", "odd", "--out", f"merge{number}"]) == 4:
            refused += 1
            assert "ERROR: odd" in capsys.readouterr().err
        else:
            sides = chance.sample(["odd", str(STORED / name)], 2)
            assert main(["gate", *sides, "--out", f"gate{number}"]) in (0, 1, 4)
    assert TRIES / 2 < refused < TRIES


def test_a_result_with_text_that_is_not_utf_8_is_read_back(tmp_path):
    result = Result("bf16-sq1-sk1-d8", "mine", "error", output="caf\udce9")
    (tmp_path / "results.jsonl").write_text(encode_result(result) + "\n")
    assert read_results(tmp_path) == [result]
