"""Show which implementations can run here, and the remedy for those that can't."""

import argparse
from contextlib import closing

from ..adapter.registry import resolve
from ..flags import add_options
from ..report.terminal import columns
from ..runner.plan import Plan
from ..runner.process import Limits
from ..runner.runner import Runner
from ..text import printable
from ..toolchain.modes import hooks_enabled
from ..toolchain.target import named_target

_STATUS = {"emulated": "emulated", "compiled": "compiles only"}


def configure(parser: argparse.ArgumentParser) -> None:
    add_options(parser, "impl", "device")


def execute(arguments: argparse.Namespace) -> int:
    # A bad value of either variable is a usage error, and no remedy for each adapter.
    hooks_enabled()
    named_target()
    with closing(Runner(Plan.of(resolve(arguments.impl), arguments.device, Limits()))) as runner:
        found = runner.discovery
    rows = []
    for subject in found.subjects:
        info = subject.info
        takes = " ".join(info.dtypes) + "; " + (" ".join(info.features) or "no options")
        if subject.options and not subject.spec.variant:
            takes += "; variants: +" + " +".join(subject.options)
        status = "unavailable" if info.unavailable else _STATUS.get(info.mode, "available")
        row = info.name, status, info.version or "", info.unavailable or takes
        rows.append(list(map(printable, row)))
    print(f"On {found.environment.get('gpu', 'the CPU')}, with torch {found.environment['torch']}:")
    print("\n".join(columns(rows)))
    return 0
