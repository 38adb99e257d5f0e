"""A call that is made on another thread.

A job takes its lease when it is queued and releases it only after the function has returned,
whatever becomes of those who wait for it. A job that is stopped in the queue is finished at once by
a thread outside that queue, so neither a close nor a deadline waits behind other work.
"""

from __future__ import annotations

import sys
from collections.abc import Awaitable, Callable, Hashable
from concurrent.futures import Executor, Future
from contextvars import Context, copy_context
from functools import partial
from typing import Any, NoReturn

from .._errors import CallCancelledError
from .._gate import Lease
from .._gate.holder import current_task, trio_token
from .._gate.request import current_request
from .._platform.waiter import AsyncWaiter, Waiter
from .running import Call, Function
from .target import hand_off, hold, resource_of
from .workers import workers

_POLL = 0.1  # not every platform interrupts a wait for Ctrl-C
_STOP_GRACE = 1.0  # how long Ctrl-C waits for the function to return


class Job(Call):
    __slots__ = (
        "_context",
        "_done",
        "_raised",
        "_resource",
        "_result",
        "_unclaimed",
        "_wake",
    )

    def __init__(
        self, target: Any, function: Function, timeout: float | None, cancel: Function | None
    ) -> None:
        Call.__init__(self, target, function, timeout, cancel)
        # Popping this is the claim to finish the job; only one thread can succeed.
        self._unclaimed = [None]
        self._context: Context | None = None  # set once the job has its lease
        self._resource: Hashable = None
        self._done = False
        self._wake: Callable[[], object] = bool
        self._result: Any = None
        self._raised: BaseException | None = None

    def start(self, executor: Executor | None, urgent: bool = False) -> None:
        """Queue the job. If this raises, it leaves no lease behind."""
        target, context, held = self._target, copy_context(), None
        try:
            if (request := current_request.get()) is not None:
                request._raise_if_stopped()
            # A signal handler's close cannot wait for a job that this thread has yet to queue.
            # A close never waits on a thread that holds one of the leases.
            held = hold(target)
            context.run(self.__enter__)
            self._lease = Context().run(hand_off, target, self._on_cancel)
            self._resource = resource_of(self._lease)
            self._context = context
            if self._reason() is not None:
                self.cancel()
            elif executor is not None:
                Context().run(executor.submit, self._run).add_done_callback(self._left_executor)
            elif urgent:
                workers.start_now(self._run)
            elif isinstance(target, Lease) and target._lock is not None:
                # It keeps that lease's place in a Limit, which the resource's threads may all want.
                workers.start_in_turn((self._resource, "branches"), self._run)
            else:
                workers.start_in_turn(self._resource, self._run)
        except BaseException:
            self._withdraw()
            raise
        finally:
            if held is not None:
                held.release()

    def wait(self, executor: Executor | None) -> Any:
        """Start the job and wait for its result. An exception in the wait stops it."""
        waiter = Waiter()
        self._wake = waiter.wake
        started = False
        try:
            self.start(executor, urgent=True)
            started = True
            while not self._done:
                waiter.sleep(_POLL)
        except BaseException:
            self.cancel()
            if started and not self._done:
                waiter.sleep(_STOP_GRACE)
            self._abandon()
            raise
        return self._take_outcome()

    async def await_(self, executor: Executor | None) -> Any:
        """The same for a task. Cancelling it stops the job, and does not wait for that."""
        waiter = AsyncWaiter()
        self._wake = waiter.wake
        if (checkpoint := _checkpoint()) is not None:
            await checkpoint()
        try:
            self.start(executor)
            await waiter.sleep()
            while not self._done:
                await waiter.sleep()
        except BaseException:
            self.cancel()
            self._abandon()
            raise
        return self._take_outcome()

    def _take_outcome(self) -> Any:
        """Return the result or raise the error, and keep neither: a context may outlive both."""
        result, error = self._result, self._raised
        self._forget_outcome()
        if error is None:
            return result
        try:
            raise error
        finally:
            del error  # it refers to this frame

    def cancel(self) -> None:
        Call.cancel(self)
        if self._context is not None and self._unclaimed:
            workers.start_stop(self._drop)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a call cannot be sent to another process; use an executor of threads")

    def _claim(self) -> bool:
        try:
            self._unclaimed.pop()
        except IndexError:
            return False
        return True

    def _withdraw(self) -> None:
        """Undo a `start` that failed at any point."""
        claimed = self._claim()
        self.cancel()
        if claimed:
            self._finish()

    def _forget_outcome(self) -> None:
        self._result = self._raised = None

    def _abandon(self) -> None:
        """Nobody will take the outcome, and an error would keep this job in a cycle."""
        self._wake = self._forget_outcome
        self._forget_outcome()

    def _left_executor(self, task: Future[None]) -> None:
        """The executor may have dropped the task, or been unable to call it."""
        if self._unclaimed:
            error = None if task.cancelled() else task.exception()
            workers.start_stop(partial(self._drop, error))

    def _run(self) -> None:
        if not self._claim():
            return
        assert self._context is not None and self._lease is not None
        try:
            if self._is_wanted():
                self._result = self._context.run(self._run_under, self._lease)
        except BaseException as error:
            self._raised = error
            self.cancel()
        self._finish()
        self._deliver()

    def _run_under(self, lease: Lease[Any]) -> Any:
        self.check()
        with lease as value:
            return self._perform(lease, value)

    def _drop(self, error: BaseException | None = None) -> None:
        """Finish a job that never began."""
        if not self._claim():
            return
        self.cancel()
        self._raised = error or self._error(self._reason() or CallCancelledError)
        self._finish()
        self._deliver_dropped()

    def _finish(self) -> None:
        if self._lease is not None:
            self._lease.release()
        self._let_go()
        self._context = None
        self._done = True

    def _is_wanted(self) -> bool:
        return True

    def _deliver(self) -> None:
        self._wake()

    def _deliver_dropped(self) -> None:
        self._wake()


def _checkpoint() -> Callable[[], Awaitable[None]] | None:
    """Under Trio and anyio, what raises in a scope that is cancelled already. Imports neither."""
    in_trio = trio_token() is not None and type(current_task()).__module__.startswith("trio")
    lowlevel = sys.modules.get("trio.lowlevel" if in_trio else "anyio.lowlevel")
    return getattr(lowlevel, "checkpoint_if_cancelled", None)
