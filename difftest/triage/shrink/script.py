"""Writes `repro.py`: a failure that anyone with the kernel can run, in at most 80 lines.

A standalone script gives stored inputs their strides, and compares each result with its stored reference and
bound. Any other calls `check_case`. Both end by printing `Outcome:` and a JSON list of failure codes.
"""

import functools
import math
import os
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from ...adapter.declaration import ATTRIBUTE
from ...errors import UsageError
from ...results.failures import Code
from ...results.store import write_atomically
from ...text import printable
from .calls import axes, call_lines, import_folder, import_lines, input_comments, input_lines, literal
from .runner import StepRunner
from .search import Failure, Rate

NAME, MAX_LINES = "repro.py", 80
# The script prints these before the call that should fail, and before the JSON list of its failures.
LAST_CALL, OUTCOME = "The call under test:", "Outcome:"
# No more calls than these would fit in a standalone script.
_TENSOR_FILES = ("repro.safetensors", "repro-earlier1.safetensors", "repro-earlier2.safetensors")
_CALLS_FILE = "repro_calls.py"
_FILES = (NAME, _CALLS_FILE, *_TENSOR_FILES)
_MAX_ELEMENTS = 2**24  # of the inputs and the output; their file then takes up to about 300 MB
_SCRIPT_MISS = 0.001
# A script that calls check_case must also load the checks, within the time that it allows for a hang.
_LOADING_SECONDS = 10


@dataclass
class Script:
    files: dict[str, bytes]  # by name
    standalone: bool  # it compares with stored tensors, and does not call check_case

    def write(self, folder: Path, *, overwrite: bool) -> Path:
        check_folder(folder, overwrite=overwrite)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for name in reversed(_FILES):
                if name in self.files:
                    write_atomically(folder / name, self.files[name])
                else:
                    (folder / name).unlink(missing_ok=True)
        except OSError as error:
            raise UsageError(f"--out {folder}: {error.strerror}. Name another folder.") from None
        return folder / NAME


def check_folder(folder: Path, *, overwrite: bool) -> None:
    for path in (folder / name for name in _FILES):
        if not overwrite and (path.is_symlink() or path.exists()):
            raise UsageError(f"{path} exists. Name another --out, or add --overwrite to replace it.")


def render(
    runner: StepRunner, failure: Failure, rate: Rate, passing: list[str], *, standalone: bool = True
) -> Script:
    """Returns a standalone script if one is wanted and will do, or else one that calls check_case."""
    writer = _Writer(runner, failure, rate, passing)
    return (standalone and writer.tensors_suffice() and writer.standalone()) or writer.with_check_case()


