"""A load that its caller can walk away from.

ONNX Runtime looks at its cancellation flag only between the steps of a load, and TensorFlow has
none. So the load gets a thread of its own, and the caller waits in Python, where Ctrl-C, a deadline
and a close reach it at once. The load holds a lease until it has really ended.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextvars import Context
from functools import partial
from typing import Any, Generic, TypeVar

import lifeguard
from lifeguard import CallCancelledError, Handle, ThreadPool

from .errors import empty_frames, stop_error

T = TypeVar("T")

_POLL = 0.01  # seconds


class Load(Generic[T]):
    """Start `build(value)` under a lease on `handle`. `cancel()` asks it to fail soon.

    With no handle, the lease is on the load's own thread. No deadline applies to the load itself,
    since several callers may wait for it.
    """

    def __init__(
        self,
        name: str,
        build: Callable[[Any], T],
        cancel: Callable[[], None],
        handle: Handle[Any] | None = None,
        executor: Executor | None = None,
    ) -> None:
        self._subject = f"the load of {name!r}"
        with lifeguard.deadline(None) as request:
            if request.cancelled:
                raise stop_error(self._subject)
        self._handle = handle
        self._stopped: set[bool] = set()  # not empty once a stop has been asked for
        self._ended = threading.Lock()  # only to sleep on: it is released when the load ends
        self._ended.acquire()
        self._thread: Executor | None = None
        if executor is None:
            executor = self._thread = Context().run(_new_thread, self._subject)
        target: Any = executor if handle is None else handle
        try:
            self._future: Future[T] = Context().run(
                lifeguard.submit,
                target,
                build,
                cancel=partial(_stop, self._stopped, cancel),
                executor=executor,
            )
        except BaseException:
            self._let_go()
            raise
        self._future.add_done_callback(partial(_wake, self._ended))

    def wait(self) -> None:
        """Return once the load has ended. If this raises, the load goes on."""
        try:
            with lifeguard.deadline(None) as request:
                while not self._future.done():
                    if request.cancelled or self._stopped:
                        raise stop_error(self._subject)
                    self._ended.acquire(timeout=_POLL)
        except BaseException:
            self._let_go()
            raise

    def result(self) -> T:
        """Wait for the load and return what it built. If the wait is cut short, cancel it."""
        try:
            self.wait()
            if self._thread is not None:
                self._thread.shutdown()  # so that no thread of ours is left at a fork
            if self._future.cancelled():
                raise stop_error(self._subject)
            if isinstance(self._future.exception(), CallCancelledError):
                raise stop_error(self._subject) from self._future.exception()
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
        self._let_go()

    def _let_go(self) -> None:
        """Have the thread end by itself, after the load."""
        if self._thread is not None:
            self._thread.shutdown(wait=False)


class _ThisThread(Handle[int], Executor):
    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        future.set_result(fn(*args, **kwargs))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self.close(cancel=False, wait=wait)


def _new_thread(name: str) -> Executor:
    try:
        return ThreadPool(1, name=name)
    except RuntimeError:  # no thread can start, as in an atexit hook of some Pythons
        return _ThisThread(0, None, name=name)


def _stop(stopped: set[bool], cancel: Callable[[], None], value: object) -> None:
    cancel()
    stopped.add(True)


def _wake(ended: Any, future: object) -> None:
    ended.release()
