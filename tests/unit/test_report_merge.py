"""`difftest report`: rebuilding a run's page, and merging runs."""

import subprocess
from pathlib import Path

import pytest
from stored import GRID, info, store, sweep, wrong
from support import LATER, LUCKY, THREE_CASES, UNLUCKY, impl, python, results, run, statuses

from difftest.cli import main
from difftest.results.store import read_folder
from difftest.results.summary import replay_command

pytestmark = pytest.mark.usefixtures("project")


@pytest.fixture
def merged(capsys):
    """Merges folders, and gives the exit code and the verdict."""

    def merge(*folders, out="out"):
        return main(["report", *folders, "--out", out]), capsys.readouterr().out.splitlines()[-1]

    return merge


def shard(index, count, impls=None, **fields):
    return store(
        f"s{index}", sweep("k", cases=GRID[index - 1 :: count]), impls, shard=f"{index}/{count}", **fields
    )


def test_real_shards_merge_without_torch():
    for part in (1, 2):
        run(*THREE_CASES, impl("raises"), "--shard", f"{part}/2", out=f"s{part}")
    script = "import sys; from difftest.cli import main; print(main(sys.argv[1:]), 'torch' in sys.modules)"
    assert python("-c", script, "report", "s1", "s2").stdout.endswith("FAILED: 1 of 3 results\n1 False\n")
    (out,) = Path("reports").iterdir()
    assert statuses(out) == {
        (LUCKY, "raises"): "pass",
        (UNLUCKY, "raises"): "error",
        (LATER, "raises"): "pass",
    }


def test_a_missing_shard_is_noticed_until_it_is_merged_in(merged, capsys):
    assert merged(shard(1, 3), shard(3, 3), "s1") == (2, "INCOMPLETE: shard 2/3 of pr missing")
    main(["report", "out"])
    assert "INCOMPLETE" in capsys.readouterr().out
    assert merged("out", shard(2, 3, suites=["cases/pr.toml"]), out="all") == (
        0,
        "PASSED: 180 results checked",
    )


def test_shards_of_two_sources_do_not_complete_each_other(merged):
    code, verdict = merged(
        shard(1, 2, [info("k", fingerprint="a")]), shard(2, 2, [info("k", fingerprint="b")])
    )
    assert (code, "shard 2/2 of pr for k@s1" in verdict) == (2, True)


def test_only_planned_results_are_missing(merged):
    first = store("a", sweep("x", cases=GRID[:5]))
    assert merged(first, store("b", sweep("y", cases=GRID[5:9])))[0] == 0
    cut = store("c", sweep("y", cases=GRID[:3]), cases=[case.id for case in GRID[:5]])
    assert merged(first, cut, out="cut") == (2, "INCOMPLETE: 2 results missing")


def test_a_stray_result_does_not_stand_in_for_a_missing_one(merged):
    assert merged(store("a", sweep("x", cases=GRID[:2]), cases=[case.id for case in GRID[1:3]]))[0] == 2


@pytest.mark.parametrize("order", [("good", "bad"), ("bad", "good")])
def test_a_pass_never_replaces_a_failure(merged, order):
    store("good", sweep("k"))
    store("bad", sweep("k", lambda case: case is GRID[7] and wrong()))
    assert merged(*order) == (1, "FAILED: 1 of 180 results")
    assert "passed in another" in results()[GRID[7].id, "k"]["notes"][0]


@pytest.mark.parametrize(
    ("status", "fields", "code"),
    [("unsupported", {"named": False}, 5), ("unavailable", {"unavailable": "install it"}, 1)],
)
def test_a_run_that_checked_nothing_is_not_hidden_by_one_that_did(merged, status, fields, code):
    idle = store("idle", sweep("x", lambda _: {"status": status}), [info("x", **fields)])
    assert merged(idle, store("good", sweep("y")))[0] == code


@pytest.mark.parametrize(
    ("own", "of_run"),
    [
        ({"fingerprint": "edited"}, {}),
        ({"version": "2"}, {}),
        ({"mode": "emulated"}, {}),
        ({"argument": "k=k.py:other"}, {}),
        ({}, {"environment": {"torch": "2.11.0"}}),
        ({}, {"device": "cuda"}),
    ],
)
def test_namesakes_that_differ_are_kept_apart(merged, own, of_run):
    merged(
        store("old", sweep("k")), store("new", sweep("k", lambda _: wrong()), [info("k", **own)], **of_run)
    )
    assert {(name, status) for (_, name), status in statuses().items()} == {
        ("k@old", "pass"),
        ("k@new", "fail"),
    }


def test_each_result_replays_with_the_options_of_its_own_run(merged):
    emulated = store(
        "gpu", sweep("k", cases=GRID[:1]), [info("k", mode="emulated")], device="cuda", delay_seed=3
    )
    merged(store("cpu", sweep("k", cases=GRID[:1])), emulated)
    stored, both = read_folder(Path("out"))
    options = [replay_command(stored, result).partition("--impl ")[2] for result in both]
    assert options == ["k --device cpu", "k --device cuda --delay-seed 3"]


def test_a_command_spells_out_what_cannot_be_shown():
    argument = "a\x1b'\n\u202e é=k.py:f"
    stored, (result,) = read_folder(
        Path(store("a", sweep("k", cases=GRID[:1]), [info("k", argument=argument)]))
    )
    command = replay_command(stored, result)
    echoed = subprocess.run(
        ["bash", "-c", f'set -- {command}; printf %s "$6"'], capture_output=True, check=True
    )
    assert (command.isprintable(), echoed.stdout.decode()) == (True, argument)


def test_no_input_or_earlier_run_is_written_over(capsys):
    for name in "abc":
        store(name, sweep(name))
    before = {path: path.read_bytes() for path in Path().glob("?/*")}
    assert [main(["report", "a", "b", "--out", out]) for out in ("a", "b/../b", "c", "new")] == [4, 4, 4, 0]
    assert {path: path.read_bytes() for path in Path().glob("?/*")} == before
    assert "Name a new folder" in capsys.readouterr().err


@pytest.mark.parametrize("line", ["[]", '{"case": 1, "impl": "k", "status": "pass"}', "{"])
def test_a_damaged_line_is_named_and_nothing_is_merged(capsys, line):
    with Path(store("a", sweep("k")), "results.jsonl").open("a") as file:
        file.write(line + "\n")
    assert main(["report", "a", "--out", "out"]) == 4
    assert ("line 181" in capsys.readouterr().err, Path("out").exists()) == (True, False)
