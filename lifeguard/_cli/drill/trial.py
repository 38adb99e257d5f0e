"""One child process, and what became of it."""

import contextlib
import dataclasses
import json
import math
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from . import system
from .plan import Plan
from .progress import Progress

_ENVIRONMENT = {
    **system.POISON,
    "OPENBLAS_NUM_THREADS": "1",  # numpy's own pool has no part in this
    "ORT_DISABLE_TELEMETRY": "1",
    "TF_CPP_MIN_LOG_LEVEL": "3",
}
_MARGIN = 5  # seconds past its deadline, for a child's own alarm to come first

Verdict = Literal["clean", "crashed", "hung", "leaked", "corrupted", "failed", "not run", "skipped"]


class Outcome(NamedTuple):
    verdict: Verdict
    detail: str  # the kind of a crash, else one line of explanation
    facts: dict[str, Any]  # all that the child reported


def play(plan: Plan, progress: Progress, *roles: str) -> list[Outcome]:
    """Run a child for each role, such as "fork.guarded", all at once."""
    with contextlib.ExitStack() as stack:
        children = [stack.enter_context(_child(plan, role)) for role in roles]
        return [
            judge(_wait(process, reports, progress), _read(reports), _read(noise))
            for process, reports, noise in children
        ]


@contextlib.contextmanager
def _child(plan: Plan, role: str) -> Iterator[tuple[subprocess.Popen[bytes], Path, Path]]:
    reports, noise = Path(plan.folder, f"{role}.out"), Path(plan.folder, f"{role}.err")
    arguments = [f"{__package__}.child", role, json.dumps(dataclasses.asdict(plan))]
    # With -P and our own path, the child imports this lifeguard whatever its folder holds.
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    with (
        reports.open("wb") as stdout,
        noise.open("wb") as stderr,
        subprocess.Popen(
            [sys.executable, "-P", "-W", "ignore", "-m", *arguments],
            env={**os.environ, **_ENVIRONMENT, "PYTHONPATH": path},
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
        ) as process,
    ):
        try:
            yield process, reports, noise
        finally:
            process.kill()


def _wait(process: subprocess.Popen[bytes], reports: Path, progress: Progress) -> int:
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return process.wait(0.5)
        facts = _facts(_read(reports))
        progress.tick(facts.get("doing", ""))
        if time.monotonic() > facts.get("deadline", math.inf) + _MARGIN:
            process.kill()
            return system.HUNG


def _read(path: Path) -> str:
    return path.read_text("utf-8", errors="replace")


def _facts(reports: str) -> dict[str, Any]:
    facts: dict[str, Any] = {}
    for line in reports.splitlines():
        with contextlib.suppress(ValueError, TypeError):  # printed by a site customization
            facts.update(json.loads(line))
    return facts


def judge(status: int, reports: str, stderr: str) -> Outcome:
    """A child that never reached its hazard is "not run", however it ended."""
    facts = _facts(reports)
    status = status or facts.get("forked_status", 0)
    if status == system.HUNG and facts.get("if_hung"):
        facts.update(verdict="not run", detail=facts["if_hung"])
        return Outcome("not run", facts["if_hung"], facts)
    verdict, detail = _ending(status, facts, stderr.strip().splitlines())
    if verdict != "skipped" and not facts.get("armed"):
        is_fatal = verdict in ("crashed", "hung")
        return Outcome("not run", f"{detail} in set-up" if is_fatal else detail, facts)
    return Outcome(verdict, detail, facts)


def _ending(status: int, facts: dict[str, Any], stderr: list[str]) -> tuple[Verdict, str]:
    if status == system.HUNG:
        return "hung", "no end within the time limit"
    if crash := system.crash(status):
        return "crashed", crash
    if "verdict" in facts:
        return facts["verdict"], facts["detail"]
    # Providers print what they like, but neither lifeguard nor a thread should have complained.
    if complaints := [line for line in stderr if line.startswith("lifeguard:")]:
        return "failed", complaints[0]
    if status or any(line.startswith("Traceback") for line in stderr):
        return "failed", stderr[-1] if stderr else f"exit status {status}"
    return "clean", ""
