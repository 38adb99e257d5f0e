"""Closing every handle under one deadline.

This is a close of all that the process owns, except that it does not raise when time runs out: it
spares what is still busy, with what that owns and depends on, and destroys the rest.
"""

import time
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any

from .aside import run_aside
from .cancel import Canceller
from .close import hand_over, is_held_by, mark
from .collector import in_collector
from .node import DONE, PROCESS, Fate, Node, above, claims, owned
from .options import seconds
from .parking import sleep
from .state import forever
from .sweep import Obstacle, Sweep, awaited, by_age


@dataclass(frozen=True)
class ShutdownReport:
    """What a shutdown did. Names are in the order of destruction."""

    __module__ = "lifeguard"

    destroyed: list[str]
    abandoned: list[str]
    errors: list[BaseException]


def shutdown(*, timeout: float | None = 5.0) -> ShutdownReport:
    """Close every existing handle for good. New handles work as before.

    What is still busy after `timeout` seconds is reported as abandoned, and is destroyed when its
    last lease ends.
    """
    return _shutdown(seconds(timeout), None)


def ashutdown(*, timeout: float | None = 5.0) -> Coroutine[Any, Any, ShutdownReport]:
    """Like `shutdown`, without blocking the event loop."""
    return _ashutdown(seconds(timeout))


async def _ashutdown(timeout: float) -> ShutdownReport:
    import asyncio

    task = asyncio.current_task()
    return await run_aside(lambda: _shutdown(timeout, task))


def _shutdown(timeout: float, task: object) -> ShutdownReport:
    roots = PROCESS.children()
    sweep = Sweep([], time.monotonic() + timeout)
    try:
        if in_collector():
            sweep.spared = set(_mark_for_good(roots))
        else:
            sweep_everything(sweep, roots, task)
        left = abandoned(sweep)
        for root in reversed(left):
            if root.owner is PROCESS:
                hand_over(None, [root], cancel=True)
        sweep.raise_interrupt()
    except BaseException:
        hand_over(sweep, roots, cancel=True)
        raise
    passed = sweep.passed or []
    return ShutdownReport(
        destroyed=[node.name for node in passed if not node.is_share and node.fate is None],
        abandoned=[node.name for node in left if not node.is_parents],
        errors=[error for _, error in sweep.errors],
    )


def sweep_everything(sweep: Sweep, roots: list[Node], task: object = None) -> None:
    """Close `roots` with a new sweep, waiting until its deadline for all but the caller itself."""
    sweep.nodes = _mark_for_good(roots)
    sweep.passed = []
    sweep.spared = spared = set[Node]()
    awaited[sweep] = None
    canceller = Canceller([node for node in sweep.nodes if node.busy])
    for obstacle in sweep.steps():
        assert sweep.deadline is not None
        node, left = obstacle.node, sweep.deadline - time.monotonic()
        is_mine = obstacle.is_mine() or (task is not None and is_held_by(task, node))
        if not is_mine and _is_destructor(obstacle):
            sleep(obstacle.lot, obstacle.remains)
        elif not is_mine and left > 0:
            sleep(obstacle.lot, obstacle.remains, min(left, canceller.repeat()))
        elif node in claims:  # by this thread: a destructor called shutdown
            spared.add(node)
        elif obstacle.remains():
            spared.update(owned([node]))
    del awaited[sweep]


def _mark_for_good(roots: list[Node]) -> list[Node]:
    abandon([node for node in owned(roots) if node.options.leak])
    return mark(roots)


def _is_destructor(obstacle: Obstacle) -> bool:
    """Whether the wait is only for a destructor, which the deadline does not bound."""
    place = obstacle.posted_to
    if obstacle.node in claims:
        return True
    lock = obstacle.node.options.lock
    return place is not None and not place.is_stuck() and not (lock and lock._granted())


def abandoned(sweep: Sweep) -> list[Node]:
    """What a sweep had to leave because something was busy, newest first."""
    left = above(node for node in sweep.spared if node.stage != DONE)
    return sorted(left, key=by_age, reverse=True)


def abandon(nodes: list[Node]) -> None:
    """Never destroy or deallocate these nodes, nor what they depend on."""
    for node in nodes:
        if node.fate is None and node not in claims and node.stage != DONE:
            node.fate = Fate.ABANDONED
    if nodes:
        forever.append(nodes)
