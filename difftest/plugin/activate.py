"""Gives a pytest process its roles. Without xdist, one process has both."""

import json

import pytest

from ..errors import UsageError
from .controller import WORKER_INPUT, Controller
from .executor import Executor
from .options import Request
from .plan import Plan
from .planning import prepare


def activate(config: pytest.Config, request: Request) -> None:
    if hasattr(config, "workerinput"):
        plan = Plan.from_json(json.loads(config.workerinput[WORKER_INPUT]))
    else:
        try:
            plan, folder, earlier = prepare(request)
            controller = Controller(config, request, plan, folder, earlier)
        except UsageError as error:
            raise pytest.UsageError(str(error)) from None
        config.pluginmanager.register(controller, "difftest-controller")
    config.pluginmanager.register(Executor(config, plan), "difftest-executor")
