"""Locks for libraries that are not thread-safe, and waiting for a place in one.

The gate keeps the line, and hands each place that comes free to the first in it.
"""

from __future__ import annotations

import sys
from math import inf
from typing import Any, NoReturn

from .._errors import BusyError
from .._gate import gate
from .._gate.holder import Holder
from .._gate.terms import DESTROYING, HOOK
from .._platform.loops import on_event_loop
from .arguments import wrong_type
from .deadlock import Blockers
from .holders import bound, describe, has_a_place, stands_still
from .node import above, acting
from .wait import Crowd, Wait


class AnyLock(gate.BaseLock, Crowd):
    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} cannot be copied or pickled")


class Lock(AnyLock):
    """Makes the leases and destructors of all handles that share it exclusive.

    It is re-entrant on one thread or task. Use it in `with` for calls that involve no handle.
    """

    __module__ = "lifeguard"

    def __init__(self) -> None:
        super().__init__(1, True)


class Limit(AnyLock):
    """Admits `n` leases at a time to the handles that share it, in order of arrival.

    It counts leases, whoever holds them: two on one thread are two.
    """

    __module__ = "lifeguard"

    def __init__(self, n: int) -> None:
        if isinstance(n, bool) or not isinstance(n, int):
            raise wrong_type("n", "an int", n)
        if n < 1:
            raise ValueError(f"a Limit must admit 1 or more leases, not {n}")
        super().__init__(min(n, sys.maxsize), False)


def wait_in_line(lease: Any) -> None:
    """Return once a lease has its place, or has been turned away."""
    if _does_without(lease._lock):
        gate.bypass_lock(lease)
    else:
        InLine(lease).block()


def _does_without(lock: Any) -> bool:
    """A hook does not wait for the call that it is to interrupt, nor a destructor for itself."""
    for node, role in acting():
        if role == HOOK:
            if any(other.lock is lock for other in above([node])):
                return True
        elif node.lock is lock and node.state == DESTROYING:
            return True
    return False


class InLine(Wait):
    """A lease's wait for its place."""

    obeys_deadline = True

    def __init__(self, lease: Any, timeout: float = inf) -> None:
        super().__init__(timeout)
        self._lease = lease
        self.crowd = self._lock = lease._lock

    def is_over(self) -> bool:
        self.watch(self._lease)
        would_block_the_loop = self._would_block_the_loop()
        if not self._lease._in_line:
            return True
        if would_block_the_loop:
            raise BusyError(
                f"{self._name()} is taken, and waiting for it would block the event loop; "
                "use `async with handle.alease()`"
            )
        return False

    def _would_block_the_loop(self) -> bool:
        """Whether waiting would stop the tasks that are to free the place."""
        if self.is_async:
            return False
        if self._lock._reentrant:  # it was not let in, so a place here is another task's
            return has_a_place(stands_still, self._lock._places_if_full())
        return on_event_loop()

    def subject(self) -> str:
        return f"the wait for {self._name()}"

    def _name(self) -> str:
        kind, node = type(self._lock).__name__, self._lease._node
        return f"a {kind}" if node is None else f"the {kind} of {node.name!r}"

    def explain(self) -> str:
        return describe([], self._lock)

    def blockers(self) -> Blockers | None:
        places = self._lock._places_if_full()
        if not (places and self._lease._in_line):
            return None
        return Blockers((1, self._others(bound(place))) for place in places)

    def _others(self, holders: list[Holder]) -> list[Holder]:
        """Of those who have a place, the ones that could be waiting for the caller.

        A place of the caller's own proves nothing: it may be that of a generator, which another
        thread or task will go on with. But a `with` block around the whole event loop cannot end
        before the caller's task does.
        """
        me, others = self.holder, []
        for holder in holders:
            if not holder.shares_stack_with(me):
                others.append(holder)
            elif self.is_async and holder.task is not me.task:
                others.append(me if holder.task is None else holder)
        return others
