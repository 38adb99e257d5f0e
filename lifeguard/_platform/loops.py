"""Which event loop, task or greenlet is running. None of this imports asyncio, Trio or gevent."""

import sys
from typing import Any

from .stdlib import running_asyncio_loop


def gevent_hub() -> Any:
    """The hub of this thread, if gevent runs greenlets on it."""
    find = getattr(sys.modules.get("gevent._hub_local"), "get_hub_if_exists", None)
    return None if find is None else find()


def current_greenlet() -> Any:
    """The running greenlet of gevent's. None for a thread's main one."""
    if gevent_hub() is None:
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
    task = trio_task()
    if task is not None:
        return task
    loop = running_asyncio_loop()
    return None if loop is None else sys.modules["asyncio"].current_task(loop)


def on_event_loop() -> bool:
    """Whether blocking this thread would stop an asyncio or Trio loop."""
    return running_asyncio_loop() is not None or trio_token() is not None
