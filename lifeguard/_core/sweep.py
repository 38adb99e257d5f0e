"""The second half of a close: drain the closed nodes, then destroy them newest first.

A sweep never waits by itself. Its `steps()` yield whatever is in the way, and the caller either
sleeps on that (`close.py`, `shutdown.py`) or parks the sweep there for the thread that clears it
(`settle`). All progress is recorded in the nodes, so sweeps may overlap, and one that is given up
or interrupted is simply replaced by a new one.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from .atomic import always, vote
from .collector import keeping_errno
from .destroy import Report, poke_node, try_destroy
from .lock import Ticket
from .log import log
from .node import DONE, Fate, Node, claims, lots
from .options import PLAIN, Place
from .parking import Lot
from .state import here

by_age = attrgetter("serial")

# The sweeps that a caller is waiting for, and that errors are therefore given to.
awaited: dict[Sweep, None] = {}


class Obstacle(NamedTuple):
    node: Node
    lot: Lot  # poked when `remains()` may have turned false
    remains: Callable[[], object]
    posted_to: Place | None = None

    def is_mine(self) -> bool:
        """Whether this thread would be waiting for itself."""
        node, lock, place = self.node, self.node.options.lock, self.node.options.place
        return (
            claims.get(node, [None])[0] is here.thread
            or any(mine for _, _, mine, _, _ in node.holders())
            or (lock is not None and lock._held_here() and node not in claims)
            or (place is not None and place.waits_for_this_thread())
        )


def _at(node: Node, remains: Callable[[], object], posted_to: Place | None = None) -> Obstacle:
    lot = lots.setdefault(node, {})
    if node.stage == DONE:
        poke_node(node)
    # Nobody pokes the lot of a node that is done.
    return Obstacle(node, lot, lambda: node.stage != DONE and remains(), posted_to)


class Sweep:
    __slots__ = (
        "_steps",
        "deadline",
        "errors",
        "interrupt",
        "nodes",
        "passed",
        "reached",
        "spared",
    )
    _steps: Iterator[Obstacle]  # of a sweep that nobody waits for

    def __init__(self, nodes: list[Node], deadline: float | None = None) -> None:
        self.nodes = nodes  # closed, and oldest first
        self.deadline = deadline  # until when to wait for a Lock; None if nobody waits
        self.reached: list[Node] = []  # other closed nodes, which these were the last to hold
        self.errors: list[tuple[Node, BaseException]] = []
        self.interrupt: BaseException | None = None  # raised in a destructor; to be raised again
        self.spared: frozenset[Node] | set[Node] = _NONE  # to be passed over
        self.passed: list[Node] | None = None  # if a list, gets each finished node

    def shortcut(self) -> bool:
        """Do the commonest sweep, of one plain node under an open owner, without `steps()`."""
        node = self.nodes[0]
        if len(self.nodes) > 1 or node.needs or node.options is not PLAIN:
            return False
        try_destroy(node, self._failed)
        if node.stage != DONE:
            return False
        node.owner.holds.pop(node, None)
        return not (node.owner.closed or self.interrupt)

    def steps(self) -> Iterator[Obstacle]:
        for node in self.nodes:
            while node.busy and node.stage != DONE and node not in self.spared:
                yield self._drained(node)

        ours = self.nodes[:]
        freed: list[tuple[int, Node]] = []  # a heap
        last = None
        while ours or freed:
            is_ours = not freed or (bool(ours) and ours[-1].serial >= -freed[0][0])
            node = ours.pop() if is_ours else heapq.heappop(freed)[1]
            if node is last:
                continue
            last = node
            while node.stage != DONE and (obstacle := self._try(node, is_ours)) is not None:
                if obstacle is not _AGAIN:
                    yield obstacle
                    while obstacle.posted_to and obstacle.remains() and node not in self.spared:
                        yield obstacle
            if node.stage != DONE:
                continue
            if self.passed is not None:
                self.passed.append(node)
            # The owner goes last, so that the exit can still find a node that is half unlinked.
            for other in (*node.needs, node.owner):
                other.holds.pop(node, None)
                if other.closed and not other.holds and other in other.owner.holds:
                    self.reached.append(other)
                    heapq.heappush(freed, (-other.serial, other))

    def _drained(self, node: Node) -> Obstacle:
        return _at(node, lambda: node.busy)

    def _try(self, node: Node, is_ours: bool) -> Obstacle | None:
        """Try to destroy a node. None if there is nothing more for this sweep to do about it."""
        if node in self.spared:
            return None
        if node in claims:
            return _at(node, lambda: node in claims)
        if node.fate is Fate.ABANDONED:
            return None
        if node.busy:
            if is_ours:
                return self._drained(node)
            settle([node])
            return None
        if node.holds:
            # Its last holder will come back to it, unless that is a child being refused just now.
            return _AGAIN if node.busy or not node.holds else None

        if node.is_share or (node.fate is Fate.DETACHED and node.options.status is None):
            try_destroy(node, self._failed)  # no code of the library's runs
            return _AGAIN

        lock, place = node.options.lock, node.options.place
        is_here = place is None or place.is_here()
        if lock is not None and (
            lock._granted() if self.deadline is None else lock._held_here() and not is_here
        ):
            return Obstacle(node, lock._deferred, lock._granted)
        if place is not None and not is_here:
            return self._post(node, place)
        if not self._destroy(node, self._failed) and lock is not None:
            return Obstacle(node, lock._deferred, lock._granted)
        return _AGAIN

    def _destroy(self, node: Node, report: Report) -> bool:
        """False if the node's Lock could not be had."""
        lock, deadline = node.options.lock, self.deadline
        if lock is None:
            try_destroy(node, report)
            return True
        ticket = Ticket(lock)

        def body() -> bool:
            if deadline is None:
                ticket.grab()
            else:
                ticket.wait(lambda: node.stage == DONE, deadline)
            if ticket.granted:
                try_destroy(node, report)
            return ticket.granted or node.stage == DONE

        return always(body, ticket.release)

    def _post(self, node: Node, place: Place) -> Obstacle:
        pending = [node]

        def chore() -> None:
            try:
                self._destroy(node, self._pass_on)
            finally:
                pending.clear()
                poke_node(node)

        place.post(chore)
        return _at(node, lambda: pending, place)

    def _failed(self, node: Node, error: BaseException) -> None:
        if isinstance(error, Exception):
            self._pass_on(node, error)
        else:
            self.interrupt = error

    def _pass_on(self, node: Node, error: BaseException) -> None:
        """Give an error to whoever is waiting for this node, or else to the log."""
        takers = [s for s in list(awaited) if s is self or node in s.nodes or node in s.reached]
        for sweep in takers:
            sweep.errors.append((node, error))
        if not any(sweep in awaited for sweep in takers):
            _log_failure(node, error)

    def log_errors(self) -> None:
        while self.errors:
            _log_failure(*self.errors.pop(0))

    def raise_interrupt(self) -> None:
        interrupt, self.interrupt = self.interrupt, None
        if interrupt is not None:
            raise interrupt

    def remainder(self) -> list[Node]:
        """The nodes for the sweep that replaces this one."""
        nodes = {*self.nodes, *self.reached}
        nodes.update([n for node in nodes for n in (node.owner, *node.needs) if _is_free(n)])
        return sorted(nodes, key=by_age)

    def _advance(self) -> None:
        """Go on until something is in the way, and park there. A vote picks who goes on then."""
        while (obstacle := next(self._steps, None)) is not None:
            ballot: list[object] = [self]
            resume = partial(keeping_errno, partial(self._resume, ballot))
            obstacle.lot[resume] = None
            if obstacle.remains() or vote(ballot, None) is not None:
                break
            obstacle.lot.pop(resume, None)
        self.raise_interrupt()

    def _resume(self, ballot: list[object]) -> None:
        me = object()
        try:
            if vote(ballot, me) is me:
                self._advance()
        except BaseException:
            if vote(ballot, me) is me:
                _unattended(self.remainder())._advance()
            raise


_NONE: frozenset[Node] = frozenset()
_AGAIN: Obstacle = Obstacle(None, {}, bool)  # type: ignore[arg-type]


def _is_free(node: Node) -> bool:
    return node.closed and not node.holds and not node.busy


def _unattended(nodes: list[Node]) -> Sweep:
    sweep = Sweep(nodes)
    sweep._steps = sweep.steps()
    return sweep


def settle(nodes: list[Node]) -> None:
    """Sweep as far as is possible now, and leave the rest to the last lease out."""
    _unattended(nodes)._resume([None])


def _log_failure(node: Node, error: BaseException) -> None:
    log(f"the destructor of {node.name!r} failed", error)
