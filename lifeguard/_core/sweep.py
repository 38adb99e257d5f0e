"""The second half of a close: drain the closed nodes, then destroy them newest first.

A sweep never waits by itself. `advance` returns whatever is in the way, and the caller either
sleeps on that (`close.py`, `shutdown.py`) or parks the sweep there for the thread that clears it.
All progress is in the nodes, so sweeps may overlap, and one that is interrupted is replaced.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Collection
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from .._gate import gate
from .._gate.request import current_request
from .._gate.terms import ABANDONED, CLOSED, DESTROYING, DONE, INHERITED, PIN, Wake
from .background import spawn
from .cancel import outside_request
from .collector import Resume, as_collector, in_collector, restore_errno, save_errno
from .deferral import Deferred, defer
from .log import log
from .node import Node, by_age, owned
from .options import OFF_LOOP, Place
from .process import in_forked_child, process
from .waiting import IsMine, is_leased_by, is_locked_by

# The sweeps that a caller is waiting for, and that errors are therefore given to.
awaited: dict[Sweep, None] = {}

# The nodes that are left to a place or a lock to destroy, so that closing again adds nothing there.
sent: set[Node] = set()
in_forked_child(sent.clear)

_is_busy = attrgetter("busy")


class Obstacle(NamedTuple):
    node: Node
    watched: Any  # the node, or a turn in its lock
    remains: Callable[[], object]
    place: Place | None = None  # where the destructor has been sent

    def is_behind(self, is_mine: IsMine) -> bool:
        """Whether the caller would be waiting for itself."""
        node, place = self.node, self.node.options.place
        return (
            is_leased_by(is_mine, [node])
            or (node.state == CLOSED and is_locked_by(is_mine, node.lock))
            or (place is not None and place.waits_for_this_thread())
        )


def mark(roots: list[Node], with_owned: bool = True) -> list[Node]:
    if (observer := process.observer) is not None:
        observer.closing([n for n in (owned(roots) if with_owned else roots) if not n.closed])
    return gate.mark(roots, with_owned)


class Sweep:
    retiring = False  # what the roots own is marked only once they have drained
    off_loop = False  # it is to run no destructor on an event loop's thread
    is_errand = False  # it destroys one node for another sweep, which sees to what that frees
    is_parked = False
    turn: Any = None  # in the lock of the node at the end of the queue
    interrupt: BaseException | None = None  # raised in a destructor; to be raised again
    spared: Collection[Node] = ()  # to be passed over
    reached: Collection[Node] = ()  # closed by others, and freed by this sweep
    errors: list[tuple[Node, BaseException]]  # once it is awaited
    passed: list[Node] | None = None  # if a list, gets each finished node

    def __init__(self, roots: list[Node], nodes: list[Node]) -> None:
        self.roots = roots
        self.nodes = nodes  # closed, and oldest first
        self.queue = nodes[:]
        self.draining = [*filter(_is_busy, nodes)]

    def advance(self) -> Obstacle | None:
        """Go on until something is in the way."""
        if current_request.get() is not None:
            return outside_request(self.advance)
        while self.draining or self.retiring:
            if not self.draining:
                Sweep.__init__(self, self.roots, mark(self.roots))
                self.retiring = False
            elif (node := self.draining[-1]).busy and node not in self.spared:
                return Obstacle(node, node, partial(_is_busy, node))
            else:
                self.draining.pop()

        queue = self.queue
        while queue:
            node = queue[-1]
            if node not in self.spared:
                place = _place_of(node, self.off_loop)
                if place is None and node.lock is None:
                    obstacle = None if gate.destroy(node, self) else self._why_not(node)
                else:
                    obstacle = self._destroy_with_care(node, place)
                if obstacle is _AGAIN:
                    continue
                if obstacle is not None:
                    return obstacle
            if self.turn is not None:
                self.leave_line()
            if self.passed is not None and node.state == DONE:
                self.passed.append(node)
            freed = node.freed()
            queue.pop()
            if freed and not self.is_errand:
                self._enqueue(freed)
        return None

    def _enqueue(self, freed: list[Node]) -> None:
        for node in freed:
            at = bisect_left(self.queue, node.serial, key=by_age)
            if self.queue[at : at + 1] != [node]:
                if not isinstance(self.reached, set):
                    self.reached = set()
                self.reached.add(node)
                self.queue.insert(at, node)

    def _why_not(self, node: Node) -> Obstacle | None:
        """What to wait for, if anything, given a node that was not ready."""
        if (state := node.state) == DESTROYING:
            return Obstacle(node, node, lambda: node.state == DESTROYING)
        if state == DONE or node.skip == ABANDONED:
            return None
        # A dependant's sweep will come back for the node. But one that is made too late, under a
        # pin, is being destroyed this moment, so a caller waits for the pin.
        if not node.busy and node.has_dependants and not node.busy and node.has_dependants:
            return None
        if not node.busy:
            return _AGAIN
        if node in self.reached:  # a close waits for its own leases only
            Sweep([node], [node]).park()
            return None
        return Obstacle(node, node, partial(_is_busy, node))

    def _destroy_with_care(self, node: Node, place: Place | None) -> Obstacle | None:
        """Destroy a node in its place, and with its lock."""
        if node.state != CLOSED or node.skip == ABANDONED or node.busy or node.has_dependants:
            self.leave_line()
            return self._why_not(node)
        if _runs_users_code(node):
            if place is not None and not place.is_here():
                self.leave_line()
                if _send(node, partial(place.post, partial(_run_errand, node, self.off_loop))):
                    return Obstacle(node, node, lambda: node.state != DONE, place)
            if node.lock is not None and (obstacle := self._take_turn(node)) is not None:
                return obstacle
        return None if gate.destroy(node, self) else _AGAIN

    def _take_turn(self, node: Node) -> Obstacle | None:
        # With nobody waiting, this thread may be anywhere within a call, so it does not re-enter.
        is_awaited = self in awaited
        if self.turn is None:
            self.turn = gate.admit(None, PIN, node.lock, None, None, not is_awaited)
        turn = self.turn
        if not turn._in_line:
            turn.__enter__()
            return None
        if is_awaited:
            return Obstacle(node, turn, lambda: turn._in_line and node.state != DONE)
        if node in sent:
            self.leave_line()
        _send(node, partial(_defer, turn, node, self.off_loop))
        self.turn = None
        return Obstacle(node, node, lambda: node.state != DONE)

    def leave_line(self) -> None:
        if self.turn is not None:
            self.turn.release()
            self.turn = None

    def failed(self, node: Node, error: BaseException) -> None:
        """Give a destructor's error to whoever is waiting for the node, or else to the log."""
        if not (isinstance(error, Exception) or self.is_errand):
            self.interrupt = error
            return
        takers = [s for s in list(awaited) if s is self or node in s.reached or s._has(node)]
        for sweep in takers:
            sweep.errors.append((node, error))
            if sweep not in awaited:  # it has just stopped waiting
                sweep.log_errors()
        if not takers:
            _log_failure(node, error)

    def _has(self, node: Node) -> bool:
        at = bisect_left(self.nodes, node.serial, key=by_age)
        return self.nodes[at : at + 1] == [node]

    def log_errors(self) -> None:
        try:
            while True:
                _log_failure(*self.errors.pop(0))
        except IndexError:
            pass

    def raise_interrupt(self) -> None:
        interrupt, self.interrupt = self.interrupt, None
        if interrupt is not None:
            raise interrupt

    def park(self, is_retry: bool = False) -> None:
        """Go as far as is possible now, and leave the rest to whoever clears the obstacle."""
        try:
            self.is_parked = False
            while (obstacle := self.advance()) is not None and not self.interrupt:
                # A close that is retried finds its first sweep here, and adds no second.
                key = self if self.reached else (self.retiring, self.off_loop, *self.roots)
                wake, self.is_parked = Resume(self._wake), True
                gate.watch(obstacle.node, key, wake)
                if obstacle.remains() or not gate.unwatch(obstacle.node, key, wake):
                    return
            self.raise_interrupt()
        except BaseException:
            self.is_parked = False
            if not is_retry:
                self.successor().park(is_retry=True)
            raise

    def _wake(self) -> None:
        if not self.is_parked:  # the gate is trying again, after an interrupt that `park` has met
            return
        if in_collector():
            return as_collector(Sweep.park, self)
        errno = save_errno()
        try:
            self.park()
        finally:
            restore_errno(errno)

    def successor(self) -> Sweep:
        """A new sweep for what this one leaves undone, wherever it has stopped."""
        self.leave_line()
        sweep = Sweep(self.roots, self.nodes)
        sweep.retiring, sweep.off_loop = self.retiring, self.off_loop
        sweep.is_errand = self.is_errand
        sweep._enqueue(list(self.reached))
        return sweep


