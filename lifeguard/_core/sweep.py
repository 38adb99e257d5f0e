"""The second half of a close: drain the closed nodes, then destroy them newest first.

A sweep never waits by itself. `advance` returns whatever is in the way, and the caller either waits
for that (`close.py`, `shutdown.py`) or *parks* the sweep there, as a waiter that the thread which
clears the way will call. All progress is in the nodes, so sweeps may overlap, and one that is
interrupted is replaced by a copy.

The way may clear just as a sweep is being parked:

    park     watches the node, then looks whether the obstacle remains
    other    removes the obstacle, and in the same transition takes the node's waiters

If the obstacle is gone, `park` tries to unwatch. That succeeds only if the other thread came too
early to take the waiter, so exactly one of the two goes on with the sweep.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from heapq import heappush
from operator import attrgetter
from time import monotonic
from typing import Any, NamedTuple

from .._gate import gate
from .._gate.terms import (
    ALONE,
    CLAIMED,
    CLOSED,
    DESTROYING,
    DONE,
    GONE,
    GRACEFUL,
    INHERITED,
    LEASED,
    NEEDED,
    PIN,
    Wake,
)
from .._platform.interrupts import or_else, require_stack
from .._platform.threads import threads
from .._platform.timer import Later, timer
from .collector import as_collector, in_collector, keeping_errno
from .dispatch import send
from .failures import Failure, awaited, settle_failures
from .holders import IsMine, is_in_the_way
from .node import Node, owned
from .options import OFF_LOOP, Dispatcher

is_busy = attrgetter("busy")

_RETRY = 0.05  # seconds after which work that could get no thread is tried again


class Obstacle(NamedTuple):
    node: Node
    watched: Any  # the node, or a turn in its lock
    remains: Callable[[], object]
    dispatcher: Dispatcher | None = None  # where the destructor has been sent

    def is_behind(self, is_mine: IsMine) -> bool:
        """Whether the caller would be waiting for itself."""
        dispatcher = self.node.options.dispatcher
        is_needed_there = dispatcher is not None and dispatcher.waits_for_this_thread()
        return is_needed_there or is_in_the_way(is_mine, self.node)


class Sweep:
    done: list[Node] | None = None  # if a list, gets each node that is DONE

    def __init__(self, roots: list[Node], reach: int, failures: list[Failure]) -> None:
        """Mark the roots, and what they own as far as `reach` says."""
        require_stack()
        self.roots, self.reach, self.failures = roots, reach, failures
        self.queue: list[Node] = gate.mark(roots, reach)  # what is left to destroy, oldest first
        self.freed: list[Node] = []  # a heap of the other closed nodes that it has come to
        self.nodes = dict.fromkeys(self.queue)  # those that it has marked
        self.draining = [node for node in self.queue if self._must_drain(node)]
        self.spared: set[Node] = set()
        self._held: set[Node] = set()  # passed over for their dependants
        self._turn: Any = None  # in the lock of the node at the end of the queue
        self._is_parked = False
        self._key: object = None  # equal for sweeps that have the same work to do

    def __contains__(self, node: object) -> bool:
        """Whether a destructor that has just failed is among this sweep's. Any thread may ask."""
        return node in self.nodes or node in self.queue[-1:] or node in self.freed[:]

    def take_over(self, nodes: list[Node]) -> None:
        """Add what another sweep of the same roots had come to."""
        for node in nodes:
            if node not in self.nodes:
                heappush(self.freed, node)

    def copy(self) -> Sweep:
        """A new sweep for what this one leaves undone, wherever it has stopped."""
        self.leave_line()
        sweep = Sweep(self.roots, self.reach, self.failures)
        sweep.take_over([*self.freed, *self.queue])
        return sweep

    def spare(self, node: Node) -> None:
        """Pass over a node, and all that it owns."""
        if node in self.spared:
            return
        for each in owned([node]):
            each.dispatched = True  # so that the gate stops there
            self.spared.add(each)

    def advance(self) -> Obstacle | None:
        """Go on until something is in the way."""
        return self._drain() or self._destroy_all()

    # Draining

    def _must_drain(self, node: Node) -> bool:
        return node.busy or (self.reach == GRACEFUL and node.retires)

    def _drain(self) -> Obstacle | None:
        while self.draining:
            node = self.draining[-1]
            if node.busy and node not in self.spared:
                return Obstacle(node, node, partial(is_busy, node))
            self.draining.pop()
            if self.reach == GRACEFUL and node.retires:
                self._mark_what_it_owns(node)
        return None

    def _mark_what_it_owns(self, retired: Node) -> None:
        for node in gate.mark([retired], GRACEFUL):
            if node not in self.nodes:
                self.nodes[node] = None
                heappush(self.freed, node)
                if self._must_drain(node):
                    self.draining.append(node)

    # Destroying

    def _destroy_all(self) -> Obstacle | None:
        """The gate does the plain cases, and stops at each node that needs a decision."""
        while True:
            if self._turn is None:
                gate.sweep(self.queue, self.freed, self.done, self.failures)
            if self.queue:
                obstacle = self._see_to(self.queue[-1])
                if obstacle is not None:
                    return obstacle
            elif not self._look_back():
                return None

    def _see_to(self, node: Node) -> Obstacle | None:
        """Destroy the node at the end of the queue, or pass over it, or say what is in its way."""
        reason, _, _ = gate.obstacle(node)
        if node in self.spared:
            self._pass_over()
        elif reason == GONE:
            self.leave_line()
            if node.state != DONE:  # it is abandoned
                self._pass_over()
        elif reason == NEEDED:  # the sweep of its last dependant will come back for it
            self._held.add(node)
            self._pass_over()
        elif reason == CLAIMED:
            self.leave_line()
            return Obstacle(node, node, lambda: node.state == DESTROYING)
        elif reason == LEASED and node in self.nodes:
            self.leave_line()
            return Obstacle(node, node, partial(is_busy, node))
        elif reason == LEASED:  # a close waits for its own leases only
            Sweep([node], ALONE, []).park()
            self._pass_over()
        else:
            return self._destroy(node)
        return None

    def _pass_over(self) -> None:
        self.leave_line()
        self.queue.pop()

    def _look_back(self) -> bool:
        """A caller also waits for the nodes that it passed over and another sweep has freed."""
        if self not in awaited:
            return False
        freed = [node for node in self._held if not node.has_dependants]
        for node in freed:
            heappush(self.freed, node)
        self._held.difference_update(freed)
        return bool(freed)

    def _destroy(self, node: Node) -> Obstacle | None:
        """Destroy a node that is ready, on the right thread and with its lock."""
        dispatcher, lock = _place_of(node)
        if dispatcher is not None and not dispatcher.is_here():
            obstacle = _send(node, dispatcher, lock)
            if obstacle is not None:  # or else there is no thread, and here will have to do
                self.leave_line()
                return obstacle
        if lock is not None and self in awaited:
            return self._destroy_in_turn(node, lock)
        # With nobody waiting, this thread may be anywhere within a call, so it does not re-enter.
        if gate.destroy(node, self.failures, lock is not None) or lock is None:
            return None
        return _send(node, dispatcher or OFF_LOOP, lock) or _try_again_soon(node)

    def _destroy_in_turn(self, node: Node, lock: Any) -> Obstacle | None:
        if self._turn is None:
            self._turn = gate.admit(None, PIN, lock)
        turn = self._turn
        if turn._in_line:
            return Obstacle(node, turn, lambda: turn._in_line and node.state != DONE)
        gate.destroy(node, self.failures, False)
        self.leave_line()
        return None

    def leave_line(self) -> None:
        if self._turn is not None:
            self._turn.release()
            self._turn = None

    # Parking

    def park(self) -> None:
        """Go as far as is possible now, and leave the rest to whoever clears the obstacle."""
        require_stack()
        watches: list[tuple[Node, object, Wake]] = []

        def replace() -> None:
            self._is_parked = False
            for watch in watches:  # or its key would keep the copy out
                gate.unwatch(*watch)
            self.copy()._park([])

        or_else(partial(self._park, watches), replace)
        settle_failures(self.failures)

    def _park(self, watches: list[tuple[Node, object, Wake]]) -> None:
        self._is_parked = False
        while (obstacle := self.advance()) is not None:
            # A close that is retried finds its first sweep under the same key, and adds no second.
            if self._key is None:
                self._key = self.reach, frozenset([*self.nodes, *self.queue, *self.freed])
            watches[:] = [(obstacle.node, self._key, Resume(self._resume))]
            self._is_parked = True
            gate.watch(*watches[0])
            if obstacle.remains() or not gate.unwatch(*watches[0]):
                return
            self._is_parked = False

    def _resume(self) -> None:
        if not self._is_parked:  # the gate is trying again, after an interrupt that `park` met
            return
        if in_collector():
            as_collector(Sweep._resume_as_collector, self)
        else:
            keeping_errno(self.park)

    def _resume_as_collector(self) -> None:
        if self._is_parked:
            self.park()


