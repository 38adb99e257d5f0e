"""The one close: mark, cancel, drain, destroy. `aclose`, a drop and a shutdown all come here.

1. **Mark** the handle and all it owns as closed. From here on the set of calls can only shrink.
2. **Cancel** those calls (`cancel.py`).
3. **Drain** and **destroy** (`sweep.py`), on this thread if it can wait. If it cannot, or stops
   waiting for any reason, the sweep is parked, and the last lease out finishes it.

A close that cancels nothing is *graceful*. What that means is kept in the nodes, so it is the same
whether the close began at a node or at one of its owners:

- A node that `retires`, such as a Slot's version or a cache's entry, keeps what it owns open until
  its own calls have ended. They are requests that are still using those parts.
- A node that is `promised` has been told that its calls may finish, and the exit lets them.
"""

from __future__ import annotations

import sys
from functools import partial
from math import inf
from time import monotonic

from .._errors import BusyError, DestroyError
from .._gate import gate
from .._gate.terms import ABANDONED, DESTROYING, GRACEFUL, OWNED, Reentered
from .._platform.timer import timer
from .cancel import cancel_closed
from .collector import in_collector
from .deadlock import Blockers
from .failures import Failure, awaited, is_interrupted, raise_failures, settle_failures
from .holders import IsMine, bound, describe, is_in_the_way, places_needed, stands_still
from .log import log
from .node import Node, acting, owned
from .process import process
from .sweep import Obstacle, Sweep, is_busy
from .wait import STALL, Wait

_LOOK = 0.5  # seconds between a watchdog's looks


def retire(roots: list[Node]) -> None:
    """A graceful close of our own. It does not wait, and promises nothing."""
    announce(roots, cancel=True)
    run_close(roots, GRACEFUL, False, False, inf)


def announce(roots: list[Node], cancel: bool) -> None:
    """Before a user's close marks the nodes, tell an audit, and make a graceful one's promise."""
    nodes = list(owned(roots))
    if process.observer is not None:
        process.observer.closing([node for node in nodes if not node.closed])
    if not cancel:
        for node in nodes:
            node.promised = True


def run_close(roots: list[Node], reach: int, cancel: bool, wait: bool, timeout: float) -> None:
    if roots and roots[0].closed and _is_asked_from_within(roots):
        if cancel:
            cancel_closed([node for node in owned(roots) if node.calls()])
        return
    queue: list[Node] = []
    freed: list[Node] = []
    failures: list[Failure] = []
    sweep = None
    try:
        queue = gate.mark(roots, reach)
        # Mostly nothing is in the way, and the gate does it all. A timeout needs a watchdog first.
        if timeout == inf and (len(queue) == 1 or not any(map(is_busy, queue))):
            gate.sweep(queue, freed, None, failures)
        if queue:
            sweep = Sweep(roots, reach, failures)
            sweep.take_over([*queue, *freed])
            _finish(sweep, cancel, wait, timeout)
    except Reentered:
        return gate.postpone(partial(run_close, roots, reach, cancel, False, inf))
    except BaseException:  # Ctrl-C, a timeout or a deadlock: the close goes on without its caller
        if sweep is None:
            sweep = Sweep(roots, reach, failures)
        sweep.take_over([*queue, *freed])
        hand_over(sweep, cancel)
        raise
    if not failures:
        return
    if wait and not in_collector():
        raise_failures(failures)
    settle_failures(failures)


def _is_asked_from_within(roots: list[Node]) -> bool:
    """Whether a destructor is asking for the close that is running it, which will go on after it.

    A new sweep would run the next destructor inside this one, and that one might ask again.
    """
    running = {node for node, _ in acting() if node.state == DESTROYING}
    nodes = list(owned(roots)) if running else []
    return not running.isdisjoint(nodes) and all(node.closed for node in nodes)


def _finish(sweep: Sweep, cancel: bool, wait: bool, timeout: float) -> None:
    if process.halted and _is_too_late(sweep):
        cancel = wait = False
    wait = wait and not in_collector()
    is_in_own_way = wait and has_a_lease(stands_still, sweep)
    if is_in_own_way and cancel:  # a hook may end the caller's lease, as that of a stream does
        cancel_closed(sweep.draining)
        cancel, is_in_own_way = False, has_a_lease(stands_still, sweep)
    if wait and not is_in_own_way:
        try:
            _Closing(sweep, cancel, timeout).block()
        except BusyError:  # `run_close` does this too, but there Ctrl-C could cut it short for good
            hand_over(sweep, cancel=False)
            raise
        cancel = False
    if sweep.queue:
        hand_over(sweep, cancel)


