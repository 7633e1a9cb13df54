"""The standalone script: a failure that anyone with torch and the kernel can run."""

import functools
import inspect
import json
import math
import os
import re
import shutil
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from ..adapter.declaration import ATTRIBUTE
from ..adapter.registry import Spec, import_root
from ..case.captures import find as find_capture
from ..case.model import DTYPES, Case
from ..case.patterns import PATTERNS
from ..errors import UsageError
from ..oracle.numerics import PRECISIONS
from ..report.terminal import printable
from .inline import COPY_PREFIX, Inliner, adapters_folder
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
            if overwrite:
                (folder / NAME).unlink(missing_ok=True)
            with (folder / NAME).open("x", encoding="utf-8", errors="backslashreplace") as file:
                file.write(self.text)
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
    inliner = Inliner()
    kernels: dict[str, dict[str, Any]] = {}
    calls: list[dict[str, Any]] = []
    for name in dict.fromkeys(step.impl for step in failure.steps):
        recipe = runner.recipe(name, [step.case for step in failure.steps if step.impl == name])
        spec = runner.subjects[name].spec
        source = inliner.add(spec) if spec.built_in else _loader(spec)
        kernels[name] = recipe | {"source": source, "probe": recipe["probe"] and not spec.built_in}
    for name, case in failure.steps:
        for call in kernels[name]["calls"][case.id]:
            calls.append(call | {"impl": name, "case": Case.parse(call["case"])})

    result, case, kernel = failure.result, failure.steps[-1].case, kernels[failure.steps[-1].impl]
    cases = [call["case"] for call in calls]
    patterns = [PATTERNS[name] for name in dict.fromkeys(each.pattern for each in cases)]
    limits, hang = runner.limits, result.status == "timeout"
    text = _template().render(
        result=result,
        case=case,
        calls=calls,
        kernel=kernel,
        kernels=kernels,
        loads_files=any(not runner.subjects[name].spec.built_in for name in kernels),
        inliner=inliner,
        captures=any(each.capture for each in cases),
        captured=lambda digest: str(find_capture(digest)),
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
        timeout=math.ceil(limits.run + (runner.longest_run if hang else limits.compile)),
        poison=bool({"contract", "form"} & set(result.failed_checks)),
        patterns=[_plain(inspect.getsource(pattern)) for pattern in patterns],
        precision=PRECISIONS[f"torch.{DTYPES[case.dtype]}"],
        keywords=_keywords,
        DTYPES=DTYPES,
        ATTRIBUTE=ATTRIBUTE,
        LAST_CALL=LAST_CALL,
        PASSED=PASSED,
    )
    return Script(text, inliner.packages)


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
    )
    # Text from users and kernels enters only through these two.
    environment.filters |= {"literal": _literal, "comment": lambda text: printable(str(text))[:400]}
    return environment.from_string(files(__package__).joinpath("repro.py.jinja").read_text("utf-8"))


def _literal(value: object) -> str:
    plain = isinstance(value, str) and value.isascii()
    return json.dumps(value) if plain else repr(tuple(value) if isinstance(value, list) else value)


def _plain(pattern: str) -> str:
    """A pattern's source, for the script's `Inputs`, which has no case."""
    pattern = pattern.replace('t.case.dtype == "fp16"', "t.dtype == torch.float16")
    return re.sub(r"@pattern\ndef (\w+)\(t: Draft\) -> None", r"def pattern_\1(t)", pattern).rstrip()


def _keywords(call: dict[str, Any]) -> str:
    case = call["case"]
    special = {
        "scale": repr(case.softmax_scale),
        "sinks": "sinks" if case.sinks else "None",
        "return_lse": "True",
    }
    return ", ".join(f'"{key}": {special.get(key) or repr(getattr(case, key))}' for key in call["keywords"])


def _loader(spec: Spec) -> str:
    """The call of the script's `load` that gives a user's function."""
    module, _, function = spec.target.rpartition(":")
    folder = Path.cwd()
    if spec.file:
        folder = import_root(spec.file)
        module = spec.file.resolve().relative_to(folder).as_posix()
    return f"load({', '.join(map(_literal, (str(folder), module, function)))})"
