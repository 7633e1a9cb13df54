"""Show which implementations can run here, and the remedy for those that can't."""

import argparse

from ..flags import OPTIONS


def configure(parser: argparse.ArgumentParser) -> None:
    for name in ("impl", "device"):
        parser.add_argument(f"--{name}", **OPTIONS[name])


def execute(arguments: argparse.Namespace) -> int:
    from ..adapter.registry import resolve
    from ..report.terminal import columns
    from ..runner.discovery import discover
    from ..runner.process import Limits
    from ..text import printable
    from ..toolchain.modes import hooks_enabled
    from ..toolchain.target import named_target

    # A bad value of either variable is a usage error, and no remedy for each adapter.
    hooks_enabled()
    named_target()
    found = discover(resolve(arguments.impl or []), arguments.device, Limits())
    rows = []
    for subject in found.subjects:
        info = subject.info
        takes = " ".join(info.dtypes) + "; " + (" ".join(info.features) or "no options")
        if subject.options and not subject.spec.variant:
            takes += "; variants: +" + " +".join(subject.options)
        status = (
            "unavailable"
            if info.unavailable
            else {"emulated": "emulated", "compiled": "compiles only"}.get(info.mode, "available")
        )
        rows.append(
            [printable(text) for text in (info.name, status, info.version or "", info.unavailable or takes)]
        )
    print(f"On {found.environment.get('gpu', 'the CPU')}, with torch {found.environment['torch']}:")
    print("\n".join(columns(rows)))
    return 0
