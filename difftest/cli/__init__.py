"""The `difftest` command. Each subcommand is a module with `configure(parser)` and `execute(arguments)`."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import NoReturn, TextIO

from ..errors import UsageError, explain
from ..results.summary import BAD_USAGE, INTERRUPTED
from ..text import printable
from ..version import version

_COMMANDS = (
    "run",
    "init",
    "impls",
    "cases",
    "report",
    "shrink",
    "gate",
    "bisect",
    "history",
    "bench",
    "audit",
    "exec",
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # argparse would exit with 2, which here means an interruption.
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Users' text may not fit the locale.
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        if any("\0" in word for word in words):
            raise UsageError("an argument has a NUL character. Remove it.")
        if words == ["--version"]:
            print(f"difftest {version()}")
            return 0
        code = _execute(words)
        print(end="", flush=True)  # Output that was lost must not go with a success.
        return code
    except UsageError as error:
        return _refuse(error)
    except (KeyboardInterrupt, BrokenPipeError):
        return INTERRUPTED
    except OSError as error:
        return _refuse(UsageError(f"{error.filename or 'a file or the output'}: {explain(error)}"))
    finally:
        _flush_or_drop(sys.stdout)
        _flush_or_drop(sys.stderr)


def _execute(words: list[str]) -> int:
    parser = _Parser(prog="difftest", description="Differential testing for attention kernels.")
    parser.add_argument("--version", action="store_true", help="print the release of difftest")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    # To start quickly, import only the command that is asked for.
    chosen = [name for name in words[:1] if name in _COMMANDS]
    for name in chosen or _COMMANDS:
        command = import_module(f".{name}", __name__)
        subparser = subparsers.add_parser(
            name, help=command.__doc__, description=command.__doc__, allow_abbrev=False
        )
        command.configure(subparser)
    if not chosen:
        parser.parse_args(words)  # It prints the help, or refuses.
        parser.error("name the command first")
    # The intermixed parser ignores `--`, which a revision with a leading dash needs.
    parse = subparser.parse_args if name in ("exec", "gate", "bisect") else subparser.parse_intermixed_args
    return int(command.execute(parse(words[1:])))


def _refuse(error: UsageError) -> int:
    with suppress(OSError):
        print(f"ERROR: {printable(str(error), lines=True)}", file=sys.stderr)
    return BAD_USAGE


def _flush_or_drop(stream: TextIO) -> None:
    """Python would try again as it exits, and then replace the exit code."""
    try:
        print(end="", file=stream, flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
