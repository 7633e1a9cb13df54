"""Records which git commit each implementation was run from."""

import os
import subprocess
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

from .discovery import Subject

_SECONDS = 10  # A run does not wait longer for a slow file system.


def record_commits(subjects: Iterable[Subject]) -> None:
    """Set `commit` and `dirty` for each implementation that has a source file in a git repository."""
    git = cache(_git)
    for subject in subjects:
        own = [subject.spec.file.resolve()] if subject.spec.file else []
        files = [*own, *(Path(file).resolve() for file in subject.files)]
        # A library's adapter may lie in a checkout of difftest, whose commits are not the library's.
        others = [] if subject.spec.built_in else [file.parent for file in files]
        for folder in dict.fromkeys([*(file.parent for file in own), Path(), *others]):
            if found := _state(git, folder, files):
                subject.info.commit, subject.info.dirty = found[0], found[1] or None
                break


def _state(git: Callable[..., str | None], folder: Path, files: list[Path]) -> tuple[str, bool] | None:
    """The commit of the folder's repository and whether it is dirty, if it tracks any of the files."""
    root, _, commit = (git(folder, "rev-parse", "--show-toplevel", "HEAD") or "").strip().rpartition("\n")
    inside = [file for file in files if root and file.is_relative_to(root)]
    if not inside or not git(root, "ls-files", "--", *inside):
        return None
    changed = git(root, "status", "--porcelain", "--untracked-files=no")
    untracked = git(root, "ls-files", "--others", "--exclude-standard", "--", *inside)
    return commit, changed != "" or untracked != ""


def _git(folder: Path | str, *words: Path | str) -> str | None:
    """What git prints, or None if it fails or is not installed."""
    command = ["git", "--no-optional-locks", "--literal-pathspecs", "-c", "core.fsmonitor=false", *words]
    # Inside a hook, git's variables name the repository that the hook belongs to.
    env = {k: v for k, v in os.environ.items() if not k.startswith("GIT_") or k.startswith("GIT_CONFIG")}
    try:
        done = subprocess.run(
            command, cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return None if done.returncode else os.fsdecode(done.stdout)
