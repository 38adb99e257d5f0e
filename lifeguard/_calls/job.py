"""A call that is made on another thread.

A job takes its lease when it is queued and releases it only after the function has returned,
whatever becomes of those who wait for it. A job that is stopped in the queue is finished at once by
a thread outside that queue, so neither a close nor a deadline waits behind other work.

Its thread, a stop and a failed start may all come to finish it. Each tries to pop the one item of a
list, and only the one that gets it goes on.
"""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Hashable
from concurrent.futures import Executor, Future
from contextvars import Context, copy_context
from functools import partial
from math import inf
from time import monotonic
from typing import Any, ClassVar, NoReturn

from .._core.accepted import accept
from .._core.context import request_in_force
from .._core.deadlock import Blockers
from .._core.leases import has_lock, holder_of, resource_of
from .._core.node import is_cut_off, release_all, silent_end
from .._core.wait import Wait
from .._errors import CallCancelledError
from .._gate import Lease
from .._platform.interrupts import always, or_else
from .._platform.lanes import Lane, Lanes, take_one
from .._platform.stdlib import get_ident, in_forked_child
from .._platform.threads import threads
from .._platform.timer import timer
from .running import Call, Function
from .target import hand_off, pin

PER_RESOURCE = min(32, (os.cpu_count() or 1) + 4)  # threads
_ALL_RESOURCES = 512

_POLL = 0.1  # not every platform interrupts a wait for Ctrl-C
_STOP_GRACE = 1.0  # how long Ctrl-C waits for the function to return
_LET_GO = 0.02  # how long a task does, after its deadline: enough for one that can be stopped

