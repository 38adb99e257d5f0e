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
from .cancel import Canceller
from .close import close, hand_over, has_destructors, wait_of
from .collector import in_collector
from .interrupts import always
from .node import Node, above, by_age, owned
from .options import seconds
from .sweep import Obstacle, Sweep, awaited, mark, sent
from .waiter import Waiter
from .waiting import IsMine, Watchdog, stands_still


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
    return shut_down(everything(), seconds(timeout), stands_still)


def everything() -> list[Node]:
    """The nodes to close. Those that are to be leaked are abandoned first."""
    nodes: list[Node] = gate.nodes()
    for node in nodes:
        if node.options.leak:
            gate.abandon(node)
    return nodes


def shut_down(roots: list[Node], timeout: float, is_mine: IsMine) -> ShutdownReport:
    sweep = None
    try:
        shutdown = Shutdown("the shutdown", monotonic() + timeout, roots, is_mine)
        sweep = shutdown.sweep
        left = sweep.nodes[::-1] if in_collector() else shutdown.run()
        for node in reversed(left):
            if node.owner is None:
                hand_over(None, [node], cancel=True, off_loop=False)
        sweep.raise_interrupt()
    except Reentered:
        gate.postpone(partial(close, roots, True, False, inf))
        return ShutdownReport([], [node.name for node in reversed(roots)], [])
    except BaseException:
        hand_over(sweep, roots, cancel=True)
        raise
    return ShutdownReport(
        destroyed=[node.name for node in sweep.passed or [] if not (node.is_share or node.skip)],
        abandoned=[node.name for node in left if node.skip != INHERITED],
        errors=[error for _, error in sweep.errors],
    )


class Shutdown:
    def __init__(
        self,
        subject: str,
        deadline: float,
        roots: list[Node] | None = None,
        is_mine: IsMine = stands_still,
    ) -> None:
        roots = everything() if roots is None else roots
        self._deadline, self._is_mine = deadline, is_mine
        self._spared: set[Node] = set()
        self.sweep = sweep = Sweep(roots, mark(roots))
        sweep.errors, sweep.passed, sweep.spared = [], [], self._spared
        self._wait = wait_of(sweep, subject)

    def run(self) -> list[Node]:
        """Wait until the deadline for all but the caller. Returns what is left, newest first."""
        sweep = self.sweep
        sent.clear()  # an interrupt may have left a node there, which would be waited for in vain
        awaited[sweep] = None
        if has_destructors(sweep):
            timeout = self._deadline - monotonic()
            always(self._sweep, Watchdog(self._wait, timeout, lambda: sweep.queue[-1:]).stop)
        else:
            self._sweep()
        del awaited[sweep]
        left = above(node for node in self._spared if node.state != DONE)
        return sorted(left, key=by_age, reverse=True)

    def _sweep(self) -> None:
        canceller, waiter = Canceller(self.sweep.draining), Waiter()
        while (obstacle := self.sweep.advance()) is not None:
            left = inf if _is_destructor(obstacle) else self._deadline - monotonic()
            if left > 0 and not obstacle.is_behind(self._is_mine):
                pause = min(left, canceller.repeat())
                self._wait.sleep(waiter, obstacle.watched, obstacle.remains, pause)
            elif obstacle.remains():
                self._spared.update(owned([obstacle.node]))


def _is_destructor(obstacle: Obstacle) -> bool:
    """Whether the wait is only for a destructor, which the deadline does not bound."""
    node, place = obstacle.node, obstacle.place
    if node.state == DESTROYING:
        return True
    if place is None or place.is_stuck() or node.busy or node.has_dependants:
        return False
    # A lock that is held, with no destructor begun, is held by a call or by the errand itself.
    return node.lock is None or all(holder is None for holder in node.lock._holders())
