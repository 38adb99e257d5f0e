"""Locks for libraries that are not thread-safe, and waiting for a place in one.

The gate keeps the line, and hands each place that comes free to the first in it.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from math import inf
from time import monotonic
from typing import Any, NoReturn

from .._errors import BusyError, DeadlineError
from .._gate import gate
from .._gate.holder import on_event_loop
from .._gate.request import current_request
from .._gate.terms import DESTROYING, HOOK
from .._platform.waiter import AsyncWaiter, Waiter
from .deferral import Deferred
from .node import above, acting
from .options import wrong_type
from .waiting import Wait, describe, is_locked_by, stands_still


class AnyLock(gate.BaseLock):
    def __init__(self, places: int, reentrant: bool) -> None:
        super().__init__(places, reentrant)
        self._deferred: dict[Any, Deferred] = {}  # by turn
        self._explained_at = -inf  # a stall's log line speaks for all who were in line then

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} cannot be copied or pickled")


class Lock(AnyLock):
    """Makes the leases and destructors of all handles that share it exclusive.

    It is re-entrant on one thread. Use it in `with` for calls that involve no handle.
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
    lock = lease._lock
    if _does_without(lock):
        return gate.bypass_lock(lease)
    wait, waiter = _wait_of(lease), Waiter()
    with _Stoppable(waiter.wake) as raise_if_stopped:
        while lease._in_line:
            raise_if_stopped()
            # Waiting would stop the tasks that are to free the place.
            if on_event_loop() and (not lock._reentrant or is_locked_by(stands_still, lock)):
                if not lease._in_line:
                    break
                raise BusyError(
                    f"{_name_of(lease)} is taken, and waiting for it would block the event loop; "
                    "use `async with handle.alease()`"
                )
            wait.sleep(waiter, lease, lambda: lease._in_line, inf)


async def await_in_line(lease: Any, deadline: float) -> None:
    wait, waiter = _wait_of(lease), AsyncWaiter()
    with _Stoppable(waiter.wake) as raise_if_stopped:
        while lease._in_line:
            raise_if_stopped()
            if (left := deadline - monotonic()) <= 0:
                raise DeadlineError(f"the wait for {_name_of(lease)} passed its deadline")
            await wait.asleep(waiter, lease, lambda: lease._in_line, left)


def _does_without(lock: Any) -> bool:
    """A hook does not wait for the call that it is to interrupt, nor a destructor for itself."""
    return any(
        any(other.lock is lock for other in above([node]))
        if role == HOOK
        else node.lock is lock and node.state == DESTROYING
        for node, role in acting()
    )


def _name_of(lease: Any) -> str:
    kind = type(lease._lock).__name__
    return f"a {kind}" if lease._node is None else f"the {kind} of {lease._node.name!r}"


def _wait_of(lease: Any) -> Wait:
    lock, began = lease._lock, monotonic()

    def explain() -> str | None:
        if lock._explained_at >= began:
            return None
        lock._explained_at = monotonic()
        return describe([], lock)

    return Wait(f"a wait for {_name_of(lease)}", explain)


class _Stoppable:
    """Has the current request, if there is one, end a sleep."""

    def __init__(self, wake: Callable[[], object]) -> None:
        self._request, self._wake = current_request.get(), wake

    def __enter__(self) -> Callable[[], object]:
        if self._request is None:
            return bool
        self._request._subscribe(self._wake)
        return self._request._raise_if_stopped

    def __exit__(self, *exc_info: object) -> None:
        if self._request is not None:
            self._request._unsubscribe(self._wake)
