"""Carrying on when an xdist worker is lost, or cannot be reached."""

from collections.abc import Generator, Sequence
from contextlib import suppress
from typing import Any

import execnet
import pytest

from ..results.records import Result
from ..runner.plan import done_from
from ..text import last_line
from .executor import NODE
from .xdist_workers import XdistWorkers

_UNREACHABLE = (OSError, EOFError, execnet.HostNotFound)


class LostWorkers:
    def __init__(
        self, config: pytest.Config, workers: XdistWorkers, results: Sequence[Result] | None
    ) -> None:
        """`results` is None under --for, which has no list of cases to complete."""
        self._config, self._workers, self._results = config, workers, results
        self._handed_on: set[str] = set()
        self.any = False

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionstart(self) -> Generator[None, None, None]:
        if (session := self._config.pluginmanager.get_plugin("dsession")) is None:
            return (yield)
        self._survive_a_failed_replacement(session)
        try:
            return (yield)
        except (*_UNREACHABLE, ValueError) as error:
            if set(self._config.option.tx) == {"popen"}:
                raise
            raise pytest.UsageError(
                f"--tx: a worker cannot be started ({type(error).__name__}: {error}). Check its spec."
            ) from None

    def _survive_a_failed_replacement(self, session: Any) -> None:
        """xdist would end the run if a lost worker's machine no longer answers. It has no hook for that."""
        clone = session._clone_node

        def try_to_clone(node: Any) -> None:
            try:
                clone(node)
            except _UNREACHABLE as error:
                if not session.sched.collection_is_completed:  # The others would wait for ever.
                    raise pytest.Session.Interrupted(f"a worker was lost at the start: {error}") from None
                if session.terminal:
                    session.terminal.write_line(f"difftest: going on with one worker less: {error}")

        session._clone_node = try_to_clone

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        try:
            return (yield)
        except RuntimeError as error:
            if "no active workers" not in str(error):
                raise
            raise pytest.Session.Interrupted("no worker is left") from None

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        if error is None:
            return
        self.any = True
        # xdist would replace it without end.
        name = self._workers.name(node)
        if name and not self._workers.inboxes[node].held and error != "keyboard-interrupt":
            last = last_line(str(error))
            raise pytest.UsageError(f"{name} ended as it started: {last}. Is difftest installed there?")

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str, report: pytest.TestReport, sched: Any) -> None:
        """Another worker finishes the case. If that one is lost on it too, it is left for --resume."""
        case = crashitem.removeprefix(f"{NODE}::")
        if self._results is None or case == crashitem or case in self._handed_on:
            return
        self._handed_on.add(case)
        self._workers.tell_done(done_from(result for result in self._results if result.case == case))
        with suppress(NotImplementedError):  # Not every --dist can.
            sched.mark_test_pending(crashitem)
            report.when, report.outcome = "call", "skipped"
            report.longrepr = NODE, 0, f"{report.longrepr}, which was handed on"
