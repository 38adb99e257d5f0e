"""Who holds a lease: a thread, a greenlet on that thread, or an async task."""

import sys
import weakref
from typing import Any, NamedTuple

from .._platform.stdlib import get_ident, running_asyncio_loop


class Holder(NamedTuple):
    """It keeps nothing alive. A live object has one plain weak reference, so `is` compares them."""

    thread: int  # unlike `ident`, not passed on to the next thread that starts
    greenlet: weakref.ref[Any] | None  # None for a thread's main greenlet, and without gevent
    task: weakref.ref[Any] | None
    ident: int
    stack: object  # the thread and the greenlet, as one key

    @property
    def task_name(self) -> str | None:
        if self.task is None or (task := self.task()) is None:
            return None
        return str(task.get_name() if hasattr(task, "get_name") else task.name)

    def shares_stack_with(self, other: "Holder") -> bool:
        """Whether one of the two stands still while the other blocks."""
        return self.thread == other.thread and self.greenlet is other.greenlet


def identify(thread: int) -> Holder:
    """The holder that is running, given the gate's number for this thread."""
    greenlet, task = _current_greenlet(), current_task()
    if greenlet is None:
        return Holder(thread, None, _weakly(task), get_ident(), thread)
    return Holder(thread, _weakly(greenlet), _weakly(task), get_ident(), (thread, id(greenlet)))


def _weakly(obj: object) -> weakref.ref[Any] | None:
    return None if obj is None else weakref.ref(obj)


def gevent_hub() -> Any:
    """The hub of this thread, if gevent runs greenlets on it."""
    find = getattr(sys.modules.get("gevent._hub_local"), "get_hub_if_exists", None)
    return None if find is None else find()


def _current_greenlet() -> Any:
    if gevent_hub() is None:
        return None
    greenlet = sys.modules["greenlet"].getcurrent()
    return None if greenlet.parent is None else greenlet


def trio_token() -> Any:
    """The token of the Trio run on this thread, if there is one. Never imports Trio."""
    try:
        return sys.modules["trio"].lowlevel.current_trio_token() if "trio" in sys.modules else None
    except (AttributeError, RuntimeError):  # half imported, or not running
        return None


def current_task() -> Any:
    """The running asyncio or Trio task, if any."""
    if trio_token() is not None:
        try:
            return sys.modules["trio"].lowlevel.current_task()
        except RuntimeError:  # between tasks, or a guest of asyncio's loop
            pass
    loop = running_asyncio_loop()
    return None if loop is None else sys.modules["asyncio"].current_task(loop)


def on_event_loop() -> bool:
    """Whether blocking this thread would stop an asyncio or Trio loop."""
    return running_asyncio_loop() is not None or trio_token() is not None