_AGAIN = Obstacle(None, None, bool)  # type: ignore[arg-type]


def wake_aside(waiter: Wake) -> None:
    """A destructor must not run inside a callback, with the library's frames still beneath it."""
    if not isinstance(waiter, Resume):
        waiter()
    elif not spawn(waiter):
        log("no thread could be started for a destructor, which is left for a later close")


def _runs_users_code(node: Node) -> bool:
    if node.skip:
        return node.skip != INHERITED and node.options.free_status is not None
    return not (node.is_share or node.is_scope)


def _send(node: Node, send: Callable[[], object]) -> bool:
    if node in sent:
        return True
    try:
        sent.add(node)
        if send() is not False:
            return True
    except BaseException:
        sent.discard(node)
        raise
    sent.discard(node)
    return False


def _place_of(node: Node, off_loop: bool) -> Place | None:
    return node.options.place or (OFF_LOOP if off_loop or node.off_loop else None)


def _errand(node: Node, off_loop: bool) -> Sweep:
    sweep = Sweep([node], [node])
    sweep.is_errand, sweep.off_loop = True, off_loop
    return sweep


def _run_errand(node: Node, off_loop: bool) -> None:
    sent.discard(node)
    _errand(node, off_loop).park()


def _defer(turn: Any, node: Node, off_loop: bool) -> None:
    def destroy_if_here() -> None:
        if (place := _place_of(node, off_loop)) is None or place.is_here():
            outside_request(partial(gate.destroy, node, _errand(node, off_loop)))

    defer(turn, Deferred(destroy_if_here, partial(_run_errand, node, off_loop)))


def _log_failure(node: Node, error: BaseException) -> None:
    log(f"the destructor of {node.name!r} failed", error)
