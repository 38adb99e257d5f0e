"""The three ways to make a call: here, in the background, and from a task."""

import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import TypeAlias, TypeVar

from .._core.arguments import wrong_type
from .._core.handle import Handle, HasHandle
from .._gate import Lease
from .future import FutureJob
from .job import Job
from .running import Call
from .target import Source

T = TypeVar("T")
R = TypeVar("R")

Leasable: TypeAlias = Handle[T] | HasHandle[T] | Lease[T] | Source


def call(
    target: Leasable[T],
    function: Callable[[T], R],
    *,
    timeout: float | None = None,
    cancel: Callable[[T], object] | None = None,
    interruptible: bool = False,
    executor: Executor | None = None,
) -> R:
    """Return `function(value)`, called under a lease on `target`.

    To stop it, `cancel(value)` is repeated from any thread until it returns, and the calls
    inside it are stopped too. If it then fails, that is raised as CallCancelledError, or as
    DeadlineError when time ran out. With `interruptible`, a call from the main thread moves to
    another, so that Ctrl-C stops it. With `executor`, it always moves there.
    """
    result: R
    if executor is not None or (
        interruptible and threading.current_thread() is threading.main_thread()
    ):
        result = Job(target, function, timeout, cancel).wait(_checked(executor))
    else:
        result = Call(target, function, timeout, cancel).run_here()
    return result


def submit(
    target: Leasable[T],
    function: Callable[[T], R],
    *,
    timeout: float | None = None,
    cancel: Callable[[T], object] | None = None,
    executor: Executor | None = None,
) -> Future[R]:
    """Queue a `call`. Time in the queue counts, and a call that is stopped there never starts.

    The future's `cancel()` also stops a call that has begun, though it then returns False.
    """
    return FutureJob(target, function, timeout, cancel).submit(_checked(executor))


async def acall(
    target: Leasable[T],
    function: Callable[[T], R],
    *,
    timeout: float | None = None,
    cancel: Callable[[T], object] | None = None,
    executor: Executor | None = None,
) -> R:
    """Make a `call` off the event loop. Cancelling the task stops it, without waiting."""
    result: R = await Job(target, function, timeout, cancel).await_(_checked(executor))
    return result


def _checked(executor: Executor | None) -> Executor | None:
    if executor is not None and not isinstance(executor, Executor):
        raise wrong_type("executor", "a concurrent.futures.Executor or None", executor)
    return executor
