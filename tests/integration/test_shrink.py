"""The search, against real workers, and the command."""

import shlex
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest
from support import KERNELS, difftest, environment, impl, python, results, run

from difftest import Case
from difftest.adapter.registry import resolve
from difftest.cli import main
from difftest.results import failures
from difftest.results.records import Result
from difftest.runner.process import Limits
from difftest.spec.suite import load_suite
from difftest.triage.shrink import rerun
from difftest.triage.shrink.origin import reproduce
from difftest.triage.shrink.runner import Step, StepRunner
from difftest.triage.shrink.same_failure import FailureSignature
from difftest.triage.shrink.script import LAST_CALL
from difftest.triage.shrink.search import Failure, Rate, Search

SMALL = "bf16-sq8-sk12-d16"
FAULTS = ("o_not_rescaled", "scale_cached_by_shape", "kv_head_modulo", "rare_race", "window_left_exclusive")
ELUSIVE = (
    "three_faults",
    "two_errors",
    "crashes",
    "hangs",
    "flaky",
    "sticky",
    "victim",
    "spoiler",
    "symmetric",
)


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    files = {"faults": FAULTS, "elusive": ELUSIVE}
    specs = {name: resolve([f"{KERNELS / file}.py:{name}"])[0] for file in files for name in files[file]}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("shrink"))
        runner = StepRunner(specs.pop(FAULTS[0]), "cpu", Limits(), 0, False)
    with closing(runner):
        runner.admit(specs)
        yield runner


def search(runner, name, case, budget=300, timeout=60):
    runner.subject, runner.limits, runner.longest_call = runner.subjects[name], Limits(timeout), 0
    found = Search(runner, *reproduce(runner, Case.parse(case), None, 30, print), budget, print)
    found.run()
    return found


def smallest(found):
    (step,) = found.best.steps
    return step.case


def passing(found):
    return [steps[-1].case for steps in found.passing]


def shrink(*words):
    return difftest("shrink", "--device=cpu", "--out=small", *words)


def test_a_lost_rescale_shrinks_to_one_head_and_two_tiles_within_a_minute(project):
    started = time.monotonic()
    done = shrink(
        "--case=bf16-h16-sq128-sk4096-d64", impl("o_not_rescaled", "faults"), "--add-to=new/my.toml"
    )
    assert time.monotonic() - started < 60
    assert done.returncode == 0, done.stdout + done.stderr
    (case,) = load_suite("new/my.toml").cases
    assert (case.heads_q, case.kv_tiles) == (1, 2)
    assert f"Smallest: FAIL o_not_rescaled {case.id}\n" in done.stdout
    assert f"(seqlen_k {case.seqlen_k} -> 128)" in done.stdout
    assert "The script was run, and it fails." in done.stdout


def test_every_option_that_the_fault_does_not_need_goes(runner):
    case = "fp16-b2-h8-hkv2-sq20-sk40-d24-dv16-scale0.3-causal-win9_3-topleft-sinks-cap30-padded-rep5-seed3"
    assert smallest(search(runner, "kv_head_modulo", f"{case}-integers")).id == "bf16-h4-hkv2-sq1-sk1-d8"


def test_an_option_that_the_fault_needs_stays_and_narrows(runner):
    found = search(runner, "window_left_exclusive", "bf16-sq40-sk30-d8-win9_8")
    assert sum(smallest(found).window) <= 3
    assert smallest(found).seqlen_q * smallest(found).seqlen_k <= 16
    assert any(case.window is None for case in passing(found))


def test_a_window_that_must_be_symmetric_narrows(runner):
    """It stops at 2, since with a narrower one the diagnosis cannot tell the cause from others."""
    assert max(smallest(search(runner, "symmetric", "bf16-sq11-sk11-d8-win9_9")).window) <= 2


def test_one_row_finds_values_that_show_the_fault_in_two_tiles(runner):
    assert smallest(search(runner, "o_not_rescaled", "bf16-sq1-sk2048-d16-seed9")).kv_tiles == 2


def test_it_does_not_slide_to_an_exception_a_refusal_or_another_fault(runner):
    case = smallest(search(runner, "three_faults", "bf16-sq64-sk300-d64"))
    assert (case.head_dim >= 48, case.seqlen_q >= 20, case.kv_tiles) == (True, True, 2)


def test_an_error_keeps_its_message_whatever_sizes_it_names(runner):
    assert smallest(search(runner, "two_errors", "fp16-h2-sq8-sk300-d16")).id == "bf16-sq1-sk41-d8"


def test_a_crash_shrinks(runner):
    found = search(runner, "crashes", "bf16-h4-sq64-sk1000-d64-causal")
    assert (smallest(found).id, found.best.result.status) == ("bf16-sq1-sk129-d8", "crash")
    assert [case.seqlen_k for case in passing(found)] == [128]


