"""Say whether a change broke a kernel, made it less accurate, or slowed it."""

import argparse
import math
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import UsageError
from ..flags import OPTIONS
from ..results import store

if TYPE_CHECKING:
    from ..tools.gate.findings import Comparison

_PASSED_ON = ("device", "timeout", "compile-timeout", "delay-seed")
_FOR_REVISIONS = ("suite", "case", "bench", "ledger", "n", *_PASSED_ON)


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("base", metavar="BASE", help="the folder of a run, or a git revision")
    add("head", metavar="HEAD", help="the same, with the change")
    add("--impl", action="append", help="what to test in two revisions; may be repeated")
    add("--suite", action="append", help="a shipped suite or FILE.toml; may be repeated (default: pr)")
    add("--bench", action="append", metavar="SUITE", help="also time this suite; may be repeated")
    for name in ("case", "ledger", "out", "overwrite", *_PASSED_ON):
        add(f"--{name}", **OPTIONS[name])
    add("-n", metavar="N|auto", help="workers (default: auto)")
    add("--same-bits", action="store_true", help="block unless the outputs are identical, bit for bit")
    add("--max-error-growth", default="10", metavar="PERCENT", help="of RMS error (default: 10)")
    add("--max-slowdown", default="3", metavar="PERCENT", help="of any timed case (default: 3)")


def execute(arguments: argparse.Namespace) -> int:
    from ..text import printable
    from ..tools.gate.findings import Comparison
    from ..tools.gate.outputs import PAGE, terminal_lines, write_outputs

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
    from ..tools.gate.outputs import FILES
    from ..tools.gate.revisions import RUN_FILES, SIDES

    out = Path(arguments.out or store.new_folder("gate-"))
    files = [out / name for name in FILES]
    runs = [out / side / name for side in SIDES for name in RUN_FILES] if arguments.impl else []
    with closing(store.FolderLock(out)):
        if not arguments.overwrite and any(file.exists() for file in (*files, *runs)):
            raise UsageError(f"--out {out} holds an earlier gate. Name another folder, or add --overwrite.")
        for file in files:
            file.unlink(missing_ok=True)
        yield out


def _is_run(argument: str) -> bool:
    return os.path.isfile(os.path.join(argument, store.RUN))


def _compare(arguments: argparse.Namespace, out: Path, notes: list[str]) -> "Comparison":
    from ..runner.planning import read_limits
    from ..tools.gate.compare import compare
    from ..tools.gate.findings import Policy
    from ..tools.gate.revisions import Order, run_revisions

    policy = Policy(
        same_bits=arguments.same_bits,
        max_error_growth=_fraction("--max-error-growth", arguments.max_error_growth),
        max_slowdown=_fraction("--max-slowdown", arguments.max_slowdown),
        timed=bool(arguments.bench),
    )
    sides = arguments.base, arguments.head
    given = {name: getattr(arguments, name.replace("-", "_")) for name in ("impl", *_FOR_REVISIONS)}
    flags = {name: "-n" if name == "n" else f"--{name}" for name, value in given.items() if value is not None}
    if any(map(_is_run, sides)) or (not arguments.impl and any(map(os.path.isdir, sides))):
        base, head = (store.read_folder(Path(side)) for side in sides)
        if flags:
            raise UsageError(
                f"two stored runs are compared as they are. Leave out {', '.join(flags.values())}."
            )
        if os.path.samefile(*sides):
            notes.append("The base and the head are the same run.")
        return compare(base, head, policy)
    if not arguments.impl:
        raise UsageError(
            f"{sides[0]} and {sides[1]} are not folders of runs. If they are revisions, name the kernel "
            "with --impl."
        )
    order = Order(
        impls=arguments.impl,
        suites=arguments.suite or ([] if arguments.case else ["pr"]),
        cases=arguments.case or [],
        benches=arguments.bench or [],
        ledgers=arguments.ledger or [],
        device=arguments.device,
        limits=read_limits(arguments.timeout, arguments.compile_timeout),
        options=[f"{flags[name]}={given[name]}" for name in ("n", *_PASSED_ON) if name in flags],
    )
    return compare(*run_revisions(sides, order, out.resolve(), notes), policy)


def _fraction(flag: str, text: str) -> float:
    try:
        percent = float(text.removesuffix("%"))
    except ValueError:
        percent = math.nan
    if not 0 < percent < math.inf:
        raise UsageError(f"{flag} {text}: use a positive number of percent.")
    return percent / 100
