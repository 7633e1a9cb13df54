"""Gives a pytest process its roles. Without xdist, one process has both."""

import json
from functools import partial
from pathlib import Path

import pytest

from ..case.files import file_mode
from ..errors import UsageError
from ..results.store import encode_result
from ..worker.nursery import Nursery
from .controller import Controller
from .crew import WORKER_INPUT
from .dealer import ask
from .endless import EndlessTerminal
from .executor import Executor, Link, no_garbage_collection
from .options import Request
from .plan import Plan
from .planning import draft
from .station import Seat


def activate(config: pytest.Config, request: Request) -> None:
    executor = _join(config) if hasattr(config, "workerinput") else _lead(config, request)
    config.pluginmanager.register(executor, "difftest-executor")
    if executor.plan.run.duration:
        config.pluginmanager.register(EndlessTerminal(), "difftest-terminal")


def _lead(config: pytest.Config, request: Request) -> Executor:
    # First, since torch takes longer to import than all the rest. `difftest run` has started one already.
    nursery = (
        next((p for p in config.pluginmanager.get_plugins() if isinstance(p, Nursery)), None)
        or Nursery.start()
    )
    config.add_cleanup(nursery.close)
    try:
        if junit := getattr(config.option, "xmlpath", None):
            file_mode(Path(junit))
        with no_garbage_collection():
            plan, folder, earlier = draft(request)
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None
    controller = Controller(config, request, plan, folder, earlier, nursery)
    config.pluginmanager.register(controller, "difftest-controller")
    config.pluginmanager.register(controller.crew, "difftest-crew")
    config.pluginmanager.register(controller.losses, "difftest-losses")
    deal = controller.dealer.deal if controller.dealer else None
    return Executor(
        config, plan, nursery, Link(controller.crew.own_seat, controller.admit, controller.store, deal)
    )


def _join(config: pytest.Config) -> Executor:
    given = config.workerinput[WORKER_INPUT]  # type: ignore[attr-defined]
    plan, seat, line = Plan.from_json(json.loads(given["plan"])), Seat(**given["seat"]), given["line"]
    plan.done |= given["done"]
    line.setcallback(plan.done.update)
    nursery = Nursery.at(seat.nursery) or Nursery()
    config.add_cleanup(nursery.close)
    # The survey comes first on the line, and then each result as soon as it is known. All are texts,
    # since execnet takes many times as long over a dictionary.
    link = Link(
        seat=lambda: seat,
        announce=lambda found: line.send(json.dumps(found)),
        store=lambda result: line.send(encode_result(result)),
        deal=partial(ask, given["dealer"]) if plan.run.duration else None,
        luggage=given.get("luggage"),
        captures=given.get("captures"),
    )
    return Executor(config, plan, nursery, link)