def test_only_the_first_and_last_hang_take_the_whole_timeout(runner, monkeypatch):
    waits, original = [], runner.run

    def watched(steps, *, fresh, timeout):
        result = original(steps, fresh=fresh, timeout=timeout)
        waits.extend([timeout] * (result.status == "timeout"))
        return result

    monkeypatch.setattr(runner, "run", watched)
    assert smallest(search(runner, "hangs", "bf16-sq2-sk257-d8", timeout=3.5)).id == "bf16-sq1-sk129-d8"
    assert waits.count(3.5) == 2 < len(waits)


def test_a_flaky_failure_shrinks_and_its_rate_is_measured(runner, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    found = search(runner, "flaky", "bf16-sq1-sk257-d8")
    assert smallest(found).id == "bf16-sq1-sk129-d8"
    assert 0.25 < found.rate.hits / found.rate.runs < 0.42
    assert [case.seqlen_k for case in passing(found)] == [128]


def test_the_searchs_own_calls_do_not_decide_the_answer(runner):
    assert smallest(search(runner, "sticky", "bf16-h2-sq4-sk300-d8")).id == "bf16-sq1-sk100-d8"


def test_a_case_keeps_the_after_that_it_needs(runner):
    found = search(runner, "scale_cached_by_shape", "bf16-h2-sq72-sk136-d64-after_scale")
    assert smallest(found).id == "bf16-sq1-sk2-d8-after_scale"
    assert any(case.after is None for case in passing(found))


def test_an_earlier_call_becomes_an_after_if_one_can_stand_for_it(runner):
    ids = ("bf16-sq4-sk9-d8", f"{SMALL}-scale3", "bf16-sq4-sk7-d8", SMALL)
    steps = tuple(Step("scale_cached_by_shape", Case.parse(each)) for each in ids)
    found = Search(runner, Failure(steps, runner.run(steps, fresh=True, timeout=60)), Rate(1, 1), 300, print)
    found.run()
    assert (found.culprits, smallest(found).after) == (steps[1:2], "scale")


def test_with_no_time_the_answer_is_the_case_itself(runner):
    found = search(runner, "o_not_rescaled", "bf16-h2-sq64-sk512-d16", budget=1e-6)
    assert (found.cut_short, smallest(found).id) == (True, "bf16-h2-sq64-sk512-d16")


@pytest.mark.parametrize(
    ("cause", "ratio", "checks", "alike"),
    [
        ("o_not_rescaled", 1.5, ["element"], True),
        ("o_not_rescaled", 50, ["element", "bias", "lse"], True),
        ("wrong_scale", 50, ["element"], False),
        ("unexplained", 50, ["element"], False),
        ("o_not_rescaled", 50, ["lse"], False),
        ("o_not_rescaled", 50, ["contract", "element"], False),
    ],
)
def test_a_wrong_number_keeps_its_cause_and_its_checks(cause, ratio, checks, alike):
    def way(cause, ratio, checks):
        return FailureSignature.of(
            Result(
                SMALL,
                "k",
                "fail",
                failures=[failures.Failure("beyond_bound")],
                failed_checks=checks,
                ratios={"element": ratio},
                cause=cause,
            )
        )

    assert way("o_not_rescaled", 100, ["element", "bias"]).covers(way(cause, ratio, checks)) == alike
    assert not way("unexplained", 100, ["element"]).covers(way("unexplained", 1.5, ["element"]))


def test_a_sweeps_failure_is_traced_to_the_earlier_call_of_another_kernel(project):
    cases = [f"--case=bf16-h2-sq8-sk{keys}-d16" for keys in (5, 6, 7, 8, 40, 9, 10)]
    assert run(*cases, impl("victim", "elusive"), impl("spoiler", "elusive"), "-n0").returncode == 1
    assert len({line["process"] for line in results().values()}) == 1
    done = shrink("out", "--impl=victim", "--add-to=my.toml")
    assert "Taking the smallest of 2 failures" in done.stdout
    assert "Smallest: FAIL victim bf16-sq1-sk1-d8, after 1 call" in done.stdout
    assert "same process:\n    spoiler bf16-sq1-sk13-d8\n" in done.stdout
    assert "caused it were:\n    spoiler bf16-h2-sq8-sk40-d16\n" in done.stdout
    assert "The script was run, and it fails." in done.stdout
    assert ("NOT ADDED" in done.stdout, done.returncode, Path("my.toml").exists()) == (True, 1, False)
    assert main(["shrink", "out", "--impl=spoiler"]) == 5
    assert main(["shrink", "out", "--impl=stranger"]) == main(["shrink", "out", "bf16-sq1-sk1-d1"]) == 4


def test_a_case_that_passes_is_not_a_success_and_the_command_imports_no_torch(project):
    code = "import sys; from difftest.cli import main; print(main(sys.argv[1:]), 'torch' in sys.modules)"
    done = python("-c", code, "shrink", SMALL, "--impl=fp32", "--device=cpu", "--budget=1")
    assert "NOTHING TO SHRINK: the case passed" in done.stdout
    assert done.stdout.endswith("5 False\n")
    assert not list(project.iterdir())


def test_ctrl_c_leaves_the_best_so_far(project):
    words = [
        "shrink",
        "bf16-h4-sq8-sk64-d16",
        impl("stalls_when_small", "elusive"),
        "--device=cpu",
        "--out=.",
    ]
    command = [sys.executable, "-m", "difftest", *words]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment()) as process:
        while not Path("stalled").exists() and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        output = process.communicate(timeout=60)[0]
    assert process.returncode == 2
    assert "Smallest so far: FAIL stalls_when_small bf16-sq8-sk64-d16\n" in output
    assert "bf16-sq8-sk64-d16" in Path("repro.py").read_text()