def has_a_lease(is_mine: IsMine, sweep: Sweep) -> bool:
    """Whether the caller is in the way of the drain, even by a call on a retiring node's part."""
    nodes = owned(sweep.draining) if sweep.reach == GRACEFUL else sweep.draining
    return any(node.busy and is_in_the_way(is_mine, node) for node in nodes)


def _is_too_late(sweep: Sweep) -> bool:
    """After the exit's deadline, whether a wait might be for a thread that will never run again."""
    return sys.is_finalizing() or any(node.skip == ABANDONED for node in sweep.nodes)


def hand_over(sweep: Sweep, cancel: bool) -> None:
    """Stop waiting, wherever a close had got to, and leave the rest to the last lease out."""
    awaited.pop(sweep, None)
    successor = sweep.copy()
    try:
        if cancel:
            cancel_closed(successor.draining)
    finally:  # a hook that ended the wait may well raise again
        successor.park()


def close_logging_errors(nodes: list[Node], wait: bool = True, cancel: bool = False) -> None:
    """Close for a caller that has an outcome of its own to report."""
    try:
        announce(nodes, cancel=True)
        run_close(nodes, OWNED, cancel, wait, inf)
    except DestroyError as failure:
        for error in failure.errors:
            log(f"a destructor failed on closing {nodes[0].name!r}", error)


class Sweeping(Wait):
    """A caller that sees a sweep through, and so runs its destructors.

    The timeout cannot end a destructor. With one, a watchdog on the timer names a destructor that
    has outlasted it. One that is merely slow is given a second.
    """

    def __init__(self, sweep: Sweep, cancel: bool, timeout: float) -> None:
        super().__init__(timeout)
        self.sweep = sweep
        self.obstacle: Obstacle | None = None  # what it is asleep on
        self._cancel, self._timeout = cancel, timeout
        self._is_on = True
        self._last_seen: list[Node] = []

    def begin(self) -> None:
        awaited[self.sweep] = self.sweep.failures
        has_destructors = any(node.destroy is not None or node.needs for node in self.sweep.queue)
        if self._timeout != inf and has_destructors:
            timer.watch(self, self.began + max(_LOOK, min(self._timeout, STALL) - _LOOK))
        if self._cancel:
            cancel_closed(self.sweep.draining)

    def end(self) -> None:
        self._is_on = False
        timer.forget(self)
        awaited.pop(self.sweep, None)

    def sleeps_on(self, obstacle: Obstacle) -> bool:
        self.obstacle = obstacle
        self.watch(obstacle.watched)
        return bool(obstacle.remains())

    def explain(self) -> str:
        return describe(self.sweep.queue[:])

    def _on_time(self) -> None:
        newest = self.sweep.queue[-1:]
        if newest and newest == self._last_seen and self.is_in_a_destructor(newest[0]):
            self.on_stuck(newest[0])
        self._last_seen = newest
        if self._is_on:
            timer.watch(self, monotonic() + _LOOK)

    def is_in_a_destructor(self, node: Node) -> bool:
        obstacle = self.obstacle
        is_sent = obstacle is not None and obstacle.node is node and obstacle.dispatcher is not None
        return is_sent or node.state == DESTROYING

    def on_stuck(self, node: Node) -> None:
        """Called on the timer, at each look, while one node's destructor is in the way."""
        self.log_stall()


class _Closing(Sweeping):
    def is_over(self) -> bool:
        while (obstacle := self.sweep.advance()) is not None:
            if is_interrupted(self.sweep.failures) or obstacle.is_behind(stands_still):
                return True
            if self.sleeps_on(obstacle):
                return False
        return True

    def subject(self) -> str:
        return f"the close of {self.sweep.roots[0].name!r}"

    def blockers(self) -> Blockers | None:
        assert self.obstacle is not None
        _, leases, _ = gate.obstacle(self.obstacle.node)
        needed = places_needed(self.obstacle.node)
        if not self.obstacle.remains():
            return None
        if leases or not needed:
            return Blockers([(1, bound(leases))])
        return Blockers([(1, place) for place in needed[0]])

    def timeout_error(self) -> BaseException:
        return self._busy_error(f"is still busy after {self._timeout:g} s")

    def deadlock_error(self) -> BaseException:
        return self._busy_error("is in use by a caller that is waiting for this one")

    def _busy_error(self, why: str) -> BusyError:
        return BusyError(
            f"{self.sweep.roots[0].name!r} {why}. It is closed, and will be destroyed when that "
            f"ends.{self.explain()}"
        )
