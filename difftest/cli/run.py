"""Check kernels on the cases of suites, and write a report."""

import argparse
import os
import stat
from contextlib import closing, suppress
from pathlib import Path

from ..errors import UsageError
from ..flags import OPTIONS, add_options, add_suites, as_words, check_workers
from ..runner.fork_server import ForkServer
from ..spec.files import file_mode

# Kernels run in other processes, and each of these would cost time for every case.
_UNUSED_PLUGINS = ("logging", "warnings", "unraisableexception", "threadexception", "skipping", "tmpdir")


def configure(parser: argparse.ArgumentParser) -> None:
    add_suites(parser, "smoke")
    add_options(parser, *OPTIONS)
    parser.add_argument(
        "-n",
        metavar="N|auto",
        help="worker processes. auto, the default, takes the least of: the cores (5 in 8 of them if kernels "
        "can be built ahead), one for each 3 GiB of free host memory (1 GiB on a CPU), one for each 4 GiB of "
        "free GPU memory, 16 for each GPU, and 32",
    )
    parser.add_argument(
        "--tx",
        action="append",
        metavar="SPEC",
        help="in place of -n, an xdist worker such as ssh=HOST or socket=HOST:PORT; may be repeated. Add "
        "//python=PATH, //env:NAME=VALUE or //chdir=CHECKOUT (xdist copies pytest into that folder). Workers "
        "with one host name share its GPUs, so forward each machine's ports to an address of its own, such "
        "as 127.0.0.2",
    )
    parser.add_argument("-k", metavar="EXPRESSION", help="only the cases whose ids match, as in pytest")
    parser.add_argument("-x", action="store_true", help="stop at the first failure")
    parser.add_argument("-s", action="store_true", help="show what kernels print, and let breakpoint() work")
    parser.add_argument("-v", action="store_true", help="print each case as it ends")
    parser.add_argument("--lf", action="store_true", help="only the cases that failed last time")
    parser.add_argument("--ff", action="store_true", help="first the cases that failed last time")
    parser.add_argument("--junitxml", metavar="FILE", help="also write JUnit XML")
    parser.epilog = "Exit codes: 0 passed, 1 failures, 2 interrupted, 4 bad usage, 5 nothing was checked."


def execute(arguments: argparse.Namespace) -> int:
    if arguments.tx and arguments.n is not None:
        raise UsageError(
            "--tx names every worker, so leave -n out. For 4 on this machine, add --tx '4*popen'."
        )
    check_workers(arguments.n)
    if arguments.s and (arguments.tx or arguments.n not in (None, "0", "1")):
        raise UsageError("-s gives the terminal to one process, so leave -n and --tx out.")
    workers = "0" if arguments.s else arguments.n or "auto"
    if arguments.junitxml:
        _check_writable(Path(arguments.junitxml))
    # The project's own pytest settings, conftest files and plugins have no part in a sweep.
    os.environ.pop("PYTEST_ADDOPTS", None)
    words = [f"-c{os.devnull}", "--rootdir=.", "--noconftest", "--disable-plugin-autoload"]
    words += ["-pxdist.plugin", "-pdifftest.plugin", "--assert=plain", "--tb=no", "-rN"]
    words += ["-d", *(f"--tx={spec}" for spec in arguments.tx)] if arguments.tx else [f"-n{workers}"]
    words += ["--difftest-bare", "--capture=no", *(f"-pno:{name}" for name in _UNUSED_PLUGINS)]
    words.append("-v" if arguments.v else "-q")
    suites = arguments.suites or ([] if arguments.case or arguments.resume else ["smoke"])
    words += [f"--difftest-suite={suite}" for suite in suites]
    words += as_words(arguments, OPTIONS, "--difftest-")
    words += ["-x"] * arguments.x + ["--lf"] * arguments.lf + ["--ff"] * arguments.ff
    words += ["--difftest-terminal"] * arguments.s
    words += [f"-k={arguments.k}"] if arguments.k else []
    words += [f"--junitxml={arguments.junitxml}"] if arguments.junitxml else []
    with closing(ForkServer.start()) as fork_server:  # It imports torch while this process imports pytest.
        import pytest

        try:
            return int(pytest.main(words, plugins=[fork_server]))
        except OSError:
            # pytest writes it in place, so a full disk leaves half of one, or that of an earlier run.
            if arguments.junitxml and os.path.isfile(arguments.junitxml):
                with suppress(OSError):
                    os.unlink(arguments.junitxml)
            raise


def _check_writable(path: Path) -> None:
    folder = next((parent for parent in path.absolute().parents if os.path.exists(parent)), path)
    if stat.S_ISDIR(file_mode(path)) or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UsageError(
            f"--junitxml {path} cannot be written. Name a file in a folder that you can write to."
        )
