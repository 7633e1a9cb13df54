"""One revision in its worktree, and the run that is made of it."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...adapter import pin
from ...adapter.registry import split_alias
from ...errors import UsageError
from ...results.records import Run, Stored
from ...results.store import RUN, read_folder
from ...spec.auto import AUTO
from ...spec.suite import shipped_suites
from .git import Repository, Worktree, environment
from .proof import attest, make_pin


def python_path() -> dict[str, str]:
    """For a Python that starts in another folder, and must find the same difftest and packages."""
    entries = [*sys.path[: not sys.flags.safe_path], *filter(None, os.getenv("PYTHONPATH", "").split(":"))]
    return {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, entries))} if entries else {}


class Side:
    """The side keeps its own files two folders above `tree`, where the repository's name cannot clash."""

    def __init__(self, name: str, repository: Repository, tree: Worktree, elsewhere: Sequence[str]) -> None:
        self.name, self.tree, self._repository = name, tree, repository
        self.home = home = tree.root.parents[1]
        self._pin = make_pin(repository, tree, elsewhere, home / "loaded.jsonl")
        self.cwd, self.title = Path(self._pin.cwd), repository.describe(tree.commit)
        try:
            self.cwd.mkdir(parents=True, exist_ok=True)
        except OSError:
            raise UsageError(f"{repository.cwd} is not a folder in the {name}. Run from the root.") from None
        (home / "pin.json").write_text(json.dumps(asdict(self._pin)))
        # torch names a build's folder after the extension alone, so the two sides would share one.
        self.variables = {pin.VARIABLE: str(home / "pin.json"), "TORCH_EXTENSIONS_DIR": str(home / "builds")}

    def place(self, path: str) -> str | None:
        """What to call one of the user's files here. None if this revision lacks it."""
        if (inside := self._repository.relative(path)) is None:
            return os.path.abspath(self._repository.cwd / path)
        if not (file := self.tree.root / inside).is_file():
            return None
        relative = os.path.relpath(file, self.cwd)
        return (
            f"./{relative}" if relative.startswith("-") or relative in (*shipped_suites(), AUTO) else relative
        )

    def suite(self, name: str) -> str | None:
        return name if name in (*shipped_suites(), AUTO) else self.place(name)

    def impl(self, argument: str) -> str | None:
        alias, target = split_alias(argument, self.place)
        prefix = f"{alias}=" if alias else ""
        source, _, function = target.rpartition(":")
        if not source.endswith(".py"):
            return argument
        if (file := self.place(source)) is None:
            return None
        return f"{prefix}{'./' if '=' in file and file[0] != '/' else ''}{file}:{function}"

    def run(self, words: Sequence[str]) -> Stored:
        """`difftest run` with these words."""
        folder, log = self.home / "run", self.home / "output.txt"
        with log.open("wb") as output:
            child = self._command(["run", f"--out={folder}", *words], stdout=output, stderr=output)
        if not (folder / RUN).is_file():
            said = log.read_text(errors="replace").strip()[-2000:].removeprefix("ERROR: ")
            raise UsageError(f"the {self.name} did not run: {said or f'it ended with {child.returncode}'}")
        run, results = read_folder(folder)
        self.attest(run)
        return run, results

    def auto_cases(self, impls: Sequence[str], device: str | None) -> list[str]:
        """The ids of the suite `auto` for this revision's kernels. Raises UsageError if there are none."""
        words = [f"--impl={impl}" for impl in impls] + [f"--device={device}"] * bool(device)
        child = self._command(["cases", AUTO, "--ids", *words], capture_output=True, text=True)
        if child.returncode:
            raise UsageError(child.stderr.strip()[-2000:].removeprefix("ERROR: "))
        return list(child.stdout.split())

    def _command(self, words: Sequence[str], **streams: Any) -> subprocess.CompletedProcess[Any]:
        """An interruption kills it, and its workers end with it."""
        return subprocess.run(
            [sys.executable, "-P", "-m", "difftest", *words],
            cwd=self.cwd,
            env={**environment(), **python_path(), **self.variables},
            stdin=subprocess.DEVNULL,
            **streams,
        )

    def attest(self, run: Run) -> None:
        run.revision = self.tree.commit
        attest(run, self._pin, self.name)
