"""The standalone script: a failure that anyone with torch and the kernel can run."""

import functools
import math
import os
import shutil
import sys
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from ...adapter.declaration import ATTRIBUTE
from ...adapter.registry import Spec, import_root
from ...errors import UsageError
from ...results.store import write_atomically
from ...spec.captures import find as find_capture
from ...spec.case import Case
from ...text import printable
from . import parts
from .calls import call_text, kernel_text, literal
from .inline import Inliner, adapter_of
from .modules import COPY_PREFIX, Name, adapters_folder
from .runner import Runner
from .search import Failure, Rate

NAME = "repro.py"
# The script prints these before the call that should fail, and when nothing did.
LAST_CALL, PASSED = "The call under test:", "PASS: every check held."
_SCRIPT_MISS = 0.001


@dataclass
class Script:
    text: str
    packages: set[str]  # of ours, which it imports from copies beside it

    def write(self, folder: Path, *, overwrite: bool) -> Path:
        check_folder(folder, overwrite=overwrite)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            write_atomically(folder / NAME, self.text.encode(errors="backslashreplace"))
            for name in self.packages:
                source, target = adapters_folder() / name, folder / f"{COPY_PREFIX}{name}"
                shutil.copytree(
                    source, target, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True
                )
        except OSError as error:
            raise UsageError(f"--out {folder}: {error.strerror}. Name another folder.") from None
        return folder / NAME


def check_folder(folder: Path, *, overwrite: bool) -> None:
    ours = [NAME, *(f"{COPY_PREFIX}{path.parent.name}" for path in adapters_folder().glob("*/__init__.py"))]
    for path in (folder / name for name in ours):
        if not overwrite and (path.is_symlink() or path.exists()):
            raise UsageError(f"{path} exists. Name another --out, or add --overwrite to replace it.")


def render(runner: Runner, failure: Failure, rate: Rate, passing: list[str]) -> Script:
    names = list(dict.fromkeys(step.impl for step in failure.steps))
    specs = {name: runner.subjects[name].spec for name in names}
    kernels: dict[str, dict[str, Any]] = {
        name: runner.recipe(name, [step.case for step in failure.steps if step.impl == name])
        | {"variable": f"kernel{number if names[1:] else ''}"}
        for number, name in enumerate(names, 1)
    }
    calls = [
        call | {"impl": name, "case": Case.parse(call["case"]), "declared": kernels[name]["declared"]}
        for name, case in failure.steps
        for call in kernels[name]["calls"][case.id]
    ]
    adapters = {name: adapter_of(spec) for name, spec in specs.items() if spec.built_in}
    loads_files = len(adapters) < len(specs)
    roots = ["load"] * loads_files + ["Kernel"] + ["rehearse"] * (len(calls) > 1) + ["check"]
    inliner = Inliner(
        parts.sections([name for name, _ in adapters.values()], roots),
        parts.tailoring(
            calls, ["main", "attention", "case", *(each["variable"] for each in kernels.values())]
        ),
    )
    spelt = {root: inliner.spelling(Name(parts.HARNESS, root)) for root in (*roots, "Case")}
    for call in calls:
        call["text"] = call_text(call, kernels[call["impl"]]["variable"], spelt["Case"])
        call["kernel"] = kernel_text(call, spelt["Kernel"])
    for name, kernel in kernels.items():
        if name in adapters:
            kernel |= {"source": inliner.spelling(adapters[name][0]) + adapters[name][1], "probe": False}
        else:
            kernel["source"] = f"{spelt['load']}({_whereabouts(specs[name])})"

    result, limits = failure.result, runner.limits
    text = _template().render(
        result=result,
        case=failure.steps[-1].case,
        calls=calls,
        spelt=spelt,
        kernel=kernels[failure.steps[-1].impl],
        kernels=kernels.values(),
        loads_files=loads_files,
        imports=_import_lines(inliner.imports | {"import faulthandler", "import sys", "import torch"}),
        sections=inliner.sections,
        captures={digest: str(find_capture(digest)) for call in calls if (digest := call["case"].capture)},
        python_path=[
            str(Path(entry).resolve())
            for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep)
            if entry
        ],
        versions={name: runner.subjects[name].info.version for name in kernels} | runner.environment,
        device="cuda" if runner.subject.info.mode == "compiled" else runner.device,
        delay_seed=runner.delay_seed,
        passing=passing,
        rate=rate,
        attempts=rate.tries(_SCRIPT_MISS) if rate.flaky else 1,
        # The script cannot tell compiling from running, so it allows for what a whole run has taken.
        timeout=math.ceil(
            limits.run + (runner.longest_run if result.status == "timeout" else limits.compile)
        ),
        ATTRIBUTE=ATTRIBUTE,
        LAST_CALL=LAST_CALL,
        PASSED=PASSED,
    )
    return Script(text, inliner.packages)


def _import_lines(statements: set[str]) -> list[list[str]]:
    """Those of the standard library, and the others. Each module has one `from` line."""
    names: dict[str, list[str]] = {}
    for statement in sorted(each for each in statements if each.startswith("from ")):
        start, _, name = statement.partition(" import ")
        names.setdefault(start, []).append(name)
    lines = sorted(each for each in statements if each.startswith("import "))
    lines += [f"{start} import {', '.join(each)}" for start, each in names.items()]
    standard = [line for line in lines if line.split()[1].partition(".")[0] in sys.stdlib_module_names]
    return [standard, [line for line in lines if line not in standard]]


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
    )
    # Text from users and kernels enters only through these two.
    environment.filters |= {"literal": literal, "comment": lambda text: printable(str(text))[:400]}
    return environment.from_string(files(__package__).joinpath("repro.py.jinja").read_text("utf-8"))


def _whereabouts(spec: Spec) -> str:
    """The arguments with which the script's `load` finds a user's function."""
    module, _, function = spec.target.rpartition(":")
    folder = Path.cwd()
    if spec.file:
        folder = import_root(spec.file)
        module = spec.file.resolve().relative_to(folder).as_posix()
    return ", ".join(map(literal, (str(folder), module, function)))
