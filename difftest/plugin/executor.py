"""The role that collects and runs cases. A pytest item is a case, with a result for each implementation."""

import os
from collections.abc import Generator, Iterator
from functools import cached_property
from typing import Any

import pytest

from ..case.model import Case
from ..results.ledger import Entry, consult, parse_entry
from ..results.records import CHECKED, FAILING, Result
from ..results.summary import replay_command
from ..worker.sharing import DeviceLock, gpu_slots, usable_cores, visible_device
from ..worker.supervisor import Supervisor
from .dealer import Deal
from .plan import Plan

NODE = "difftest"
RESULT_ATTRIBUTE = "difftest_result"


class Executor:
    def __init__(self, config: pytest.Config, plan: Plan, deal: Deal | None = None) -> None:
        self._config, self.plan, self._deal = config, plan, deal
        entries = [parse_entry(table) for table in plan.ledger]
        self._ledger: dict[str, list[Entry]] = {
            info.name: [entry for entry in entries if entry.applies(info.name, info.version, plan.run.device)]
            for info in plan.run.impls
        }

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        report = yield
        if isinstance(collector, pytest.Session) and report.passed:
            report.result.append(Sweep.from_parent(collector, name=NODE, nodeid=NODE, executor=self))
        return report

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

    @cached_property
    def _supervisor(self) -> Supervisor:
        identity = getattr(self._config, "workerinput", {})
        index, count = int(identity.get("workerid", "gw0")[2:]), identity.get("workercount", 1)
        threads = str(max(1, min(8, usable_cores() // count)))
        environment = {
            key: os.environ.get(key, threads) for key in ("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS")
        }
        lock = None
        if slots := gpu_slots(self.plan.gpu_free):
            gpu = environment["CUDA_VISIBLE_DEVICES"] = visible_device(slots[index % len(slots)])
            lock = DeviceLock.of(gpu)
            environment |= lock.turns
        supervisor = Supervisor(
            self.plan.run.device, self.plan.limits, environment, lock, self.plan.run.delay_seed
        )
        self._config.add_cleanup(supervisor.close)
        return supervisor

    def results(self, item: pytest.Item) -> list[Result]:
        case, done = Case.parse(item.name), self.plan.done.get(item.name, {})
        results = [Result(case.id, name, status, diagnosis) for name, (status, diagnosis) in done.items()]

        def emit(result: Result) -> None:
            result.mode = self.plan.run.impl(result.impl).mode
            results.append(consult(self._ledger[result.impl], case, result))
            # Each result travels at once, in a report of its own. Plugins ignore a passed set-up.
            extra: dict[str, Any] = {RESULT_ATTRIBUTE: results[-1].to_json()}
            report = pytest.TestReport(item.nodeid, item.location, {}, "passed", None, "setup", **extra)
            item.ihook.pytest_runtest_logreport(report=report)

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
