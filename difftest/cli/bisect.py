"""Find the commit at which a case began to fail."""

import argparse

from ..errors import UsageError
from ..flags import CALL_OPTIONS, add_options, as_words
from ..results.summary import FAILED, PASSED
from ..spec.case import Case
from ..text import printable
from ..tools.gate.bisect import bisect
from ..tools.gate.git import Repository
from ..tools.gate.revisions import uncommitted_note


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("good", metavar="GOOD", help="a git revision that passes the case")
    parser.add_argument("bad", metavar="BAD", help="a later one that fails it")
    parser.add_argument(
        "--case", action="append", required=True, metavar="ID", help="the id of the failing case"
    )
    parser.add_argument("--impl", action="append", required=True, help="the kernel, as for `difftest run`")
    add_options(parser, *CALL_OPTIONS)


def execute(arguments: argparse.Namespace) -> int:
    if arguments.case[1:] or arguments.impl[1:]:
        raise UsageError("a search follows one failure. Give one --case and one --impl.")
    words = [*as_words(arguments, CALL_OPTIONS), f"--case={Case.parse(arguments.case[0]).id}"]
    repository = Repository.here()
    for note in uncommitted_note(repository):
        print(printable(f"note: {note}"))
    suspects = bisect(repository, arguments.good, arguments.bad, arguments.impl[0], words)
    *skipped, (commit, outcome) = suspects.items()
    if skipped:
        lines = [f"The first bad commit is one of these {len(skipped) + 1}, since some could not be tested:"]
        lines += [f"  {repository.describe(each)} (skipped: {found.status})" for each, found in skipped]
        lines += [f"  {repository.describe(commit)} (bad)", "The last of them fails so:"]
    else:
        lines = [f"The first bad commit is {repository.describe(commit)}"]
    lines += [f"  {line}" for line in f"{outcome.status}: {outcome.text}".splitlines()]
    print("", *map(printable, lines), sep="\n")
    return FAILED if skipped else PASSED
