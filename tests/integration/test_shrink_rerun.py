"""Only the failure that was shrunk counts as the script's showing it."""

import sys
from pathlib import Path

import pytest
from stored import store, sweep
from support import LUCKY, check
from test_shrink_script import Local, namespace, script
from tiled import kernel

from difftest import Case
from difftest.cli import main
from difftest.results.records import Result
from difftest.triage.shrink import rerun
from difftest.triage.shrink.origin import choose
from difftest.triage.shrink.script import LAST_CALL

CASE = Case.parse("bf16-sq8-sk300-d16-rising")


def raising(error):
    def attention(q, k, v, **options):
        raise error

    return attention


def stored(status, diagnosis):
    return Result(CASE.id, "kernel", status, diagnosis)


def test_the_script_must_fail_the_same_checks_or_raise_the_same_error(monkeypatch, capfd):
    wrong = [kernel(*each) for each in (["o_not_rescaled"], ["lse", "lse_base_2"], ["q_modified"])]
    wrong.append(kernel("output_in_fp32"))
    pairs = [(function, check(function, CASE)) for function in wrong]
    for error in (ImportError("no helper"), RuntimeError("tile 3 is short"), RuntimeError("no workspace")):
        text = f"{type(error).__name__}: {error} (mine.py, line 7)".replace("3", "12")
        pairs.append((raising(error), stored("error", text)))
    text = script(Local(wrong[0]), CASE).text
    for function, own in pairs:
        with pytest.raises((SystemExit, ImportError, RuntimeError)):
            namespace(text, function, monkeypatch)["main"]()
        printed = capfd.readouterr().out
        monkeypatch.setattr(rerun, "_run", lambda *_, printed=printed: (1, printed))
        shown = [result for _, result in pairs if not rerun.why_not_failing([], Path(), 1, 1, result)]
        assert shown == [own]


def test_a_crash_or_a_hang_must_be_the_same_one(project):
    endings = {
        "os.kill(os.getpid(), 15)": stored("crash", "the worker was killed by SIGTERM"),
        "os._exit(1)": stored("crash", "the worker exited with status 1"),
        "os._exit(13)": stored("crash", "the worker exited with status 13"),
        "faulthandler.dump_traceback_later(0.01, exit=True); time.sleep(50)": stored("timeout", "no answer"),
    }
    for line, own in endings.items():
        Path("repro.py").write_text(
            f"import faulthandler, os, time\nprint({LAST_CALL!r}, flush=True)\n{line}"
        )
        for expected in endings.values():
            why = rerun.why_not_failing([sys.executable, "-S"], Path("repro.py"), 60, 1, expected)
            assert (why is None) == (expected is own), (line, why)


def test_an_import_error_in_the_script_is_not_the_wrong_result(project, capsys):
    Path("mine.py").write_text(
        "import sys\n"
        "def attention(q, k, v):\n"
        "    if sys.argv[0].endswith('repro.py'):\n"
        "        import only_in_the_sweep\n"
        "    return q * 0 + 9\n"
    )
    assert (
        main(["shrink", "bf16-sq1-sk1-d8", "--impl=mine.py:attention", "--device=cpu", "--budget=0.01"]) == 1
    )
    assert "DID NOT show the failure: it raised ModuleNotFoundError" in capsys.readouterr().out


def test_a_known_failure_is_expected_to_fail_as_it_did(project):
    case = Case.parse(LUCKY)
    store("run", sweep("fp32", lambda case: {"status": "known", "known_as": "crash"}, [case]))
    assert choose(Path("run"), case, None).result.status == "crash"
