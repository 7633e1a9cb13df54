"""Try a kernel on small inputs, and print the decorator that fits it. No file is changed."""

import argparse
import shlex
from collections.abc import Iterable
from contextlib import closing

from ..adapter.registry import resolve
from ..errors import UsageError
from ..flags import add_options, as_words
from ..results.summary import FAILED, NOTHING_CHECKED, PASSED
from ..runner.planning import read_limits
from ..text import printable
from ..tools.init import summary
from ..tools.init.decorator import write_decorator
from ..tools.init.examine import confirm, examine, imprecision, search
from ..tools.init.trials import Trials

_OPTIONS = ("device", "timeout", "compile-timeout")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--impl", action="append", required=True, metavar="FILE.py:FUNC", help="the kernel, decorated or not"
    )
    add_options(parser, *_OPTIONS)
    parser.epilog = (
        "Exit codes: 0 nothing fails under the printed decorator, 1 a probable bug, a loss of precision or "
        "the need for a wrapper, 4 bad usage or a kernel that cannot run here, 5 no call gave an output."
    )


def execute(arguments: argparse.Namespace) -> int:
    spec, *more = resolve(arguments.impl)
    if more:
        raise UsageError(f"init takes one implementation at a time, and was given {len(more) + 1}.")
    limits = read_limits(arguments.timeout, arguments.compile_timeout)
    with closing(Trials(spec, arguments.device, limits)) as trials:
        _show([f"Trying {trials.info.name} on {trials.device}."])
        both = trials.device == "cuda" and not arguments.device
        devices = ["cuda", "cpu"] if both else [trials.device]
        first = search(trials, may_use_cpu=both)
        if not first.case:
            _show(summary.no_output(first, trials.device))
            return NOTHING_CHECKED
        found = examine(trials, first, devices)
        confirmed = confirm(found) if first.right else 0
        _show(summary.observations(found))
        _show(summary.decorator(write_decorator(found)))
        if imprecise := imprecision(found):
            _show(summary.imprecision(found, imprecise))
        if found.bugs:
            _show(summary.bugs(found))
        bug = found.bugs[0] if found.bugs else imprecise
        flags = shlex.join(as_words(arguments, ("impl", *_OPTIONS)))
        print(printable(summary.next_step(found, bug, confirmed, flags), lines=True))
        return FAILED if bug else PASSED


def _show(lines: Iterable[str]) -> None:
    print(printable("\n".join(lines), lines=True), end="\n\n", flush=True)
