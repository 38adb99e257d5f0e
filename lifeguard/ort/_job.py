"""A call that is performed on another thread, as a Future.

The job takes its lease when it is queued and releases it only after the native call has returned,
whatever becomes of those who wait for it. A job that is stopped in the queue is finished at once
by a thread outside that queue, so neither a close nor a deadline waits behind other work.
"""

import asyncio
import contextlib
import queue
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any, TypeAlias

from lifeguard import Lease

from ._call import Call
from ._deadlines import deadlines
from ._workers import Workers

TakeLease: TypeAlias = Callable[..., Lease[Any]]

_runs = Workers("lifeguard-run")
_urgent = Workers("lifeguard-urgent")  # for what must not queue behind submitted runs
_stops = Workers("lifeguard-stop")  # ends stopped jobs, and leaves their callbacks to _urgent

_POLL = 0.1  # not every platform interrupts a wait for Ctrl-C
_STOP_GRACE = 1.0  # how long Ctrl-C waits for the current kernel


class Job(Future[Any]):
    def __init__(self, call: Call) -> None:
        super().__init__()
        self._call: Call | None = call  # None once finished, to let go of the inputs
        # Popping the lease is the claim to finish the job; only one thread can succeed.
        self._unclaimed: list[Lease[Any]] = []

    def start(
        self, take_lease: TakeLease, executor: Executor | None, default: Workers = _runs
    ) -> None:
        call = self._call
        assert call is not None
        try:
            self._unclaimed.append(take_lease(on_cancel=self._stop, handoff=True))
            if call.deadline is not None:
                deadlines.watch(self._expire, call.deadline)
                if not self._unclaimed:  # a close has finished the job already
                    deadlines.forget(self._expire)
            if call.stopped_by:
                self._leave_queue()
            elif executor is None:
                default.start(self._finish)
            else:
                executor.submit(self._finish).add_done_callback(self._left_executor)
        except BaseException:
            self._stop()
            raise

    def cancel(self) -> bool:
        """Cancel the run. One that has begun is stopped too, though the answer is False."""
        try:
            return super().cancel()
        finally:
            self._stop()

    def run_interruptibly(self, take_lease: TakeLease, executor: Executor | None) -> Any:
        """Start the job and wait for its result. An exception in the wait stops the run."""
        done: queue.SimpleQueue[object] = queue.SimpleQueue()
        # Ctrl-C can leave a Future's lock held, so this thread keeps off it while there is a lease.
        self.add_done_callback(done.put)
        started = False
        try:
            self.start(take_lease, executor, _urgent)
            started = True
            while True:
                with contextlib.suppress(queue.Empty):
                    done.get(timeout=_POLL)
                    break
        except BaseException:
            self._stop()
            if started and self._call is not None:
                with contextlib.suppress(queue.Empty):
                    done.get(timeout=_STOP_GRACE)
            raise
        try:
            return self.result()
        finally:
            del self, done  # the error refers to this frame

    async def wait(self) -> Any:
        """Await the result. Cancelling the task stops the run, and does not wait for that."""
        loop = asyncio.get_running_loop()
        done = asyncio.Event()

        def wake(_: object) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(done.set)

        self.add_done_callback(wake)
        try:
            await done.wait()
        except BaseException:
            self.cancel()
            raise
        try:
            return self.result()
        finally:
            del self  # the error refers to this frame

    def _left_executor(self, _: object) -> None:
        if self._unclaimed:  # the executor dropped the task, or could not call it
            self._stop()

    def _stop(self) -> None:
        if call := self._call:
            call.cancel()
            self._leave_queue()

    def _expire(self) -> None:
        if call := self._call:
            call.expire()
            self._leave_queue()

    def _leave_queue(self) -> None:
        if self._unclaimed:
            try:
                _stops.start(partial(self._finish, _urgent))
            except RuntimeError:  # no thread can start; a stopped call finishes without running
                self._finish()

    def _finish(self, announcer: Workers | None = None) -> None:
        try:
            lease = self._unclaimed.pop()
        except IndexError:
            return
        call = self._call
        assert call is not None
        deadlines.forget(self._expire)  # from here, the call watches its own
        wanted = self.set_running_or_notify_cancel()
        try:
            try:
                with lease as engine:
                    outputs = call.perform(engine) if wanted else None
            finally:
                self._call = call = None
        except BaseException as error:
            if wanted:
                _announce(partial(self.set_exception, error), announcer)
            del self  # the error refers to this frame
        else:
            if wanted:
                _announce(partial(self.set_result, outputs), announcer)


def _announce(settle: Callable[[], None], announcer: Workers | None) -> None:
    """A future's callbacks may close the session, and so wait for the other stopped jobs."""
    if announcer is not None:
        with contextlib.suppress(RuntimeError):  # no thread can start
            return announcer.start(settle)
    return settle()
