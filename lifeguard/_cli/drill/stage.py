"""The child's side of a trial: `python -m lifeguard._cli.drill.stage SCENARIO.SIDE PLAN`.

A scenario sets itself up, calls `arm()`, and provokes its hazard. It reports on stdout, one JSON
object a line. A hang ends in SIGALRM, which works where no Python code runs any more, and does not
depend on the command being alive.
"""

import importlib
import json
import math
import os
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from .plan import Plan

if TYPE_CHECKING:
    from .trial import Verdict

_SETUP_ALLOWANCE = 60  # seconds, for imports from a cold disk


class Stage:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._reports = os.dup(1)
        os.dup2(2, 1)  # native libraries print to stdout too

    def report(self, **facts: object) -> None:
        os.write(self._reports, f"\n{json.dumps(facts)}\n".encode())

    def arm(self) -> None:
        """The set-up worked: whatever goes wrong from here on counts against this side."""
        self.report(armed=True)
        self.allow(self.plan.patience)

    def allow(self, seconds: float) -> None:
        """Count it as a hang if the process is still here after `seconds`; 0 for no limit."""
        signal.alarm(math.ceil(seconds))

    def end(self, verdict: "Verdict", detail: str) -> NoReturn:
        self.report(verdict=verdict, detail=" ".join(detail.split()))
        sys.exit(1)

    def mid_run(self, run: Callable[[], object]) -> "Traffic":
        """Start running the model over and over, and arm part of the way through a run."""
        traffic = Traffic(run)
        traffic.start()
        traffic.began.wait()
        time.sleep(self.plan.phase * self.plan.run_seconds)
        if traffic.error is not None:
            raise traffic.error
        self.arm()
        return traffic


class Traffic(threading.Thread):
    """A daemon thread that calls `run` until that raises or `stop` is set."""

    def __init__(self, run: Callable[[], object]) -> None:
        super().__init__(daemon=True)
        self._run = run
        self.began = threading.Event()
        self.stop = threading.Event()
        self.error: Exception | None = None

    def run(self) -> None:
        self.began.set()
        try:
            while not self.stop.is_set():
                self._run()
        except Exception as error:
            self.error = error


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
