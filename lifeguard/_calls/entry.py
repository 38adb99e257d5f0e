"""The three ways to make a call: here, in the background, and from a task."""

import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from math import inf
from typing import Any, TypeAlias, TypeVar

from .._core.handle import Handle, HasHandle
from .._core.options import seconds, wrong_type
from .._gate import Lease
from .._kinds.slot import Slot
from .future import FutureJob
from .job import Job
from .running import Call
from .target import Target

T = TypeVar("T")
R = TypeVar("R")

Leasable: TypeAlias = Handle[T] | HasHandle[T] | Lease[T] | Slot[Any]

_RUNS_LATER = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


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

    To stop it, `cancel(value)` is repeated from other threads until it returns, and the calls
    inside it are stopped too. If it then fails, that is raised as CallCancelledError, or as
    DeadlineError when time ran out. With `interruptible`, a call from the main thread moves to
    another, so that Ctrl-C stops it. With `executor`, it always moves there.
    """
    on, limit = Target(target), _check(function, timeout, cancel, executor)
    result: R
    if executor is not None or (
        interruptible and threading.current_thread() is threading.main_thread()
    ):
        result = Job(limit, cancel, on.name).wait(on, function, executor)
    else:
        result = Call(limit, cancel, on.name).run_here(on.lease, function)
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
    on = Target(target)
    job = FutureJob(_check(function, timeout, cancel, executor), cancel, on.name)
    future = job.future
    job.start(on, function, executor)
    job.watch_from_hub()
    return future


async def acall(
    target: Leasable[T],
    function: Callable[[T], R],
    *,
    timeout: float | None = None,
    cancel: Callable[[T], object] | None = None,
    executor: Executor | None = None,
) -> R:
    """Make a `call` off the event loop. Cancelling the task stops it, without waiting."""
    on = Target(target)
    job = Job(_check(function, timeout, cancel, executor), cancel, on.name)
    result: R = await job.await_(on, function, executor)
    return result


def _check(function: object, timeout: float | None, cancel: object, executor: object) -> float:
    """Check the arguments, and return the time limit."""
    _check_function("function", function)
    if cancel is not None:
        _check_function("cancel", cancel)
    if executor is not None and not isinstance(executor, Executor):
        raise wrong_type("executor", "a concurrent.futures.Executor or None", executor)
    if timeout is None:
        return inf
    return timeout if type(timeout) is float and timeout >= 0.0 else seconds(timeout)


def _check_function(parameter: str, given: object) -> None:
    if not callable(given):
        raise wrong_type(parameter, "callable", given)
    code = getattr(given, "__code__", None)
    if code is not None and code.co_flags & _RUNS_LATER:
        raise TypeError(
            f"{parameter} cannot be a generator or async function: its body would run after the "
            "lease has ended"
        )
