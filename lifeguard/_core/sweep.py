"""The second half of a close: drain the closed nodes, then destroy them newest first.

A sweep never waits by itself. `advance` returns whatever is in the way, and the caller either
sleeps on that (`close.py`, `shutdown.py`) or parks the sweep there for the thread that clears it.
All progress is in the nodes, so sweeps may overlap, and one that is interrupted is replaced.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Callable, Collection
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from .._gate import gate
from .._gate.terms import ABANDONED, CLOSED, DESTROYING, DONE, ENDING, INHERITED, PIN, Wake
from .._platform.interrupts import require_stack
from .._platform.threads import spawn
from .collector import Resume, as_collector, in_collector, keeping_errno
from .deferral import Deferred, defer
from .failures import Failure, PostedFailures, awaited, settle_failures
from .log import log
from .node import Node, by_age, owned
from .options import OFF_LOOP, Dispatcher
from .process import in_forked_child, process
from .waiting import IsMine, is_leased_by, is_locked_by, stands_still

is_busy = attrgetter("busy")

# The nodes that a dispatcher or a lock is to destroy, so that closing again adds nothing there.
sent: set[Node] = set()
in_forked_child(sent.clear)


class Obstacle(NamedTuple):
    node: Node
    watched: Any  # the node, or a turn in its lock
    remains: Callable[[], object]
    dispatcher: Dispatcher | None = None  # where the destructor has been sent

    def is_behind(self, is_mine: IsMine) -> bool:
        """Whether the caller would be waiting for itself."""
        node, dispatcher = self.node, self.node.options.dispatcher
        return (
            is_leased_by(is_mine, [node])
            or (node.state == CLOSED and is_locked_by(is_mine, node.lock))
            or (dispatcher is not None and dispatcher.waits_for_this_thread())
        )


_AGAIN = Obstacle(None, None, bool)  # type: ignore[arg-type]


def mark(roots: list[Node], with_owned: bool = True) -> list[Node]:
    if (observer := process.observer) is not None:
        observer.closing([n for n in (owned(roots) if with_owned else roots) if not n.closed])
    return gate.mark(roots, with_owned)


class Sweep:
    off_loop = False  # it is to run no destructor on an event loop's thread
    is_posted = False  # it destroys one node for another sweep, which sees to what that frees
    is_parked = False
    identity: object = None  # equal for sweeps that have the same work to do
    last_posted: Node | None = None
    turn: Any = None  # in the lock of the node at the end of the queue
    spared: Collection[Node] = ()  # to be passed over
    passed: list[Node] | None = None  # if a list, gets each finished node

    def __init__(self, nodes: list[Node], retiring: bool = False) -> None:
        """With `retiring`, what the nodes own is marked only once they have drained."""
        require_stack()
        self.draining = [*filter(is_busy, nodes)]
        self.retiring = retiring and bool(self.draining)
        if retiring and not self.draining:
            nodes = mark(nodes)
            self.draining = [*filter(is_busy, nodes)]
        self.nodes = nodes  # closed, and oldest first
        self.queue = nodes[:]  # what is left of them, and the other closed nodes that they freed
        self.held: set[Node] = set()  # passed over for their dependants
        self.failures: list[Failure] = []

    def __contains__(self, node: object) -> bool:
        return _is_in(self.nodes, node) or _is_in(self.queue[:], node)

    def advance(self) -> Obstacle | None:
        """Go on until something is in the way."""
        while self.draining:
            if (node := self.draining[-1]).busy and node not in self.spared:
                return Obstacle(node, node, partial(is_busy, node))
            self.draining.pop()
            if self.retiring and not self.draining:
                self.nodes = mark(self.nodes)
                self.queue, self.draining = self.nodes[:], [*filter(is_busy, self.nodes)]
                self.retiring = False

        while self.queue or self._look_back():
            node = self.queue[-1]
            obstacle = None if node in self.spared else self._destroy(node)
            if obstacle is _AGAIN:
                continue
            if obstacle is not None:
                return obstacle
            self.leave_line()
            if self.passed is not None and node.state == DONE:
                self.passed.append(node)
            if not self.is_posted and (freed := node.freed()):
                self.enqueue(freed)
                del self.queue[bisect_left(self.queue, node.serial, key=by_age)]
            else:
                self.queue.pop()
        return None

    def _look_back(self) -> bool:
        """A caller also waits for the nodes that it passed over and another sweep has freed."""
        while self in awaited and not self.queue:
            if not (freed := [node for node in self.held if not node.has_dependants]):
                break
            self.enqueue([node for node in freed if node.state != DONE])
            self.held.difference_update(freed)
        return bool(self.queue)

    def enqueue(self, nodes: list[Node]) -> None:
        for node in nodes:
            if not _is_in(self.queue, node):
                insort(self.queue, node, key=by_age)
                self.identity = self.identity and object()

    def _destroy(self, node: Node) -> Obstacle | None:
        """Destroy a node on the right thread, with its lock. None if this sweep is done with it."""
        is_claimable = node.state in (CLOSED, ENDING) and node.skip != ABANDONED
        if not is_claimable or node.busy or node.has_dependants:
            self.leave_line()
            return self._why_not(node)
        dispatcher = _dispatcher_of(node, self.off_loop)
        if (dispatcher is not None or node.lock is not None) and _runs_users_code(node):
            if dispatcher is not None and not dispatcher.is_here():
                self.leave_line()
                if self._post(node, dispatcher):
                    return Obstacle(node, node, lambda: node.state != DONE, dispatcher)
            if node.lock is not None and (obstacle := self._take_turn(node)) is not None:
                return obstacle
        return None if gate.destroy(node, self.failures) else _AGAIN

    def _why_not(self, node: Node) -> Obstacle | None:
        if (state := node.state) == DESTROYING:
            return Obstacle(node, node, lambda: node.state == DESTROYING)
        if state == DONE or node.skip == ABANDONED:
            return None
        if not node.busy:
            # The sweep of its last dependant will come back for it. But a child that is made too
            # late is linked and destroyed under a pin, which a caller waits for: so look twice.
            if not (node.has_dependants and not node.busy and node.has_dependants):
                return _AGAIN
            self.held.add(node)
            return None
        if _is_in(self.nodes, node):
            return Obstacle(node, node, partial(is_busy, node))
        Sweep([node]).park()  # a close waits for its own leases only
        return None

    def _post(self, node: Node, dispatcher: Dispatcher) -> bool:
        """A caller posts a sweep of its own: it may have interrupted whoever began to post one."""
        post = partial(dispatcher.post, partial(_run_posted, node, self.off_loop))
        if self not in awaited or dispatcher.is_stuck():
            return _send(node, post)
        if self.last_posted is not node and not post():
            return False
        self.last_posted = node
        return True

    def _take_turn(self, node: Node) -> Obstacle | None:
        # With nobody waiting, this thread may be anywhere within a call, so it does not re-enter.
        is_awaited, lock = self in awaited, node.lock
        if self.turn is None and (is_awaited or not is_locked_by(stands_still, lock)):
            self.turn = gate.admit(None, PIN, lock)
        if (turn := self.turn) is not None and not turn._in_line:
            return None
        if is_awaited:
            return Obstacle(node, turn, lambda: turn._in_line and node.state != DONE)
        self.leave_line()
        _send(node, partial(_defer, node, self.off_loop))
        return Obstacle(node, node, lambda: node.state != DONE)

    def leave_line(self) -> None:
        if self.turn is not None:
            self.turn.release()
            self.turn = None

    def park(self, is_retry: bool = False) -> None:
        """Go as far as is possible now, and leave the rest to whoever clears the obstacle."""
        require_stack()
        failures, watched = self.failures, None
        try:
            self.is_parked = False
            while (obstacle := self.advance()) is not None:
                settle_failures(failures)
                watched, self.is_parked = (obstacle.node, self._key(), Resume(self._wake)), True
                gate.watch(*watched)
                if obstacle.remains() or not gate.unwatch(*watched):
                    return
        except BaseException:
            self.is_parked = False
            if watched is not None:  # or its key would keep the successor out
                gate.unwatch(*watched)
            if not is_retry:
                self.successor().park(is_retry=True)
            raise
        settle_failures(failures)

    def _key(self) -> object:
        """A close that is retried finds its first sweep under the same key, and adds no second."""
        if self.identity is None:
            self.identity = frozenset([*self.nodes, *self.queue])
        return self.retiring, self.off_loop, self.is_posted, self.identity

    def _wake(self) -> None:
        if self.is_parked:  # if not, the gate is trying again after an interrupt that `park` met
            as_collector(Sweep.park, self) if in_collector() else keeping_errno(self.park)

    def successor(self) -> Sweep:
        """A new sweep for what this one leaves undone, wherever it has stopped."""
        self.leave_line()
        sweep = Sweep(self.nodes, self.retiring)
        sweep.off_loop, sweep.is_posted = self.off_loop, self.is_posted
        sweep.failures = self.failures
        sweep.enqueue(self.queue)
        return sweep


def wake_aside(waiter: Wake) -> None:
    """A destructor must not run inside a callback, with the library's frames still beneath it."""
    if not isinstance(waiter, Resume):
        waiter()
    elif not spawn(waiter):
        log("no thread could be started for a destructor, which is left for a later close")


