"""Gives a pytest process its roles. Without xdist, one process has both."""

import json
import threading
from functools import partial
from pathlib import Path

import msgspec
import pytest

from ..flags import Request
from ..results.store import encode_result
from ..runner.fork_server import ForkServer
from ..runner.plan import Plan
from ..runner.sharing import WorkerSlot
from ..spec.files import file_mode
from .controller import Controller
from .executor import ControllerLink, Executor
from .options import as_pytest_error
from .timed_cases import request_case
from .timed_terminal import TimedTerminal
from .xdist_workers import STOP, WORKER_INPUT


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
    with as_pytest_error():
        if junit := getattr(config.option, "xmlpath", None):
            file_mode(Path(junit))
        controller = Controller(config, request, fork_server)
    config.pluginmanager.register(controller, "difftest-controller")
    config.pluginmanager.register(controller.workers, "difftest-workers")
    config.pluginmanager.register(controller.lost_workers, "difftest-lost-workers")
    next_case = controller.timed_cases.next_case if controller.timed_cases else None
    link = ControllerLink(
        controller.workers.own_slot, controller.accept_discovery, controller.store, next_case
    )
    return Executor(config, controller.plan, fork_server, link)


def _join(config: pytest.Config) -> Executor:
    given = config.workerinput[WORKER_INPUT]  # type: ignore[attr-defined]
    plan = msgspec.convert(json.loads(given["plan"]), Plan)
    slot, channel = WorkerSlot(**given["slot"]), given["channel"]
    plan.done |= given["done"]
    stopped = threading.Event()
    channel.setcallback(lambda news: stopped.set() if news == STOP else plan.done.update(news))
    fork_server = ForkServer.at(slot.fork_server) or ForkServer()
    config.add_cleanup(fork_server.close)
    # The discovery comes first on the channel, and then each result as soon as it is known. All are texts,
    # since execnet takes many times as long over a dictionary.
    link = ControllerLink(
        slot=lambda: slot,
        announce=lambda found: channel.send(json.dumps(found)),
        store=lambda result: channel.send(encode_result(result)),
        next_case=partial(request_case, given["timed_cases"]) if plan.run.duration else None,
        kernel_files=given.get("kernel_files"),
        captures=given.get("captures"),
        is_stopped=stopped.is_set,
    )
    return Executor(config, plan, fork_server, link)