# Each resource has a queue of its own, so a busy one holds up no other.
_trunk = Lane(_ALL_RESOURCES, threads.start, operator.call)
queues = Lanes(PER_RESOURCE, _trunk.start)
in_forked_child(_trunk.reset)
in_forked_child(queues.by_key.clear)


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
    is_accepted: ClassVar[bool] = False  # by the exit, unless it has a `cancel`

    def __init__(
        self, target: Any, function: Function, timeout: float | None, cancel: Function | None
    ) -> None:
        Call.__init__(self, target, function, timeout, cancel)
        self._unclaimed = [None]
        self._context: Context | None = None  # set once the job has its lease
        self._resource: Hashable = None
        self._done = False
        self._wake: Callable[[], object] = bool
        self._result: Any = None
        self._raised: BaseException | None = None

    def start(self, executor: Executor | None, urgent: bool = False) -> None:
        """Queue the job. If this raises, it leaves no lease behind."""
        held: list[Lease[Any] | None] = []
        queue = partial(self._queue, executor, urgent, held)
        always(partial(or_else, queue, self._withdraw), partial(release_all, held))

    def _queue(
        self, executor: Executor | None, urgent: bool, held: list[Lease[Any] | None]
    ) -> None:
        target, request = self._target, request_in_force()
        if request is not None:
            request.check()
        # A signal handler's close cannot wait for a job that this thread has yet to queue, and a
        # close never waits on a thread that holds one of the leases.
        held.append(pin(target))
        context = copy_context()
        context.run(self.__enter__)
        self._lease = Context().run(hand_off, target, self._on_cancel)
        if self.is_accepted and self._cancel is None:
            accept(self._lease)
        self._resource = resource_of(self._lease)
        self._context = context
        if self._reason() is not None:
            self.cancel()
        elif executor is not None:
            Context().run(executor.submit, self._run).add_done_callback(self._left_executor)
        elif not self._find_thread(target, urgent):
            raise RuntimeError("can't start new thread")

    def _find_thread(self, target: Any, urgent: bool) -> bool:
        if urgent:
            return threads.start(self._run)
        if isinstance(target, Lease) and has_lock(target):
            # It keeps that lease's place in a Limit, which the resource's threads may all want.
            return queues.start((self._resource, "branches"), self._run)
        return queues.start(self._resource, self._run)

    def wait(self, executor: Executor | None) -> Any:
        """Start the job and wait for its result. An exception in the wait stops it."""
        or_else(_Outcome(self, executor).block, self._stop_and_linger)
        return self._take_outcome()

    async def await_(self, executor: Executor | None) -> Any:
        """The same for a task. Its cancellation or its deadline stops the job, with no wait."""
        try:
            await _Outcome(self, executor).suspend()
        except BaseException:
            self.cancel()
            self._abandon()
            raise
        return self._take_outcome()

    def is_given_up(self) -> bool:
        """Whether its request or its timeout has stopped it. A close leaves the caller waiting.

        A function that is not running yet will see the stop, and the job will be done at once.
        """
        if not self._running:
            return False
        return self._due <= monotonic() or (self._parent is not None and self._parent.cancelled)

    def _stop_and_linger(self) -> None:
        self.cancel()
        if self._context is not None:
            _Ending(self, _STOP_GRACE).block()
        self._abandon()

    def _take_outcome(self) -> Any:
        """Return the result or raise the error, and keep neither: a context may outlive both."""
        result, error = self._result, self._raised
        self._forget_outcome()
        if error is None:
            return result
        if isinstance(error, CallCancelledError) and is_cut_off():  # the exit stopped it in a queue
            error = silent_end()
        try:
            raise error
        finally:
            del error  # it refers to this frame

    def cancel(self) -> None:
        always(partial(Call.cancel, self), self._drop_soon)

    def _drop_soon(self) -> None:
        self._wake()
        if self._context is not None and self._unclaimed:
            timer.at_once(self._drop)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a call cannot be sent to another process; use an executor of threads")

    def _withdraw(self) -> None:
        """Undo a `start` that failed at any point."""
        claimed = take_one(self._unclaimed)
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
            timer.at_once(partial(self._drop, error))

    def _run(self) -> None:
        if not take_one(self._unclaimed):
            return
        assert self._context is not None and self._lease is not None
        try:
            if self._is_wanted():
                self._result = self._context.run(self._run_under, self._lease)
        except BaseException as error:
            self._raised = error
            self.cancel()
        self._conclude()

    def _conclude(self) -> None:
        self._finish()
        self._wake()

    def _run_under(self, lease: Lease[Any]) -> Any:
        self._thread = get_ident()
        self.check()
        with lease as value:
            return self._perform(lease, value)

    def _drop(self, error: BaseException | None = None) -> None:
        """Finish a job that never began."""
        if not take_one(self._unclaimed):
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

    def _deliver_dropped(self) -> None:
        self._wake()


def is_job(function: object) -> bool:
    """Whether this is what a job has given to an executor."""
    return isinstance(getattr(function, "__self__", None), Job)


class _Ending(Wait):
    """A wait for a job to be done. It just ends at its timeout."""

    may_fail = False  # whatever the job is waiting for fails instead, and says why

    def __init__(self, job: Job, timeout: float = inf) -> None:
        super().__init__(timeout)
        self._job = job

    def begin(self) -> None:
        self._job._wake = self.wake

    def is_over(self) -> bool:
        return self._job._done

    def blockers(self) -> Blockers | None:
        lease = self._job._lease
        runner = None if lease is None else holder_of(lease)
        return None if runner is None else Blockers([(1, [runner])])

    def timeout_error(self) -> BaseException | None:
        return None

    def pause(self) -> float:
        return inf if self.is_async else _POLL


class _Outcome(_Ending):
    """The same, beginning with the job's start."""

    def __init__(self, job: Job, executor: Executor | None) -> None:
        super().__init__(job)
        self._executor = executor

    def begin(self) -> None:
        self._job._wake = self.wake
        self._job.start(self._executor, urgent=not self.is_async)

    def is_over(self) -> bool:
        if self.is_async and self.due == inf and self._job.is_given_up():
            self.due = monotonic() + _LET_GO
        return self._job._done

    def timeout_error(self) -> BaseException:
        return self._job._error(self._job._reason() or CallCancelledError)
