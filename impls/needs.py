"""What an adapter needs from the machine, each with the remedy for its absence."""

import hashlib
import importlib
from importlib import metadata
from pathlib import Path
from types import ModuleType

import torch

from difftest import Unavailable


def torch_version(device: str) -> str:
    return str(torch.__version__)


def installed(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def package(distribution: str, remedy: str) -> str:
    """Its version. Metadata is the source, since some modules' `__version__` is 0.0.0."""
    if (version := installed(distribution)) is None:
        raise Unavailable(f"{distribution} is not installed: {remedy}")
    return version


def module(name: str, remedy: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except Exception as error:
        raise Unavailable(f"{name} fails to import ({type(error).__name__}: {error}): {remedy}") from None


def digest(package: ModuleType, more: str = "", patterns: tuple[str, ...] = ("*.py",)) -> str:
    """Of all its source files, since a kernel may import some only while it is traced."""
    files = sorted(
        {path for folder in package.__path__ for pattern in patterns for path in Path(folder).rglob(pattern)}
    )
    sources = (path.read_bytes() for path in files if path.is_file())
    return hashlib.sha256(b"\0".join((*sources, more.encode()))).hexdigest()[:8]


def gpu(*majors: int) -> None:
    major, minor = torch.cuda.get_device_capability()
    if major not in majors:
        wanted = " or ".join(f"{m}.x" for m in majors)
        raise Unavailable(f"needs a GPU of compute capability {wanted}, and this one is {major}.{minor}")
