"""The lock for libraries that are not thread-safe.

`threading.RLock` will not do: a lease may be released by any thread, and a release cut short by
Ctrl-C must be repeatable. So this lock is a queue of tickets, and releasing is removing one. To
take the lock, a ticket is marked as granted and then looks for a granted ticket of another thread,
backing off if there is one. Waiters go in turn, or a busy thread would starve the rest.
"""

from __future__ import annotations

import itertools
import math
import time
import weakref
from collections.abc import Callable
from typing import NoReturn

from .._gate import current_task
from .parking import Lot, poke, sleep
from .state import here

_serials = itertools.count()
_locks: weakref.WeakSet[Lock] = weakref.WeakSet()


class Lock:
    """Makes the leases and destructors of all handles that share it exclusive.

    It is re-entrant on one thread. Use it in `with` for calls that involve no handle.
    """

    __module__ = "lifeguard"
    __slots__ = ("__weakref__", "_blocks", "_deferred", "_serial", "_sleepers", "_tickets")

    def __init__(self) -> None:
        self._serial = next(_serials)  # several locks are taken in this order
        self._tickets: dict[Ticket, None] = {}
        self._blocks: dict[Ticket, None] = {}  # those of `with` blocks, which outlast a fork
        self._sleepers: Lot = {}
        self._deferred: Lot = {}  # destructors that run when the lock is next free
        _locks.add(self)

    def __enter__(self) -> None:
        ticket = Ticket(self)
        try:
            return self._begin_block(ticket)
        except BaseException:
            ticket.release()
            raise

    def __exit__(self, *exc_info: object) -> None:
        ticket = None
        try:
            ticket = self._innermost_block()
            return ticket.release()
        except BaseException:
            (ticket or self._innermost_block()).release()
            raise

    def _begin_block(self, ticket: Ticket) -> None:
        self._blocks[ticket] = None
        ticket.wait()

    def _innermost_block(self) -> Ticket:
        for ticket in reversed(list(self._blocks)):
            if ticket.thread is here.thread:
                return ticket
        raise RuntimeError("a Lock's `with` block must end on the thread where it began")

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Lock cannot be copied or pickled")

    def _granted(self) -> list[Ticket]:
        return [ticket for ticket in list(self._tickets) if ticket.granted]

    def _held_here(self) -> bool:
        return any(ticket.thread is here.thread for ticket in self._granted())


class Ticket:
    """One hold on a Lock, or one place in its queue. Always release it, granted or not."""

    __slots__ = ("granted", "lock", "task_id", "thread")

    def __init__(self, lock: Lock) -> None:
        self.lock = lock
        self.thread = here.thread
        self.task_id = id(current_task())  # not the task, which would keep its own lease alive
        self.granted = False

    def wait(self, unless: Callable[[], object] = bool, deadline: float = math.inf) -> bool:
        """Take the lock in turn. Gives up at the deadline, or once `unless()` is true."""
        self.lock._tickets[self] = None
        self._take_turn()
        while not (self.granted or unless()) and (left := deadline - time.monotonic()) > 0:
            sleep(self.lock._sleepers, lambda: not (self._take_turn() or unless()), left)
        return self.granted

    def grab(self) -> bool:
        """Take the lock ahead of the queue if no thread holds it, not even this one."""
        if self.lock._granted():
            return False
        self.lock._tickets[self] = None
        return self._take()

    def release(self) -> None:
        self.lock._tickets.pop(self, None)
        self.lock._blocks.pop(self, None)
        self._wake()

    def _take_turn(self) -> bool:
        ahead = self.lock._granted() or list(self.lock._tickets)[:1]
        return any(ticket.thread is self.thread for ticket in ahead) and self._take()

    def _take(self) -> bool:
        self.granted = True
        if any(ticket.thread is not self.thread for ticket in self.lock._granted()):
            self.granted = False
            self._wake()
        return self.granted

    def _wake(self) -> None:
        if self.lock._deferred and not self.lock._granted():
            poke(self.lock._deferred)
        poke(self.lock._sleepers)


def reset_locks() -> None:
    """In a forked child, free every lock: even this thread may never return to its lease."""
    for lock in list(_locks):
        lock._tickets.clear()
        lock._sleepers.clear()
        lock._deferred.clear()
