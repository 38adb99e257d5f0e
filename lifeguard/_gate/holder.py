"""Who holds a lease: a thread, a greenlet on that thread, or an async task."""

import weakref
from typing import Any, NamedTuple

from .._platform.loops import current_greenlet, current_task
from .._platform.stdlib import get_ident
from .._platform.threads import task_numbers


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
    """The holder that is running, given the gate's number for this thread.

    On a thread from the cache, each task counts as a new thread: it must not be taken for the
    holder of a lease that an earlier task passed on.
    """
    ident, greenlet, task = get_ident(), current_greenlet(), _weakly(current_task())
    thread = task_numbers.get(ident, thread)
    if greenlet is None:
        return Holder(thread, None, task, ident, thread)
    return Holder(thread, _weakly(greenlet), task, ident, (thread, id(greenlet)))


def _weakly(obj: object) -> weakref.ref[Any] | None:
    return None if obj is None else weakref.ref(obj)
