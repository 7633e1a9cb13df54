"""The role that stores results and gives the verdict. There is one for each run."""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import psutil
import pytest

from ..errors import UsageError
from ..report.page import write_page
from ..report.terminal import summary_lines
from ..results.records import Result
from ..results.store import Store, read_results
from ..results.summary import FAILED, INTERRUPTED, NOTHING_CHECKED, PASSED, Summary, plural
from ..worker.sharing import usable_cores, worker_count
from .dealer import Dealer
from .executor import NODE, RESULT_ATTRIBUTE
from .options import Request
from .plan import Plan
from .planning import Earlier

WORKER_INPUT = "difftest_plan"
# A worker takes seconds to start, which fewer cases than this do not repay.
_CASES_FOR_A_WORKER = 4


class Controller:
    def __init__(
        self, config: pytest.Config, request: Request, plan: Plan, folder: Path, earlier: Earlier | None
    ) -> None:
        self._config, self._request, self._plan, self._earlier = config, request, plan, earlier
        self._folder = folder
        self._results = list(earlier[1]) if earlier else []
        self._store: Store | None = None
        self._summary: Summary | None = None
        self.dealer: Dealer | None = None
        self._lost_a_worker = False
        if plan.draws and plan.run.duration:
            # If nothing can run, one case says so as well as hours of them.
            idle = all(info.unavailable for info in plan.run.impls)
            self.dealer = Dealer(list(islice(plan.draws, 1)) if idle else plan.draws, plan.run.duration)
        # A folder that the user named is opened now, while a refusal can still be a usage error.
        if (request.out is not None or request.resume) and not config.option.collectonly:
            self._open()

    def _open(self) -> Store:
        if self._store is None:
            self._store = Store(self._folder)
            self._config.add_cleanup(self._store.close)
        return self._store

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_xdist_auto_num_workers(self) -> int | None:
        if "PYTEST_XDIST_AUTO_NUM_WORKERS" in os.environ:
            return None
        count = worker_count(usable_cores(), psutil.virtual_memory().available, self._plan.gpu_free)
        if not (self._config.args or self.dealer):
            count = min(count, len(self._plan.run.cases) // _CASES_FOR_A_WORKER)
        return count if count > 1 else 0

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[WORKER_INPUT] = json.dumps(self._plan.to_json())
        if self.dealer:
            self.dealer.serve(node)

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> Any:
        """Each worker must get one stand-in, whatever --dist says."""
        if not self.dealer:
            return None
        from xdist.scheduler import LoadScheduling

        return LoadScheduling(config, log)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, error: object) -> None:
        self._lost_a_worker |= error is not None

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self._begin(ids)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._begin(item.nodeid for item in session.items)

    def _begin(self, node_ids: Iterable[str]) -> None:
        """The run's cases are those that -k and --lf have left."""
        chosen = {node.removeprefix(f"{NODE}::") for node in node_ids if node.startswith(f"{NODE}::")}
        if self._summary or self._config.option.collectonly or not chosen:
            return
        chosen.update(self._earlier[0].cases if self._earlier else [])
        run = replace(self._plan.run, cases=[case for case in self._plan.run.cases if case in chosen])
        try:
            self._open().begin(run, keep=self._request.resume)
        except UsageError as error:
            raise pytest.UsageError(str(error)) from None
        self._summary = Summary(run, self._results)
        if terminal := self._config.pluginmanager.get_plugin("terminalreporter"):
            names = ", ".join(info.label for info in run.impls if not info.unavailable) or "nothing"
            where = run.environment.get("gpu", "the CPU")
            what = plural(len(run.suite_cases or run.cases), "case")
            if self.dealer:
                what = f"--for {self._request.duration} --seed {run.seed}: {what} and then new ones"
            terminal.write_line(f"difftest: {what} for {names}, on {where}")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if (data := getattr(report, RESULT_ATTRIBUTE, None)) is not None:
            result = Result.from_json(data)
            self._open().append(result)
            if not self.dealer:  # Such a run may last for days, and reads its results back at the end.
                self._results.append(result)

    def pytest_runtest_logfinish(self) -> None:
        if self.dealer and (self._session.shouldfail or self._session.shouldstop):
            self.dealer.stop()

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._session = session

    def _settle(self, dealer: Dealer) -> Summary:
        """Store the cases that ran, in the order of the sequence."""
        dealer.stop()
        results = read_results(self._folder)
        ran = {result.case for result in results}
        cases = [case for case in dealer.dealt() if case in ran]
        run = replace(self._plan.run, cases=cases, cut_short=self._lost_a_worker or not dealer.time_is_up)
        self._open().describe(run)
        return Summary(run, results)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._summary and self.dealer:
            self._summary = self._settle(self.dealer)
        if self._summary:
            write_page(self._summary, self._folder)
            code = self._summary.verdict[0]
        else:
            code = (
                NOTHING_CHECKED if self._request.explicit and not self._config.option.collectonly else PASSED
            )
        # xdist reports a stop by -x as an interruption.
        stopped_by_failure = (
            session.exitstatus == INTERRUPTED and code == FAILED and self._hit_maxfail(session)
        )
        if stopped_by_failure or (code != PASSED and session.exitstatus in (PASSED, NOTHING_CHECKED)):
            session.exitstatus = code

    def _hit_maxfail(self, session: pytest.Session) -> bool:
        return bool(0 < (self._config.option.maxfail or 0) <= session.testsfailed)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._summary:
            terminalreporter.section("difftest")
            for line, style in summary_lines(self._summary, self._folder):
                terminalreporter.write_line(line, **dict.fromkeys(style.split(), True))
        elif self._request.explicit and not self._config.option.collectonly:
            terminalreporter.write_line("difftest: NOTHING CHECKED: no case was selected", red=True)
