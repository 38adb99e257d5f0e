"""Which event loop, task or greenlet is running. None of this imports asyncio, Trio or gevent."""

import sys
import threading
from functools import partial
from typing import Any

from .stdlib import running_asyncio_loop


def gevent_hub() -> Any:
    """The hub of this thread, if gevent runs greenlets on it."""
    find = getattr(sys.modules.get("gevent._hub_local"), "get_hub_if_exists", None)
    return None if find is None else find()


def current_greenlet() -> Any:
    """The running greenlet of gevent's. None for a thread's main one."""
    if "gevent" not in sys.modules or gevent_hub() is None:
        return None
    greenlet = sys.modules["greenlet"].getcurrent()
    return None if greenlet.parent is None else greenlet


def trio_token() -> Any:
    """The token of the Trio run on this thread, if there is one."""
    try:
        return sys.modules["trio"].lowlevel.current_trio_token() if "trio" in sys.modules else None
    except (AttributeError, RuntimeError):  # half imported, or not running
        return None


def trio_task() -> Any:
    """The running Trio task, if any."""
    if trio_token() is None:
        return None
    try:
        return sys.modules["trio"].lowlevel.current_task()
    except RuntimeError:  # between tasks, or a guest of asyncio's loop
        return None


def current_task() -> Any:
    """The running asyncio or Trio task, if any."""
    task = trio_task() if "trio" in sys.modules else None
    if task is not None:
        return task
    loop = running_asyncio_loop()
    return None if loop is None else sys.modules["asyncio"].current_task(loop)


def on_event_loop() -> bool:
    """Whether blocking this thread would stop an asyncio or Trio loop."""
    return running_asyncio_loop() is not None or trio_token() is not None


def hush_event_loop() -> None:
    """Keep this thread's loop from reporting a SystemExit that is about to be raised in a task.

    asyncio logs it if nobody awaits the task, and Trio wraps it in a group that the thread prints.
    """
    loop = running_asyncio_loop()
    handler = None if loop is None else loop.get_exception_handler()
    if loop is not None and getattr(handler, "func", None) is not _hushed_handler:
        loop.set_exception_handler(partial(_hushed_handler, handler))
    if on_event_loop() and getattr(threading.excepthook, "func", None) is not _hushed_hook:
        threading.excepthook = partial(_hushed_hook, threading.excepthook)


def _hushed_handler(earlier: Any, loop: Any, context: dict[str, Any]) -> None:
    if _is_exit(context.get("exception")):
        return
    if earlier is None:
        loop.default_exception_handler(context)
    else:
        earlier(loop, context)


def _hushed_hook(earlier: Any, failure: Any) -> None:
    if not _is_exit(failure.exc_value):
        earlier(failure)


def _is_exit(error: object) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return error.split(SystemExit)[1] is None
    return isinstance(error, SystemExit)


def cancel_trio_run() -> bool:
    """If Trio is running on this thread, have it cancel all its tasks. Safe in a signal handler."""
    token = trio_token()
    if token is None:
        return False
    lowlevel = sys.modules["trio"].lowlevel

    def cancel() -> None:
        """The root task's innermost nursery is the one that has the program's main task."""
        lowlevel.current_root_task().child_nurseries[-1].cancel_scope.cancel()

    token.run_sync_soon(cancel)
    return True
