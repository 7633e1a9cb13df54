"""The role that collects and runs cases. A pytest item is a case, with a result for each implementation."""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import pytest

from ..case.model import Case
from ..errors import UsageError
from ..results.ledger import Entry, consult, parse_entry
from ..results.records import CHECKED, FAILING, Result
from ..results.summary import replay_command
from ..worker.nursery import Nursery
from ..worker.supervisor import Supervisor
from .ahead import build_ahead, builder_count
from .dealer import Deal
from .plan import Plan
from .planning import shipped_ledger
from .station import Seat, occupy

NODE = "difftest"


class Link(NamedTuple):
    """An executor's way to the controller, which may be on another machine."""

    seat: Callable[[], Seat]
    announce: Callable[[dict[str, Any]], None]  # its survey, or why there is none
    store: Callable[[Result], None]
    deal: Deal | None


class Executor:
    _supervisor: Supervisor

    def __init__(self, config: pytest.Config, plan: Plan, nursery: Nursery, link: Link) -> None:
        self._config, self.plan, self._nursery = config, plan, nursery
        self._seat, self._announce, self._store, self._deal = link
        self._ledger: dict[str, list[Entry]] = {}
        self._able = False
        self._builders = self._sms = 0

    def _survey(self) -> bool:
        """Whether this worker can run cases."""
        stack = ExitStack()
        self._config.add_cleanup(stack.close)
        try:
            seat = self._seat()
            self._supervisor, found = occupy(seat, self.plan, self._nursery, stack)
            self._builders, self._sms = builder_count(seat, found.device == "cuda"), found.sms
        except UsageError as error:
            self._announce({"usage": str(error)})
            return False
        self.plan.adopt(found)
        entries = [parse_entry(table) for table in self.plan.ledger + shipped_ledger(found.subjects)]
        self._ledger = {
            info.name: [entry for entry in entries if entry.applies(info.name, info.version, found.device)]
            for info in self.plan.run.impls
        }
        self._announce(found.to_json())
        return True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection(self) -> Generator[None, Any, Any]:
        # xdist's controller collects nothing, and its machine may be nothing like its workers'.
        self._able = not self._config.pluginmanager.has_plugin("dsession") and self._survey()
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        report = yield
        if isinstance(collector, pytest.Session) and report.passed and self._able:
            report.result.append(Sweep.from_parent(collector, name=NODE, nodeid=NODE, executor=self))
        return report

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if not self._builders or self._config.option.collectonly:
            return
        plan, workers = self.plan, getattr(self._config, "workerinput", {}).get("workercount", 1)
        names = (item.name for item in session.items if isinstance(item, CaseItem))
        cases = [name for name in names if len(plan.done.get(name, ())) < len(plan.subjects)]
        if builders := build_ahead(
            self._builders, plan, cases or plan.run.suite_cases, workers, self._sms, self._nursery
        ):
            self._config.add_cleanup(builders.close)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool | None:
        """In the place of a stand-in, run each case that is dealt as an item of its own."""
        if not (self._deal and isinstance(item, StandIn)):
            return None
        session, place = item.session, item.session.items.index(item)
        try:
            while not (session.shouldfail or session.shouldstop) and (case_id := self._deal()):
                # xdist insists that a report be of the item at the place that it scheduled.
                session.items[place] = case = CaseItem.from_parent(item.parent, name=case_id)
                self._config.hook.pytest_runtest_protocol(item=case, nextitem=item)
        finally:
            session.items[place] = item
        return True

    def results(self, item: pytest.Item) -> list[Result]:
        case, done = Case.parse(item.name), self.plan.done.get(item.name, {})
        results = [Result(item.name, name, status, diagnosis) for name, (status, diagnosis) in done.items()]

        def emit(result: Result) -> None:
            result.mode = self.plan.run.impl(result.impl).mode
            results.append(consult(self._ledger[result.impl], case, result))
            self._store(results[-1])

        self._supervisor.run(case, [s for s in self.plan.subjects if s.info.name not in done], emit)
        return results


class Sweep(pytest.Collector):
    def __init__(self, *, executor: Executor, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.executor = executor

    def collect(self) -> Iterator[pytest.Item]:
        for case_id in self.executor.plan.run.cases:
            yield CaseItem.from_parent(self, name=case_id)
        if self.executor.plan.run.duration:
            for number in range(getattr(self.config, "workerinput", {}).get("workercount", 1)):
                yield StandIn.from_parent(self, name=f"draws{number}")


class StandIn(pytest.Item):
    """For all the cases that one worker is dealt under --for."""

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
        if not any(result.status in CHECKED for result in results):
            declined = [f"{r.impl}: {r.reason or r.status}" for r in results if r.status != "unavailable"]
            pytest.skip("; ".join(declined) or "no implementation is available")

    def reportinfo(self) -> tuple[str, int, str]:
        return NODE, 0, self.name
