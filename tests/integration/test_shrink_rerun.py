"""Only the failure that was shrunk counts as the script's showing it."""

import sys
from pathlib import Path

import pytest
from stored import store, sweep
from support import LUCKY, python
from test_shrink_script import TINY, Local, why_not_failing, write
from tiled import kernel

from difftest import Case, check_case
from difftest.cli import main
from difftest.results.failures import Code, Failure
from difftest.results.records import Result
from difftest.runner.process import Limits
from difftest.triage.shrink import rerun
from difftest.triage.shrink.origin import choose
from difftest.triage.shrink.script import LAST_CALL

CASE = Case.parse("bf16-sq8-sk300-d16-rising")


def raising(error):
    def attention(q, k, v, **options):
        raise error

    return attention


@pytest.mark.parametrize("standalone", [True, False])
def test_the_script_must_fail_the_same_checks_or_raise_the_same_error(standalone, project, capfd):
    functions = [kernel("o_not_rescaled"), kernel("lse", "lse_base_2"), kernel("output_in_fp32")]
    functions += [kernel("q_modified")] * (not standalone)
    errors = ImportError("no helper"), RuntimeError("tile 3 is short"), RuntimeError("no workspace")
    pairs = [(each, check_case(each, CASE, device="cpu")) for each in (*functions, *map(raising, errors))]
    write(Local(functions[0]), CASE.id, standalone=standalone)
    for function, own in pairs:
        assert [result for _, result in pairs if not why_not_failing(function, result, capfd)] == [own]


def test_a_crash_or_a_hang_must_be_the_same_one(project):
    endings = {
        "os.kill(os.getpid(), 15)": Failure(Code.KILLED, data={"signal": "SIGTERM"}),
        "os._exit(1)": Failure(Code.EXITED, data={"status": 1}),
        "os._exit(13)": Failure(Code.EXITED, data={"status": 13}),
        "faulthandler.dump_traceback_later(0.01, exit=True); time.sleep(50)": Failure(Code.HUNG),
    }
    for line, own in endings.items():
        Path("repro.py").write_text(
            f"import faulthandler, os, time\nprint({LAST_CALL!r}, flush=True)\n{line}"
        )
        for failure in endings.values():
            expected = Result(CASE.id, "kernel", "crash", failures=[failure])
            why = rerun.why_not_failing([sys.executable, "-S"], Path("repro.py"), 60, 1, expected)
            assert (why is None) == (failure is own), (line, why)


def test_a_hang_ends_by_itself(project):
    Path("mine.py").write_text("import time\nattention = lambda q, k, v: time.sleep(600)")
    runner, expected = Local(lambda q, k, v: v), Result(TINY, "kernel", "timeout")
    runner.limits = Limits(1)
    write(runner, TINY, result=expected)
    done = python("small/repro.py")
    assert (done.returncode, "Timeout" in done.stderr) == (1, True)


def shrink(source):
    Path("mine.py").write_text(source)
    return main(["shrink", TINY, "--impl=mine.py:attention", "--device=cpu", "--budget=0.01"])


def test_an_import_error_in_the_script_is_not_the_wrong_result(project, capsys):
    source = (
        "import sys\n"
        "def attention(q, k, v):\n"
        "    if sys.argv[0].endswith('repro.py'):\n"
        "        import only_in_the_sweep\n"
        "    return q * 0 + 9\n"
    )
    assert shrink(source) == 1
    assert "DID NOT show the failure: it raised ModuleNotFoundError" in capsys.readouterr().out


def test_a_failure_that_stored_tensors_do_not_show_gets_a_script_that_calls_check_case(project, capsys):
    # Only the checks fill new memory with NaN.
    assert shrink("attention = lambda q, k, v: v + v.new_empty(64).isnan().all()") == 0
    assert "The script was run, and it fails." in capsys.readouterr().out
    assert [path.name for path in project.glob("reports/*/*")] == ["repro.py"]


def test_a_known_failure_is_expected_to_fail_as_it_did(project):
    case = Case.parse(LUCKY)
    store("run", sweep("fp32", lambda case: {"status": "known", "known_as": "crash"}, [case]))
    assert choose(Path("run"), case, None).result.status == "crash"
