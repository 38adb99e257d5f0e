"""One child process, and what became of it."""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import IO, Any, Literal, NamedTuple

from .plan import Plan

_ENVIRONMENT = {
    # Freed memory is overwritten at once, so that a use after free cannot pass by luck.
    "MALLOC_PERTURB_": "165",
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0",
    "OPENBLAS_NUM_THREADS": "1",  # numpy's own pool has no part in this
    "ORT_DISABLE_TELEMETRY": "1",
    "TF_CPP_MIN_LOG_LEVEL": "3",
}

Verdict = Literal["clean", "crashed", "hung", "leaked", "corrupted", "failed", "not run", "skipped"]


class Outcome(NamedTuple):
    verdict: Verdict
    detail: str  # the signal of a crash, else one line of explanation
    facts: dict[str, Any]  # all that the child reported


def play(plan: Plan, *roles: str) -> list[Outcome]:
    """Run a child for each role, such as "fork.guarded", all at once."""
    with contextlib.ExitStack() as stack:
        children = [stack.enter_context(_child(plan, role)) for role in roles]
        return [
            judge(process.wait(), _read(reports), _read(noise))
            for process, reports, noise in children
        ]


@contextlib.contextmanager
def _child(plan: Plan, role: str) -> Iterator[tuple[subprocess.Popen[bytes], IO[bytes], IO[bytes]]]:
    arguments = [f"{__package__}.child", role, json.dumps(dataclasses.asdict(plan))]
    # With -P and our own path, the child imports this lifeguard whatever its folder holds.
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    with (
        tempfile.TemporaryFile() as reports,
        tempfile.TemporaryFile() as noise,
        subprocess.Popen(
            [sys.executable, "-P", "-W", "ignore", "-m", *arguments],
            env={**os.environ, **_ENVIRONMENT, "PYTHONPATH": path},
            stdin=subprocess.DEVNULL,
            stdout=reports,
            stderr=noise,
        ) as process,
    ):
        try:
            yield process, reports, noise
        finally:
            process.kill()


def _read(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")


def judge(status: int, reports: str, stderr: str) -> Outcome:
    """A child that never reached its hazard is "not run", however it ended."""
    facts: dict[str, Any] = {}
    for line in reports.splitlines():
        with contextlib.suppress(ValueError, TypeError):  # printed by a site customization
            facts.update(json.loads(line))
    status = status or facts.get("forked_status", 0)
    verdict, detail = _ending(status, facts, stderr.strip().splitlines())
    if verdict != "skipped" and not facts.get("armed"):
        return Outcome("not run", f"{detail} in set-up" if status < 0 else detail, facts)
    return Outcome(verdict, detail, facts)


def _ending(status: int, facts: dict[str, Any], stderr: list[str]) -> tuple[Verdict, str]:
    if status == -signal.SIGALRM:
        return "hung", "no end within the time limit"
    if status < 0:
        return "crashed", {each.value: each.name for each in signal.Signals}.get(-status, "signal")
    if "verdict" in facts:
        return facts["verdict"], facts["detail"]
    # Providers print what they like, but neither lifeguard nor a thread should have complained.
    if complaints := [line for line in stderr if line.startswith("lifeguard:")]:
        return "failed", complaints[0]
    if status or any(line.startswith("Traceback") for line in stderr):
        return "failed", stderr[-1] if stderr else f"exit status {status}"
    return "clean", ""
