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
from .timed_cases import TimedCases
from .xdist_workers import XdistWorkers

# execnet asserts that the first byte from the other side is its own.
_UNREACHABLE = (OSError, EOFError, AssertionError, execnet.HostNotFound)


def _cause(error: Exception) -> str:
    """Say why a worker did not start. ssh and the remote shell have already printed their own errors."""
    if isinstance(error, execnet.HostNotFound):
        return f"ssh cannot log in to {error}"
    if isinstance(error, AssertionError):
        return "its login printed text before Python started. Keep the shell's start-up files silent"
    if isinstance(error, EOFError) or "already closed" in str(error):
        return "its Python did not start, or ended at once. Check //python=PATH and //chdir=FOLDER"
    return f"{type(error).__name__}: {error}. Check its spec"


class LostWorkers:
    def __init__(
        self,
        config: pytest.Config,
        workers: XdistWorkers,
        results: Sequence[Result],
        timed_cases: TimedCases | None,
    ) -> None:
        self._config, self._workers, self._results = config, workers, results
        self._timed_cases = timed_cases
        self._placeholders: dict[Any, str] = {}  # under --for, the item that each lost worker had
        self._handed_on: set[str] = set()
        self._given_up: dict[execnet.XSpec, str] = {}  # with the reason

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionstart(self) -> Generator[None, None, None]:
        if (session := self._config.pluginmanager.get_plugin("dsession")) is None:
            return (yield)
        # xdist would end the run if a lost worker's machine no longer answers. It has no hook for that.
        self._session, self._clone, session._clone_node = session, session._clone_node, self._replace
        try:
            return (yield)
        except (*_UNREACHABLE, ValueError) as error:
            if set(self._config.option.tx) == {"popen"}:
                raise
            raise pytest.UsageError(f"--tx: a worker cannot be started: {_cause(error)}.") from None

    def _replace(self, lost: Any) -> None:
        """Start a worker in the same place, or else wherever one can start if no other would do its work."""
        sched, others = self._session.sched, self._session._active_nodes - {lost}
        if self._start_like(lost):
            if lost in self._placeholders:
                sched.mark_test_pending(self._placeholders[lost])
            return
        reason = self._given_up[lost.gateway.spec]
        if not sched.collection_is_completed:  # The others would wait for ever.
            raise pytest.Session.Interrupted(f"a worker was lost at the start: {reason}")
        if terminal := self._session.terminal:
            terminal.write_line(f"difftest: going on with one worker less: {reason}")
        # xdist dismisses each worker once every case has been given out, and cannot call it back.
        if not sched.tests_finished and all(node.shutting_down for node in others):
            any(map(self._start_like, list(self._workers.inboxes)))

    def _start_like(self, node: Any) -> bool:
        """Start a worker with this one's spec. A spec fails only once, since ssh may take minutes to."""
        if (spec := node.gateway.spec) not in self._given_up:
            try:
                self._clone(node)
            except _UNREACHABLE as error:
                self._given_up[spec] = _cause(error)
        return spec not in self._given_up

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        """A machine's workers go together, and xdist may send one's cases to the next before it knows."""
        send = node.sendcommand

        def send_unless_lost(name: str, **arguments: object) -> None:
            with suppress(OSError):  # Its loss is reported next, and the cases are then given out again.
                send(name, **arguments)

        node.sendcommand = send_unless_lost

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
        if self._timed_cases:
            self._workers.tell_done(done_from(self._workers.inboxes[node].last_case))
            self._timed_cases.take_back(node)
        # xdist would replace it without end.
        name = self._workers.name(node)
        if name and not self._workers.inboxes[node].held and error != "keyboard-interrupt":
            reason = f"{name} ended as it started: {last_line(str(error))}"
            if not self._session.sched.collection_is_completed:
                raise pytest.UsageError(f"{reason}. Is difftest installed there?")
            self._given_up[node.gateway.spec] = reason

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str, report: pytest.TestReport, sched: Any) -> None:
        """Another worker finishes the case. If that one is lost on it too, it is left for --resume."""
        case = crashitem.removeprefix(f"{NODE}::")
        if case == crashitem or case in self._handed_on:
            return
        if self._timed_cases:
            self._placeholders[report.node] = crashitem
            _skip(report)
            return
        self._handed_on.add(case)
        self._workers.tell_done(done_from(result for result in self._results if result.case == case))
        with suppress(NotImplementedError):  # Not every --dist can.
            sched.mark_test_pending(crashitem)
            _skip(report)


def _skip(report: pytest.TestReport) -> None:
    report.when, report.outcome = "call", "skipped"
    report.longrepr = NODE, 0, f"{report.longrepr}, which was handed on"
