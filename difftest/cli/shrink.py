"""Find the smallest case that fails the same way, and write a script that shows it."""

import argparse
import os
from contextlib import closing
from pathlib import Path

from ..adapter.registry import Spec, resolve
from ..errors import UsageError
from ..flags import CALL_OPTIONS, add_options
from ..results.store import new_folder
from ..results.summary import NOTHING_CHECKED
from ..runner.planning import read_limits, read_seconds
from ..spec.case import Case
from ..spec.files import file_mode
from ..triage.shrink.job import Job, say
from ..triage.shrink.origin import choose
from ..triage.shrink.rerun import find_sanitizer
from ..triage.shrink.runner import StepRunner
from ..triage.shrink.script import check_folder
from ..triage.shrink.suite_file import add_case

_BUDGET = 300.0
_TOOLS = ("memcheck", "racecheck", "initcheck", "synccheck")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("what", nargs="*", metavar="DIR|ID", help="the folder of a run, a case id, or both")
    add(
        "--case", action="append", default=[], metavar="ID", help="the case (default: DIR's smallest failure)"
    )
    add(
        "--impl", action="append", default=[], metavar="[NAME=]IMPL", help="the kernel, as for `difftest run`"
    )
    add_options(parser, *CALL_OPTIONS)
    add("--compile-only", action="store_true", help="shrink a failure to build, with no GPU")
    add("--budget", type=float, metavar="SECONDS", help=f"time allowed for the search (default: {_BUDGET:g})")
    add("--out", type=Path, metavar="DIR", help="where repro.py goes (default: a new folder in reports/)")
    add("--overwrite", action="store_true", help="replace the repro.py that is in --out")
    add("--add-to", type=Path, metavar="FILE.toml", help="add the smallest case to this suite")
    add(
        "--sanitize",
        nargs="?",
        const=_TOOLS[0],
        choices=_TOOLS,
        help="rerun the smallest case under this tool of compute-sanitizer (default: memcheck)",
    )


def execute(arguments: argparse.Namespace) -> int:
    folder, case, impl = _targets(arguments)
    budget = read_seconds("--budget", arguments.budget, _BUDGET)
    stored = choose(folder, case, impl) if folder else None
    if stored:
        case, spec, run = Case.parse(stored.result.case), stored.spec, stored.run.origin(stored.result.impl)
        arguments.compile_only |= run.compile_only and not arguments.device
        arguments.device = arguments.device or run.device
        arguments.timeout = run.timeout if arguments.timeout is None else arguments.timeout
        if arguments.delay_seed is None and run.impl(stored.result.impl).mode == "emulated":
            arguments.delay_seed = run.delay_seed
        arguments.strict_hazards |= bool(run.strict_hazards)
        if stored.others:
            say(f"Taking the smallest of {stored.others + 1:,} failures; --case and --impl choose another.")
    elif folder:
        say(f"NOTHING TO SHRINK: {folder} holds no {'such ' * bool(case or impl)}failure.")
        return NOTHING_CHECKED
    elif case is None or impl is None:
        raise UsageError("name the folder of a run, or both a case and --impl. See `difftest shrink --help`.")
    else:
        spec = _one(impl)

    # Bad input is refused now, and not after minutes of searching.
    limits = read_limits(arguments.timeout, arguments.compile_timeout)
    if arguments.compile_only and arguments.device == "cuda":
        raise UsageError("--compile-only uses no GPU. Leave --device out.")
    out = arguments.out or new_folder("shrink-")
    _check_writable(out)
    check_folder(out, overwrite=arguments.overwrite)
    if arguments.add_to:
        add_case(arguments.add_to, case, dry_run=True)
    sanitizer = (find_sanitizer(), arguments.sanitize) if arguments.sanitize else None

    device = "cpu" if arguments.compile_only else arguments.device
    options = arguments.delay_seed or 0, arguments.compile_only, arguments.strict_hazards
    with closing(StepRunner(spec, device, limits, *options)) as runner:
        return Job(runner, case, stored, budget, out, arguments.overwrite, arguments.add_to, sanitizer).run()


def _targets(arguments: argparse.Namespace) -> tuple[Path | None, Case | None, str | None]:
    folders = [Path(word) for word in arguments.what if os.path.isdir(word)]
    cases = list(map(Case.parse, arguments.case))
    for word in (word for word in arguments.what if not os.path.isdir(word)):
        try:
            cases.append(Case.parse(word))
        except UsageError as error:
            raise UsageError(f"{word} is neither the folder of a run nor a case: {error}") from None
    for what, given in (("folder", folders), ("case", cases), ("--impl", arguments.impl)):
        if len(set(given)) > 1:
            raise UsageError(f"shrink takes one {what} at a time, and was given {len(given)}.")
    return next(iter(folders), None), next(iter(cases), None), next(iter(arguments.impl), None)


def _one(argument: str) -> Spec:
    spec, *more = resolve([argument])
    if more:
        raise UsageError(f"--impl {argument} stands for {len(more) + 1} implementations. Name one.")
    return spec


def _check_writable(out: Path) -> None:
    file_mode(out)
    folder = next(path for path in (out, *out.absolute().parents) if os.path.exists(path))
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        raise UsageError(f"--out {out} cannot be written. Name a folder that you can write to.")
