"""A run's folder. Each result is on disk as soon as it arrives, and none is destroyed unasked."""

import fcntl
import json
import os
from pathlib import Path

from ..errors import UsageError
from .records import FORMAT, STATUSES, Result, Run

RUN, RESULTS, REPORT = "run.json", "results.jsonl", "report.html"


def holds_run(folder: Path) -> bool:
    return any(
        (folder / name).is_file() and (folder / name).stat().st_size for name in (RUN, RESULTS, REPORT)
    )


def read_run(folder: Path) -> Run:
    path = folder / RUN
    try:
        data = json.loads(path.read_bytes())
        if data["format"] > FORMAT:
            raise UsageError(f"{path} has format {data['format']}, and this release reads {FORMAT}. Upgrade.")
        return Run.from_json(data)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}. Name the folder of a run.") from None
    except UsageError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} is damaged ({error!r}). Restore it, or start a new run.") from None


def read_results(folder: Path) -> list[Result]:
    """Every whole line. A last line that a kill cut short is left out."""
    path = folder / RESULTS
    lines = path.read_bytes().split(b"\n") if path.exists() else []
    results = []
    for number, line in enumerate(lines, 1):
        try:
            result = Result.from_json(json.loads(line))
            if result.status not in STATUSES:
                raise ValueError(result.status)
            results.append(result)
        except (ValueError, TypeError):
            if number < len(lines) and line.strip():
                raise UsageError(f"{path}, line {number}, is not a result. Delete that line.") from None
    return results


def write_atomically(path: Path, text: str) -> None:
    scratch = path.with_name(f".{path.name}.{os.getpid()}")
    scratch.write_text(text, encoding="utf-8", errors="replace")
    scratch.replace(path)


class Store:
    """The writer. It holds a lock on the folder until it is closed or its process ends."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = (folder / RESULTS).open("a+b", buffering=0)
        except OSError as error:
            raise UsageError(
                f"--out {folder}: {error.strerror}. Name a folder that you can write to."
            ) from None
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise UsageError(f"another run is writing to {folder}. Wait for it, or change --out.") from None
        except OSError:
            pass  # Some network file systems have no locks.

    def begin(self, run: Run, *, keep: bool) -> None:
        self._file.seek(0)
        data = self._file.read() if keep else b""
        whole, newline, tail = data.rpartition(b"\n")
        try:
            json.loads(tail)
            self._file.write(b"\n")
        except ValueError:
            self._file.truncate(len(whole + newline))
        (self.folder / REPORT).unlink(missing_ok=True)
        write_atomically(self.folder / RUN, json.dumps(run.to_json(), indent=1) + "\n")

    def append(self, result: Result) -> None:
        self._file.write(json.dumps(result.to_json(), allow_nan=False).encode() + b"\n")

    def close(self) -> None:
        self._file.close()
