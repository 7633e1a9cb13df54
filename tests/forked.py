"""Runs `python -m difftest` in a fork of a process that has already made its imports."""

import gc
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["difftest.cli", "difftest.plugin.activate", "xdist.plugin", "xdist.dsession"]
)
# A command must not find the tests' own modules, as this process does.
_PATH = [entry for entry in sys.path if not Path(entry).resolve().is_relative_to(Path(__file__).parent)]


def run(words, env, timeout):
    """Return what `subprocess.run` would. Variables that Python reads as it starts have no effect."""
    with tempfile.NamedTemporaryFile("r") as out, tempfile.NamedTemporaryFile("r") as err:
        process = _context.Process(target=_main, args=(words, env, _PATH, out.name, err.name))
        process.start()
        try:
            process.join(timeout)
            if process.exitcode is None:
                raise subprocess.TimeoutExpired(words, timeout)
        finally:
            process.kill()
        return subprocess.CompletedProcess(words, process.exitcode, out.read(), err.read())


def _main(words, env, path, *outputs):
    gc.freeze()  # Otherwise the collector would walk, and so copy, all that was imported.
    for descriptor, name in enumerate(outputs, 1):
        with open(name, "ab") as file:
            os.dup2(file.fileno(), descriptor)
    os.environ.clear()
    os.environ.update(env)
    sys.path[:], sys.argv[1:] = [os.getcwd(), *path], words
    runpy.run_module("difftest", run_name="__main__", alter_sys=True)
