"""A load that its caller can walk away from.

ONNX Runtime looks at its cancellation flag only between the steps of a load, and TensorFlow has
none. So the load gets a thread of its own, and the caller waits in Python, where Ctrl-C, a deadline
and a close reach it at once. The load holds a lease until it has really ended.

That thread is a new one, and not one from lifeguard's cache. The pool threads that a load starts
inherit its processor affinity and priority, which should be the caller's, and what the library sets
on the thread must not pass to unrelated work. A program may also fork as soon as it has loaded.

The exit gives up on a call that outlasts its timeout. But a load that comes back while the
interpreter or the library is being torn down aborts the process. The exit does wait for a
destructor, so each load has a handle whose destructor waits for it.
"""

import atexit
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextvars import Context
from functools import partial
from typing import Any, Generic, TypeVar

import lifeguard
from lifeguard import CallCancelledError, Handle, Lease
from lifeguard._core.wait import Wait
from lifeguard._platform.interrupts import or_else
from lifeguard._platform.threads import start_dedicated

from . import floats
from .errors import empty_frames, stop_error

T = TypeVar("T")


class Load(Generic[T]):
    """Start `build()`, and keep `handle` leased until it ends. `cancel()` asks it to fail soon.

    No deadline applies to the load itself, since several callers may wait for it.
    """

    def __init__(
        self,
        name: str,
        build: Callable[[], T],
        cancel: Callable[[], None],
        handle: Handle[Any] | None = None,
        executor: Executor | None = None,
    ) -> None:
        self._progress = progress = _Progress(f"the load of {name!r}", cancel)
        with lifeguard.deadline(None) as request:
            if request.cancelled:
                raise stop_error(progress.subject)
        self._handle = handle
        self._thread = _NewThread(progress.subject)
        self._future: Future[T] = Context().run(
            progress.start, build, handle, executor or self._thread
        )

    def wait(self) -> None:
        """Return once the load has ended. If this raises, the load goes on."""
        try:
            _CallersWait(self._progress).block()
        except CallCancelledError:
            raise stop_error(self._progress.subject) from None

    def result(self) -> T:
        """Wait for the load and return what it built. If the wait is cut short, cancel it."""
        subject = self._progress.subject
        try:
            self.wait()
            if self._future.cancelled():
                raise stop_error(subject)
            self._thread.join()
            if self._progress.float_mode is not None:
                floats.take_on(self._progress.float_mode)
            if isinstance(self._future.exception(), CallCancelledError):
                raise stop_error(subject) from self._future.exception()
            return self._future.result()
        except BaseException as error:
            self.cancel()
            empty_frames(error)
            if self._handle is not None and lifeguard.exiting():
                self._handle.lease().release()  # its refusal ends a daemon thread silently
            raise
        finally:
            del self  # the error refers to this frame

    def cancel(self) -> None:
        self._future.cancel()


class _Progress:
    """What the load's thread and those who wait have in common."""

    def __init__(self, subject: str, cancel: Callable[[], None]) -> None:
        self.subject = subject
        self.is_stopping = False
        self.is_pending = False
        self.wakes: set[Callable[[], object]] = set()
        self.float_mode: bytes | None = None  # if the library changed its thread's
        self._cancel: Callable[[], None] | None = cancel
        self._lease: Lease[Any] | None = None

    def start(
        self, build: Callable[[], T], handle: Handle[Any] | None, executor: Executor
    ) -> Future[T]:
        """The load is a call on a handle of its own, which keeps the lease on `handle`.

        That lease is never entered, so it does not wait for a Lock that the caller may be holding.
        It ends in the destructor, and so after the last use of `cancel`.
        """
        call = Handle(self, _Progress._release, name=self.subject, warn=False)
        guard = Handle(self, _outlast, name=self.subject, warn=False)
        end = partial(self._end, call, guard)

        def submit() -> Future[T]:
            if handle is not None:
                self._lease = handle.lease(on_cancel=call.cancel, handoff=True)
            self.is_pending = True
            work = partial(self._build, build)
            future = lifeguard.submit(call, work, cancel=self._stop, executor=executor)
            future.add_done_callback(end)
            if (lease := self._lease) is not None and lease.cancelled:  # before there was a call
                call.cancel()
            return future

        return or_else(submit, end)

    def _build(self, build: Callable[[], T], _: object) -> T:
        was_flushing = floats.is_flushing()
        try:
            return build()
        finally:
            self.float_mode = floats.changed_since(was_flushing)

    def _stop(self, value: object) -> None:
        if (cancel := self._cancel) is not None:
            cancel()
        self.is_stopping = True
        self._wake()

    def _release(self) -> None:
        lease, self._lease, self._cancel = self._lease, None, None  # both refer to the model
        if lease is not None:
            lease.release()

    def _end(self, call: Handle[Any], guard: Handle[Any], future: object = None) -> None:
        try:
            call.close(wait=False)
        finally:
            self.is_pending = False
            self._wake()
        guard.close(wait=False)

    def _wake(self) -> None:
        for wake in self.wakes.copy():
            wake()


class _EndWait(Wait):
    """A wait for the load to have really ended."""

    def __init__(self, progress: _Progress) -> None:
        super().__init__()
        self._progress = progress

    def begin(self) -> None:
        self._progress.wakes.add(self.wake)

    def is_over(self) -> bool:
        return not self._progress.is_pending

    def end(self) -> None:
        self._progress.wakes.discard(self.wake)

    def subject(self) -> str:
        return self._progress.subject


class _CallersWait(_EndWait):
    """The same, but it fails as soon as the load is asked to stop, or the request is."""

    obeys_deadline = True

    def is_over(self) -> bool:
        if super().is_over():
            return True
        if self._progress.is_stopping:
            raise CallCancelledError
        return False


def _outlast(progress: _Progress) -> None:
    if not progress.is_pending:
        return
    if lifeguard.exiting():
        _EndWait(progress).block()
    else:  # an early `shutdown()`, which should keep to its timeout
        atexit.register(_EndWait(progress).block)


class _NewThread(Executor):
    """Runs one task."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.join: Callable[[], object] = bool

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()

        def work() -> None:
            future.set_result(fn(*args, **kwargs))

        try:
            _, self.join = start_dedicated(work, self._name)
        except RuntimeError:  # no thread can start, as in an atexit hook of some Pythons
            work()
        return future
