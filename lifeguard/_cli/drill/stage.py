"""What a scenario has to work with, in the child.

A scenario sets itself up, calls `arm()`, and provokes its hazard. It reports on stdout, one JSON
object a line.
"""

import json
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from . import system
from .plan import Plan

if TYPE_CHECKING:
    from .trial import Verdict

_START = 60  # seconds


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
        """Count it as a hang if the process is still here after `seconds`."""
        self.report(deadline=time.monotonic() + seconds)
        system.set_alarm(math.ceil(seconds))

    def allow_a_start(self) -> None:
        """Give a new process the time to import its libraries, even from a cold disk."""
        self.allow(_START + self.plan.patience)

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
