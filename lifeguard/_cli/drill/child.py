"""A trial's process: `python -m lifeguard._cli.drill.child SCENARIO.SIDE PLAN`."""

import importlib
import json
import sys

from . import system
from .plan import Plan
from .stage import Stage


def main(role: str, plan: str) -> None:
    system.prepare()
    stage = Stage(Plan(**json.loads(plan)))
    stage.allow_a_start()
    scenario, side = role.split(".")
    try:
        getattr(importlib.import_module(f"{__package__}.scenarios.{scenario}"), side)(stage)
    except Exception as error:
        if crash := system.caught_crash(error):
            stage.end("crashed", crash)
        stage.end("failed", f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])
