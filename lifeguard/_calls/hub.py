"""Settling a future under gevent.

A future's locks are then gevent's. A hub that waits on one with nothing else to do takes that for a
deadlock, since it knows nothing of our threads. So a greenlet waits in a way that the hub can see,
and settles the future itself.
"""

import sys
from collections.abc import Callable

from .._core.wait import Wait
from .._platform.stdlib import get_ident, threads_are_greenlets


class Courier:
    """A greenlet that calls one function, which any thread may give it."""

    def __init__(self) -> None:
        self.parcels: list[Callable[[], object]] = []
        self.wake: Callable[[], object] = bool
        sys.modules["gevent"].spawn(self._run)

    def deliver(self, function: Callable[[], object]) -> None:
        """Only the first is called."""
        self.parcels.append(function)
        self.wake()

    def _run(self) -> None:
        _Parcel(self).block()
        self.parcels.pop(0)()


class _Parcel(Wait):
    def __init__(self, courier: Courier) -> None:
        super().__init__()
        self._courier = courier

    def begin(self) -> None:
        self._courier.wake = self.wake

    def is_over(self) -> bool:
        return bool(self._courier.parcels)

    def pause(self) -> float:
        return float("inf")


def find_courier() -> Courier | None:
    """One is needed if gevent has patched threading, on the thread whose hub is sure to run."""
    hub = sys.modules.get("gevent.hub") if threads_are_greenlets() else None
    return Courier() if hub is not None and get_ident() == hub.MAIN_THREAD_IDENT else None
