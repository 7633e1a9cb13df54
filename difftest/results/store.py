"""A run's folder. Each result is on disk as soon as it arrives, and none is destroyed unasked."""

import fcntl
import json
import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import islice
from pathlib import Path

import msgspec

from ..errors import UsageError, WriteError, explain
from ..spec.files import file_mode
from .records import FORMAT, Result, Run, Stored

RUN, RESULTS, REPORT = RUN_FILES = "run.json", "results.jsonl", "report.html"
REPORTS = Path("reports")
_WRITABLE = "Name a folder that you can write to."
_DAMAGE = (ValueError, RecursionError, msgspec.MsgspecError)
# msgspec's own JSON refuses a lone surrogate, which a path or a kernel's output may hold.
_decode_result = msgspec.json.Decoder(Result).decode
_decode = json.JSONDecoder(parse_constant=int).decode  # `int` raises ValueError for NaN and Infinity.
_encode = json.JSONEncoder(
    allow_nan=False, separators=(",", ":"), default=lambda x: {k: v for k, v in vars(x).items() if v}
).encode


Contents = dict[str, tuple[int, int]]  # the size and the time of each of a run's files that is not empty


def contents(folder: Path) -> Contents:
    file_mode(folder)
    paths = (folder / name for name in RUN_FILES)
    files = {path.name: path.stat() for path in paths if stat.S_ISREG(file_mode(path))}
    return {name: (file.st_size, file.st_mtime_ns) for name, file in files.items() if file.st_size}


def new_folder(prefix: str = "") -> Path:
    """Return the default of `--out`."""
    return REPORTS / f"{prefix}{datetime.now():%Y%m%d-%H%M%S}-{os.getpid()}"


def _regular(path: Path) -> Path:
    """The path, unless reading it might never end."""
    if (mode := file_mode(path)) and not stat.S_ISREG(mode):
        raise UsageError(f"{path} is a folder, pipe or device. Name the folder of a run.")
    return path


def read_run(folder: Path) -> Run:
    path = _regular(folder / RUN)
    try:
        data = _decode(path.read_bytes().decode())
        version = data.get("format") if isinstance(data, dict) else None
        if type(version) is not int or version < 1:
            raise ValueError("format must be a whole number from 1")
        # A newer format may have any shape.
        if version <= FORMAT:
            return _checked(Run.from_json(data))
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}. Name the folder of a run.") from None
    except _DAMAGE as error:
        raise UsageError(f"{path} is damaged: {error}. Restore it, or start a new run.") from None
    raise UsageError(
        f"{path} has format {version}, from a newer difftest. This one reads up to format {FORMAT}. "
        "Upgrade attention-difftest."
    )


def _checked(run: Run) -> Run:
    """The run, if its fields agree with each other."""
    names = [info.name for info in run.impls]
    if len(set(names)) < len(names):
        raise ValueError("impls must have different names")
    shard = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", run.shard or "")
    if run.shard is not None and not (shard and 1 <= int(shard[1]) <= int(shard[2])):
        raise ValueError("shard must be I/N, with I from 1 to N")
    if run.parts and {info.name for part in map(_checked, run.parts) for info in part.impls} != set(names):
        raise ValueError("parts must list the same implementations as impls")
    return run


def read_results(folder: Path) -> list[Result]:
    """Every whole line. A last line that a kill cut short is left out."""
    path = _regular(folder / RESULTS)
    try:
        with path.open("rb") as file:
            found = (_read_line(line, number, path) for number, line in enumerate(file, 1))
            return list(filter(None, found))
    except FileNotFoundError:
        return []
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None


def _read_line(line: bytes, number: int, path: Path) -> Result | None:
    with suppress(*_DAMAGE):  # The slower way below also takes lone surrogates, and words the errors.
        return _decode_result(line)
    try:
        return Result.from_json(_decode(line.decode()))
    except msgspec.ValidationError as error:
        raise UsageError(f"{path}, line {number}, is not a result: {error}. Delete that line.") from None
    except _DAMAGE:
        if line.endswith(b"\n") and line.strip():
            raise UsageError(f"{path}, line {number}, is not valid JSON. Delete that line.") from None
    return None


