"""Sweep suites over implementations, and write a report."""

import argparse
import os
from contextlib import closing
from pathlib import Path

from ..errors import UsageError
from ..flags import OPTIONS

# Kernels run in other processes, and each of these would cost time for every case.
_UNUSED_PLUGINS = ("logging", "warnings", "unraisableexception", "threadexception", "skipping", "tmpdir")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help="a shipped suite or FILE.toml (default: smoke)"
    )
    for name, settings in OPTIONS.items():
        parser.add_argument(f"--{name}", **settings)
    parser.add_argument("-n", metavar="N|auto", help="workers (default: auto)")
    parser.add_argument(
        "--tx",
        action="append",
        metavar="SPEC",
        help="in the place of -n, an xdist worker such as ssh=HOST or socket=HOST:PORT; may be repeated",
    )
    parser.add_argument("-k", metavar="EXPRESSION", help="only the cases whose ids match, as in pytest")
    parser.add_argument("-x", action="store_true", help="stop at the first failure")
    parser.add_argument("-v", action="store_true", help="print each case as it ends")
    parser.add_argument("--lf", action="store_true", help="only the cases that failed last time")
    parser.add_argument("--junitxml", metavar="FILE", help="also write JUnit XML")


def execute(arguments: argparse.Namespace) -> int:
    from ..worker.nursery import Nursery

    if arguments.tx and arguments.n is not None:
        raise UsageError(
            "--tx names every worker, so leave -n out. For 4 on this machine, add --tx '4*popen'."
        )
    if arguments.n not in (None, "auto") and not (arguments.n.isdecimal() and int(arguments.n) <= 1024):
        raise UsageError(f"-n {arguments.n}: use auto, or a number of workers up to 1024.")
    if arguments.junitxml:
        _check_writable(Path(arguments.junitxml))
    # The project's own pytest settings, conftest files and plugins have no part in a sweep.
    os.environ.pop("PYTEST_ADDOPTS", None)
    words = [f"-c{os.devnull}", "--rootdir=.", "--noconftest", "--disable-plugin-autoload"]
    words += ["-pxdist.plugin", "-pdifftest.plugin", "--assert=plain", "--tb=no", "-rN"]
    words += (
        ["-d", *(f"--tx={spec}" for spec in arguments.tx)] if arguments.tx else [f"-n{arguments.n or 'auto'}"]
    )
    words += ["--difftest-bare", "--capture=no", *(f"-pno:{name}" for name in _UNUSED_PLUGINS)]
    words.append("-v" if arguments.v else "-q")
    suites = arguments.suites or ([] if arguments.case or arguments.resume else ["smoke"])
    words += [f"--difftest-suite={suite}" for suite in suites]
    for name in OPTIONS:
        value = getattr(arguments, name.replace("-", "_"))
        if value is True:
            words.append(f"--difftest-{name}")
        elif value is not None and value is not False:
            words += [f"--difftest-{name}={item}" for item in (value if isinstance(value, list) else [value])]
    words += ["-x"] * arguments.x + ["--lf"] * arguments.lf
    words += [f"-k={arguments.k}"] if arguments.k else []
    words += [f"--junitxml={arguments.junitxml}"] if arguments.junitxml else []
    with closing(Nursery()) as nursery:  # It imports torch while this process imports pytest.
        import pytest

        return int(pytest.main(words, plugins=[nursery]))


def _check_writable(path: Path) -> None:
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UsageError(
            f"--junitxml {path} cannot be written. Name a file in a folder that you can write to."
        )
