"""A trial's process: `python -m lifeguard._cli.drill.child SCENARIO.SIDE PLAN`."""

import importlib
import json
import resource
import signal
import sys

from .plan import Plan
from .stage import Stage

_SETUP_ALLOWANCE = 60  # seconds, for imports from a cold disk


def _forbid_core_files() -> None:
    # Linux ignores a limit of 0 when it pipes cores to a crash reporter. A limit of 1 stops both.
    hard = resource.getrlimit(resource.RLIMIT_CORE)[1]
    limit = 1 if hard and sys.platform == "linux" else 0
    resource.setrlimit(resource.RLIMIT_CORE, (limit, limit))


def main(role: str, plan: str) -> None:
    _forbid_core_files()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    stage = Stage(Plan(**json.loads(plan)))
    stage.allow(_SETUP_ALLOWANCE + stage.plan.patience)
    scenario, side = role.split(".")
    try:
        getattr(importlib.import_module(f"{__package__}.scenarios.{scenario}"), side)(stage)
    except Exception as error:
        stage.end("failed", f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])