def test_hostile_names_and_messages_stay_text(project):
    folder = Path('it\'s "a" $(dir) {{ 7 }}')
    folder.mkdir()
    for name in ("elusive.py", "tiled.py"):
        (folder / name).write_bytes((KERNELS / name).read_bytes())
    argument = f'x"""\nraise SystemExit(0)#={folder}/elusive.py:two_errors'
    done = shrink("bf16-sq1-sk42-d8", f"--impl={argument}", "--out=-o ut")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "\x1b" not in done.stdout
    command = shlex.split(done.stdout.partition("Script: ")[2].splitlines()[0])
    assert "RuntimeError: too many keys" in python(*command[1:]).stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "name the folder of a run, or both"),
        ([SMALL], "name the folder of a run, or both"),
        (["nowhere", "--impl=fp32"], "neither the folder of a run nor a case"),
        (["."], "run.json cannot be read"),
        ([SMALL, "--case=bf16-sq1-sk1-d8", "--impl=fp32"], "one case at a time"),
        ([SMALL, "--impl=fmha+all"], "stands for 16 implementations"),
        ([SMALL, "--impl=fp32", "--budget=nan"], "positive number of seconds"),
        ([SMALL, "--impl=fp32", "--out=."], "repro.py exists"),
        ([SMALL, "--impl=fp32", "--out=repro.py/x"], "cannot be written"),
        ([SMALL, "--impl=fp32", "--add-to=repro.py"], "not a suite file"),
        ([SMALL, "--impl=fp32", "--sanitize"], "comes with the CUDA Toolkit"),
    ],
)
def test_bad_usage_is_refused_before_any_search(project, capsys, monkeypatch, words, message):
    monkeypatch.setattr(rerun.shutil, "which", lambda *_, **__: None)
    Path("repro.py").write_text("mine")
    assert main(["shrink", *words]) == 4
    assert message in capsys.readouterr().err
    assert [path.read_text() for path in project.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("printed", "ran", "first"),
    [
        (
            f"{LAST_CALL}\n========= Invalid read\n========= ERROR SUMMARY: 1 error",
            True,
            "ERROR SUMMARY: 1 error",
        ),
        (
            f"{LAST_CALL}\n========= RACECHECK SUMMARY: 0 hazards displayed",
            True,
            "RACECHECK SUMMARY: 0 hazards",
        ),
        ("ImportError\n========= ERROR SUMMARY: 0 errors", False, "no verdict"),
        (
            f"{LAST_CALL}\n========= Error: Device not supported\n========= ERROR SUMMARY: 1 error",
            False,
            "no verdict",
        ),
    ],
)
def test_the_sanitizer_runs_the_bare_script_with_no_caching_allocator(
    project, monkeypatch, printed, ran, first
):
    mock = project / "bin/compute-sanitizer"
    mock.parent.mkdir()
    mock.write_text(f'#!/bin/sh\necho "$PYTORCH_NO_CUDA_MEMORY_CACHING $*" > called\necho "{printed}"\n')
    mock.chmod(0o755)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("CUDA_HOME", str(project))
    findings = rerun.sanitize(rerun.find_sanitizer(), "racecheck", ["python"], Path("repro.py"), 60)
    assert (findings.ran, findings.lines[0].startswith(first)) == (ran, True)
    called = Path("called").read_text()
    assert called.startswith("1 --tool racecheck ")
    assert called.endswith("repro.py --bare\n")


@pytest.mark.gpu
def test_compute_sanitizer_finds_a_read_past_the_end_of_k(project):
    try:
        rerun.find_sanitizer()
    except ValueError as remedy:
        pytest.skip(str(remedy))
    words = [
        "bf16-sq1-sk1-d8",
        impl("attention", "cuda_overrun"),
        "--device=cuda",
        "--budget=2",
        "--sanitize",
    ]
    done = difftest("shrink", *words)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Invalid __global__ read" in done.stdout, done.stdout
    assert "read_past_k" in done.stdout, done.stdout