class _Writer:
    def __init__(self, runner: StepRunner, failure: Failure, rate: Rate, passing: list[str]) -> None:
        self._runner, self._rate, self._passing = runner, rate, passing
        self._steps, self._result = failure
        last, *others = dict.fromkeys(step.impl for step in reversed(self._steps))
        self._variables = {name: f"kernel{n}" for n, name in enumerate(others, 2)} | {last: "kernel"}

    def tensors_suffice(self) -> bool:
        """Returns whether calling the kernel on stored tensors can show the failure."""
        result, cases = self._result, [step.case for step in self._steps]
        breach = "contract" in result.failed_checks or self._runner.subject.spec.emulate
        further_checks = any(c.nan or c.misshape or c.batch_invariant or c.lse_invariant for c in cases)
        as_a_server = any(c.replay or c.side_stream for c in cases)
        elements = sum(
            c.batch * (c.heads_q * c.seqlen_q + c.heads_kv * c.all_keys) * (c.head_dim + c.head_dim_v)
            + c.batch
            * c.seqlen_q
            * (c.heads_q * c.seqlen_k * bool(c.mask) + (c.topk or 0) + (c.extra_topk or 0))
            for c in cases
        )
        large = elements > _MAX_ELEMENTS or any(c.far for c in cases) or len(cases) > len(_TENSOR_FILES)
        only_built = self._runner.subject.info.mode == "compiled"
        statistics = any(
            x.code == Code.NOISY or (x.code == Code.BIASED and x.tensor != "out") for x in result.failures
        )
        return not (breach or further_checks or statistics or as_a_server or large or only_built)

    def standalone(self) -> Script | None:
        """Returns the script that needs only torch, safetensors and the kernel, if it fits."""
        calls: list[dict[str, Any]] = []
        files = {}
        with tempfile.TemporaryDirectory() as folder:
            for impl, case in self._steps:
                for call in self._runner.recipe(impl, case, folder):
                    calls.append(call | {"impl": impl, "variable": self._variables[impl]})
                    calls[-1]["data"] = Path(call["file"]).read_bytes()
        if len(calls) > len(_TENSOR_FILES) or any(
            call["has_plan"] or call["converts_outputs"] for call in calls
        ):
            return None
        for call, name in zip([calls[-1], *calls[:-1]], _TENSOR_FILES, strict=False):
            call["name"], files[name] = name, call["data"]
        probes = {
            f"{call['variable']}.{ATTRIBUTE}.probe(DEVICE.type)": None
            for call in calls
            if call["has_probe"] and not self._runner.subjects[call["impl"]].spec.built_in
        }
        run = "`python repro.py`"
        if calls[-1]["cute_arch"] == "sm_100a":
            delay = f"--delay-seed {self._runner.delay_seed} " * bool(self._runner.delay_seed)
            run += f" on a Blackwell GPU, or `difftest exec {delay}repro.py` on Hopper"
        imports = [self._path_line(), *self._import_lines(), *probes]
        named = any(fields for call in calls for fields in call["tuples"].values())
        context = {"calls": calls, "imports": imports, "has_named_tuple": named, "timeout": self._timeout()}
        text = self._text("standalone", run, **context)
        return Script({NAME: text} | files, standalone=True) if text else None

    def with_check_case(self) -> Script:
        *earlier, (impl, case) = self._steps
        kernels = self._import_lines()
        if earlier:
            rows = (f"    ({self._variables[step.impl]}, {literal(step.case.id)})," for step in earlier)
            kernels += ["EARLIER = [  # the calls that the failure needs first", *rows, "]"]
        context = {
            "case": case.id,
            "call": self._runner.recipe(impl, case, None)[-1],
            "has_earlier": bool(earlier),
            "captures": sorted({step.case.capture for step in self._steps if step.case.capture}),
            "timeout": self._timeout() + _LOADING_SECONDS + math.ceil(self._runner.longest_run),
        }
        fill = functools.partial(self._text, "check_case", "`python repro.py`", **context)
        if text := fill(imports=[self._path_line(), *kernels]):
            return Script({NAME: text}, standalone=False)
        text = fill(imports=[self._path_line(), "from repro_calls import *"])
        assert text, "the rest of the script has a fixed length, but for a line for each of the inputs"
        start = ["import sys", "from pathlib import Path", "", "HERE = Path(__file__).parent"]
        return Script({NAME: text, _CALLS_FILE: _encoded([*start, *kernels])}, standalone=False)

    def _path_line(self) -> str:
        """The kernel is looked for where it was, and then beside the script, which may have moved."""
        folders = (import_folder(self._runner.subjects[name].spec) for name in self._variables)
        inherited = (
            Path(entry).resolve() for entry in os.getenv("PYTHONPATH", "").split(os.pathsep) if entry
        )
        first, last = ([literal(str(path)) for path in paths if path] for paths in (folders, inherited))
        return f"sys.path[:0] = [{', '.join(dict.fromkeys([*first, 'str(HERE)', *last]))}]"

    def _import_lines(self) -> list[str]:
        """In the order of their first calls, as in the worker."""
        names = dict.fromkeys(step.impl for step in self._steps)
        specs = {self._variables[name]: self._runner.subjects[name].spec for name in names}
        return [line for variable, spec in specs.items() for line in import_lines(spec, variable)]

    def _timeout(self) -> int:
        """The script cannot tell compiling from running, so it allows for what a whole run has taken."""
        limits, hang = self._runner.limits, self._result.status == "timeout"
        return math.ceil(limits.run + (self._runner.longest_run if hang else limits.compile))

    def _text(self, kind: str, run: str, **context: Any) -> bytes | None:
        """Returns the script, with as much of its header as fits, or None if too little does."""
        runner, rate, template = self._runner, self._rate, _templates().get_template(f"{kind}.py.jinja")
        options = {
            "delay_seed": runner.delay_seed,
            "emulate": runner.subject.spec.emulate,
            "strict_hazards": runner.strict_hazards,
        }
        body = template.render(
            device="cuda" if runner.subject.info.mode == "compiled" else runner.device,
            options="".join(f", {name}={value}" for name, value in options.items() if value),
            attempts=rate.tries(_SCRIPT_MISS) if rate.flaky else 1,
            crashes=self._result.status == "crash",
            **context,
        )
        seen, *details = (self._result.diagnosis or "it passed").splitlines()[:8]
        versions = {name: runner.subjects[name].info.version for name in self._variables} | runner.environment
        # No user's text is in the first two lines, where Python would look for an encoding.
        start = [
            "An attention call that goes wrong. This script exits with 0 once it is right.",
            f"Run {run}. For a memory checker, `--bare` drops the guard bands and checks.",
            f"Kernel: {self._result.impl}",
            f"Case:   {self._steps[-1].case.id}",
            f"With:   {', '.join(f'{name} {version}' for name, version in versions.items() if version)}",
            f"Seen:   {seen}",
        ]
        flaky = [f"Flaky:  it failed in {rate.hits} of {rate.runs} fresh processes"] * (
            rate.flaky and rate.hits > 0
        )
        if len(start) + len(body.splitlines()) > MAX_LINES:
            body = body.replace("\n\n\n", "\n\n")
        if (free_lines := MAX_LINES - len(start) - len(body.splitlines())) < 0:
            return None
        notes = [*flaky, *(f"Passes: {line}" for line in self._passing)]
        more = [f"        {line}" for line in details[: max(0, free_lines - len(notes[:3]))]]
        header = [f"# {printable(line)[:400]}" for line in [*start, *[*more, *notes][:free_lines]]]
        return _encoded([*header, *body.splitlines()])


def _encoded(lines: Iterable[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode(errors="backslashreplace")


@functools.cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["literal"] = literal
    environment.globals.update(axes=axes, call_lines=call_lines, LAST_CALL=LAST_CALL, OUTCOME=OUTCOME)
    environment.globals.update(input_lines=input_lines, input_comments=input_comments)
    return environment
