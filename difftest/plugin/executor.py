"""The role that collects and runs cases. A pytest item is a case, with a result for each implementation."""

import gc
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import pytest

from ..errors import UsageError
from ..results.records import FAILING, Result
from ..results.summary import replay_command
from ..runner.build_ahead import build_ahead, builder_count
from ..runner.fork_server import ForkServer
from ..runner.plan import Plan
from ..runner.runner import Runner
from ..runner.sharing import WorkerSlot
from ..spec.case import Case
from .remote_files import fetch_capture, unpack
from .timed_cases import NextCase

NODE = "difftest"


@contextmanager
def no_garbage_collection() -> Iterator[None]:
    """While very many objects are made that will all stay. Python would search them again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class ControllerLink(NamedTuple):
    """The calls by which an executor reaches the controller, which may be on another machine."""

    slot: Callable[[], WorkerSlot]
    announce: Callable[[dict[str, Any]], None]  # its discovery, or why there is none
    store: Callable[[Result], None]
    next_case: NextCase | None
    kernel_files: dict[str, Any] | None = None  # These two are for a worker that may share no disk with it.
    captures: Any = None
    is_stopped: Callable[[], bool] = lambda: False  # as by -x, after another worker's failure


class Executor:
    _runner: Runner

    def __init__(
        self, config: pytest.Config, plan: Plan, fork_server: ForkServer, link: ControllerLink
    ) -> None:
        self._config, self.plan, self._fork_server = config, plan, fork_server
        self._link, self.workers = link, getattr(config, "workerinput", {}).get("workercount", 1)
        self._can_run = False
        self._builders = self._sms = 0

    def _discover(self) -> bool:
        """Whether this worker can run cases."""
        stack = ExitStack()
        self._config.add_cleanup(stack.close)
        try:
            if self._link.kernel_files:
                self.plan.specs = unpack(self._link.kernel_files, self.plan.specs, stack)
            slot = self._link.slot()
            runner = Runner(self.plan, self._fork_server, slot, budgets_diagnosis=True)
            self._runner = stack.enter_context(closing(runner))
            found = self._runner.discovery
            self._builders, self._sms = builder_count(slot, found.device == "cuda"), found.sms
        except UsageError as error:
            self._link.announce({"usage": str(error)})
            return False
        self._link.announce(found.to_json())
        return True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection(self) -> Generator[None, Any, Any]:
        # xdist's controller collects nothing, and its machine may be nothing like its workers'.
        self._can_run = not self._config.pluginmanager.has_plugin("dsession") and self._discover()
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        report = yield
        if isinstance(collector, pytest.Session) and report.passed and self._can_run:
            report.result.append(Sweep.from_parent(collector, name=NODE, nodeid=NODE, executor=self))
        return report

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if not self._builders or self._config.option.collectonly:
            return
        plan = self.plan
        names = (item.name for item in session.items if isinstance(item, CaseItem))
        cases = [name for name in names if len(plan.done.get(name, ())) < len(plan.subjects)]
        if builders := build_ahead(
            self._builders, plan, cases or plan.run.suite_cases, self.workers, self._sms, self._fork_server
        ):
            self._config.add_cleanup(builders.close)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool | None:
        option = self._config.option
        if self._link.is_stopped():
            item.session.shouldstop = "stopping after another worker's failure"
        elif self._link.next_case and isinstance(item, Placeholder):
            self._run_timed(item, self._link.next_case)
        elif isinstance(item, CaseItem) and self._config.getoption("difftest_bare") and not option.xmlpath:
            self._run_bare(item)
        else:
            return None
        return True

    def _run_bare(self, item: pytest.Item) -> None:
        """With no set-up or teardown, whose reports cost as much as a check and which nothing here reads."""
        hook = self._config.hook
        if self._config.option.verbose > 0:
            hook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        call = pytest.CallInfo.from_call(item.runtest, "call", reraise=KeyboardInterrupt)
        hook.pytest_runtest_logreport(report=pytest.TestReport.from_item_and_call(item, call))
        hook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)

    def _run_timed(self, item: "Placeholder", next_case: NextCase) -> None:
        """In the place of a placeholder, run each case that the controller gives as an item of its own."""
        session, place = item.session, item.session.items.index(item)
        try:
            while not (session.shouldfail or session.shouldstop) and (case_id := next_case()):
                # xdist insists that a report be of the item at the place that it scheduled.
                session.items[place] = case = CaseItem.from_parent(item.parent, name=case_id)
                self._config.hook.pytest_runtest_protocol(item=case, nextitem=item)
        finally:
            session.items[place] = item

    def results(self, item: pytest.Item) -> list[Result]:
        case, done = Case.parse(item.name), self.plan.done.get(item.name, {})
        results = [
            Result(item.name, name, status, text, failed_checks=checks)
            for name, (status, text, checks) in done.items()
        ]
        if case.capture and self._link.captures:
            fetch_capture(self._link.captures, case.capture)

        def emit(result: Result) -> None:
            results.append(result)
            self._link.store(result)

        self._runner.run(case, [s for s in self.plan.subjects if s.info.name not in done], emit)
        return results


class Sweep(pytest.Collector):
    def __init__(self, *, executor: Executor, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.executor = executor

    def collect(self) -> list[pytest.Item]:
        run, items = self.executor.plan.run, list[pytest.Item]()
        with no_garbage_collection():
            items += [CaseItem.from_parent(self, name=case_id) for case_id in run.cases]
        if run.duration:
            items += [Placeholder.from_parent(self, name=f"draws{n}") for n in range(self.executor.workers)]
        return items


class Placeholder(pytest.Item):
    """The one item that stands for all the cases that a worker runs under --for."""

    parent: Sweep

    def runtest(self) -> None:
        pytest.fail("another plugin has taken over running items, so --for cannot work", pytrace=False)


class CaseItem(pytest.Item):
    parent: Sweep

    def runtest(self) -> None:
        executor = self.parent.executor
        results = executor.results(self)
        if failures := [result for result in results if result.status in FAILING]:
            texts = (
                f"{executor.plan.run.impl(result.impl).label}: {result.status}: {result.diagnosis}\n"
                f"$ {replay_command(executor.plan.run, result)}"
                for result in failures
            )
            pytest.fail("\n\n".join(texts), pytrace=False)
        for info in executor.plan.run.impls:
            if info.named and info.unavailable:
                pytest.fail(f"{info.name}: unavailable: {info.unavailable}", pytrace=False)
        self.user_properties += [(result.impl, result.mode) for result in results if result.mode]
        if not any(result.checked for result in results):
            reasons = [f"{r.impl}: {r.reason or r.status}" for r in results if r.status != "unavailable"]
            pytest.skip("; ".join(reasons) or "no implementation is available")

    def reportinfo(self) -> tuple[str, int, str]:
        return NODE, 0, self.name

    @cached_property
    def location(self) -> tuple[str, int, str]:
        """pytest would take the name for a path, and work out where it is."""
        return self.reportinfo()