def read_folder(folder: Path) -> Stored:
    """A run, and results that are known to be its own."""
    run, results = read_run(folder), read_results(folder)
    if strangers := {result.impl for result in results} - {info.name for info in run.impls}:
        raise UsageError(
            f"{folder} has results for {', '.join(sorted(strangers))}, which its run.json does not list."
        )
    if run.duration and not run.cases:  # It lists its cases as it ends, and it was killed or still runs.
        run.cases = list(dict.fromkeys(result.case for result in results))
    return run, results


def encode_result(result: Result) -> str:
    """One line of JSON. It is several times faster than `to_json` for a result that was once stored."""
    try:
        return _encode({key: value for key, value in vars(result).items() if value or value == 0})
    except ValueError:
        return _encode(result.to_json())


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the system's errors into a WriteError that names the path."""
    try:
        yield
    except OSError as error:
        raise WriteError(f"{path} cannot be written: {explain(error, _WRITABLE)}") from None


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace the file, or raise WriteError and leave the folder as it was."""
    scratch = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with writing(path):
            scratch.write_bytes(content.encode(errors="replace") if isinstance(content, str) else content)
            scratch.replace(path)
    finally:
        with suppress(OSError):
            scratch.unlink()


def _lock(file: int, folder: Path) -> None:
    """Lock the descriptor, or raise UsageError if another process has."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UsageError(f"another run is writing to {folder}. Wait for it, or change --out.") from None
    except OSError:
        pass  # Some network file systems have no locks.


@contextmanager
def _creating(folder: Path) -> Iterator[None]:
    file_mode(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise WriteError(f"--out {folder}: {explain(error, _WRITABLE)}") from None


@contextmanager
def locked_folder(folder: Path) -> Iterator[None]:
    """Create the folder, and keep other commands from writing to it."""
    with _creating(folder):
        descriptor = os.open(folder, os.O_RDONLY)
    try:
        if not os.access(folder, os.W_OK):
            raise WriteError(f"--out {folder} cannot be written. {_WRITABLE}")
        _lock(descriptor, folder)
        yield
    finally:
        os.close(descriptor)


class Store:
    """The writer. It holds a lock on the folder until it is closed or its process ends.

    `expected` is what the folder held when the command began. Another run may have come and gone since.
    """

    def __init__(self, folder: Path, expected: Contents | None = None) -> None:
        self.folder = folder
        with _creating(folder):
            self._file = (folder / RESULTS).open("a+b", buffering=0)
        try:
            _lock(self._file.fileno(), folder)
            if expected is not None and contents(folder) != expected:
                raise UsageError(f"another run has just written to {folder}. Change --out.")
        except UsageError:
            self._file.close()
            raise

    def begin(self, run: Run, *, keep: bool) -> None:
        with writing(self.folder / RESULTS):
            size = self._file.seek(0, os.SEEK_END)
            self._file.seek(0)
            whole, newline, tail = (self._file.read() if keep and size else b"").rpartition(b"\n")
            try:
                json.loads(tail)
                self._file.write(b"\n")
            except ValueError:
                if size:
                    self._file.truncate(len(whole + newline))
            (self.folder / REPORT).unlink(missing_ok=True)
        self.describe(run)

    def describe(self, run: Run) -> None:
        write_atomically(self.folder / RUN, json.dumps(run.to_json(), indent=1) + "\n")

    def append(self, result: Result) -> None:
        self._add(_encode(result.to_json()) + "\n")

    def extend(self, results: Iterable[Result]) -> None:
        lines = (encode_result(result) + "\n" for result in results)
        while batch := "".join(islice(lines, 1000)):
            self._add(batch)

    def _add(self, lines: str) -> None:
        """All or nothing: half a line would corrupt the next one, once there is space again."""
        data, written = lines.encode(), 0
        with writing(self.folder / RESULTS):
            try:
                while written < len(data):
                    written += self._file.write(data[written:])
            except OSError:
                if written:
                    self._file.truncate(self._file.tell() - written)
                raise

    def close(self) -> None:
        with writing(self.folder / RESULTS):  # NFS may report a full disk only now.
            self._file.close()
