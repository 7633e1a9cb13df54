"""Find the commit at which a case began to fail."""

import argparse

from ..errors import UsageError
from ..flags import OPTIONS
from ..results.summary import FAILED, PASSED
from ..spec.case import Case
from ..text import printable

_PASSED_ON = ("device", "timeout", "compile-timeout", "delay-seed")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("good", metavar="GOOD", help="a git revision that passes the case")
    parser.add_argument("bad", metavar="BAD", help="a later one that fails it")
    parser.add_argument("--case", action="append", required=True, metavar="ID", help="the case's id")
    parser.add_argument("--impl", action="append", required=True, help="a name, FILE.py:FUNC or MODULE:FUNC")
    for name in _PASSED_ON:
        parser.add_argument(f"--{name}", **OPTIONS[name])


def execute(arguments: argparse.Namespace) -> int:
    from ..tools.gate.bisect import bisect
    from ..tools.gate.git import Repository
    from ..tools.gate.revisions import uncommitted_note

    if arguments.case[1:] or arguments.impl[1:]:
        raise UsageError("a search follows one failure. Give one --case and one --impl.")
    given = {name: getattr(arguments, name.replace("-", "_")) for name in _PASSED_ON}
    given["case"] = Case.parse(arguments.case[0]).id
    words = [f"--{name}={value}" for name, value in given.items() if value is not None]
    repository = Repository.here()
    for note in uncommitted_note(repository):
        print(printable(f"note: {note}"))
    *skipped, (commit, outcome) = bisect(repository, arguments.good, arguments.bad, arguments.impl[0], words)
    if skipped:
        lines = [f"The first bad commit is one of these {len(skipped) + 1}, since some could not be tested:"]
        lines += [
            f"  {repository.describe(each.commit)} (skipped: {each.outcome.status})" for each in skipped
        ]
        lines += [f"  {repository.describe(commit)} (bad)", "The last of them fails so:"]
    else:
        lines = [f"The first bad commit is {repository.describe(commit)}"]
    lines += [f"  {line}" for line in f"{outcome.status}: {outcome.text}".splitlines()]
    print("", *map(printable, lines), sep="\n")
    return FAILED if skipped else PASSED
