"""Gives a pytest process its roles. Without xdist, one process has both."""

import json
from functools import partial
from pathlib import Path

import pytest

from ..errors import UsageError
from ..results.store import encode_result
from ..runner.fork_server import ForkServer
from ..runner.plan import Plan
from ..runner.planning import draft
from ..runner.request import Request
from ..runner.worker_slot import WorkerSlot
from ..spec.files import file_mode
from .controller import Controller
from .executor import Executor, Link, no_garbage_collection
from .timed_cases import ask
from .timed_terminal import TimedTerminal
from .xdist_workers import WORKER_INPUT


def activate(config: pytest.Config, request: Request) -> None:
    executor = _join(config) if hasattr(config, "workerinput") else _lead(config, request)
    config.pluginmanager.register(executor, "difftest-executor")
    if executor.plan.run.duration:
        config.pluginmanager.register(TimedTerminal(), "difftest-terminal")


def _lead(config: pytest.Config, request: Request) -> Executor:
    # First, since torch takes longer to import than all the rest. `difftest run` has started one already.
    fork_server = (
        next((p for p in config.pluginmanager.get_plugins() if isinstance(p, ForkServer)), None)
        or ForkServer.start()
    )
    config.add_cleanup(fork_server.close)
    try:
        if junit := getattr(config.option, "xmlpath", None):
            file_mode(Path(junit))
        with no_garbage_collection():
            plan, folder, earlier = draft(request)
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None
    controller = Controller(config, request, plan, folder, earlier, fork_server)
    config.pluginmanager.register(controller, "difftest-controller")
    config.pluginmanager.register(controller.crew, "difftest-crew")
    config.pluginmanager.register(controller.losses, "difftest-losses")
    deal = controller.dealer.deal if controller.dealer else None
    return Executor(
        config, plan, fork_server, Link(controller.crew.own_slot, controller.admit, controller.store, deal)
    )


def _join(config: pytest.Config) -> Executor:
    given = config.workerinput[WORKER_INPUT]  # type: ignore[attr-defined]
    plan, slot, line = Plan.from_json(json.loads(given["plan"])), WorkerSlot(**given["slot"]), given["line"]
    plan.done |= given["done"]
    line.setcallback(plan.done.update)
    fork_server = ForkServer.at(slot.fork_server) or ForkServer()
    config.add_cleanup(fork_server.close)
    # The discover comes first on the line, and then each result as soon as it is known. All are texts,
    # since execnet takes many times as long over a dictionary.
    link = Link(
        slot=lambda: slot,
        announce=lambda found: line.send(json.dumps(found)),
        store=lambda result: line.send(encode_result(result)),
        deal=partial(ask, given["dealer"]) if plan.run.duration else None,
        luggage=given.get("luggage"),
        captures=given.get("captures"),
    )
    return Executor(config, plan, fork_server, link)
