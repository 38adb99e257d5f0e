"""Closing every handle under one deadline.

This is a close of everything, except that it does not raise when time runs out: it spares what is
still busy, with what that owns and depends on, and destroys the rest.
"""

from dataclasses import dataclass
from functools import partial
from math import inf
from time import monotonic

from .._gate import gate
from .._gate.terms import DESTROYING, DONE, INHERITED, Reentered
from .._platform.waiter import Waiter
from .cancel import Canceller
from .close import close, describe_sweep, hand_over
from .collector import in_collector
from .failures import awaited, is_interrupted, settle_failures
from .node import Node, above, by_age, owned
from .options import seconds
from .sweep import Obstacle, Sweep, mark
from .waiting import IsMine, Wait, is_leased_by, stands_still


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
    limit = seconds(timeout)
    return shut_down(everything(), limit, stands_still)


def everything() -> list[Node]:
    """The nodes to close. Those that are to be leaked are abandoned first."""
    nodes: list[Node] = gate.nodes()
    for node in nodes:
        if node.options.leak:
            gate.abandon(node)
    return nodes


def shut_down(
    roots: list[Node], timeout: float, is_mine: IsMine, off_loop: bool = False
) -> ShutdownReport:
    sweep = None
    try:
        sweep = Sweep(mark(roots))
        left = sweep.nodes[::-1] if in_collector() else sweep_sparing(sweep, timeout, is_mine)
        for node in reversed(left):
            if node.owner is None:
                # The caller's own lease finishes the job where it ends, as after `aclose`.
                is_own = is_leased_by(is_mine, owned([node]))
                hand_over(Sweep(mark([node])), cancel=True, off_loop=off_loop and not is_own)
    except Reentered:
        gate.postpone(partial(close, roots, True, False, inf))
        return ShutdownReport([], [node.name for node in reversed(roots)], [])
    except BaseException:
        hand_over(sweep or Sweep(mark(roots)), cancel=True)
        raise
    if is_interrupted(sweep.failures):
        settle_failures(sweep.failures)
    return ShutdownReport(
        destroyed=[node.name for node in sweep.passed or [] if not (node.is_share or node.skip)],
        abandoned=[node.name for node in left if node.skip != INHERITED],
        errors=[failure.error for failure in sweep.failures],
    )


def sweep_sparing(sweep: Sweep, timeout: float, is_mine: IsMine = stands_still) -> list[Node]:
    """Wait for all but the caller, until the timeout. Returns what is left, newest first."""
    spared: set[Node] = set()
    sweep.passed, sweep.spared = [], spared
    awaited[sweep] = sweep.failures
    canceller, waiter = Canceller(sweep.draining), Waiter()
    patience = Wait("the shutdown", partial(describe_sweep, sweep))

    def see_through() -> None:
        while (obstacle := sweep.advance()) is not None:
            left = inf if _is_destructor(obstacle) else patience.began + timeout - monotonic()
            if left > 0 and not obstacle.is_behind(is_mine):
                pause = min(left, canceller.repeat())
                patience.sleep(waiter, obstacle.watched, obstacle.remains, pause)
            elif obstacle.remains():
                spared.update(owned([obstacle.node]))

    patience.watched(see_through, timeout, sweep)
    del awaited[sweep]
    return sorted(above(node for node in spared if node.state != DONE), key=by_age, reverse=True)


def _is_destructor(obstacle: Obstacle) -> bool:
    """Whether the wait is only for a destructor, which the deadline does not bound."""
    node, dispatcher = obstacle.node, obstacle.dispatcher
    if node.state == DESTROYING:
        return True
    if dispatcher is None or dispatcher.is_stuck() or node.busy or node.has_dependants:
        return False
    return node.lock is None or not any(node.lock._holders())
