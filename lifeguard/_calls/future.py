"""A job whose outcome goes to a `concurrent.futures.Future`."""

from __future__ import annotations

import sys
from concurrent.futures import Future
from contextvars import Context
from math import inf
from typing import Any

from .._platform.stdlib import get_ident, threads_are_greenlets
from .._platform.waiter import Waiter
from .job import Job
from .running import Function
from .workers import workers


def _on_main_hub() -> bool:
    """Whether gevent has patched threading, and this is the thread whose hub is sure to run."""
    hub = sys.modules.get("gevent.hub") if threads_are_greenlets() else None
    return hub is not None and get_ident() == hub.MAIN_THREAD_IDENT


class CallFuture(Future[Any]):
    _job: Job | None = None  # None once it is done

    def cancel(self) -> bool:
        """Cancel the call. One that has begun is stopped too, though the answer is False."""
        try:
            return super().cancel()
        finally:
            if (job := self._job) is not None:
                job.cancel()


class FutureJob(Job):
    __slots__ = ("_asked", "_on_hub", "future")

    def __init__(
        self, target: Any, function: Function, timeout: float | None, cancel: Function | None
    ) -> None:
        Job.__init__(self, target, function, timeout, cancel)
        self.future = CallFuture()
        self.future._job = self
        self._asked = False  # whether the future has been told that the job left the queue
        self._on_hub = _on_main_hub()

    def watch_from_hub(self) -> None:
        """Under gevent, settle the future from a greenlet.

        Its locks are then gevent's, and a hub that waits on one with nothing else to do takes that
        for a deadlock. It knows nothing of our threads.
        """
        if self._on_hub:
            sys.modules["gevent"].spawn(self._settle_when_done)

    def _settle_when_done(self) -> None:
        waiter = Waiter()
        self._wake = waiter.wake
        while not self._done:
            waiter.sleep(inf)
        self._settle()

    def _is_wanted(self) -> bool:
        self._asked = True
        return self.future.set_running_or_notify_cancel()

    def _deliver(self) -> None:
        if self._on_hub:
            self._wake()
        else:
            self._settle()

    def _deliver_dropped(self) -> None:
        """A callback may close the resource, and so wait for the other jobs that are stopping."""
        if self._on_hub:
            return self._deliver()
        try:
            return workers.start_in_turn((self._resource, "callbacks"), self._settle)
        except RuntimeError:  # no thread can be started
            pass
        Context().run(self._settle)

    def _settle(self) -> None:
        future, result, error = self.future, self._result, self._raised
        if not self._asked:
            self._is_wanted()
        del self.future
        future._job = self._result = self._raised = None
        if future.cancelled():
            return
        if error is None:
            future.set_result(result)
        else:
            future.set_exception(error)
