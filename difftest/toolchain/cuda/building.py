"""Compile-only for a library from nvcc. Its host code needs a GPU, so all its kernels are lowered instead."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..session import Session
from . import libraries
from .libraries import Library

# The functions that have loaded each library in a call. One that an import loaded has none, and is for all.
_users: dict[Library, set[str]] = {}


@contextmanager
def lowering_libraries(session: Session) -> Iterator[None]:
    """Unless the call builds a kernel in another way, lower the libraries that its function has loaded."""
    before, error = set(libraries.loaded()), None

    def claim(opened: Library | None) -> None:
        new = set(libraries.loaded()) - before
        for library in new | ({opened} & _users.keys()):
            if library and library.fatbins:  # Read now, since its file may be removed once it is loaded.
                _users.setdefault(library, set()).add(session.owner)

    try:
        with libraries.after_each_load(claim):
            yield
    except NotImplementedError:
        raise
    except (RuntimeError, AssertionError) as raised:  # how a failed launch is usually reported
        error = raised
    own = [x for x in libraries.loaded() if x.fatbins and session.owner in _users.get(x, {session.owner})]
    found = [] if session.reached_a_kernel else [library for library in own if library.blackwell_ptx]
    if not (found or session.reached_a_kernel) and not session.lowered_for:
        found = [library for library in own if library.has_blackwell_code]
    if not found:
        session.blind = session.blind or _why_none(own)
        if error:
            raise error
        return
    for entry in (entry for library in found for entry in library.blackwell_ptx):
        session.lower(entry.text())
    session.count_launch()
    names = ", ".join(library.path.name for library in found)
    ignored = f"; it raised {type(error).__name__}: {str(error)[:200]}" if error else ""
    session.notes.append(f"{names} is built, but only a GPU can show that the call launches it{ignored}")


def _why_none(own: list[Library]) -> str:
    if lacking := [library for library in own if library in _users or library.has_blackwell_code]:
        return f"{lacking[-1].path.name} has no PTX for Blackwell: {libraries.ADD_PTX}"
    if others := [library for library in libraries.under_test() if library not in own]:
        return (
            f"another implementation loaded {others[-1].path.name}. "
            "If this one uses it too, declare own_process=True"
        )
    return ""
