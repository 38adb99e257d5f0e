"""Closing every handle under one deadline.

This is a close of everything, except that it does not raise when time runs out: it spares what is
still busy, with what that owns and depends on, and destroys the rest.
"""

from dataclasses import dataclass
from functools import partial
from math import inf
from time import monotonic

from .._gate import gate
from .._gate.terms import CLAIMED, DONE, INHERITED, OWNED, READY, Reentered
from .._platform.interrupts import or_else
from .._platform.threads import threads
from .arguments import seconds
from .close import Sweeping, announce, hand_over, run_close
from .collector import in_collector
from .failures import is_interrupted, log_failures, settle_failures
from .holders import IsMine, stands_still
from .node import Node, above, by_age
from .sweep import Obstacle, Sweep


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
    """The nodes to close. Those that are to be leaked are abandoned first.

    A view is left open. It keeps its resource, which goes when the last array does.
    """
    nodes: list[Node] = [node for node in gate.nodes() if not node.is_view]
    for node in nodes:
        if node.options.leak:
            gate.abandon(node)
    announce(nodes, cancel=True)
    return nodes


def shut_down(roots: list[Node], timeout: float, is_mine: IsMine) -> ShutdownReport:
    sweeps: list[Sweep] = []

    def run() -> list[Node]:
        sweeps.append(sweep := Sweep(roots, OWNED, []))
        left = sweep.queue[::-1] if in_collector() else sweep_sparing(sweep, timeout, is_mine)
        for node in reversed(left):
            if node.owner is None:  # a sweep for each tree, so that no tree waits for another
                hand_over(Sweep([node], OWNED, []), cancel=True)
        return left

    def leave_the_rest() -> None:
        hand_over(sweeps[0] if sweeps else Sweep(roots, OWNED, []), cancel=True)

    try:
        left = or_else(run, leave_the_rest)
    except Reentered:
        gate.postpone(partial(run_close, roots, OWNED, True, False, inf))
        return ShutdownReport([], [node.name for node in reversed(roots)], [])
    [sweep] = sweeps
    if is_interrupted(sweep.failures):
        settle_failures(sweep.failures)
    done = dict.fromkeys(sweep.done or [])
    return ShutdownReport(
        destroyed=[node.name for node in done if not (node.is_share or node.skip)],
        abandoned=[node.name for node in left if node.skip != INHERITED],
        errors=[failure.error for failure in sweep.failures],
    )


def sweep_sparing(
    sweep: Sweep, timeout: float, is_mine: IsMine, with_help: bool = False
) -> list[Node]:
    """Wait for all but the caller, until the timeout. Returns what is left, newest first."""
    (_Exiting if with_help else _ShuttingDown)(sweep, timeout, is_mine).block()
    left = above(node for node in sweep.spared if node.state != DONE)
    return sorted(left, key=by_age, reverse=True)


class _ShuttingDown(Sweeping):
    """When its time is up it does not end, but spares whatever is in its way."""

    def __init__(self, sweep: Sweep, timeout: float, is_mine: IsMine) -> None:
        super().__init__(sweep, True, timeout)
        self._is_mine = is_mine
        self._spares_from, self.due = self.due, inf
        sweep.done = []

    def is_over(self) -> bool:
        while (obstacle := self.sweep.advance()) is not None:
            is_in_time = monotonic() < self._spares_from or _is_destructor(obstacle)
            if is_in_time and not obstacle.is_behind(self._is_mine):
                if self.sleeps_on(obstacle):
                    return False
            elif obstacle.remains():
                self.sweep.spare(obstacle.node)
        return True

    def pause(self) -> float:
        left = self._spares_from - monotonic()
        assert self.obstacle is not None
        if left <= 0 and _is_destructor(self.obstacle):
            return super().pause()
        return min(left, super().pause())

    def subject(self) -> str:
        return "the shutdown"


class _Exiting(_ShuttingDown):
    """A destructor that outlasts the timeout may be saving data, so the exit goes on waiting.

    So may the others, and another thread runs all those that do not have to come after it.
    """

    _has_help = False

    def on_stuck(self, node: Node) -> None:
        super().on_stuck(node)
        if monotonic() >= self._spares_from and not self._has_help:
            self._has_help = threads.start(partial(self._help, [node, *self.sweep.spared.copy()]))

    def _help(self, stuck: list[Node]) -> None:
        sweep = Sweep(self.sweep.roots, OWNED, [])
        for node in stuck:
            sweep.spare(node)
        _Exiting(sweep, 0.0, stands_still).block()
        log_failures(sweep.failures)


def _is_destructor(obstacle: Obstacle) -> bool:
    """Whether the wait is only for a destructor, which the deadline does not bound."""
    reason, _, places = gate.obstacle(obstacle.node)
    if reason == CLAIMED:
        return True
    dispatcher = obstacle.dispatcher
    return reason == READY and not places and dispatcher is not None and not dispatcher.occupants()