def _is_in(oldest_first: list[Node], node: Any) -> bool:
    at = bisect_left(oldest_first, node.serial, key=by_age)
    return oldest_first[at : at + 1] == [node]


def _dispatcher_of(node: Node, off_loop: bool) -> Dispatcher | None:
    return node.options.dispatcher or (OFF_LOOP if off_loop or node.off_loop else None)


def _runs_users_code(node: Node) -> bool:
    if node.skip:
        return node.skip != INHERITED and node.options.free_status is not None
    return not (node.is_share or node.is_scope)


def _send(node: Node, send: Callable[[], object]) -> bool:
    """Leave a node to someone else, unless it has been. False if `send` returns that."""
    try:
        if node not in sent:
            sent.add(node)
            if send() is False:
                sent.discard(node)
                return False
        return True
    except BaseException:
        sent.discard(node)
        raise


def _run_posted(node: Node, off_loop: bool) -> None:
    sent.discard(node)
    sweep = Sweep([node])
    sweep.is_posted, sweep.off_loop, sweep.failures = True, off_loop, PostedFailures()
    sweep.park()


def _defer(node: Node, off_loop: bool) -> None:
    dispatcher = _dispatcher_of(node, off_loop)
    failures: list[Failure] = []

    def destroy_if_here() -> None:
        if dispatcher is None or dispatcher.is_here():
            gate.destroy(node, failures)

    def afterwards() -> None:
        _run_posted(node, off_loop)
        settle_failures(failures)

    defer(node.lock, Deferred(dispatcher, destroy_if_here, afterwards))
