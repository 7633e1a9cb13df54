"""The user's repository, and worktrees of it that leave no trace."""

import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ...errors import UsageError

_SETTINGS = (
    f"core.hooksPath={os.devnull}",
    "core.fsmonitor=false",
    "core.sparseCheckout=false",
    "submodule.recurse=false",
    "gc.auto=0",
    "log.showSignature=false",
)
GIT = ("git", "--no-optional-locks", *(word for setting in _SETTINGS for word in ("-c", setting)))
# Inside a hook these name the user's own index and tree.
_LOCAL = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX")
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def environment() -> dict[str, str]:
    return {key: value for key, value in os.environ.items() if key not in _LOCAL}


def git(folder: Path, *words: str | Path, variables: Mapping[str, str] | None = None) -> str:
    env = {**environment(), "LC_ALL": "C", **(variables or {})}
    try:
        done = subprocess.run(
            [*GIT, *words], cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True
        )
    except FileNotFoundError:
        raise UsageError("git is not installed, and revisions need it.") from None
    if done.returncode:
        raise UsageError(f"git {words[0]} failed: {done.stderr.decode(errors='replace').strip()}")
    return os.fsdecode(done.stdout).removesuffix("\n")


def _listed(folder: Path, *words: str) -> list[str]:
    return [item for item in git(folder, words[0], "-z", *words[1:]).split("\0") if item]


@dataclass(frozen=True)
class Worktree:
    commit: str
    root: Path
    files: list[str]  # with those of its submodules
    absent: dict[str, str]  # path -> commit, of the submodules that the checkout cannot supply


@dataclass(frozen=True)
class Repository:
    root: Path
    cwd: Path  # where the user stands

    @classmethod
    def here(cls) -> "Repository":
        cwd = Path.cwd().resolve()
        try:
            return cls(Path(git(cwd, "rev-parse", "--show-toplevel")).resolve(), cwd)
        except UsageError as error:
            raise UsageError(f"revisions need a git checkout, and {cwd} is in none. {error}") from None

    def commit(self, revision: str) -> str:
        verify = ("rev-parse", "--verify", "--quiet", "--end-of-options")
        with suppress(UsageError):
            # In two steps, since a suffix would become part of a search such as :/message.
            if re.fullmatch("[0-9a-f]+", found := git(self.root, *verify, revision)):
                return git(self.root, *verify, f"{found}^{{commit}}")
        raise UsageError(f"{revision!r} names no commit of {self.root}. In a shallow clone, fetch it first.")

    def describe(self, commit: str) -> str:
        return f"{commit[:12]} {git(self.root, 'log', '-1', '--format=%s', commit, '--')}"

    @cached_property
    def tracked(self) -> list[str]:
        return _listed(self.root, "ls-files", "--recurse-submodules")

    def uncommitted(self, suffixes: tuple[str, ...]) -> list[str]:
        """Changed files, and new ones with these suffixes."""
        entries = _listed(self.root, "status", "--porcelain", "--no-renames", "--untracked-files=all")
        return [entry[3:] for entry in entries if not entry.startswith("??") or entry.endswith(suffixes)]

    def relative(self, path: str) -> Path | None:
        """From the root, if it is inside. Each revision follows its own links."""
        full = Path(os.path.abspath(self.cwd / path))
        for parent in reversed((full, *full.parents)):
            if (real := parent.resolve()).is_relative_to(self.root):
                return real.relative_to(self.root) / full.relative_to(parent)
        return None

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A folder for worktrees. They go with it, also on Ctrl-C or SIGTERM."""
        handlers: dict[int, Any] = {number: signal.getsignal(number) for number in _SIGNALS}
        folder = tempfile.TemporaryDirectory(prefix="difftest-", ignore_cleanup_errors=True)
        path = Path(folder.name).resolve()
        try:
            for number, handler in handlers.items():
                if handler == signal.SIG_DFL:
                    signal.signal(number, signal.default_int_handler)
            yield path
        finally:
            for number in handlers:
                signal.signal(number, signal.SIG_IGN)
            folder.cleanup()
            # `git worktree prune` would also forget the user's worktrees on a disk that is not mounted.
            for line in git(self.root, "worktree", "list", "--porcelain").splitlines():
                if line.startswith(f"worktree {path}/"):
                    with suppress(UsageError):
                        git(self.root, "worktree", "remove", "--force", "--force", line.partition(" ")[2])
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def check_out(self, commit: str, folder: Path) -> Worktree:
        git(self.root, "worktree", "add", "--quiet", "--detach", folder, commit)
        tree = Worktree(commit, folder, [], {})
        self._fill(tree, "", commit)
        return tree

    def _fill(self, tree: Worktree, prefix: str, commit: str) -> None:
        """Submodules are copied from the checkout's own, which needs no network and changes no setting."""
        for entry in _listed(self.root / prefix, "ls-tree", "-r", "--full-tree", commit):
            (_, kind, name), path = entry.partition("\t")[0].split(), prefix + entry.partition("\t")[2]
            if kind != "commit":
                tree.files.append(path)
            elif self._export(path, name, tree.root / path):
                self._fill(tree, f"{path}/", name)
            else:
                tree.absent[path] = name

    def _export(self, path: str, commit: str, target: Path) -> bool:
        if not (self.root / path / ".git").exists():
            return False
        with tempfile.TemporaryDirectory(prefix="difftest-") as folder, suppress(UsageError):
            variables = {"GIT_INDEX_FILE": f"{folder}/index"}
            git(self.root / path, "read-tree", commit, variables=variables)
            git(self.root / path, "checkout-index", "--all", f"--prefix={target}/", variables=variables)
            return True
        return False
