"""A job whose outcome goes to a `concurrent.futures.Future`."""

from __future__ import annotations

from concurrent.futures import Executor, Future
from contextvars import Context
from typing import Any

from .._core.accepted import for_callbacks
from .._gate import Lease
from .._platform.interrupts import or_else
from .._platform.stdlib import SafeFuture
from .hub import Courier, find_courier
from .job import Job, queues
from .running import Function


class CallFuture(SafeFuture[Any]):
    _job: Job | None = None  # None once it is done

    def cancel(self) -> bool:
        """Cancel the call. One that has begun is stopped too, though the answer is False."""
        try:
            return super().cancel()
        finally:
            job = self._job
            if job is not None:
                job.cancel()


class FutureJob(Job):
    __slots__ = ("_asked", "_courier", "_for_callbacks", "_future")
    is_accepted = True

    def __init__(
        self, target: Any, function: Function, timeout: float | None, cancel: Function | None
    ) -> None:
        Job.__init__(self, target, function, timeout, cancel)
        self._future = CallFuture()
        self._future._job = self
        self._asked = False  # whether the future has been told that the job left the queue
        self._courier: Courier | None = None
        self._for_callbacks: Lease[Any] | None = None

    def submit(self, executor: Executor | None) -> Future[Any]:
        future = self._future
        self._courier = courier = find_courier()
        if courier is None:
            self.start(executor)
        else:
            or_else(lambda: self.start(executor), lambda: courier.deliver(bool))
        return future

    def _is_wanted(self) -> bool:
        self._asked = True
        return self._future.set_running_or_notify_cancel()

    def _perform(self, lease: Lease[Any], value: Any) -> Any:
        try:
            return Job._perform(self, lease, value)
        finally:  # before the call's lease ends, or the exit could find neither
            self._for_callbacks = for_callbacks()

    def _conclude(self) -> None:
        taken, self._for_callbacks = self._for_callbacks, None
        with for_callbacks() if taken is None else taken:
            self._finish()
            if self._courier is None:
                self._settle()
            else:
                self._courier.deliver(self._settle)

    def _deliver_dropped(self) -> None:
        """A callback may close the resource, and so wait for the other jobs that are stopping."""
        if self._courier is not None:
            self._courier.deliver(self._settle)
        elif not queues.start((self._resource, "callbacks"), self._settle):
            Context().run(self._settle)

    def _settle(self) -> None:
        future, result, error = self._future, self._result, self._raised
        if not self._asked:
            self._is_wanted()
        del self._future
        future._job = self._result = self._raised = None
        if future.cancelled():
            return
        if error is None:
            future.set_result(result)
        else:
            future.set_exception(error)
