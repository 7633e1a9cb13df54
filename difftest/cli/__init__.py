"""The `difftest` command. Each subcommand is a module with `configure(parser)` and `execute(arguments)`."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from ..errors import UsageError
from ..results.summary import BAD_USAGE, INTERRUPTED
from . import audit, bench, bisect, cases, exec, gate, impls, report, run, shrink

_COMMANDS = (run, impls, cases, report, shrink, gate, bisect, bench, audit, exec)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # argparse would exit with 2, which here means an interruption.
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Users' text may not fit the locale.
    parser = _Parser(prog="difftest", description="Differential testing for attention kernels.")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    commands = {}
    for command in _COMMANDS:
        name = command.__name__.rpartition(".")[2]
        subparser = subparsers.add_parser(
            name, help=command.__doc__, description=command.__doc__, allow_abbrev=False
        )
        command.configure(subparser)
        commands[name] = command, subparser
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        if not words or words[0] not in commands:
            parser.parse_args(words)
        command, subparser = commands[words[0]]
        # The intermixed parser ignores `--`, which a revision with a leading dash needs.
        parse = subparser.parse_args if command in (exec, gate, bisect) else subparser.parse_intermixed_args
        return int(command.execute(parse(words[1:])))
    except UsageError as error:
        print(f"ERROR: {error}", file=sys.stderr)
        return BAD_USAGE
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return INTERRUPTED