class Resume(partial[None]):
    """A waiter that goes on to run destructors, unlike one that only wakes a sleeper."""


def wake_aside(waiter: Wake) -> None:
    """A destructor must not run inside a callback, with the library's frames still beneath it."""
    if not isinstance(waiter, Resume):
        waiter()
    elif not threads.start(waiter):
        timer.watch(Later(waiter), monotonic() + _RETRY)


def _place_of(node: Node) -> tuple[Dispatcher | None, Any]:
    """Where a node's destructor has to run, and the lock that it has to take."""
    if node.skip == INHERITED:
        return None, None
    usual = OFF_LOOP if node.off_loop else None
    if node.skip:
        runs_users_code = node.options.free_status is not None
    else:
        runs_users_code = not (node.is_share or node.is_scope)
    if runs_users_code and node.state == CLOSED:
        return node.options.dispatcher or usual, node.lock
    return usual, None


def _send(node: Node, dispatcher: Dispatcher, lock: Any) -> Obstacle | None:
    errand = send(node, dispatcher, lock)
    if errand is None:
        return None
    return Obstacle(node, node, partial(errand.has, node), dispatcher)


def _try_again_soon(node: Node) -> Obstacle:
    """For a destructor whose lock is held, while there is no thread to wait for it."""
    alarms = [None]

    def wake() -> None:
        alarms.clear()
        gate.notify(node)

    timer.watch(Later(wake), monotonic() + _RETRY)
    return Obstacle(node, node, lambda: alarms and node.state != DONE)
