"""A run has one description of its machine and kernels, so every worker must fit it."""

from collections.abc import Iterator

from ..errors import UsageError
from ..results.records import Run
from ..runner.discovery import Discovery


def joined(run: Run, found: Discovery) -> dict[str, str]:
    """The run's environment once this worker has joined. GPUs may differ in name, and in nothing else."""
    if differences := list(_differences(run, found)):
        raise UsageError(
            f"the workers differ: {'; '.join(differences)}. Make them alike (CUDA_VISIBLE_DEVICES picks "
            "GPUs), or give each kind its own run and merge those with `difftest report`."
        )
    if "gpu" not in run.environment:
        return run.environment
    names = {name for each in (run, found) for name in each.environment["gpu"].split(", ")}
    return run.environment | {"gpu": ", ".join(sorted(names))}


def _differences(run: Run, found: Discovery) -> Iterator[str]:
    if run.device != found.device:
        yield f"the device is {found.device} on one and {run.device} on another"
        return
    for key in sorted((run.environment.keys() | found.environment.keys()) - {"gpu"}):
        if (theirs := found.environment.get(key)) != (ours := run.environment.get(key)):
            yield f"{key} is {theirs} on one and {ours} on another"
    infos = {subject.info.name: subject.info for subject in found.subjects}
    for info in run.impls:
        other = infos.get(info.name)
        if other is None or bool(other.unavailable) != bool(info.unavailable):
            why = info.unavailable or (other.unavailable if other else "it has another name")
            yield f"{info.name} is unavailable on one ({why})"
        elif other.version != info.version:
            yield f"{info.name} has version {other.version} on one and {info.version} on another"
        elif (other.fingerprint, other.mode) != (info.fingerprint, info.mode):
            yield f"{info.name} has another source on one"
