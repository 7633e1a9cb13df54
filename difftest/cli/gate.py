"""Say whether a change broke a kernel, made it less accurate, or slowed it."""

import argparse
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import UsageError
from ..flags import CALL_OPTIONS, add_options, as_words
from ..results import store
from ..runner.planning import read_limits
from ..spec.case import Case
from ..text import printable
from ..tools.gate.commands import RevisionCommands, StoredCommands
from ..tools.gate.compare import compare
from ..tools.gate.findings import Comparison, Policy
from ..tools.gate.git import Repository
from ..tools.gate.origins import describe
from ..tools.gate.outputs import FILES, PAGE, terminal_lines, write_outputs
from ..tools.gate.revisions import SIDES, Order, run_revisions

_FOR_REVISIONS = ("impl", "suite", "bench", "ledger", "n", "emulate", *CALL_OPTIONS)
_PERCENT = {"max-error-growth": "10", "max-slowdown": "3"}  # the defaults


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("base", metavar="BASE", help="the folder of a run, or a git revision")
    add("head", metavar="HEAD", help="the same, with the change")
    add("--impl", action="append", help="what to test in two revisions; may be repeated")
    add("--suite", action="append", help="a shipped suite or FILE.toml; may be repeated (default: pr)")
    add("--bench", action="append", metavar="SUITE", help="also time this suite; may be repeated")
    case_help = "run the case with this id, or compare only it in two stored runs; may be repeated"
    add("--case", action="append", default=[], metavar="ID", help=case_help)
    add_options(parser, "ledger", "out", "overwrite", "emulate", *CALL_OPTIONS)
    add("-n", metavar="N|auto", help="workers (default: auto)")
    add("--same-bits", action="store_true", help="block unless the outputs are identical, bit for bit")
    add(
        "--max-error-growth",
        default=_PERCENT["max-error-growth"],
        metavar="PERCENT",
        help="of RMS error (default: 10)",
    )
    add(
        "--max-slowdown",
        default=_PERCENT["max-slowdown"],
        metavar="PERCENT",
        help="of any timed case (default: 3)",
    )


def execute(arguments: argparse.Namespace) -> int:
    notes: list[str] = []
    with _claim(arguments) as out:
        try:
            comparison = _compare(arguments, out, notes)
        except UsageError as error:
            comparison = Comparison(refusals=[str(error)])
        except OSError as error:
            comparison = Comparison(refusals=[f"{error.filename or 'the system'}: {error.strerror}."])
        comparison.notes[:0] = notes
        write_outputs(comparison, out)
        lines = [*terminal_lines(comparison), printable(f"report: {out / PAGE}"), comparison.sentence]
        print("\n".join(lines), flush=True)
    if comparison.refusals:
        raise UsageError(printable("\n  ".join(comparison.refusals[:10]), lines=True))
    return comparison.code


@contextmanager
def _claim(arguments: argparse.Namespace) -> Iterator[Path]:
    """The folder for the outputs, locked, and with no verdict left in it that could be taken for this one."""
    out = Path(arguments.out or store.new_folder("gate-"))
    files = [out / name for name in FILES]
    runs = [out / side / name for side in SIDES for name in store.RUN_FILES] if arguments.impl else []
    with store.locked_folder(out):
        if not arguments.overwrite and any(file.exists() for file in (*files, *runs)):
            raise UsageError(f"--out {out} holds an earlier gate. Name another folder, or add --overwrite.")
        for file in files:
            file.unlink(missing_ok=True)
        yield out


def _compare(arguments: argparse.Namespace, out: Path, notes: list[str]) -> Comparison:
    policy = Policy(
        same_bits=arguments.same_bits,
        max_error_growth=_fraction("--max-error-growth", arguments.max_error_growth),
        max_slowdown=_fraction("--max-slowdown", arguments.max_slowdown),
        timed=bool(arguments.bench),
    )
    defaults = {f"--{name}={value}" for name, value in _PERCENT.items()}
    options = [word for word in as_words(arguments, ["same-bits", *_PERCENT]) if word not in defaults]
    sides = arguments.base, arguments.head
    has_run = any(os.path.isfile(os.path.join(side, store.RUN)) for side in sides)
    if has_run or (not arguments.impl and any(map(os.path.isdir, sides))):
        base, head = (store.read_folder(Path(side)) for side in sides)
        given = (name for name in _FOR_REVISIONS if any(as_words(arguments, [name])))
        if flags := ", ".join("-n" if name == "n" else f"--{name}" for name in given):
            raise UsageError(f"two stored runs are compared as they are. Leave out {flags}.")
        if os.path.samefile(*sides):
            notes.append("The base and the head are the same run.")
        stored = {result.case for result in (*base[1], *head[1])}
        only = [case if case in stored else Case.parse(case).id for case in arguments.case]
        found = compare(base, head, policy, StoredCommands(sides, options), only)
        folders = [Path(side) for side in sides]
    elif arguments.impl:
        order = _order(arguments)
        base, head = run_revisions(sides, order, out.resolve(), notes)
        repository = Repository.here()
        arguments.device = head[0].device  # The default may be another where a command is run.
        commands = RevisionCommands(
            commits=[base[0].revision, head[0].revision],
            options=[*as_words(arguments, ["ledger", *CALL_OPTIONS]), *options],
            suites=order.suites,
            cases=order.cases,
            benches=order.benches,
            folder="/".join(repository.cwd.relative_to(repository.root).parts),
        )
        found, folders = compare(base, head, policy, commands), [out / side for side in SIDES]
    else:
        raise UsageError(
            f"{sides[0]} and {sides[1]} are not folders of runs. If they are revisions, name the kernel "
            "with --impl."
        )
    described = zip(SIDES, sides, (base[0], head[0]), folders, strict=True)
    found.origins = [describe(*each, out) for each in described]
    return found


def _order(arguments: argparse.Namespace) -> Order:
    return Order(
        impls=arguments.impl,
        suites=arguments.suite or ([] if arguments.case else ["pr"]),
        cases=arguments.case,
        benches=arguments.bench or [],
        ledgers=arguments.ledger,
        device=arguments.device,
        limits=read_limits(arguments.timeout, arguments.compile_timeout),
        options=[*as_words(arguments, ["n"], "-"), *as_words(arguments, ["emulate", *CALL_OPTIONS])],
    )


def _fraction(flag: str, text: str) -> float:
    try:
        percent = float(text.removesuffix("%"))
    except ValueError:
        percent = math.nan
    if not 0 < percent < math.inf:
        raise UsageError(f"{flag} {text}: use a positive number of percent.")
    return percent / 100
