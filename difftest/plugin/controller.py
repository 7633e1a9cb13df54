"""The role that stores results and gives the verdict. There is one for each run."""

import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
import pytest

from ..errors import UsageError, WriteError
from ..flags import Request
from ..report.page import write_page
from ..report.terminal import summary_lines
from ..results.failures import Code, Failure
from ..results.records import FAILING, Result
from ..results.store import Store, read_results
from ..results.summary import BAD_USAGE, FAILED, INTERRUPTED, NOTHING_CHECKED, PASSED
from ..runner.discovery import Discovery
from ..runner.fork_server import ForkServer
from ..runner.planning import check_discovered, make_plan
from ..text import plural
from ..triage.groups import GroupedSummary
from .agreement import joined
from .executor import NODE, no_garbage_collection
from .lost_workers import LostWorkers
from .options import as_pytest_error
from .progress import Progress
from .timed_cases import TimedCases
from .xdist_workers import XdistWorkers


def _write_line(terminal: pytest.TerminalReporter, line: str) -> None:
    """On a line of its own, which pytest does not see to after the dots of -q."""
    if terminal.config.get_terminal_writer().width_of_current_line:
        terminal.line("")
    terminal.line(line)


class Controller:
    def __init__(self, config: pytest.Config, request: Request, fork_server: ForkServer) -> None:
        with no_garbage_collection():
            plan, self._folder, self._earlier = make_plan(request, fork_server)
        self._config, self._request, self.plan = config, request, plan
        self._results = list(self._earlier[1]) if self._earlier else []
        self._store: Store | None = None
        self._summary: GroupedSummary | None = None
        self._discovered = False
        self._write_error: WriteError | None = None
        self._sources: dict[str, str] = {}
        self._progress: Progress | None = None
        self._failed = Counter(result.impl for result in self._results if result.status in FAILING)
        self.timed_cases = (
            TimedCases(plan.draws, plan.run.duration) if plan.draws and plan.run.duration else None
        )
        self.workers = XdistWorkers(config, plan, fork_server, self.store, self.timed_cases)
        self.lost_workers = LostWorkers(config, self.workers, self._results, self.timed_cases)

    def accept_discovery(self, news: dict[str, Any], worker: str = "") -> None:
        """Take a worker's discovery. The first describes the run, and every other must agree with it."""
        with as_pytest_error(worker):
            if "usage" in news:
                raise UsageError(news["usage"])
            accept = self._accept_another if self._discovered else self._accept_first
            accept(msgspec.convert(news, Discovery))

    def _accept_first(self, found: Discovery) -> None:
        self.plan.adopt(found)
        check_discovered(self.plan, self._folder, self._earlier)
        self._discovered = True
        # If nothing can run, one case says so as well as hours of them.
        if self.timed_cases and not self.plan.run.available:
            self.timed_cases.keep_only_one()
        if (self._request.out is not None or self._request.resume) and not self._config.option.collectonly:
            self._open()

    def _accept_another(self, found: Discovery) -> None:
        run = self.plan.run
        if (environment := joined(run, found)) != run.environment:
            run.environment = environment
            if self._summary:
                self._summary.run.environment = environment
                self._open().describe(self._summary.run)

    def store(self, result: Result) -> None:
        # A process that started after an edit tests another kernel than the others do.
        for name, digest in result.sources.items():
            if self._sources.setdefault(name, digest) != digest and name.endswith(".py"):
                result = Result.of(
                    result.case, result.impl, "error", Failure(Code.SOURCE_CHANGED, data={"file": name})
                )
        try:
            self._open().append(result)
        except WriteError as error:  # This may be one of execnet's threads, so the next report raises it.
            self._write_error = error
            return
        if result.status in FAILING:
            self._failed[result.impl] += 1
            if self._progress:
                self._progress.failed(result)
        if not self.timed_cases:  # Such a run may last for days, and reads its results back at the end.
            self._results.append(result)

    def _open(self) -> Store:
        if self._store is None:
            self._store = Store(self._folder, self.plan.out_held)
        return self._store

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> Any:
        """Each worker must get one placeholder item, whatever --dist says."""
        if not self.timed_cases:
            return None
        from xdist.scheduler import LoadScheduling

        return LoadScheduling(config, log)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, node: Any, ids: Sequence[str]) -> None:
        inbox = self.workers.inboxes[node]
        self.accept_discovery(inbox.discovery, self.workers.name(node))
        self._begin(ids)
        inbox.open()

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._begin(item.nodeid for item in session.items)

    def _begin(self, node_ids: Iterable[str]) -> None:
        """The run's cases are those that -k and --lf have left."""
        if self._summary:
            return
        chosen = {node.removeprefix(f"{NODE}::") for node in node_ids if node.startswith(f"{NODE}::")}
        if self._config.option.collectonly or not chosen:
            return
        chosen.update(self._earlier[0].cases if self._earlier else [])
        run = self.plan.run
        deselected = [case for case in dict.fromkeys(run.cases + run.deselected) if case not in chosen]
        run = replace(run, cases=[case for case in run.cases if case in chosen], deselected=deselected)
        with as_pytest_error():
            self._open().begin(run, keep=self._request.resume)
        self._summary = GroupedSummary(run, self._results)
        if terminal := self._config.pluginmanager.get_plugin("terminalreporter"):
            names = ", ".join(info.label for info in run.available) or "nothing"
            where = run.environment.get("gpu", "the CPU")
            what = plural(len(run.suite_cases or run.cases), "case")
            if self.timed_cases:
                what = f"--for {self._request.duration} --seed {run.seed}: {what} and then new ones"
            terminal.write_line(f"difftest: {what} for {names}, on {where}")
            to_run = {case for case in run.cases if len(self.plan.done.get(case, ())) < len(run.impls)}
            self._progress = Progress(
                partial(_write_line, terminal), len(run.cases), to_run, self.timed_cases
            )

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._write_error:
            raise pytest.UsageError(str(self._write_error))
        if inbox := self.workers.inboxes.get(node := getattr(report, "node", None)):
            if inbox.error:
                raise inbox.error
            # xdist passes over the collection of a worker that joins as the run ends.
            if inbox.held and not inbox.is_open:
                self.pytest_xdist_node_collection_finished(node, ())

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        if self._progress and nodeid.startswith(f"{NODE}::"):
            self._progress.case_ended(nodeid.removeprefix(f"{NODE}::"), self._failed)
        if self.timed_cases and (self._session.shouldfail or self._session.shouldstop):
            self.timed_cases.stop()
        elif self._session.shouldfail:
            self.workers.tell_to_stop()

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._session = session

    def _close_timed_run(self, timed_cases: TimedCases) -> GroupedSummary:
        """Store the cases that ran, in the order of the sequence."""
        timed_cases.stop()
        results = read_results(self._folder)
        ran = {result.case for result in results}
        cases = [case for case in timed_cases.started() if case in ran]
        run = replace(self.plan.run, cases=cases, cut_short=timed_cases.cut_short)
        self._open().describe(run)
        return GroupedSummary(run, results)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self.workers.stop_receiving()
        try:
            with closing(self._store) if self._store else nullcontext():
                if self._summary and self.timed_cases:
                    self._summary = self._close_timed_run(self.timed_cases)
                if self._summary:
                    write_page(self._summary, self._folder)
        except WriteError as error:
            self._write_error = self._write_error or error
        if self._write_error:
            if session.exitstatus != BAD_USAGE:
                print(f"\nERROR: {self._write_error}", file=sys.stderr)
            session.exitstatus = BAD_USAGE
            return
        expected_cases = self._request.explicit and not self._config.option.collectonly
        code = self._summary.verdict[0] if self._summary else NOTHING_CHECKED if expected_cases else PASSED
        # xdist reports a stop by -x as an interruption.
        hit_maxfail = 0 < (self._config.option.maxfail or 0) <= session.testsfailed
        stopped_by_failure = session.exitstatus == INTERRUPTED and code == FAILED and hit_maxfail
        if stopped_by_failure or (code != PASSED and session.exitstatus in (PASSED, NOTHING_CHECKED)):
            session.exitstatus = code

    def pytest_terminal_summary(self, terminalreporter: Any, exitstatus: int) -> None:
        if self._write_error:
            return
        if self._summary:
            terminalreporter.section("difftest")
            for line, style in summary_lines(self._summary, self._folder):
                terminalreporter.write_line(line, **dict.fromkeys(style.split(), True))
        elif not (self._config.option.collectonly or exitstatus == BAD_USAGE):
            terminalreporter.write_line(
                "difftest: NOTHING CHECKED: no case was selected", red=self._request.explicit
            )
