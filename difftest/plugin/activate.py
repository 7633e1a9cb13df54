"""Gives a pytest process its roles. Without xdist, one process has both."""

import json
from functools import partial

import pytest

from ..errors import UsageError
from .controller import WORKER_INPUT, Controller
from .dealer import WORKER_LINE, Deal, ask
from .endless import EndlessTerminal
from .executor import Executor
from .options import Request
from .plan import Plan
from .planning import prepare


def activate(config: pytest.Config, request: Request) -> None:
    deal: Deal | None = None
    if hasattr(config, "workerinput"):
        plan = Plan.from_json(json.loads(config.workerinput[WORKER_INPUT]))
        if plan.run.duration:
            deal = partial(ask, config.workerinput[WORKER_LINE])
    else:
        try:
            plan, folder, earlier = prepare(request)
            controller = Controller(config, request, plan, folder, earlier)
        except UsageError as error:
            raise pytest.UsageError(str(error)) from None
        config.pluginmanager.register(controller, "difftest-controller")
        if controller.dealer:
            deal = controller.dealer.deal
    config.pluginmanager.register(Executor(config, plan, deal), "difftest-executor")
    if deal:
        config.pluginmanager.register(EndlessTerminal(), "difftest-terminal")
