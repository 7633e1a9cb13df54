"""Gives a pytest process its roles. Without xdist, one process has both."""

import json
from functools import partial

import pytest

from ..errors import UsageError
from ..results.store import encode_result
from ..worker.nursery import Nursery
from .controller import Controller
from .crew import WORKER_INPUT
from .dealer import WORKER_LINE, Deal, ask
from .endless import EndlessTerminal
from .executor import Executor, Link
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
        next((p for p in config.pluginmanager.get_plugins() if isinstance(p, Nursery)), None) or Nursery()
    )
    config.add_cleanup(nursery.close)
    try:
        plan, folder, earlier = draft(request)
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None
    controller = Controller(config, request, plan, folder, earlier, nursery.address)
    config.pluginmanager.register(controller, "difftest-controller")
    config.pluginmanager.register(controller.crew, "difftest-crew")
    deal = controller.dealer.deal if controller.dealer else None
    return Executor(
        config, plan, nursery, Link(controller.crew.own_seat, controller.admit, controller.store, deal)
    )


def _join(config: pytest.Config) -> Executor:
    given = config.workerinput  # type: ignore[attr-defined]
    plan_text, seat_fields, line = given[WORKER_INPUT]
    plan, seat = Plan.from_json(json.loads(plan_text)), Seat(**seat_fields)
    nursery = Nursery.at(seat.nursery) or Nursery()
    config.add_cleanup(nursery.close)
    deal: Deal | None = partial(ask, given[WORKER_LINE]) if plan.run.duration else None
    # The survey comes first on the line, and then each result as soon as it is known. All are texts,
    # since execnet takes many times as long over a dictionary.
    link = Link(
        seat=lambda: seat,
        announce=lambda found: line.send(json.dumps(found)),
        store=lambda result: line.send(encode_result(result)),
        deal=deal,
    )
    return Executor(config, plan, nursery, link)
