"""Run an unchanged Blackwell script: natively on Blackwell, emulated on Hopper."""

import argparse
import runpy
import sys
import traceback
from importlib import import_module
from pathlib import Path

from ..errors import Unavailable, UsageError
from ..flags import add_options
from ..results.summary import FAILED, NOTHING_CHECKED
from ..text import plural
from ..toolchain.frontend import require_assembler
from ..toolchain.modes import EMULATED, choose_mode, hooks_enabled
from .dsv4_fallback import Dsv4Fallback


def configure(parser: argparse.ArgumentParser) -> None:
    add_options(parser, "delay-seed", "emulate", "strict-hazards")
    parser.add_argument("script", type=Path, metavar="SCRIPT", help="a Python script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="...", help="the script's arguments")


def execute(arguments: argparse.Namespace) -> int:
    if not arguments.script.is_file():
        raise UsageError(f"{arguments.script}: no such file. Name a Python script.")
    hooks_enabled()  # A bad value is reported on any machine.
    import torch

    if not torch.cuda.is_available():
        raise UsageError(f"exec needs a Hopper or Blackwell GPU, and torch {torch.__version__} sees none.")
    try:
        mode = choose_mode("sm_100a", capability := torch.cuda.get_device_capability(), arguments.emulate)
        if mode == EMULATED:
            require_assembler()
    except Unavailable as remedy:
        raise UsageError(f"exec {remedy}.") from None
    if mode != EMULATED:
        _say("running natively")
        return _run(arguments.script, arguments.arguments)

    from ..toolchain.session import Session

    # A script that calls FlashAttention 4 should get its Blackwell kernel too.
    import_module("difftest.impls.flash_attention_4").choose_blackwell_kernel("cuda")
    _say(f"sm_100a kernels run EMULATED on this {torch.cuda.get_device_name()}; timings mean nothing")
    session = Session(mode, "sm_100a", arguments.delay_seed or 0, "sm_{}{}a".format(*capability))
    with session.active():
        code = _run(arguments.script, arguments.arguments)
    _say(f"{plural(session.launches, 'call')} of emulated kernels")
    for kernel in session.native:
        _say(f"ran as Hopper code, and not emulated: {kernel}")
    if session.blind:
        _say(session.blind)
    for hazard in session.hazards:
        _say(f"{'error' if hazard.is_error else 'warning'}: {hazard}")
    if session.fault:
        _say(f"the script {'had' if code else 'went on after'}: {session.fault}")
    if session.fault or any(hazard.is_error or arguments.strict_hazards for hazard in session.hazards):
        return code or FAILED
    return code or (0 if session.launches else NOTHING_CHECKED)


def _say(text: str) -> None:
    print(f"difftest exec: {text}", file=sys.stderr, flush=True)


def _run(script: Path, arguments: list[str]) -> int:
    """Run the script as `python script` would, and return its exit code."""
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    sys.meta_path.append(fallback := Dsv4Fallback(script, _say))
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return FAILED
    except Exception:
        traceback.print_exc()
        return FAILED
    finally:
        if origin := fallback.origin():
            _say(f"FmhaKernel was {origin}")
    return 0
